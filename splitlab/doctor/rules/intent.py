"""Signs that the user means a weight to stay as it is. They only ever withdraw a finding."""

import re
from collections.abc import Sequence

from ..facts import Leaf
from ..lineage import mask_of
from ..operations import names

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
FIXED = names("teacher target targ frozen fixed ema momentum ref reference old")
BORROWED = FIXED | names("backbone pretrained base extractor vgg perceptual reward judge oracle")


def _words(leaf: Leaf) -> set[str]:
    return {word.lower() for word in _WORDS.findall(leaf.name)}


class Trained:
    """The weights that do train, to compare others with."""

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        self.mask = mask_of(leaves)
        self.models = {leaf.model for leaf in leaves} - {""}
        self._training = any(leaf.training for leaf in leaves)
        self._plainly_named = {words: any(not words & _words(leaf) for leaf in leaves) for words in (FIXED, BORROWED)}
        self._originals = {(leaf.shape, leaf.layer) for leaf in leaves if not leaf.copied}

    def set_apart(self, leaf: Leaf, words: frozenset[str] = FIXED) -> bool:
        """Whether ``leaf``, unlike these, is in eval mode or is called a teacher or the like."""
        return (self._training and not leaf.training) or (self._plainly_named[words] and bool(words & _words(leaf)))

    def has_target(self, leaf: Leaf) -> bool:
        """A target network or a moving average is in the optimizer only because its parent module is."""
        deep_copy = leaf.copied and not leaf.written and (leaf.shape, leaf.layer) in self._originals
        return leaf.follows or deep_copy or bool(leaf.twins & self.mask) or self.set_apart(leaf)

    def leaves_out(self, leaf: Leaf) -> bool:
        """Leaving a part out of the optimizer is also a way to freeze it."""
        if not leaf.is_parameter or (not leaf.model and leaf.inspected):
            return True  # An input whose gradient is wanted.
        if not self.models:
            return True  # What is optimized is an image or a latent.
        if leaf.holder and leaf.holder.site is None:
            return True  # It may have been trained before the block.
        if leaf.copied or leaf.twins or not leaf.training or self.set_apart(leaf, BORROWED):
            return True
        below_the_head = not leaf.upstream & self.mask and leaf.model in self.models
        return below_the_head and not leaf.layer.startswith("Embedding")
