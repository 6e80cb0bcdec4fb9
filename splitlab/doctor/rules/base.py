"""What rules share: a way to speak, and the signs that the user means a weight to stay as it is."""

import re
from collections.abc import Iterable, Sequence

from ..events import History
from ..findings import Findings
from ..records import Leaf, mask_of, names

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
FIXED = names("teacher target targ frozen fixed ema momentum ref reference old")
BORROWED = FIXED | names("backbone pretrained base extractor vgg perceptual reward judge oracle")


class Rule:
    """Give it an ``on_...`` method for each event that it needs. It must keep no node beyond the next backward.

    ``self.say`` takes a key of ``advice.toml``, and ``self.history`` is the run so far.
    """

    def __init__(self, findings: Findings, history: History) -> None:
        self.history, self.findings, self.say, self.blame = history, findings, findings.say, findings.blame
        self.start()

    def start(self) -> None:
        """Set up what the rule remembers."""

    def unexplained(self, leaves: Iterable[Leaf]) -> list[Leaf]:
        return [leaf for leaf in leaves if not leaf.bit & self.findings.explained]


def words(name: str) -> set[str]:
    return {word.lower() for word in _WORDS.findall(name)}


class Trained:
    """The weights that do train, to compare others with."""

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        self.mask = mask_of(leaves)
        self.models = {leaf.model for leaf in leaves} - {""}
        self._training = any(leaf.training for leaf in leaves)
        self._plainly_named = {
            signs: any(not signs & words(leaf.name) for leaf in leaves) for signs in (FIXED, BORROWED)
        }
        self._originals = {(leaf.shape, leaf.layer) for leaf in leaves if not leaf.copied}

    def set_apart(self, leaf: Leaf, signs: frozenset[str] = FIXED) -> bool:
        """Whether ``leaf``, unlike these, is in eval mode or is called a teacher or the like."""
        return (self._training and not leaf.training) or (self._plainly_named[signs] and bool(signs & words(leaf.name)))

    def has_target(self, leaf: Leaf) -> bool:
        """A target network or a moving average is in the optimizer only because its parent module is."""
        deep_copy = leaf.copied and not leaf.written and (leaf.shape, leaf.layer) in self._originals
        return leaf.follows or deep_copy or bool(leaf.twins & self.mask) or self.set_apart(leaf)
