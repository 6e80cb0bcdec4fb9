"""Signs that the user means a weight to stay as it is. They only ever withdraw a finding."""

import re
from collections.abc import Sequence

from ..facts import Leaf
from ..lineage import mask_of
from ..operations import names

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
FIXED = names("teacher target targ frozen fixed ema momentum ref reference old")
BORROWED = FIXED | names("backbone pretrained base extractor vgg perceptual reward judge oracle")


def _named_as(leaf: Leaf, words: frozenset[str]) -> bool:
    return any(word.lower() in words for word in _WORDS.findall(leaf.name))


def set_apart(leaf: Leaf, trained: Sequence[Leaf], words: frozenset[str] = FIXED) -> bool:
    """Whether ``leaf``, unlike the weights that train, is in eval mode or is called a teacher or the like."""
    if not leaf.training and any(other.training for other in trained):
        return True
    return _named_as(leaf, words) and any(not _named_as(other, words) for other in trained)


def left_out_on_purpose(leaf: Leaf, trained: Sequence[Leaf]) -> bool:
    """Leaving a part out of the optimizer is also a way to freeze it."""
    if not leaf.is_parameter or (not leaf.model and leaf.inspected):
        return True  # An input whose gradient is wanted.
    if not any(other.model for other in trained):
        return True  # What is optimized is an image or a latent.
    if leaf.holder and leaf.holder.site is None:
        return True  # It may have been trained before the block.
    if leaf.copied or leaf.twinned or not leaf.training or set_apart(leaf, trained, BORROWED):
        return True
    below_the_head = not leaf.upstream & mask_of(trained) and any(other.model == leaf.model for other in trained)
    return below_the_head and not leaf.layer.startswith("Embedding")
