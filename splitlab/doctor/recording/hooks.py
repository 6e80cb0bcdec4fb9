"""The hooks of a running backward: they see where a gradient turns NaN, and where it vanishes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...core.internals.norms import norms, numbers, readable
from ..events import Backward, Flows, NonFinite
from ..records import RecordedNode
from .lineage import WalkedGraph
from .nans import Sums
from .state import State

Grads = Sequence[Tensor | None]


class RunningBackward:
    """A backward pass and its hooks. A reentrant checkpoint's inner backward adds its graph to the outer one's."""

    def __init__(self, state: State, event: Backward) -> None:
        self.state, self.event, self.graph, self.sums = state, event, WalkedGraph({}, {}), Sums()
        self.handles: list[Any] = []
        self.waiting: set[RecordedNode] = set()  # Those watched for NaN that haven't run yet.
        # For each node, how many gradients go in and out, and which of them exist.
        self._flows: list[tuple[RecordedNode, int, int, list[int]]] = []
        self._norms: list[Tensor] = []

    def around(self, grad_fn: Any, before: Callable[..., None] | None, after: Callable[..., None]) -> None:
        if before:
            self.handles.append(grad_fn.register_prehook(lambda incoming: self.state.guard(before, incoming)))
        self.handles.append(grad_fn.register_hook(lambda results, incoming: self.state.guard(after, results, incoming)))

    def watch_for_nan(self, grad_fn: Any, node: RecordedNode) -> None:
        self.waiting.add(node)
        self.around(grad_fn, None, lambda results, _: self._add_sums(node, results))

    def _add_sums(self, node: RecordedNode, results: Grads) -> None:
        self.waiting.discard(node)
        op = f"{node.kind}.backward" if node.custom else node.op
        for grad in results:
            if node.line and grad is not None and readable(grad):
                self.sums.add(NonFinite(node.line, op, "backward", grad.dtype is torch.float16), grad)

    def watch_flow(self, grad_fn: Any, node: RecordedNode) -> None:
        def after(results: Grads, incoming: Grads) -> None:
            grads = {at: grad for at, grad in enumerate((*incoming, *results)) if grad is not None and grad.numel()}
            if grads and all(map(readable, grads.values())):
                self._flows.append((node, len(incoming), len(results), list(grads)))
                self._norms += norms(list(grads.values()))

        self.around(grad_fn, None, after)

    def flows(self) -> Flows:
        values, flows = iter(numbers(self._norms)), {}
        for node, inputs, outputs, present in self._flows:
            nonzero = {at: next(values) != 0 for at in present}
            flags = tuple(map(nonzero.get, range(inputs + outputs)))
            if any(flags[:inputs]):
                flows[node] = flags[inputs:]
        return flows
