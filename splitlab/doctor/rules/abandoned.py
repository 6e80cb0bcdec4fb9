"""An optimizer steps on no gradient at all, right after a backward that no other optimizer uses."""

from dataclasses import dataclass

from ..facts import Backward, Cut, Holder, Update
from ..lineage import mask_of
from ..sites import Site
from .base import Rule
from .cuts import explain, widest


@dataclass
class Drought:
    backward: Site
    cut: Cut | None
    mask: int
    rewrapped: bool  # Whether the gradient goes to a new tensor that stands in for the optimizer's.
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
            self.droughts = {key: old for key, old in self.droughts.items() if old.backward is not last.site}
        if holder is None:
            return
        before = self.droughts.pop(holder, None)
        if last and not fresh and not self.served:
            cut = next(iter(widest(last.taint, update.mask)), None)
            mask = mask_of(leaf for leaf, tensor in update.leaves.items() if tensor.requires_grad)
            shapes = {leaf.shape for leaf in update.leaves if not leaf.is_parameter}
            rewrapped = any(leaf.shape in shapes and not leaf.holder for leaf in last.sizes)
            steps = before.steps + 1 if before else 1
            self.droughts[holder] = Drought(last.site, cut, mask & (last.taint[cut] if cut else -1), rewrapped, steps)

    def finish(self, error: BaseException | None) -> None:
        for holder, drought in self.droughts.items():
            leaves = [leaf for leaf in self.unexplained() if leaf.bit & drought.mask and not leaf.given]
            if drought.steps < 2 or not leaves:
                continue
            if drought.cut is None:
                if not self.findings and holder.last and drought.steps == holder.steps:
                    message = "None of this optimizer's tensors ever gets a gradient: the loss is computed from others."
                    fix = "Build the optimizer from the model that runs. A deep copy sends no gradient to its original."
                    related = {"Backward runs at": drought.backward, "It steps at": holder.last}
                    self.say("never-updated", holder.site or holder.last, message, fix, leaves, related)
            elif drought.rewrapped:
                message = "This makes a new tensor, and the optimizer still holds the old one, which gets no gradient."
                fix = "Change the tensor in place under `torch.no_grad()`, as in `z.clamp_(0, 1)`."
                self.say("never-updated", drought.cut.site, message, fix, leaves)
            else:
                cause, fix = explain(drought.cut)
                self.say("cut-graph", drought.cut.site, f"No gradient gets back past this line: {cause}.", fix, leaves)
