"""The second device: a twin of the model, whose graphs are filled with the first device's saved tensors."""

import math
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor

from ...core.collector import collector_paused
from ...core.errors import SplitlabError
from ...core.internals.modules import gradient_hooks
from ...core.internals.precision import dtypes_of
from ...core.internals.tensors import version_of
from ...core.interrupts import Interrupts
from ...core.nest import map_tensors
from ...core.streams import streams_kept, write_streams
from ...core.walk import walk
from ...link.pickling import unpack
from ..engine.attributes import AttributeWatch, HookWatch
from ..engine.hosted import HostedStage
from ..engine.losses import Grads, backpropagate
from ..engine.stage import Stage
from .changes import Copies, fresh_copy
from .outline import carried, first_difference
from .parcels import unwrap
from .recording import Recording
from .side import Graph, Side

MAX_GRAPHS = 16


class Twin(Side, HostedStage):
    graph: Graph

    def __init__(self, device: torch.device, codecs: tuple[str | None, str | None]) -> None:
        super().__init__(device, codecs)
        self.cache: OrderedDict[str, tuple[Graph, list[bool]]] = OrderedDict()
        self._pieces: list[Tensor] = []
        self._told: dict[str, Tensor] = {}
        self._moved: set[str] = set()

    def begin(self, attempt: int) -> None:
        self.buffers = {}  # They are the first device's to look after.
        super().begin(attempt)

    def undo(self, attempt: int) -> None:
        super().undo(attempt)
        self.forget()
        self._pieces = []
        vars(self).pop("graph", None)

    def forget(self) -> None:
        self.cache.clear()

    # Getting a graph: by running forward, or from the cache.

    def load(self, code: bytes, outside: list[str | Tensor], trainable: dict[str, bool]) -> None:
        self._source = code, outside, trainable

    def forward(self, key: int | None, origin: Any, inputs: Any, *_: Any) -> None:
        """Run the first device's latest pass, from where that began. Only fresh copies of the state are changed."""
        assert key is not None
        code, outside, trainable = self._source
        self._told |= origin["buffers"]
        self.buffers = {name: buffer.to(self.device, copy=True) for name, buffer in self._told.items()}
        super().load(code, [part if isinstance(part, str) else fresh_copy(part) for part in outside], trainable)
        plan, pieces = origin["inputs"]
        tensors: Any = unwrap(plan, pieces, {}, [self.device] * len(origin["needs_grad"]))
        tensors = [tensor.requires_grad_(flag) for tensor, flag in zip(tensors, origin["needs_grad"], strict=True)]
        call = unpack(inputs[0], [tensors[part] if isinstance(part, int) else part for part in inputs[1]])
        self._origin, self._recording = origin, Recording()
        with streams_kept([self.device]):
            gpus = zip([self.device] * (self.device.type == "cuda"), origin["chance"]["gpus"], strict=False)
            write_streams(origin["chance"] | {"gpus": dict(gpus)})
            chance = self.read_chance()
            self._recording.run(lambda: Stage.forward(self, key, call, {}), **origin["settings"])
            self._draws = self.draws_since(chance)
        self.graph = self.take_graph(key, self._recording)
        # There is one copy of each Function's class, and a graph that was built on another state of it is now wrong.
        for stale in [k for k, (graph, _) in self.cache.items() if graph.outline.code not in ("", origin["code"])]:
            del self.cache[stale]

    def adopt(self, key: str) -> None:
        """Keep the graph just built for every pass whose outline is ``key``."""
        outline = self.graph.outline
        if difference := first_difference(self._origin["lines"], outline.lines):
            raise SplitlabError(
                "the two devices built different graphs, so the tensors that one saved don't fit the other.\n"
                f"  first:  {difference[0]}\n  second: {difference[1]}\n"
                "If their kernels differ for that operation, pass send='inputs'. If forward follows something that "
                "can't be replayed, such as the clock, make that an input."
            )
        if outline.obstacle:
            raise SplitlabError(f"on the second device alone, {outline.obstacle}. Pass send='inputs'.")
        self.cache[key] = self.graph, [parameter.requires_grad for parameter in self.parameters.values()]
        while len(self.cache) > MAX_GRAPHS:
            self.cache.popitem(last=False)

    def check_replay(self) -> None:
        """Backward is about to use this side's own saved tensors, which is right only if forward came out the same."""
        loss, outline, origin = self.graph.loss, self.graph.outline, self._origin
        difference = first_difference(origin["lines"], outline.lines)
        rough = difference or dtypes_of(walk([loss.grad_fn])) & {torch.float16, torch.bfloat16}
        tolerance = 2e-2 if rough or origin["device"] != self.device.type else 1e-4
        ours, theirs = loss.item(), origin["loss"]
        if self._draws != origin["draws"]:
            problem = "drew other random numbers, as dropout does on another kind of device"
        elif outline.leaves != origin["leaves"] or (difference and len(outline.strangers) > 1):
            problem = f"built {difference[1] if difference else 'another graph'}"
        elif not math.isclose(ours, theirs, rel_tol=tolerance, abs_tol=tolerance / 10) and math.isfinite(theirs):
            problem = f"got a loss of {ours:.6g} in place of {theirs:.6g}"
        else:
            return
        raise SplitlabError(
            f"the second device ran forward again ({origin['obstacle']}) and {problem}, so its gradient would belong "
            "to another computation. Use two devices of one kind, draw from the global generators, and keep state in "
            "the model or its inputs."
        )

    # Backward.

    def stock(self, pieces: list[Tensor]) -> None:
        self._pieces += pieces

    @collector_paused()
    def fill(self, key: str, plan: str, numbers: list[Any], notes: list[dict[str, Any]]) -> None:
        """Put the first device's values into the graph under ``key``."""
        self.cache.move_to_end(key)
        self.graph, flags = self.cache[key]
        weights = list(self.parameters.values())
        for parameter, flag in zip(weights, flags, strict=True):
            parameter.requires_grad_(flag)
        outline, pieces, self._pieces = self.graph.outline, self._pieces, []
        tensors: Any = unwrap(plan, pieces, self.parameters, [kept.device for kept in outline.kept])
        for kept, tensor in zip(outline.kept, tensors, strict=True):
            kept.fill(tensor)
        for held, number in zip(outline.numbers, numbers, strict=True):
            held.data.fill_(number)

        def noted(mark: Tensor) -> Tensor:
            index, needs_grad, place = mark.tolist()
            return weights[place] if place >= 0 else tensors[index].requires_grad_(bool(needs_grad))

        for context, note in zip(outline.contexts, notes, strict=True):
            context.update(map_tensors(noted, note))

    def backward(self, key: int, scale: Any, reusable: bool = False, *_: Any) -> Any:
        loss, boundary, outline = self.graph
        del self.graph
        buffers: Copies[str] = Copies()
        buffers.refresh({} if reusable else self.buffers)
        hooks = self._watch_hooks(reusable)
        with Interrupts(allowed=True):
            backpropagate(loss, scale, retain_graph=reusable)
        if hooks:
            hooks.check()
            self.changes += self.attributes.changes()
        if reusable and any(kept.tensor is not None and kept.tensor.grad is not None for kept in outline.kept):
            raise SplitlabError("a Function's backward calls backward() on a tensor from ctx. Pass send='inputs'.")
        for kept in outline.kept:
            kept.fill(None)
        for context in outline.contexts:
            context.update(dict.fromkeys(carried(context)))
        grads: Grads = [*boundary.take_grads(), *(leaf.grad for leaf in outline.strangers)]
        for leaf in outline.strangers:
            leaf.grad = None
        # A checkpoint runs BatchNorm again in backward, and PyTorch counts that batch twice.
        return {"grads": grads, "known": list(self.cache), "buffers": buffers.refresh({} if reusable else self.buffers)}

    def _watch_hooks(self, reusable: bool) -> HookWatch | None:
        """Backward's hooks run here and nowhere else."""
        hooks = [
            (name, hook) for name, p in self.parameters.items() for kind in gradient_hooks(p) or () for hook in kind
        ]
        if reusable and not hooks:
            return None
        hooks += [] if reusable else [("a tensor", hook) for hook in self._recording.tensor_hooks]
        # What forward changed here doesn't count: the first device has done that for real.
        self.attributes = AttributeWatch(self.module, self.attributes.held)
        return HookWatch(self.module, hooks)

    def update(self) -> None:
        before = {name: None if p.grad is not None else version_of(p) for name, p in self.parameters.items()}
        try:
            super().update()
        finally:
            self._moved = {name for name, version in before.items() if version_of(self.parameters[name]) != version}

    def updated(self, names: list[str]) -> dict[str, Tensor]:
        return self.read([name for name in names if name in self._moved])
