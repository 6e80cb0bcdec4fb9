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
    """For each source, row i holds the gradient of loss i. Half precision is stored as float32."""

    def __init__(self) -> None:
        self.chunks: list[list[Tensor]] = []
        self.reached: set[int] = set()  # The sources that got a gradient.
        self.scale = _FIRST_SCALE

    def add(self, losses: Tensor, boundary: Boundary, float16: bool) -> None:
        grads, scale = boundary.grads, 1.0
        if losses.requires_grad:
            # Backward runs in the types that forward chose, as it would after the user's autocast block.
            with torch.autocast(losses.device.type, enabled=False):
                if float16 and losses.isfinite().all():
                    grads, scale = self._scaled(losses, boundary)
                else:
                    grads = _backward(losses, boundary, scale, retain=False)

        def unscaled(source: Tensor, grad: Tensor | None) -> Tensor:
            dtype = torch.promote_types(source.dtype, torch.float32)
            if grad is None:
                return source.new_zeros((), dtype=dtype).expand_as(source)
            return grad.to_dense().to(dtype) / scale

        self.chunks.append(list(map(unscaled, boundary.sources, grads)))
        self.reached |= {index for index, grad in enumerate(grads) if grad is not None}

    def _scaled(self, losses: Tensor, boundary: Boundary) -> tuple[list[Tensor | None], float]:
        """A GradScaler scales only later, so find a scale at which float16 neither overflows nor rounds to zero."""
        scale, best, overflowed = self.scale, None, False
        while _SCALES[0] <= scale <= _SCALES[1]:
            grads = _backward(losses, boundary, scale, retain=True)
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
        if not self.reached:
            raise SplitlabError(
                "fn's losses have no graph that leads back to its arguments, so the front would not learn. Remove any "
                "no_grad, detach() or argmax from fn: frozen_loss does the freezing. To get only the values, call "
                "frozen_loss under torch.no_grad()."
            )
        by_source = zip(*self.chunks, strict=True)
        self.chunks = []
        return [torch.cat(parts) if index in self.reached else None for index, parts in enumerate(by_source)]


def _backward(losses: Tensor, boundary: Boundary, scale: float, retain: bool) -> list[Tensor | None]:
    losses.backward(torch.ones_like(losses) * scale, retain_graph=retain)
    return boundary.take_grads()
