"""A ``GradScaler`` for gradients that are spread over stages: an overflow on one skips the update on all."""

import math

import torch

from ...core.errors import SplitlabError
from .placement import Placement


class Scaling:
    def __init__(self, scaler: torch.amp.GradScaler, placement: Placement) -> None:
        self.scaler, self.placement = scaler, placement
        self.finite: bool | None = None
        """Whether the gradients are, or None while they are still scaled."""

    def factor(self) -> float:
        """What the next backward pass multiplies its loss by."""
        if not self.placement.has_grads:
            self.finite = None
        if self.finite is not None:
            raise SplitlabError("clip_grad_norm_ has unscaled the gradients, so call update() before another backward.")
        return float(self.scaler.scale(torch.ones(())))

    def unscale(self) -> None:
        if self.finite is None and self.placement.has_grads:
            with self.placement.changing_grads():
                self.placement.ledger.sum_tied_grads()
                self.finite = all(self.placement.ask("unscale", self.scaler.get_scale()))

    def before_update(self) -> None:
        """Drop gradients that have overflowed, and let the scaler know, through a weight that stands for them all."""
        self.unscale()
        if not self.finite:
            self.placement.zero_grad()
        weight = torch.zeros((), requires_grad=True)
        weight.grad = torch.tensor(0.0 if self.finite else math.inf)
        self.scaler.step(torch.optim.SGD([weight], lr=0))
        self.scaler.update()
