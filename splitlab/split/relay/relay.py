"""Run forward on one device, and backward and the optimizer on another."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ...core.boundary import continue_backward, grad_sources
from ...core.errors import did_you_mean
from ...core.nest import tensors_in
from ...core.text import format_bytes
from ...link.client import Worker
from ..engine.handles import Handle
from ..engine.losses import Loss
from ..engine.optimizing import MakeOptimizer, MakeScheduler
from ..engine.stage import Call
from ..engine.trainer import Trainer, resolve_places
from .front import Front
from .pair import Pair, TwinHandle
from .parcels import size_of
from .side import Objective

WAYS = ("saved", "inputs")


@dataclass(frozen=True)
class Handover:
    """One pass: whether the twin's graph was "reused", "rebuilt" or "recomputed", and the bytes of tensors sent."""

    graph: str
    why: str
    sent: int
    seconds: float

    def __repr__(self) -> str:
        why = f" ({self.why})" if self.why else ""
        return f"<graph {self.graph}{why}: {format_bytes(self.sent)} sent, {self.seconds * 1e3:.0f} ms>"


class Relay(Trainer):
    """Train ``model`` with forward on the first of ``devices``, and backward and the update on the second.

    With ``send="saved"`` the second device gets the tensors that forward saved, and runs forward itself only for a
    graph that it hasn't seen. With ``send="inputs"`` it gets the batch and the random state, and always does.

    >>> import functools, splitlab as sl
    >>> model = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 1))
    >>> x, y, sgd = torch.randn(16, 4), torch.randn(16, 1), functools.partial(torch.optim.SGD, lr=0.1)
    >>> with sl.spawn() as worker, Relay(model, ["cpu", worker], nn.MSELoss(), sgd) as relay:
    ...     losses = [relay.step(x, y) for _ in range(20)]
    >>> bool(losses[-1] < losses[0]), relay.twin_forwards, relay.last.graph
    (True, 1, 'reused')
    """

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
        places = resolve_places(devices, 2, "one runs forward and one runs backward")
        self.send = send
        self.last: Handover | None = None
        """The latest pass."""
        self.twin_forwards = 0
        """How many times the second device has had to run forward."""
        self._mixed = len({(place.device if isinstance(place, Worker) else place).type for place in places}) > 1
        self._objective = Objective(model, loss)
        placement = Pair("Relay", model, places, optimizer, scheduler, snapshot_share=snapshot_share)
        super().__init__(placement, loss, auto_schedule, scaler)

    @property
    def send(self) -> str:
        """What the second device gets. It can be changed between steps."""
        return self._send

    @send.setter
    def send(self, way: str) -> None:
        if way not in WAYS:
            raise ValueError(f"send={way!r} is unknown.{did_you_mean(way, WAYS)} Use 'saved' or 'inputs'.")
        self._send = way

    def step(self, x: Any, y: Any = None) -> Tensor:
        """What ``loss(model(x), y)``, backward and an optimizer step would do. Returns the loss."""
        with self._placement.guard():
            loss = self.backward(x, y)
            super().update()
        return loss

    def update(self) -> None:
        """Step the optimizer and the scheduler, clear the gradients, and give the first device the new weights."""
        with self._placement.guard():
            if self._placement.has_grads:  # The weights may have been edited since backward.
                front, twin = self._placement.handles
                twin.order(("write", front.post(("edits",)).result()))
            super().update()

    def _backward(self, args: tuple[Any, ...], kwargs: dict[str, Any], y: Any, scale: float) -> Tensor:
        call, saved, start = (args, kwargs, y), self.send == "saved", time.perf_counter()
        front, twin = self._prepare()
        with self._placement.attempt():
            twin.remember(self._objective, call, self._placement.ledger)
            settings = "configure", saved, saved and self._mixed
            report = self._run(front, settings, ("forward", 0, call, {}), ("report", 0))
            if report["obstacle"]:
                graph, why = "recomputed", report["obstacle"]
            elif report["key"] not in twin.known:
                graph, why = "rebuilt", f"{report['change']} differs" if report["change"] else "it is new"
            else:
                graph, why = "reused", ""
            answer, sent = self._hand_over(front, twin, report, graph, scale)
            # The inputs, and any other tensor that needs a gradient, may come from a graph of the user's own.
            sources = grad_sources(call) + (front.stage.leaves if isinstance(front.stage, Front) else [])
            continue_backward(sources, answer["grads"][: len(sources)])
        twin.known = answer["known"]
        self.twin_forwards += graph != "reused"
        self.last = Handover(graph, why, sent, time.perf_counter() - start)
        return report["loss"]

    def _hand_over(
        self, front: Handle, twin: TwinHandle, report: dict[str, Any], graph: str, scale: float
    ) -> tuple[dict[str, Any], int]:
        """Have the twin run backward. Returns its answer, and the bytes of tensors that it was sent."""
        edits_before, edits_during = report["edits"]
        calls: list[Call] = [("write", edits_before)]
        origin = None
        if graph != "reused":
            origin = front.post(("origin",), computes=True).result()
            self._placement.equip(twin, self._objective)
            calls.append(("forward", 0, origin, twin.inputs))
        if graph == "recomputed":
            calls += [("check_replay",), ("backward", 0, scale, False)]
        else:
            calls += [("adopt", report["key"])] if graph == "rebuilt" else []
            calls += [("write", edits_during), ("fill", report["key"], *report["saved"]), ("backward", 0, scale, True)]
        pieces = report.pop("pieces", [])
        sent = sum(map(size_of, [*pieces, *tensors_in((report["edits"], origin))]))
        twin.stock(pieces)
        del pieces  # The first device needn't hold the activations through backward.
        answer = twin.post(*calls, computes=True, share_streams=True).result()
        if graph == "recomputed" and (edits_during or answer["buffers"]):
            twin.order(("write", edits_during))
            front.order(("write", answer["buffers"]))
        return answer, sent

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        front, _ = self._prepare()
        with self._placement.computing():
            return self._run(front, ("forward", None, (args, kwargs), {}))

    def _prepare(self) -> tuple[Handle, TwinHandle]:
        if self._objective.loss is not self.loss:
            self._objective = Objective(self.model, self.loss)
        self._placement.prepare([self.model, self.model])
        front, twin = self._placement.handles
        assert isinstance(twin, TwinHandle)
        return front, twin

    def _run(self, front: Handle, *calls: Any) -> Any:
        self._placement.seed(front, own_streams=False)
        self._placement.equip(front, self._objective)
        return front.post(*calls, computes=True, share_streams=True).result()

    def __repr__(self) -> str:
        first, second = self._placement.places
        return f"<Relay, forward on {first} and backward on {second}, at step {self.steps}>"
