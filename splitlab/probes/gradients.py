"""One watched tensor: the sum of the gradients that have arrived at it, and their statistics."""

import math
import weakref
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..core.gradients import add
from ..core.internals.tensors import has_values

Kind = Literal["tensor", "output", "parameter"]
_CHUNK = 1 << 16
_VIA_BASE = "a view changed in place: includes any other user of its base"


class Stats(NamedTuple):
    """``nan`` and ``inf`` count entries. The other figures are over the finite ones, or None if there are no values."""

    kind: Kind
    shape: tuple[int, ...]
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    norm: float | None = None
    nan: int = 0
    inf: int = 0
    note: str = ""
    arrived: bool = True


class Watched:
    """It keeps a copy of the gradient, and doesn't keep the tensor alive."""

    def __init__(self, name: str, kind: Kind, tensor: Tensor) -> None:
        self.name, self.kind = name, kind
        self.shape = () if tensor.is_nested or torch.nn.parameter.is_lazy(tensor) else tuple(tensor.shape)
        self.requires_grad = tensor.requires_grad
        self.leaf = weakref.ref(tensor) if tensor.is_leaf else lambda: None
        self.arrived = self.via_base = False
        self.grad: Tensor | None = None

    def add(self, grad: Tensor | None) -> None:
        """Gradients add up as they do in ``.grad``, and ``zero_grad`` starts a leaf's afresh. None is a batched one."""
        self.arrived, leaf = True, self.leaf()
        if grad is None or self.grad is None or not has_values(grad) or (leaf is not None and _is_cleared(leaf)):
            self.grad = None if grad is None else grad.clone()
        else:
            self.grad = add(self.grad, grad)

    @property
    def left_out(self) -> bool:
        """A model's frozen parts can't get a gradient. A tensor that the user named is shown all the same."""
        return not (self.requires_grad or self.arrived or self.kind == "tensor")

    def stats(self) -> Stats:
        if not self.arrived:
            note = "never arrived" if self.requires_grad else "never arrived: requires_grad is False"
            return Stats(self.kind, self.shape, note=note, arrived=False)
        return self.stats_of(self.grad)

    def stats_of(self, grad: Tensor | None) -> Stats:
        if grad is None or not has_values(grad):
            why = "batched, so it can't be read" if grad is None else "with a shape but no values"
            return Stats(self.kind, self.shape, note=f"arrived {why}")
        values, nan, inf = _entries(grad), 0, 0
        zeros = grad.numel() - values.numel()
        low, high, mean, norm = _summary(values, zeros)
        if not math.isfinite(high - low):
            nan, inf = int(values.isnan().sum()), int(values.isinf().sum())
            low, high, mean, norm = _summary(values[values.isfinite()], zeros)
        note = nonfinite_note(nan, inf) or "all zero" * (low == high == 0) or _VIA_BASE * self.via_base
        return Stats(self.kind, self.shape, low, high, mean, norm, nan, inf, note)


def nonfinite_note(nan: int, inf: int) -> str:
    return ", ".join(f"{count} {what}" for count, what in ((nan, "NaN"), (inf, "inf")) if count)


def is_continuous(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def all_finite(grad: Tensor) -> bool:
    values = _entries(grad)
    return math.isfinite(values.sum()) or bool(values.isfinite().all())  # The sum is quicker, but can overflow.


def _is_cleared(leaf: Tensor) -> bool:
    return leaf.grad is None or not _entries(leaf.grad).any()


def _entries(grad: Tensor) -> Tensor:
    """A gradient as one row of real numbers: magnitudes, if it is complex. A sparse one's zeros are left out."""
    if grad.is_nested:
        grad = grad.values()
    elif grad.layout != torch.strided:
        grad = grad.to_dense() if grad.is_mkldnn else grad.to_sparse().coalesce().values()
    return (grad.abs() if grad.is_complex() else grad).flatten()


def _summary(values: Tensor, zeros: int) -> tuple[float, float, float, float]:
    """The min, max, mean and norm of ``values`` and that many ``zeros``."""
    if not (count := values.numel() + zeros):
        return math.nan, math.nan, math.nan, math.nan
    values = torch.cat([values, values.new_zeros(1)]).cpu() if zeros else values.cpu()
    low, high = values.aminmax()
    total = squares = 0.0
    # In float32, the squares of a vanishing or exploding gradient are 0 or inf. A chunk in float64 fits the cache.
    for chunk in map(Tensor.double, values.split(_CHUNK)):
        total += chunk.sum().item()
        squares += chunk.dot(chunk).item()
    return low.item(), high.item(), total / count, math.sqrt(squares)
