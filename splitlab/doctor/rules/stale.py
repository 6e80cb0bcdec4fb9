"""An update that misses its tensor: a non-leaf, a new tensor in place of the old, or a step too small to count."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...core.internals.observing import readable
from ..facts import Holder, Leaf, Op, Update
from ..operations import names
from ..sites import Origin, Site
from .base import Rule

_LEAF_LAST = "Make it a leaf last: `x = (...).detach().requires_grad_()`, or wrap the result in `nn.Parameter`."


@dataclass
class Stillness:
    site: Site
    steps: int = 0
    rates: set[float] = field(default_factory=set)


class StaleTensor(Rule):
    ops = names("sub add")

    def start(self) -> None:
        self.rebound: dict[Leaf, tuple[Site, int]] = {}
        self.still: dict[Holder, Stillness] = {}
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
            stillness = self.still.setdefault(update.holder, Stillness(update.site))
            stillness.steps += 1
            if len(stillness.rates) < 2:
                stillness.rates.add(max(float(group.get("lr") or 0) for group in update.optimizer.param_groups))

    def finish(self, error: BaseException | None) -> None:
        for leaf, (site, backwards) in self.rebound.items():
            if not leaf.changed and (leaf.backwards > backwards or error) and not leaf.bit & self.findings.explained:
                message = "This update makes a new tensor. The one that gets the gradient never changes."
                fix = "Update it in place: `with torch.no_grad(): w -= lr * w.grad`."
                self.say("never-updated", site, message, fix, [leaf])
        # Looking at such a gradient is harmless. Computing with the None is what raises.
        if self.non_leaf and "NoneType" in str(error) and not self.findings:
            message = "This is the result of an operation, not a leaf, so backward leaves its `.grad` as None."
            self.say(
                "never-updated", self.non_leaf[0], message, _LEAF_LAST, related={"It is read at": self.non_leaf[1]}
            )
        for holder, stillness in self.still.items():
            if stillness.steps > 2 and len(stillness.rates) == 1 and not holder.mask & self.findings.explained:
                message = f"At a learning rate of {min(stillness.rates):g}, this optimizer's steps change nothing."
                fix = "Check the rate and its schedule. Keep weights in float32: half precision loses small steps."
                leaves = self.leaves.within(holder.mask)
                self.say(
                    "never-updated",
                    holder.site or stillness.site,
                    message,
                    fix,
                    leaves,
                    {"It steps at": stillness.site},
                )
