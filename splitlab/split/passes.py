"""One batch on its way through a split model's stages and back."""

import functools
from typing import Any

from torch import Tensor

from ..core.boundary import grad_sources
from ..core.internals.anatomy import next_birth
from ..link.codecs import Lossy
from .engine.deferred import is_worth_deferring
from .engine.handles import Handle, Outcome, RemoteHandle
from .engine.losses import Grads, Loss
from .engine.pipeline import flow
from .engine.placement import Placement
from .engine.stage import Call
from .loss_site import LossSite
from .tracing.partition import Partition


class Pass:
    """``parts`` are the micro-batches, each a pair of positional and keyword inputs."""

    def __init__(self, placement: Placement, partition: Partition, parts: list[Any]) -> None:
        self.placement, self.partition = placement, partition
        self.modules = [partition.stages(*part) for part in parts]
        self.inputs = [Outcome.of(part) for part in parts]
        self.alone = len(parts) == 1
        self.deferring: set[Handle] = set()
        """The stages that leave some of their weights' gradients until the previous stage has all of its own."""
        placement.prepare(self.modules[0])

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is not None:
            self.partition.forget()

    def call(self, handle: Handle, part: int, value: Any, key: int | None) -> Call:
        module = self.modules[part][handle.index]
        if part == 0:
            self.placement.seed(handle, own_streams=not self.alone)
        if part == 0 or module is not handle.module:
            self.placement.equip(handle, module)
        if handle.index == 0:
            return "forward", key, *value
        if not self.alone and handle in self.placement.remotes and is_worth_deferring(grad_sources(value)):
            self.deferring.add(handle)
        return "forward", key, [self.squeeze(handle, value)], {}

    def post(self, handle: Handle, *calls: Call) -> Outcome:
        # With one micro-batch the stages take turns, so they can draw from one random stream as the unsplit model does.
        return handle.post(*calls, computes=True, share_streams=self.alone)

    def forward(self, handle: Handle, part: int, value: Any, key: int | None) -> Outcome:
        return self.post(handle, self.call(handle, part, value, key))

    def infer(self) -> Any:
        """The model's output, with no graph."""
        [outcome] = flow(self.placement.handles, self.inputs, functools.partial(self.forward, key=None))
        return outcome.result()

    def backward_call(self, handle: Handle, part: int, grads: Grads | None) -> Call:
        # The previous stage idles until the first gradient comes, and this one after the last has gone. Deferring
        # the weights of those two micro-batches shortens both waits, and holds on to little memory.
        later = handle in self.deferring and part in (0, len(self.inputs) - 1)
        return "backward", part, grads, False, "later" if later else "now"

    def squeeze(self, handle: Handle, value: Any) -> Any:
        return Lossy(value, self.placement.compress) if isinstance(handle, RemoteHandle) else value

    def backward(self, site: LossSite, function: Loss, y: Any, scale: float) -> tuple[Tensor, list[Grads]]:
        """The loss, and for each micro-batch the gradients of its inputs."""
        handles, final = self.placement.handles, len(self.inputs) - 1
        last, travels = handles[-1], site.may_travel(y)

        def forward(handle: Handle, part: int, value: Any) -> Outcome:
            nonlocal travels
            if handle is not last or not travels:
                return self.forward(handle, part, value, part)
            # The loss joins the last stage on its worker, so the outputs stay there and a step is one round trip.
            calls = [(*self.call(handle, part, value, part), False)]
            if part == final and (travels := site.send(function)):
                calls += [("loss", y, scale), self.backward_call(handle, 0, None)]
            return self.post(handle, *calls)

        def backward(handle: Handle, part: int, grads: Grads | None) -> Outcome:
            if grads is not None and handle is not last:
                grads = [grad if grad is None else self.squeeze(handle, grad) for grad in grads]
            outcome = self.post(handle, self.backward_call(handle, part, grads))
            if part == final and handle in self.deferring:
                unfinished.append(self.post(handle, ("weights",)))
            return outcome

        unfinished: list[Outcome] = []
        outputs_stay, since = travels, next_birth()
        outcomes = flow(handles, self.inputs, forward)
        later = [backward(last, part, None) for part in range(1, final + 1) if travels]
        outputs = [outcome.result() for outcome in outcomes]
        if travels and (loss := outcomes[-1].results()[1]) is not None:
            ends = flow(handles[-2::-1], [outcomes[-1], *later], backward)
        else:
            if outputs_stay:
                outputs = self.post(last, ("outputs",)).result()
            loss, grads = site.take_here(function, outputs, y, scale, since)
            ends = flow(handles[::-1], [Outcome.of(part) for part in grads], backward)
        found = [outcome.result() for outcome in ends]
        for outcome in unfinished:
            outcome.result()
        return loss, found
