"""A stage on a worker: it gets its code by message, and follows the client's random streams and modes."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...core.errors import SplitlabError
from ...core.nest import map_tensors
from ...core.streams import SEEDERS, Streams, differing, read_streams, write_streams
from ...link.codecs import Lossy
from ...link.pickling import is_library_function, unpack
from .attributes import AttributeWatch, Change, HookWatch, baseline, fingerprint
from .losses import Grads, JoinedLoss, evaluate
from .modes import under_modes
from .stage import Call, Stage, Weighing
from .variables import VariableWatch


class HostedStage(Stage):
    def __init__(self, device: torch.device, codecs: tuple[str | None, str | None]) -> None:
        super().__init__(device)
        self.input_codec, self.output_codec = codecs
        self.streams: Streams = {}
        self.changes: list[Change] = []
        self.from_loss: dict[int, Grads] = {}
        self.hook_handles: list[Any] = []

    def serve(self, calls: list[Call], modes: dict[str, torch.dtype], streams: Streams | None) -> tuple[Any, ...]:
        """Run ``calls``. Given the client's ``streams`` that have moved, draw from them and hand them back."""
        if streams is not None:
            self.streams |= streams
            write_streams(differing(self.streams, read_streams()))
        self.changes = []
        with under_modes(modes):
            results, times = self.run(calls)
        drawn = {} if streams is None else differing(read_streams(), self.streams)
        self.streams |= drawn
        return results, times, drawn, self.changes

    def clock(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    def seed(self, seed: int, streams: list[str]) -> None:
        for name in streams:
            SEEDERS[name](seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed_all(seed)

    def load(self, code: bytes, outside: list[str | Tensor], trainable: dict[str, bool]) -> None:
        """Take new code. ``outside`` names each tensor that is held here, and gives the others."""
        for name, flag in trainable.items():
            self.parameters[name].requires_grad_(flag)
        tensors = [self.tensor(part) if isinstance(part, str) else self._arrive(part) for part in outside]
        self.strangers = [t for t, part in zip(tensors, outside, strict=True) if not isinstance(part, str)]
        self.module, gradient_hooks = unpack(code, tensors)
        while self.hook_handles:
            self.hook_handles.pop().remove()
        for parameter, (before, after) in gradient_hooks:
            self.hook_handles += map(parameter.register_hook, before)
            self.hook_handles += map(parameter.register_post_accumulate_grad_hook, after)
        self.attributes = AttributeWatch(
            self.module, {*map(id, self.parameters.values()), *map(id, self.buffers.values())}
        )
        self.hooks = HookWatch(self.module)
        self.variables: VariableWatch | None = None

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        """Around the user's code: what it changes goes back with the reply, or is refused."""
        if self.variables is None:
            followed = {*self.attributes.held, *(id(value) for _, _, value, _ in self.attributes.mutable)}
            self.variables = VariableWatch(self.module, followed)
        with self.variables.unchanged():
            yield
            self.hooks.check()
        self.changes += self.attributes.changes()

    def _arrive(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self.device).requires_grad_(tensor.requires_grad)

    def forward(self, key: int | None, args: Any, kwargs: dict[str, Any], send: bool = True) -> Any:
        with self._watched():
            output = super().forward(key, args, kwargs)
        return Lossy(output, self.output_codec) if send else None

    def backward(self, key: int, grads: Grads | None, retain_graph: bool = False, weights: Weighing = "now") -> Any:
        """With None for ``grads``, start from those that :meth:`loss` left, if it did."""
        if grads is None and (grads := self.from_loss.pop(key, None)) is None:
            return None
        with self._watched():
            found = super().backward(key, grads, retain_graph, weights)
        self._check_strangers()
        return [grad if grad is None else Lossy(grad, self.input_codec) for grad in found]

    def weights(self) -> None:
        with self._watched():
            super().weights()
        self._check_strangers()

    def _check_strangers(self) -> None:
        for tensor in self.strangers:
            if tensor.grad is not None:
                raise SplitlabError(
                    f"a layer on the worker uses a tensor of shape {tuple(tensor.shape)} that needs a gradient, and is "
                    "neither a parameter of the model nor an input, so its gradient would be lost. Pass it through "
                    "forward, or register it as a parameter."
                )

    def load_loss(self, code: bytes, outside: list[Tensor]) -> None:
        self.function = unpack(code, [self._arrive(tensor) for tensor in outside])
        self.function_was = None if is_library_function(self.function) else baseline(self.function, into_modules=True)

    def loss(self, target: Any, scale: float) -> Tensor | None:
        """The loss of all micro-batches. None if the function changes Python state, and so has to run at home."""
        outputs, streams = self.outputs(), read_streams() if self.function_was else {}
        joined = JoinedLoss(self.function, outputs, target, self.device) if len(outputs) > 1 else None
        loss = joined.value if joined else evaluate(self.function, outputs[0], map_tensors(self._arrive, target))
        if self.function_was and fingerprint(self.function, into_modules=True) != self.function_was:
            write_streams(streams)
            return None
        if joined:
            self.from_loss = dict(zip(self.graphs, joined.backward(scale), strict=True))
        else:  # The loss simply ends the one graph.
            [(key, (boundary, _))] = self.graphs.items()
            self.graphs[key], self.from_loss = (boundary, loss), {key: [torch.ones_like(loss) * scale]}
        return loss.detach()

    def outputs(self) -> list[Any]:
        return [output for _, output in self.graphs.values()]
