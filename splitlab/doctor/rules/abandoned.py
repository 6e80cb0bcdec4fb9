"""An optimizer steps on no gradient at all, right after a backward that no other optimizer uses."""

from dataclasses import dataclass

from ..facts import Backward, Cut, Holder, Update
from ..lineage import mask_of
from .base import Rule
from .cuts import blame, widest


@dataclass
class Drought:
    backward: Backward
    cut: Cut | None
    mask: int
    steps: int


class Abandoned(Rule):
    def start(self) -> None:
        self.last: Backward | None = None
        self.fresh = self.served = 0
        self.droughts: dict[Holder, Drought] = {}

    def after_backward(self, backward: Backward) -> None:
        if backward.accumulates:
            self.last, self.fresh, self.served = backward, self.fresh | backward.mask, 0

    def before_update(self, update: Update) -> None:
        holder, last, fresh = update.holder, self.last, self.fresh & update.mask
        self.fresh &= ~update.mask
        if last and last.mask & update.fed:  # The backward was for these weights, so its cuts are deliberate.
            self.served = update.mask
            self.droughts = {key: old for key, old in self.droughts.items() if old.backward.site is not last.site}
        if holder is None:
            return
        before = self.droughts.pop(holder, None)
        if last and not fresh and not self.served:
            cut = next(iter(widest(last.taint, update.mask)), None)
            mask = mask_of(leaf for leaf, tensor in update.leaves.items() if tensor.requires_grad)
            steps = before.steps + 1 if before else 1
            self.droughts[holder] = Drought(last, cut, mask & (last.taint[cut] if cut else -1), steps)

    def finish(self, error: BaseException | None) -> None:
        for holder, drought in self.droughts.items():
            leaves = [leaf for leaf in self.unexplained() if leaf.bit & drought.mask and not leaf.given]
            if drought.steps < 2 or not leaves:
                continue
            if drought.cut:
                for leaf in leaves:
                    blame(self.findings, drought.cut, leaf, drought.backward)
            elif not self.findings and holder.last and drought.steps == holder.steps:
                message = "None of this optimizer's tensors ever gets a gradient: the loss is computed from others."
                fix = "Build the optimizer from the model that runs. A deep copy sends no gradient to its original."
                related = {"Backward runs at": drought.backward.site, "It steps at": holder.last}
                self.say("never-updated", holder.site or holder.last, message, fix, leaves, related)
