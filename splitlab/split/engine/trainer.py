"""The training loop's methods, which Split and Relay share."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from ...core.devices import device_of, resolve_device
from ...core.errors import SplitlabError
from ...core.nest import map_tensors
from ...link.client import Worker
from .losses import Loss
from .optimizing import check_factories
from .owner import Owner
from .placement import Placement
from .staging import Place
from .timeline import Timeline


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


class Trainer(Owner):
    def __init__(
        self, placement: Placement, loss: Loss, auto_schedule: bool, scaler: torch.amp.GradScaler | None
    ) -> None:
        if not callable(loss):
            raise TypeError(f"loss is a {type(loss).__name__}. Pass a function of the model's output and y.")
        check_factories(placement.optimizer, placement.scheduler)
        self.model: nn.Module = placement.model
        self.loss, self.auto_schedule = loss, auto_schedule
        self._own(placement, scaler)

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
            return self._backward(*as_call(x), y, float(scale) * self._scaling.factor())

    def update(self) -> None:
        """Step each optimizer and scheduler, and clear the gradients."""
        with self._placement.guard():
            self._placement.take_back()
            if not self._placement.has_grads:
                raise SplitlabError(
                    "there are no gradients to apply. Call backward(x, y) first, or step(x, y) for both."
                )
            self._scaling.before_update()
            self._placement.update(self.auto_schedule)
            self._scaling.after_update()

    def zero_grad(self) -> None:
        """Throw away the gradients so far, to skip an update."""
        with self._placement.guard():
            self._placement.zero_grad()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The model's output, with no graph. Call it as you would the model, or with one ``x`` as for :meth:`step`."""
        if len(args) == 1 and not kwargs:
            args, kwargs = as_call(*args)
        home = device_of((args, kwargs))
        with self._placement.guard(), torch.no_grad():
            return map_tensors(lambda tensor: tensor.to(home), self._forward(args, kwargs))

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
