"""An update that misses its tensor: a non-leaf, a new tensor in place of the old, or a step too small to count."""

import torch
from torch import Tensor

from ...core.internals.observing import readable
from ..facts import Holder, Leaf, Op, Update
from ..lineage import mask_of
from ..operations import names
from ..sites import Origin, Site
from .base import Rule

_NO_RATE = 1e-8  # Below this, steps are lost in float32 too.
_LEAF_LAST = "Make it a leaf last: `x = (...).detach().requires_grad_()`, or wrap the result in `nn.Parameter`."


class StaleTensor(Rule):
    ops = names("sub add")

    def start(self) -> None:
        self.rebound: dict[Leaf, tuple[Site, int]] = {}
        self.still: dict[Holder, tuple[int, float]] = {}  # How many steps at what rate.
        self.samples: list[tuple[Tensor, Tensor]] = []
        self.non_leaf: tuple[Site, Site] | None = None

    def refused(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if not tensor.is_leaf:
                stamp, here = self.lineage.stamp_of(tensor), self.recorder.sites.here()
                made = f"the result of `{stamp.op}`" if stamp else "the result of an operation"
                message = f"The optimizer is given {made}. Only a leaf gets a `.grad` and can be updated."
                site = stamp.site if stamp and stamp.site else here
                self.say("never-updated", site, message, _LEAF_LAST, related={"It is refused at": here})
                return

    def op(self, op: Op) -> None:
        """`w = w - lr * w.grad` makes a new tensor."""
        if len(op.inputs) != 2 or not (taint := self.lineage.taints.get(op.inputs[1])):
            return
        alias = self.lineage.aliases.get(op.inputs[0])
        leaf = alias.leaf if alias and not alias.is_grad else self.leaves.get(op.inputs[0])
        if leaf is None or leaf.holder or not (leaf.is_parameter or op.name == "sub") or len(self.rebound) > 1000:
            return
        if any(cut.op == ".grad" and mask & leaf.bit for cut, mask in taint.items()):
            self.rebound.setdefault(leaf, (self.recorder.sites.here(), leaf.backwards))

    def read(self, tensor: Tensor, leaf: Leaf | None, present: bool) -> None:
        if not present and (stamp := self.lineage.stamp_of(tensor)) and stamp.site and stamp.passed:
            self.non_leaf = stamp.site, self.recorder.sites.here()

    def before_update(self, update: Update) -> None:
        holder = update.holder
        if holder is None or holder.moved:
            return
        fed = [tensor for leaf, tensor in update.leaves.items() if leaf.signal and leaf.bit & update.fed]
        smallest = sorted(filter(readable, fed), key=Tensor.numel)[:8]
        self.samples = [(tensor, tensor.detach().clone()) for tensor in smallest if tensor.layout is torch.strided]

    def after_update(self, update: Update) -> None:
        samples, self.samples = self.samples, []
        if update.holder is None or not samples:
            return
        if not all(torch.equal(tensor, before) for tensor, before in samples):
            update.holder.moved = True
            self.still.pop(update.holder, None)
        elif update.site.origin is Origin.USER and not hasattr(update.optimizer, "found_inf"):
            rate = max(float(group.get("lr") or 0) for group in update.optimizer.param_groups)
            # At an ordinary rate and precision, weights that stand still have converged.
            if rate < _NO_RATE or any(tensor.element_size() < 4 for tensor, _ in samples):
                steps, before = self.still.get(update.holder, (0, rate))
                self.still[update.holder] = steps + 1 if rate == before else 1, rate

    def finish(self, error: BaseException | None) -> None:
        parameters = mask_of(leaf for leaf in self.leaves if leaf.is_parameter)
        for leaf, (site, backwards) in self.rebound.items():
            attacked = not leaf.is_parameter and leaf.company & parameters  # An input, perturbed against a model.
            if leaf.changed or attacked or leaf.bit & self.findings.explained:
                continue
            if leaf.backwards > backwards or error:
                message = "This update makes a new tensor. The one that gets the gradient never changes."
                fix = "Update it in place: `with torch.no_grad(): w -= lr * w.grad`."
                self.say("never-updated", site, message, fix, [leaf])
        # Looking at such a gradient is harmless. Computing with the None is what raises.
        if self.non_leaf and "NoneType" in str(error) and not self.findings:
            message = "This is the result of an operation, not a leaf, so backward leaves its `.grad` as None."
            made, read = self.non_leaf
            self.say("never-updated", made, message, _LEAF_LAST, related={"It is read at": read})
        for holder, (steps, rate) in self.still.items():
            if steps > 2 and holder.last and not holder.mask & self.findings.explained:
                message = f"At a learning rate of {rate:g}, this optimizer's steps change nothing."
                fix = "Check the rate and its schedule."
                if rate >= _NO_RATE:
                    fix += " Keep weights in float32: half precision loses small steps."
                leaves, related = self.leaves.within(holder.mask), {"It steps at": holder.last}
                self.say("never-updated", holder.site or holder.last, message, fix, leaves, related)
