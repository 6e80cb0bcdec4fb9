"""Each row's gradient, gathered chunk by chunk."""

import math

import torch
from torch import Tensor

from ..core.boundary import Boundary
from ..core.errors import SplitlabError

_FIRST_SCALE = 2.0**15  # The largest power of two in float16.
_STRIDE = 2.0**5
_SCALES = 2.0**-15, 2.0**45
_HEALTHY = 2.0**-4  # With its largest entry above this, a gradient has ten powers of two of full precision below it.


class RowGradients:
    """For each of ``sources``, row i holds the gradient of loss i. Half precision is stored as float32."""

    def __init__(self, sources: list[Tensor]) -> None:
        self.sources = sources
        self.grads: list[Tensor | None] = [None] * len(sources)
        self.scale = _FIRST_SCALE

    def add(self, losses: Tensor, boundary: Boundary, rows: Tensor, float16: bool) -> None:
        if not losses.requires_grad:
            return
        # Backward runs in the types that forward chose, as it would after the user's autocast block.
        with torch.autocast(losses.device.type, enabled=False):
            scaled = float16 and bool(losses.isfinite().all())
            grads, scale = self._scaled(losses, boundary) if scaled else (_backward(losses, boundary, 1, False), 1)
        for index, (source, grad) in enumerate(zip(self.sources, grads, strict=True)):
            if grad is not None:
                if (whole := self.grads[index]) is None:
                    dtype = torch.promote_types(source.dtype, torch.float32)
                    whole = self.grads[index] = torch.zeros_like(source, dtype=dtype)
                whole[rows] = grad.to_dense().to(whole.dtype) / scale

    def _scaled(self, losses: Tensor, boundary: Boundary) -> tuple[list[Tensor | None], float]:
        """A GradScaler scales only later, so find a scale at which float16 neither overflows nor rounds to zero."""
        scale, best, overflowed = self.scale, None, False
        while _SCALES[0] <= scale <= _SCALES[1]:
            grads = _backward(losses, boundary, scale, True)
            sizes = [float(grad.abs().max()) for grad in grads if grad is not None and grad.numel()]
            if all(map(math.isfinite, sizes)):
                best, self.scale = (grads, scale), scale
                if overflowed or min(sizes, default=_HEALTHY) >= _HEALTHY:
                    break
                scale *= _STRIDE
            elif best:
                break
            else:
                scale, overflowed = scale / _STRIDE, True
        return best or (grads, 1)  # A gradient that is never finite goes on as it is, and a GradScaler skips the step.

    def result(self) -> list[Tensor | None]:
        if len(self.sources[0]) and all(grad is None for grad in self.grads):
            raise SplitlabError(
                "fn's losses have no graph that leads back to its arguments, so the front would not learn. Remove any "
                "no_grad, detach() or argmax from fn: frozen_loss does the freezing. To get only the values, call "
                "frozen_loss under torch.no_grad()."
            )
        return self.grads


def _backward(losses: Tensor, boundary: Boundary, scale: float, retain: bool) -> list[Tensor | None]:
    losses.backward(torch.ones_like(losses) * scale, retain_graph=retain)
    return boundary.take_grads()
