"""What backward has measured since the last update, and when that is thrown away.

When somebody else calls backward, the tasks' gradients live as long as ``.grad`` does: they add up from pass to pass,
an optimizer's step uses them, and clearing ``.grad`` without a step discards them.
"""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..core.autocast import without_autocast
from ..core.text import listing
from .tasks import Name
from .window import Measurement, Window

_HUGE = 1e150  # Its square is still finite.
_PATIENCE = 30  # Batches in a row with no step. A GradScaler finds its scale in fewer.


class Pending:
    """``window`` holds the backward passes since the last update, if any. ``skipped`` counts the updates left out."""

    def __init__(self) -> None:
        self.window: Window | None = None
        self.skipped = self._batches_without_a_step = 0

    @property
    def awaits_step(self) -> bool:
        return self.window is not None and self.window.awaits_step

    def start(self, shared: list[Tensor], factors: Mapping[Name, float], scale: float, keep: bool) -> Measurement:
        """An empty measurement for the pass that is about to run."""
        if self.awaits_step and not any(p.grad is not None and p.grad.any() for p in shared):
            self.discard()
        return Measurement(factors, shared, keep or self.window is not None, scale)

    def add(self, found: Measurement) -> Window:
        self.window = self.window or Window()
        with torch.no_grad(), without_autocast():
            self.window.add(found)
        return self.window

    def take(self, tasks: list[Name], group: Any) -> tuple[dict[Name, float], dict[Name, float]]:
        """The loss and the gradient norm of each task that had labels. Nothing, if one of them isn't finite."""
        window, self.window, self._batches_without_a_step = self.window, None, 0
        assert window is not None
        with torch.no_grad(), without_autocast():
            losses, norms = window.close(tasks, group)
        broken = [name for name, loss in losses.items() if not (abs(loss) < _HUGE and norms[name] < _HUGE)]
        self.skipped += bool(broken)
        # A GradScaler lets gradients overflow on purpose, now and then.
        if broken and not (window.scaled and all(map(math.isfinite, losses.values()))):
            warnings.warn(
                f"the loss or gradient of task {listing(map(repr, broken))} isn't finite, so GradNorm's weights "
                "stay as they are. For a task with no labels in this batch, pass None.",
                RuntimeWarning,
                stacklevel=3,
            )
        return ({}, {}) if broken else (losses, norms)

    def discard(self) -> None:
        self.skipped += bool(self.window and self.window.losses)
        self.window = None
        self._batches_without_a_step += 1
        if self._batches_without_a_step == _PATIENCE:
            warnings.warn(
                f"no optimizer that holds `shared` has stepped for {_PATIENCE} batches, so GradNorm's weights haven't "
                "moved. If you update the parameters in another way, call gradnorm.step() there.",
                RuntimeWarning,
                stacklevel=2,
            )
