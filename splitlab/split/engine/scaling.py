"""A ``GradScaler`` for gradients that are spread over stages: an overflow on one skips the update on all."""

import math

import torch

from ...core.errors import SplitlabError
from .placement import Placement


class Scaling:
    """With no scaler, or a disabled one, it does nothing."""

    def __init__(self, scaler: torch.amp.GradScaler | None, placement: Placement) -> None:
        if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
            raise TypeError(f"scaler is a {type(scaler).__name__}. Pass a torch.amp.GradScaler.")
        self.scaler = scaler if scaler and scaler.is_enabled() else None
        self.placement = placement
        self._scale = 1.0
        self._finite: bool | None = None
        """Whether the gradients are, or None while they are still scaled."""

    def factor(self) -> float:
        """Before a backward pass: what its loss is multiplied by."""
        if self.scaler:
            if self._finite is not None and self.placement.has_grads:
                raise SplitlabError("the gradients have been unscaled. Call update() or zero_grad() before backward.")
            self._finite, self._scale = None, float(self.scaler.scale(torch.ones(())))
        return self._scale

    def unscale(self) -> None:
        if self.scaler and self._finite is None and self.placement.has_grads:
            self.placement.take_back()
            self.placement.ledger.sum_tied_grads()
            self._finite = all(self.placement.ask("unscale", self._scale))

    def before_update(self) -> None:
        """Drop gradients that have overflowed, and let the scaler know, through a weight that stands for them all."""
        if self.scaler and self.placement.has_grads:
            self.unscale()
            if not self._finite:
                self.placement.zero_grad()
            weight = torch.zeros((), requires_grad=True)
            weight.grad = torch.tensor(0.0 if self._finite else math.inf)
            self._stand_in = torch.optim.SGD([weight], lr=0)  # Kept, since the scaler knows it by its id.
            self.scaler.step(self._stand_in)
            self._finite = None

    def after_update(self) -> None:
        if self.scaler:
            self.scaler.update()
