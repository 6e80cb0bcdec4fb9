"""A gradient that is exactly zero from the start or from some step on, and the operation at which it vanishes."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.autograd.graph import Node

from ...core.internals.observing import function_of, magnitudes, readable
from ..facts import Backward, Leaf, Stamp, kind_of, sources_of
from ..lineage import mask_of
from ..operations import names
from ..sites import Origin, Site
from .base import Rule
from .custom import backward_site
from .cuts import SMOOTH

# These add gradients up, and a bias's can cancel by design: before a normalization, or in a critic.
_ADDERS = names("Add Sub Expand Repeat Mean Sum")
_BIAS = {"Addmm": 0, "Baddbmm": 0, "Convolution": 2, "NativeBatchNorm": 2, "CudnnBatchNorm": 2, "NativeLayerNorm": 2}
_LAYERS = names("Mm Addmm Bmm Mv Convolution")
_PRODUCTS = _LAYERS | {"Mul"}
_SIZE_ONE = "Over a dimension of size 1 the result is a constant. Check `dim` and the input's shape."
_FIXES = {
    **dict.fromkeys(["Round", "Floor", "Ceil", "Trunc", "Sign", "Sgn"], SMOOTH),
    **dict.fromkeys(["Softmax", "LogSoftmax", "SafeSoftmax", "NativeLayerNorm", "NativeGroupNorm"], _SIZE_ONE),
    **dict.fromkeys(_PRODUCTS, "The other factor is all zeros, or the product underflows. Check their scales."),
}
_SATURATED = "Its inputs are all where it is flat. Check their scale and sign, and the operation's limits."
_ACTIVATIONS = names("Relu Threshold Sigmoid Tanh Hardtanh")
_RUNS = 16
_DEAD = 4  # Backward passes in a row.


class Drain(NamedTuple):
    site: Site
    kind: str
    op: str
    mask: int
    uses: int
    on_scalar: bool
    start: Site | None = None  # Where weights that are all zero were made so.


class ZeroGradient(Rule):
    def start(self) -> None:
        self.drains: dict[Site, list[Drain]] = {}
        self.switches: set[Site] = set()  # Lines that multiply only some branches by zero, as a router does.
        self.died: dict[Site, tuple[int, int]] = {}  # The leaves whose gradient has become zero, and for how long.

    def after_backward(self, backward: Backward) -> None:
        before, count = self.died.pop(backward.site, (0, 0))
        sizes = backward.sizes
        if 0 in sizes.values():
            dead = mask_of(leaf for leaf, size in sizes.items() if size == 0 and leaf.signal)
            # With no later layer that still learns, it is the loss that is satisfied.
            if any(size != 0 and leaf.upstream & dead for leaf, size in sizes.items()):
                self.died[backward.site] = dead, count + 1 if dead == before else 1

    def before_backward(self, backward: Backward) -> None:
        dead, count = self.died.get(backward.site, (0, 0))
        if not backward.accumulates or (backward.count > 4 and backward.count.bit_count() > 1 and count != _DEAD):
            return
        leaves = backward.graph.leaves
        silent = dead | mask_of(leaf for leaf in leaves if not leaf.signal and (leaf.is_parameter or leaf.holder))
        drains = self.drains[backward.site] = []
        if not silent:
            return
        runs: Counter[tuple[Site | None, str, int]] = Counter()
        for node, stamp in reversed(backward.graph.stamps.items()):
            if not stamp.mask & silent or (kind := kind_of(node)) in _ADDERS:
                continue
            # What stops every path stops those through a recurrence's last runs, so these are enough.
            runs[run := (stamp.site, kind, stamp.mask)] += 1
            if runs[run] > _RUNS:
                continue
            edges = [index for index, source in enumerate(sources_of(node)) if source and index != _BIAS.get(kind)]
            # A layer whose input is constant zeros, such as a recurrent cell's first state, has nothing to learn yet.
            if len(edges) > (kind in _LAYERS):
                backward.hook(node, functools.partial(self._look, drains, self._drain(node, stamp, kind), edges))

    def _drain(self, node: Node, stamp: Stamp, kind: str) -> Drain | None:
        if function_of(node):
            site = backward_site(self.recorder.sites, node)
            return Drain(site, "custom", f"{kind}.backward", stamp.mask, 0, False) if site else None
        if stamp.site is None or stamp.site.origin >= Origin.SPLITLAB:
            return None
        return Drain(stamp.site.layer or stamp.site, kind, stamp.op, stamp.mask, stamp.uses, stamp.dims == 0)

    def _look(
        self,
        drains: list[Drain],
        drain: Drain | None,
        edges: list[int],
        results: Sequence[Tensor | None],
        incoming: Sequence[Tensor | None],
    ) -> None:
        # With one result that isn't zero, a factor that starts at zero is learning, as LoRA's does.
        grads = [results[index] for index in edges]
        if drain and _all_zero(grads, drain.kind == "custom") and not _all_zero(incoming, True):
            drains.append(drain._replace(start=self._zero_initialization(drain)))
        elif drain and drain.op == "mul" and len(edges) == 1:
            self.switches.add(drain.site)

    def finish(self, error: BaseException | None) -> None:
        anything_learns = any(leaf.signal for leaf in self.leaves)
        for leaf in self.unexplained():
            if leaf.signal or not leaf.last or not (leaf.holder or not self.recorder.holders.values):
                continue
            # Of several paths, the one that brings a gradient nearest to the leaf.
            drain = next((drain for drain in reversed(self.drains.get(leaf.last, ())) if drain.mask & leaf.bit), None)
            # A loss weight of zero, or a penalty that isn't active yet, is a choice.
            if drain is None or (drain.on_scalar and anything_learns and _FIXES.get(drain.kind) is not SMOOTH):
                continue
            if drain.op == "mul" and drain.site in self.switches and anything_learns:
                continue
            self._report(drain, leaf)
        for site, (dead, count) in self.died.items():
            for drain in self.drains[site] if count > _DEAD else ():
                if drain.kind in _ACTIVATIONS and not drain.mask & (~dead | self.findings.explained):
                    message = (
                        f"Every unit of this `{drain.op}` has died: no gradient has got past it for {count} steps."
                    )
                    fix = "Lower the learning rate, scale the inputs, or use an activation that is nowhere flat."
                    self.say("zero-gradient", drain.site, message, fix, self.leaves.within(drain.mask))

    def _report(self, drain: Drain, leaf: Leaf) -> None:
        if drain.start:
            message = "These weights all start at zero, so each hides the gradient from the others."
            fix = "Start them at random values."
        elif drain.kind == "custom":
            message, fix = f"`{drain.op}` returns None or zeros.", "Return a gradient for each input that needs one."
        else:
            message = f"The gradient arrives at `{drain.op}` and leaves it as exactly zero, at every step."
            fix = _FIXES.get(drain.kind, _SATURATED)
        self.say("zero-gradient", drain.start or drain.site, message, fix, [leaf], {"It vanishes at": drain.site})

    def _zero_initialization(self, drain: Drain) -> Site | None:
        for leaf in reversed(self.leaves.within(drain.mask)) if drain.kind in _PRODUCTS else ():
            tensor = leaf.tensor()
            if leaf.bit & drain.uses and len(leaf.shape) > 1 and tensor is not None and _all_zero([tensor], False):
                return leaf.written or leaf.born
        return None


def _all_zero(tensors: Sequence[Tensor | None], none_counts: bool) -> bool:
    present = [tensor for tensor in tensors if tensor is not None and tensor.numel()]
    if not present:
        return none_counts
    return all(readable(tensor) and magnitudes([tensor]) == [0] for tensor in present)
