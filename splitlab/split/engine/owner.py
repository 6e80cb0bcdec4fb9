"""What Split, Relay and a placed module share: they look after the user's model until they are closed."""

import sys
import warnings
import weakref
from typing import Any, Self

import torch
from torch import Tensor

from ...core.errors import SplitlabError
from ...link.client import Worker
from ...link.traffic import Traffic
from .placement import Placement
from .scaling import Scaling

_open: "weakref.WeakSet[Owner]" = weakref.WeakSet()


class Owner:
    """Holds a placement, and brings the trained weights home however it ends."""

    _placement: Placement

    def _own(self, placement: Placement, scaler: torch.amp.GradScaler | None) -> None:
        self._scaling = Scaling(scaler, placement)
        if not isinstance(placement.snapshot_share, int | float) or not 0 <= placement.snapshot_share <= 1:
            raise ValueError(f"snapshot_share={placement.snapshot_share!r} must be a share of the time, from 0 to 1.")
        ours = set(map(id, placement.model.parameters()))
        # Rerunning a cell opens a second one on the same model, whose newest weights are still on a worker.
        for other in list(_open):
            if any(id(parameter) in ours for parameter in other._placement.model.parameters()):
                other.close()
                other._placement.ended = SplitlabError(
                    f"this {other._placement.kind} was closed when a {placement.kind} was opened on some of the same "
                    "parameters. The model holds its weights. To run both, give each a copy of the shared layers."
                )
        self._placement = placement
        self._workers = list({place: None for place in placement.places if isinstance(place, Worker)})
        self._traffic_before = sum((worker.traffic for worker in self._workers), Traffic())
        placement.model.zero_grad()
        _open.add(self)
        for worker in self._workers:
            worker.tenants.add(self)

    @property
    def steps(self) -> int:
        """How many updates the weights have had."""
        return self._placement.steps

    @property
    def traffic(self) -> Traffic:
        """The bytes to and from its workers since it was opened."""
        return sum((worker.traffic for worker in self._workers), Traffic()) - self._traffic_before

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clip by the norm of all its gradients together, as ``torch.nn.utils.clip_grad_norm_`` does, and return it."""
        with self._placement.guard():
            self.unscale_()
            return self._placement.clip_grad_norm_(float(max_norm), float(norm_type))

    def unscale_(self) -> None:
        """With a ``scaler``, unscale the gradients now, to look at them or to edit them before the update."""
        with self._placement.guard():
            self._scaling.unscale()

    def step_scheduler(self, *args: Any) -> None:
        """Step the schedulers by hand: with ``auto_schedule=False``, or to give ReduceLROnPlateau its metric."""
        if self._placement.scheduler is None:
            raise SplitlabError("there is no scheduler to step. Pass scheduler= when you open this.")
        with self._placement.guard():
            if not self._placement.handles:
                raise SplitlabError("the schedulers are made at the first step. Run one before stepping them.")
            self._placement.schedule(*args)

    def learning_rates(self) -> list[list[float]]:
        """For each stage, the rate of each parameter group. Empty before the first step."""
        with self._placement.guard():
            return [handle.optimizing.rates() if handle.optimizing else [] for handle in self._placement.handles]

    def sync(self) -> None:
        """Put the current weights, buffers and gradients into the user's model."""
        with self._placement.guard():
            self._placement.lend()

    def close(self) -> None:
        """Put the trained weights and buffers into the user's model, and free the stages. Workers stay up."""
        _open.discard(self)
        self._placement.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        # The garbage collector can run this in the middle of a send, which holds the lock.
        if "_workers" in vars(self) and not sys.is_finalizing() and all(w.connection.idle for w in self._workers):
            try:
                self.close()
            except SplitlabError as error:
                warnings.warn(f"a {self._placement.kind} was dropped without being closed, and {error}", stacklevel=1)
