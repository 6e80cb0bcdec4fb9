"""A weight that an optimizer holds never gets a gradient, though its values reach the loss."""

import functools
from collections import deque
from collections.abc import Iterable

from torch import Tensor

from ..facts import Backward, Cut, Leaf, Update, merged
from ..lineage import mask_of
from .base import Rule
from .clearing import has_gradient
from .cuts import blame, explain, widest
from .intent import Trained


class CutGraph(Rule):
    def start(self) -> None:
        self.recent: deque[Backward] = deque(maxlen=8)
        self.culprits: dict[Leaf, Cut] = {}
        self.escapes: dict[Leaf, list[Cut]] = {}  # What has turned its values into numbers before every step.

    def after_backward(self, backward: Backward) -> None:
        if backward.accumulates:
            self.recent.appendleft(backward)

    def before_update(self, update: Update) -> None:
        if update.holder and (update.fed != update.mask or update.holder.steps == 1):
            for leaf, tensor in update.leaves.items():  # A reentrant checkpoint's weights are in no graph.
                leaf.given = leaf.given or (not leaf.backwards and has_gradient(tensor))
            self._trace(leaf for leaf, tensor in update.leaves.items() if tensor.requires_grad)

    def read(self, tensor: Tensor, leaf: Leaf | None, present: bool) -> None:
        if leaf and not self.recorder.holders.values:  # With no optimizer, this is an update by hand.
            self._trace([leaf])

    def _trace(self, leaves: Iterable[Leaf]) -> None:
        starved = [leaf for leaf in leaves if not leaf.backwards and leaf not in self.culprits]
        if not starved or not self.recent:
            return
        mask = mask_of(starved)
        for backward in self.recent:
            for cut in widest(backward.taint, mask):
                self.culprits = {leaf: cut for leaf in starved if leaf.bit & backward.taint[cut]} | self.culprits
        escaped = functools.reduce(merged, [backward.escaped for backward in self.recent])
        cuts = widest(escaped, mask)
        for leaf in starved:
            if self.escapes.get(leaf) != []:
                self.escapes[leaf] = [cut for cut in cuts if escaped[cut] & leaf.bit]

    def failed(self, backward: Backward, error: Exception) -> None:
        if "does not require grad" not in str(error):
            return
        taint = backward.taint if widest(backward.taint, -1) else backward.escaped
        cuts = widest(taint, mask_of(leaf for leaf in self.leaves if leaf.holder)) or widest(taint, -1)
        cuts.sort(key=lambda cut: taint is backward.escaped and not self.recorder.flow.returns(cut))
        frozen = [leaf for leaf in self.leaves if leaf.frozen]
        related = {"Backward fails at": backward.site}
        if cuts:
            cause, fix = explain(cuts[0])
            message = f"The loss has no graph to go back through: {cause}."
            self.say("cut-graph", cuts[0].site, message, fix, self.leaves.within(taint[cuts[0]]), related)
        elif frozen and frozen[-1].frozen:
            message = "The loss has no graph to go back through: every weight behind it is frozen."
            fix = "Call `requires_grad_(True)` on the part that should train, before its forward."
            self.say("cut-graph", frozen[-1].frozen, message, fix, frozen, related)

    def finish(self, error: BaseException | None) -> None:
        returned = functools.cache(self.recorder.flow.returns)
        learning = [leaf for leaf in self.leaves if leaf.signal and (leaf.holder or leaf.is_parameter)]
        trained, stuck = Trained(learning), not any(leaf.holder for leaf in learning)
        for leaf in self.unexplained():
            if leaf.backwards or leaf.given:
                continue
            escapes = self.escapes.get(leaf, [])
            cuts = [self.culprits[leaf]] if leaf in self.culprits else list(filter(returned, escapes))
            cuts += escapes if stuck else []
            if cuts and not (learning and trained.has_target(leaf)):
                blame(self.findings, cuts[0], leaf, self.recent[0])
