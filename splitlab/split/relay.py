"""Run forward on one device, and backward and the optimizer on another.

This is the recipe of lesson 5. Backward needs three things, and an operator runs where its operands are:

1. the weights, which *live* on the second device. The first computes with copies;
2. the tensors that forward saved, which saved-tensor hooks catch and which are then sent;
3. the gradient of the loss, which is made on the second device, so that backward starts there.
"""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..core.autocast import without_autocast
from ..core.errors import did_you_mean
from ..core.internals.nodes import next_sequence_nr
from ..core.interrupts import interrupt_safe
from ..core.text import format_bytes
from ..remote.crossing import copy_to
from ..remote.current_stage import in_stage
from ..remote.transfer import fetch
from ..remote.worker import Worker, spawn
from .driver import MakeOptimizer, MakeScheduler, check_training
from .losses import Loss, evaluate
from .placement import Placement, resolve_devices
from .repeating import RepeatOperators
from .routing import Route, run_routed
from .saved import SavedTensors, WeightCopies, fetch_gradients_that_leave_the_pass
from .timeline import Step
from .trainer import Trainer, check_loss

WAYS = ("saved", "inputs")


@dataclass(frozen=True)
class Handover:
    """One pass: the bytes of tensors that the second device was sent, and the time without the update."""

    sent: int
    seconds: float

    @property
    def graph(self) -> str:
        """Every pass builds its own. Users' copies of lesson 5 print this."""
        return "rebuilt"

    def __repr__(self) -> str:
        return f"<{format_bytes(self.sent)} sent, {self.seconds * 1e3:.0f} ms>"


class Relay(Trainer):
    """Train ``model`` with forward on the first of ``devices``, and backward and the update on the second.

    With ``send="saved"`` the second device gets the tensors that forward saved. With ``send="inputs"`` it gets the
    batch, and computes them for itself.

    >>> import functools, splitlab as sl
    >>> model = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 1))
    >>> x, y, sgd = torch.randn(16, 4), torch.randn(16, 1), functools.partial(torch.optim.SGD, lr=0.1)
    >>> with sl.spawn() as worker, Relay(model, ["cpu", worker], nn.MSELoss(), sgd) as relay:
    ...     losses = [relay.step(x, y) for _ in range(20)]
    >>> bool(losses[-1] < losses[0]), relay.last.sent
    (True, 576)
    """

    loss: Loss
    last: Handover | None = None
    """The latest pass."""

    def __init__(
        self,
        model: nn.Module,
        devices: Sequence[Any],
        loss: Loss,
        optimizer: MakeOptimizer,
        scheduler: MakeScheduler | None = None,
        *,
        send: Literal["saved", "inputs"] = "saved",
        scaler: torch.amp.GradScaler | None = None,
        auto_schedule: bool = True,
        snapshot_share: float = 0.03,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"Relay takes an nn.Module, not a {type(model).__name__}.")
        resolved = resolve_devices(devices, 2, "one runs forward and one runs backward")
        check_loss(loss)
        check_training(optimizer, scheduler, scaler)
        self.model, self.loss, self.send = model, loss, send
        # Autograd requires a gradient to be on its tensor's device, so backward can't really change device. But a
        # worker's tensors all say "cpu", wherever they are. So a GPU gets a worker of its own.
        gpus = {device for device in resolved if not isinstance(device, Worker) and device.type != "cpu"}
        self._own_workers = {device: spawn(device) for device in gpus if resolved[0] != resolved[1]}
        resolved = [self._own_workers.get(device, device) for device in resolved]  # type: ignore[arg-type]
        placement = Placement("Relay", model, [], resolved, has_optimizer=True, snapshot_share=snapshot_share)
        placement.weights_stay_on = placement.places[1]
        self._weights = WeightCopies(placement)
        self._open(placement, optimizer, scheduler, scaler, auto_schedule)

    def _forward_and_backward(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], y: Any, scale: float, step: Step
    ) -> Tensor:
        first, second = self._placement.places
        start, first_sequence_nr = time.perf_counter(), next_sequence_nr()
        step.updated_stages = [1]  # For the timeline.
        saved = SavedTensors(second, repeated=self.send == "inputs")

        # 1. The weights are on the second device, and forward gets copies.
        route = Route(self._placement, is_whole_model=False)
        self._weights.copy_for_forward(route, saved)

        # 2. Hooks catch what forward saves, and that is sent. With send="inputs" the second device repeats each
        # operator, so it has computed most of the saved tensors for itself.
        repeat = RepeatOperators(first, saved.copies) if self.send == "inputs" else contextlib.nullcontext()
        with saved.catching(), interrupt_safe(repeat):
            loss = run_routed(route, 0, lambda: evaluate(self.loss, self.model(*args, **kwargs), y))
            saved.crossed = route.update_copies()
        step.end_spans()
        saved.send()

        # 3. Backward starts from a gradient on the second device, so each of its operators runs there.
        gradient = copy_to(torch.ones(loss.shape, dtype=loss.dtype, device="cpu") * scale, second)
        fetch_gradients_that_leave_the_pass(loss, first_sequence_nr)
        step.start_span(1, "backward")
        with without_autocast(), interrupt_safe(in_stage(second)):
            loss.backward(gradient)

        self._placement.confirm()  # So that the time includes backward.
        self.last = Handover(saved.copies.bytes, time.perf_counter() - start)
        return fetch(loss)

    @property
    def send(self) -> str:
        """What the second device gets. It can be changed between steps."""
        return self._send

    @send.setter
    def send(self, way: str) -> None:
        if way not in WAYS:
            raise ValueError(f"send={way!r} is unknown.{did_you_mean(way, WAYS)} Use 'saved' or 'inputs'.")
        self._send = way

    def learning_rates(self) -> list[list[float]]:
        """An empty list for the first device, and the rate of each parameter group for the second."""
        return [[], *rates[1:]] if (rates := super().learning_rates()) else []

    def close(self) -> None:
        self._weights.forget()
        super().close()
        for worker in self._own_workers.values():
            worker.close()

    def __repr__(self) -> str:
        first, second = self._placement.devices
        return f"<Relay, forward on {first} and backward on {second}, at step {self.steps}>"
