"""The training loop's methods, which Split and Relay share."""

import sys
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from ...core.devices import resolve_device
from ...core.errors import SplitlabError
from ...link.client import Worker
from ...link.traffic import Traffic
from .losses import Loss
from .optimizing import check_factories
from .placement import Placement
from .scaling import Scaling
from .staging import Place
from .timeline import Timeline

_open: "weakref.WeakSet[Owner]" = weakref.WeakSet()


def as_call(x: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tuple holds positional inputs and a mapping keyword inputs. Anything else is the one input."""
    if isinstance(x, Mapping):
        return (), dict(x)
    return (x if type(x) is tuple else (x,)), {}


def resolve_places(devices: Sequence[Any], count: int, why: str) -> list[Place]:
    if not isinstance(devices, list | tuple) or len(devices) != count:
        raise ValueError(f"devices={devices!r}, but {why}. Give a list of {count}, each a torch device or a worker.")
    for worker in devices:
        if isinstance(worker, Worker):
            worker.connection.check()
    return [device if isinstance(device, Worker) else resolve_device(device) for device in devices]


def _catch_up(model: nn.Module, *_: Any) -> None:
    """Saving the model would store a worker's layers as they once were, and loading it would miss them."""
    for owner in list(_open):
        placement = owner._placement
        if placement.model is model and placement.ledger.outdated and placement.remotes and not placement.ended:
            owner.sync()


class Owner:
    """Holds a placement, and brings the trained weights home however it ends."""

    _placement: Placement

    def _own(self, placement: Placement) -> None:
        if not isinstance(placement.snapshot_share, int | float) or not 0 <= placement.snapshot_share <= 1:
            raise ValueError(f"snapshot_share={placement.snapshot_share!r} must be a share of the time, from 0 to 1.")
        ours = set(map(id, placement.model.parameters()))
        # Rerunning a cell opens a second one on the same model, whose newest weights are still on a worker.
        for other in list(_open):
            if any(id(parameter) in ours for parameter in other._placement.model.parameters()):
                other.close()
        self._placement = placement
        self._workers = list({place: None for place in placement.places if isinstance(place, Worker)})
        self._traffic_before = sum((worker.traffic for worker in self._workers), Traffic())
        model = placement.model
        self._hooks = model.register_state_dict_pre_hook(_catch_up), model.register_load_state_dict_pre_hook(_catch_up)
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
            return self._placement.clip_grad_norm_(float(max_norm), float(norm_type))

    def step_scheduler(self, *args: Any) -> None:
        """Step the schedulers by hand: with ``auto_schedule=False``, or to give ReduceLROnPlateau its metric."""
        if self._placement.scheduler is None:
            raise SplitlabError("there is no scheduler to step. Pass scheduler= when you open this.")
        with self._placement.guard():
            if not self._placement.handles:
                raise SplitlabError("the schedulers are made at the first step. Run one before stepping them.")
            self._placement.ask("schedule", *args)

    def learning_rates(self) -> list[list[float]]:
        """For each stage, the rate of each parameter group. Empty before the first step."""
        with self._placement.guard():
            return self._placement.ask("learning_rates")

    def sync(self) -> None:
        """Put the current weights, buffers and gradients into the user's model."""
        with self._placement.guard():
            self._placement.sync(grads=True)

    def close(self) -> None:
        """Put the trained weights and buffers into the user's model, and free the stages. Workers stay up."""
        _open.discard(self)
        for hook in self._hooks:
            hook.remove()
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


class Trainer(Owner):
    def __init__(
        self, placement: Placement, loss: Loss, auto_schedule: bool, scaler: torch.amp.GradScaler | None = None
    ) -> None:
        if not callable(loss):
            raise TypeError(f"loss is a {type(loss).__name__}. Pass a function of the model's output and y.")
        check_factories(placement.optimizer, placement.scheduler)
        if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
            raise TypeError(f"scaler is a {type(scaler).__name__}. Pass a torch.amp.GradScaler.")
        self._scaling = Scaling(scaler, placement) if scaler is not None and scaler.is_enabled() else None
        self.model: nn.Module = placement.model
        self.loss, self.auto_schedule = loss, auto_schedule
        self._own(placement)

    def step(self, x: Any, y: Any = None) -> Tensor:
        """What ``loss(model(x), y)``, backward and an optimizer step would do. Returns the loss."""
        with self._placement.guard():
            loss = self.backward(x, y)
            self.update()
        return loss

    def backward(self, x: Any, y: Any = None, scale: float = 1.0) -> Tensor:
        """Add the gradient of ``scale * loss(model(x), y)`` to those so far, and return the unscaled loss.

        If it raises or is interrupted, gradients and buffers are as they were before the call.
        """
        with self._placement.guard(), torch.enable_grad():
            return self._backward(*as_call(x), y, float(scale) * (self._scaling.factor() if self._scaling else 1))

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        with self._placement.guard():
            if self._scaling:
                self._scaling.unscale()
            return super().clip_grad_norm_(max_norm, norm_type)

    def update(self) -> None:
        """Step each optimizer and scheduler, and clear the gradients."""
        with self._placement.guard():
            if not self._placement.has_grads:
                raise SplitlabError(
                    "there are no gradients to apply. Call backward(x, y) first, or step(x, y) for both."
                )
            self._placement.check_grads()
            if self._scaling:
                self._scaling.before_update()
            self._placement.update(self.auto_schedule)

    def zero_grad(self) -> None:
        """Throw away the gradients so far, to skip an update."""
        with self._placement.guard():
            self._placement.zero_grad()

    def __call__(self, x: Any) -> Any:
        """``model(x)``, with no graph."""
        with self._placement.guard(), torch.no_grad():
            return self._forward(*as_call(x))

    def train(self, mode: bool = True) -> Self:
        self.model.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    @property
    def timeline(self) -> Timeline:
        """When each stage worked during the latest backward pass and its update."""
        if not self._placement.ended:
            with self._placement.guard():
                self._placement.confirm()
        return self._placement.timeline

    def state_dict(self) -> dict[str, Any]:
        """A copy of the weights, buffers, optimizers, schedulers and step count, fit for ``weights_only=True``."""
        return self._placement.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from a :meth:`state_dict`, which may come from other devices."""
        self._placement.load_state_dict(state)

    def _backward(self, args: tuple[Any, ...], kwargs: dict[str, Any], y: Any, scale: float) -> Tensor:
        raise NotImplementedError

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError
