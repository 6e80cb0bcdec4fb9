"""A loss that compares every prediction with every target, because (N, 1) met (N,)."""

from torch import Tensor

from ...core.internals.anatomy import memory_of
from ..facts import Backward, Op, kind_of, sources_of
from ..identity import IdTable
from ..operations import names
from ..sites import Origin, Site
from .base import Rule

_LOSSES = names("mse_loss l1_loss smooth_l1_loss huber_loss poisson_nll_loss gaussian_nll_loss kl_div")
_RESHAPES = names("unsqueeze getitem view reshape")
_LINEAR = names("Add Sub Rsub Div Neg Mean Sum")
_ELEMENTWISE = _LINEAR | names("Mul Pow Abs Sqrt Minimum Maximum Where MseLoss SmoothL1Loss HuberLoss")
_FIX = "Give both the same shape, with `.squeeze(-1)` on the one or `.unsqueeze(-1)` on the other."


class Broadcast(Rule):
    ops = _LOSSES | _RESHAPES | names("add sub mul sum")

    def start(self) -> None:
        self.columns: IdTable[int] = IdTable()  # When each was made from a vector.
        self.sums: IdTable[bool] = IdTable()
        self.outers: dict[Site, tuple[int, ...]] = {}
        self.target: tuple[Site, int] | None = None  # Where all the pairs were made without a graph.

    def op(self, op: Op) -> None:
        if op.result.is_nested:
            return
        if op.name in _RESHAPES:
            if op.result.dim() > op.inputs[0].dim() and op.result.shape[-1] == 1:
                self.columns.set(op.result, self.lineage.time)
            return
        if op.name == "sum" and op.result.dim():
            self.sums.set(op.result, True)
        if len(op.inputs) < 2:
            return
        wide, narrow = op.inputs[:2] if op.inputs[0].dim() > op.inputs[1].dim() else op.inputs[1::-1]
        if op.name in _LOSSES and op.stamp and op.stamp.site:
            self._in_a_loss(op.stamp.site, wide, narrow, op)
        elif _cross(wide, narrow) and not self._deliberate(op.name, wide, narrow):
            if op.stamp and op.stamp.site:
                self.outers[op.stamp.site] = tuple(narrow.shape)
            else:
                self.target = self.recorder.sites.here(), len(narrow)

    def _deliberate(self, name: str, column: Tensor, vector: Tensor) -> bool:
        """`a[:, None] - b` asks for all the pairs, and so does the sum of squared norms in a distance matrix."""
        just_made = self.lineage.time - (self.columns.get(column) or -9) < 4
        just_made &= name != "sub" or column.requires_grad == vector.requires_grad  # Unless it is prediction - target.
        both_sums = self.sums.get(column) and self.sums.get(vector)
        return bool(just_made or both_sums or memory_of(column) == memory_of(vector))

    def _in_a_loss(self, site: Site, wide: Tensor, narrow: Tensor, op: Op) -> None:
        if _cross(wide, narrow):
            self._report(site, tuple(narrow.shape), self.lineage.history(op.result)[0])
        elif self.target and wide.shape != narrow.shape:
            made, rows = self.target
            shapes = {wide.shape, narrow.shape}
            if (rows, rows) in shapes and shapes <= {(rows, rows), (rows, 1), (rows,)}:
                self._report(made, (rows,), self.lineage.history(op.result)[0])

    def before_backward(self, backward: Backward) -> None:
        outers, self.outers, self.target = self.outers, {}, None
        if not outers or not backward.is_loss:
            return
        # Only if all the pairs go straight into the average: a kernel or a ranking loss does more with them.
        # Averaging the sums or differences themselves is harmless, so note if they are squared or multiplied first.
        direct = dict.fromkeys((output.grad_fn for output in backward.outputs), False)
        for node, stamp in reversed(backward.graph.stamps.items()):
            kind = kind_of(node)
            if node in direct and kind in _ELEMENTWISE and not (kind in ("Mean", "Sum") and stamp.dims > 0):
                mixed = direct[node] or (stamp.dims != 0 and kind not in _LINEAR) or kind.endswith("Loss")
                direct |= dict.fromkeys(sources_of(node), mixed)
                if mixed and stamp.site and stamp.site in outers and stamp.dims == len(outers[stamp.site]) + 1:
                    self._report(stamp.site, outers[stamp.site], stamp.mask)

    def _report(self, site: Site, shape: tuple[int, ...], mask: int) -> None:
        if site.origin is Origin.USER and mask & ~self.findings.explained:
            message = f"Shapes {(*shape, 1)} and {shape} broadcast, so the loss pairs every row with every other."
            self.say("broadcast-loss", site, message, _FIX, self.leaves.within(mask))


def _cross(column: Tensor, vector: Tensor) -> bool:
    return vector.dim() > 0 and column.shape == (*vector.shape, 1) and vector.shape[-1] > 1
