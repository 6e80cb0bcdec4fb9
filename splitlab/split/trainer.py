"""The methods of a training loop, which Split and Relay share. Each of the two has its own way to run a pass."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..core import gradients
from ..core.devices import device_of
from ..core.errors import SplitlabError
from ..core.internals.modules import buffer_table
from ..core.internals.scalers import was_unscaled
from ..core.internals.storages import copy_on_write, storage_of
from ..core.interrupts import Interrupts
from ..core.nest import as_call
from ..core.steps import parameters_of
from ..remote.crossing import CPU, device_behind, place_of
from ..remote.transfer import can_travel
from .driver import Driver
from .losses import Loss
from .outputs import bring_back
from .timeline import Step, Timeline


def check_loss(loss: object) -> None:
    if not callable(loss):
        what = "None" if loss is None else f"a {type(loss).__name__}"
        raise TypeError(f"loss is {what}. Pass a function of the model's output and y.")


class Trainer(Driver):
    """``step`` is ``backward`` and then ``update``. ``backward`` runs the subclass's ``_forward_and_backward``."""

    model: nn.Module
    loss: Loss | None
    _step: Step | None = None

    def step(self, x: Any, y: Any = None) -> Tensor:
        """What ``loss(model(x), y)``, backward and an optimizer step would do. Returns the loss."""
        with self._placement.in_use():
            if not self._takes_a_closure():
                loss = self.backward(x, y)
                self.update()
                return loss
            losses = []

            def closure() -> Tensor:
                self._clear_gradients()
                losses.append(self._add_gradients(x, y, 1.0, interruptible=False))
                return losses[-1]

            self._update(closure)
            return losses[0]

    def backward(self, x: Any, y: Any = None, scale: float = 1.0) -> Tensor:
        """Add the gradient of ``scale * loss(model(x), y)`` to those so far, and return the unscaled loss.

        If it raises or is interrupted, gradients and buffers are as they were before the call.
        """
        with self._placement.in_use():
            optimizer = self._get_optimizer()
            if self._scaler:
                if was_unscaled(self._scaler, optimizer):
                    raise SplitlabError(
                        "the gradients have been unscaled. Call update() or zero_grad() before backward."
                    )
                scale *= float(self._scaler.scale(torch.ones(())))
            return self._add_gradients(x, y, float(scale), interruptible=True)

    def update(self) -> None:
        """Step the optimizer and the scheduler, and clear the gradients."""
        placement = self._placement
        with placement.in_use():
            if self._takes_a_closure():
                name = type(self._optimizer).__name__
                raise SplitlabError(f"{name} runs the model several times in one update. Call step(x, y).")
            if not self._has_gradients():
                raise SplitlabError(
                    "there are no gradients to apply. Call backward(x, y) first, or step(x, y) for both."
                )
            placement.step = self._step
            try:
                self._update()
            finally:
                placement.step = None
                if self._step:
                    self._step.end_spans()
            if self._scaler:
                self._scaler.update()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The model's output, with no graph. Call it as you would the model, or with one ``x`` as for :meth:`step`."""
        if len(args) == 1 and not kwargs:
            args, kwargs = as_call(*args)
        with self._placement.in_use(), torch.no_grad(), Interrupts(allowed=True):
            return bring_back(self.model(*args, **kwargs), (), device_of((args, kwargs)))

    def train(self, mode: bool = True) -> Self:
        self.model.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    @property
    def timeline(self) -> Timeline:
        """When each stage worked during the latest ``backward`` and its update."""
        return self._step.timeline() if self._step else Timeline([])

    def close(self) -> None:
        super().close()
        if self._step:
            self._step.timeline()  # While its workers can still be asked.

    def state_dict(self) -> dict[str, Any]:
        """A copy of the weights, buffers, optimizer, scheduler and step count, fit for ``weights_only=True``."""
        return self._capture_state()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from a :meth:`state_dict`, which may come from other devices and cuts."""
        self._load_state(state)

    def _forward_and_backward(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], y: Any, scale: float, step: Step
    ) -> Tensor:
        """Forward, the loss and backward. Returns the loss, as a plain tensor with no graph."""
        raise NotImplementedError

    def _takes_a_closure(self) -> bool:
        kind: Any = type(self._get_optimizer())
        return _needs_a_closure(kind)

    def _add_gradients(self, x: Any, y: Any, scale: float, interruptible: bool) -> Tensor:
        placement = self._placement
        parameters = self._all_parameters()
        if not set(map(id, parameters)) <= set(map(id, (*self._trained, *parameters_of(self._get_optimizer())))):
            raise SplitlabError(
                f"some of the model's parameters were replaced after this {placement.kind} made its optimizer, "
                "which doesn't have the new ones. Open a new one."
            )
        with torch.enable_grad():
            placement.before_pass(placement.root)
            with (
                self._all_or_nothing(parameters, step := Step(placement.devices)),
                Interrupts(allowed=interruptible),
            ):
                loss = self._forward_and_backward(*as_call(x), y, scale, step)
                placement.confirm()
        return loss

    @contextlib.contextmanager
    def _all_or_nothing(self, parameters: list[Tensor], step: Step) -> Iterator[None]:
        """Set the earlier gradients and the buffers aside. Add the former after a pass, or put both back."""
        placement = self._placement
        tables = [(table, dict(table)) for module in self.model.modules() if (table := buffer_table(module))]
        buffers = [(buffer, _backup(buffer)) for _, table in tables for buffer in table.values() if buffer is not None]
        earlier = [parameter.grad for parameter in parameters]
        for parameter, grad in zip(parameters, earlier, strict=True):
            if grad is not None:
                parameter.grad = None
        restored = placement.snapshots.restored
        self._step = placement.step = step
        try:
            yield
        except BaseException:
            for worker in placement.workers:
                worker.abandon_pass()
            if placement.snapshots.restored != restored:  # Everything is at an earlier step now.
                self._clear_gradients()
                raise
            for parameter, grad in zip(parameters, earlier, strict=True):
                parameter.grad = grad if grad is None else grad.to(parameter.device)
            placement.bindings.undo_latest_pass()
            for table, contents in tables:
                table.update(contents)
            for buffer, backup in buffers:
                _put_back(buffer, backup)
            raise
        finally:
            placement.step = None
            step.end_spans()
        with torch.no_grad():
            for parameter, grad in zip(parameters, earlier, strict=True):
                if grad is not None:
                    parameter.grad = gradients.add(grad.to(parameter.device), parameter.grad, in_place=True)


@functools.cache
def _needs_a_closure(kind: Any) -> bool:
    closure = inspect.signature(kind.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _backup(buffer: Tensor) -> Tensor:
    """A large buffer is most often a constant, so it is copied only if the pass writes to it."""
    buffer = buffer.detach()
    is_large = can_travel(buffer) and buffer.nbytes > 1 << 20 and storage_of(buffer).resizable()
    return copy_on_write(buffer) if is_large and device_behind(place_of(buffer)) == CPU else buffer.clone()


def _put_back(buffer: Tensor, backup: Tensor) -> None:
    if can_travel(buffer) and buffer.shape == backup.shape and 0 not in buffer.stride():
        buffer.data.copy_(backup)
    else:
        buffer.data = backup.to(buffer.device)
