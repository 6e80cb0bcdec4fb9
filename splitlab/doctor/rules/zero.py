"""A gradient that is exactly zero at every step, and the operation at which it vanishes."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.autograd.graph import Node

from ...core.internals.observing import function_of, magnitudes, readable
from ..facts import Backward, Stamp
from ..lineage import mask_of
from ..operations import names
from ..sites import Origin, Site
from .base import Rule
from .custom import backward_site

# These add gradients up, and a bias's can cancel by design: before a normalization, or in a critic.
_ADDERS = names("Add Sub Expand Repeat Mean Sum")
_BIAS = {"Addmm": 0, "Baddbmm": 0, "Convolution": 2, "NativeBatchNorm": 2, "CudnnBatchNorm": 2, "NativeLayerNorm": 2}
_LAYERS = names("Mm Addmm Bmm Mv Convolution")
_PRODUCTS = _LAYERS | {"Mul"}
_SMOOTH = "Use a smooth stand-in, or the straight-through form `x + (hard - x).detach()`."
_SIZE_ONE = "Over a dimension of size 1 the result is a constant. Check `dim` and the input's shape."
_FIXES = {
    **dict.fromkeys(["Round", "Floor", "Ceil", "Trunc", "Sign", "Sgn"], _SMOOTH),
    **dict.fromkeys(["Softmax", "LogSoftmax", "SafeSoftmax", "NativeLayerNorm", "NativeGroupNorm"], _SIZE_ONE),
    **dict.fromkeys(_PRODUCTS, "The other factor is all zeros, or the product underflows. Check their scales."),
}
_SATURATED = "Its inputs are all where it is flat. Check their scale and sign, and the operation's limits."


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

    def before_backward(self, backward: Backward) -> None:
        if not backward.accumulates or (backward.count > 4 and backward.count.bit_count() > 1):
            return
        silent = mask_of(
            leaf for leaf in backward.graph.leaves if not leaf.signal and (leaf.is_parameter or leaf.holder)
        )
        drains = self.drains[backward.site] = []
        for node, stamp in backward.graph.stamps.items():
            kind, sources = node.name().partition("Backward")[0], backward.graph.sources[node]
            edges = [index for index, source in enumerate(sources) if source and index != _BIAS.get(kind)]
            # A layer whose input is constant zeros, such as a recurrent cell's first state, has nothing to learn yet.
            if stamp.mask & silent and len(edges) > (kind in _LAYERS) and kind not in _ADDERS:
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
            drain = next((drain for drain in self.drains.get(leaf.last, ()) if drain.mask & leaf.bit), None)
            # A loss weight of zero, or a penalty that isn't active yet, is a choice.
            if drain is None or (drain.on_scalar and anything_learns and _FIXES.get(drain.kind) is not _SMOOTH):
                continue
            if drain.op == "mul" and drain.site in self.switches and anything_learns:
                continue
            message = f"The gradient arrives at `{drain.op}` and leaves it as exactly zero, at every step."
            fix = _FIXES.get(drain.kind, _SATURATED)
            if drain.kind == "custom":
                message, fix = (
                    f"`{drain.op}` returns None or zeros.",
                    "Return a gradient for each input that needs one.",
                )
            if drain.start:
                message = "These weights all start at zero, so each hides the gradient from the others."
                self.say(
                    "zero-gradient",
                    drain.start,
                    message,
                    "Start them at random values.",
                    [leaf],
                    {"It vanishes at": drain.site},
                )
            else:
                self.say("zero-gradient", drain.site, message, fix, [leaf])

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
