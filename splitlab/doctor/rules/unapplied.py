"""A weight gets gradients, and no optimizer's step ever applies them."""

import functools
import math
from collections import Counter

from ..events import Backward, End, GradAccess
from ..records import Earlier, Leaf, Optimizer, Site, Unregistered, mask_of, union
from .base import BORROWED, Rule, Trained

_LAYERS = ("Mm", "Addmm", "Convolution")
_BUILT, _MADE = "The optimizer is built at", "The weights in use are made at"


class NeverApplied(Rule):
    """Finds the weights that have gradients and never change, and then why. It stays quiet if that looks deliberate."""

    def start(self) -> None:
        self.cleared = self.cleared_twice = 0
        self.reached: dict[Site, int] = {}  # The leaves that each line's backward reaches.
        self.behind: dict[int, int] = {}  # For each layer's leaves, those behind its first use.
        self.partly_trained: set[str] = set()  # The models that have a matrix which no optimizer steps.
        self.weights = 0  # The leaves that multiply a layer's result, and so are no data.
        self.compared = 0  # The leaves whose results a layer sees beside other data, as a critic does.

    def on_backward(self, backward: Backward) -> None:
        if not backward.accumulates:
            return
        self.reached[backward.site] = self.reached.get(backward.site, 0) | backward.mask
        for node in backward.nodes if backward.count <= 2 else ():
            if node.uses:
                self.compared |= self.behind.setdefault(node.uses, node.mask) ^ node.mask
            if node.kind in _LAYERS and node.uses.bit_count() == 1 and node.mask != node.uses:
                self.weights |= node.uses
            if node.op == "cat" and None in node.sources:
                self.compared |= node.mask

    def on_grad_access(self, event: GradAccess) -> None:
        if event.action == "cleared":
            self.cleared_twice |= self.cleared & event.mask
            self.cleared |= event.mask

    def on_end(self, end: End) -> None:
        stepped = [leaf for leaf in end.leaves if leaf.stepped]
        # The optimizers that step on no gradient, and the leaves that get one instead.
        idle = {
            optimizer: backward.mask if backward else 0
            for optimizer, (steps, backward) in self.history.idle.items()
            if steps >= min(2, optimizer.steps) and not optimizer.mask & self.findings.explained
        }
        for leaf in end.leaves if end.raised and "empty parameter list" in end.raised.message else ():
            if leaf.unregistered and not leaf.unregistered.siblings:
                self._unregistered(leaf, leaf.unregistered, end.site)
        self._explain_weights(end.leaves, stepped, idle)
        if not self.findings.kinds and stepped and all(leaf.given and not leaf.uses for leaf in stepped):
            self._only_copies_step(stepped, end.leaves)

        # Failing those, an optimizer that never had a gradient has lost it to a copy, or has no backward.
        for one, others in idle.items():
            copies = [leaf.born for leaf in end.leaves if leaf.bit & others and leaf.copied and leaf.born]
            if one.last and self.history.idle[one][0] == one.steps > 1 and not self.findings.kinds:
                if copies:
                    self.say("never-updated.copy", copies[0], one.mask, {_BUILT: one.site, "It steps at": one.last})
                elif not self.history.backwards and all(leaf.uses and not leaf.given for leaf in one.leaves[:1]):
                    self.say("never-updated.no-backward", one.last, one.mask)

    def _explain_weights(self, leaves: list[Leaf], stepped: list[Leaf], idle: dict[Optimizer, int]) -> None:
        """Try the causes in turn for each weight that has had gradients and hasn't changed."""
        held, skips = mask_of(stepped), bool(self.findings.kinds) or self.history.scales
        moving = [leaf for leaf in leaves if leaf.signal and (leaf.changed or leaf.bit & held)]
        trained_among = functools.cache(lambda mask: Trained([leaf for leaf in moving if leaf.bit & mask]))
        trained = trained_among(-1)
        self.partly_trained = {leaf.model for leaf in leaves if len(leaf.shape) > 1 and not leaf.bit & held}
        used_once = Counter((leaf.born, leaf.shape) for leaf in leaves if leaf.backwards == 1 and not leaf.alive)
        for leaf in self.unexplained(leaves):
            if not leaf.last or not leaf.signal or leaf.changed or leaf.bit & held or self._may_be_waiting(leaf, held):
                continue
            partner = next((other.optimizer for other in stepped if other.bit & leaf.company), None)
            starved = next((one for one, others in idle.items() if others & leaf.bit), None)
            # Its optimizer clears and never steps. Whoever reads the gradients may want only those.
            if leaf.optimizer and leaf.bit & self.cleared_twice and leaf.backwards > 1:
                if not skips and not trained.set_apart(leaf):
                    self._no_step(leaf, leaf.last, leaf.optimizer, note=leaf.inspected)
            # Its model trains, and doesn't list it.
            elif leaf.unregistered and leaf.unregistered.siblings & held and not trained.set_apart(leaf):
                self._unregistered(leaf, leaf.unregistered, leaf.last)
            # Its line makes a new one at each step.
            elif leaf.born and leaf.backwards == 1 < used_once[leaf.born, leaf.shape]:
                if (partner or starved) and not leaf.copied and not leaf.inspected:
                    self.say("never-updated.rebuilt", leaf.born, leaf.bit)
            # An optimizer steps after its backward, on tensors that get no gradient.
            elif starved and (
                (leaf.is_parameter and not partner) or leaf.shape in [own.shape for own in starved.leaves]
            ):
                if not trained.set_apart(leaf, BORROWED):
                    self._other_tensors(leaf, starved, leaf.last)
            # Other weights behind the same loss do train.
            elif partner and leaf.backwards > 1:
                self._left_out(leaf, partner, trained_among(leaf.company), leaf.last)
            # Its optimizer neither clears nor steps, so it may be accumulating.
            elif leaf.optimizer and leaf.backwards > 8 and not (self.history.updates or leaf.inspected or skips):
                self._no_step(leaf, leaf.last, leaf.optimizer, note=True)

    def _may_be_waiting(self, leaf: Leaf, stepped: int) -> bool:
        """Like a generator while its critic warms up, it has an optimizer and only feeds weights that do step."""
        if not leaf.optimizer or not leaf.company & stepped or leaf.upstream & stepped:
            return False
        own = union(mask for site, mask in self.reached.items() if not site.served)
        return not leaf.bit & self.cleared_twice or bool(leaf.bit & self.compared & ~own)

    def _no_step(self, leaf: Leaf, last: Site, optimizer: Optimizer, note: bool) -> None:
        """The step belongs after the weight's own backward, and not after another network's that passes through it."""
        own = (site for site, mask in self.reached.items() if mask & leaf.bit and not site.served)
        self.say("never-updated.no-step", next(own, last), leaf.bit, {_BUILT: optimizer.site}, note)

    def _other_tensors(self, leaf: Leaf, optimizer: Optimizer, backward: Site) -> None:
        """If the optimizer's tensors were loaded from elsewhere, it is forward that has the wrong model."""
        name = leaf.model or str(leaf)
        loaded = [own.written for own in optimizer.leaves if own.copied and not own.origin & leaf.company]
        related = {"It steps at": optimizer.last, _MADE: leaf.born or Earlier(name, backward)}
        if loaded and loaded[0] and not leaf.copied:
            self.say("never-updated.loaded-elsewhere", loaded[0], leaf.bit, related, name=name)
        else:
            self.say("never-updated.other-tensors", optimizer.built(backward), leaf.bit, related, name=name)
        self.findings.explained |= optimizer.mask

    def _only_copies_step(self, stepped: list[Leaf], leaves: list[Leaf]) -> None:
        """It is a note, since the two may share their memory, or be joined in a way that can't be seen."""
        by_shape = {leaf.shape: leaf.optimizer for leaf in stepped}
        for leaf in leaves:
            untouched = leaf.is_parameter and leaf.alive and not (leaf.changed or leaf.copied or leaf.follows)
            if untouched and leaf.uses and (one := by_shape.get(leaf.shape)) and one.last and one.steps > 2:
                self.say("never-updated.not-copied-back", one.built(one.last), leaf.bit, note=True)

    def _unregistered(self, leaf: Leaf, attribute: Unregistered, stand_in: Site) -> None:
        where = attribute.site or Earlier(attribute.name, stand_in)
        self.say("never-updated.unregistered", where, leaf.bit, name=attribute.name)

    def _left_out(self, leaf: Leaf, optimizer: Optimizer, trained: Trained, backward: Site) -> None:
        if leaf.model in trained.models and leaf.assigned and (not optimizer.site or leaf.assigned[1] > optimizer.time):
            self.say("never-updated.added-later", leaf.assigned[0], leaf.bit, {_BUILT: optimizer.built(backward)})
            return
        # Leaving a part out of the optimizer is also a way to freeze it. These signs leave no doubt about that.
        is_input = not leaf.model and (leaf.inspected or not leaf.name)
        trained_before = leaf.optimizer and not leaf.optimizer.site
        if is_input or trained_before or not trained.models or leaf.twins or trained.set_apart(leaf, BORROWED):
            return
        # Tuning only a head leaves out whole layers. A lone scale or mixing weight has slipped through a filter.
        below_the_head = not leaf.upstream & trained.mask and leaf.model in trained.models & self.partly_trained
        below_the_head &= "Embedding" not in leaf.layer
        is_data = not leaf.is_parameter and math.prod(leaf.shape) > 8 and not leaf.bit & self.weights
        note = leaf.copied or not leaf.training or is_data or below_the_head
        if leaf.optimizer:
            self._no_step(leaf, backward, leaf.optimizer, note)
        else:
            self.say("never-updated.left-out", optimizer.built(backward, "optimizers"), leaf.bit, note=note, name=leaf)
