"""Backward in two parts: first what the previous stage is waiting for, then the large weight gradients."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from ...core.boundary import Boundary
from ...core.internals.replay import linear_input, replayer
from ...core.internals.saved import saved_slots
from ...core.walk import walk

_WEIGHT_EDGE = {"AddmmBackward0": 2, "MmBackward0": 1, "ConvolutionBackward0": 1}


def is_worth_deferring(inputs: Sequence[Tensor]) -> bool:
    """With fewer elements in a stage's inputs, looking at its graph costs more than it saves."""
    return sum(tensor.numel() for tensor in inputs) >= 1 << 16


class Deferred:
    """The linear and convolution weights behind ``outputs`` whose gradients can wait.

    Run backward with ``inputs=deferred.first``, which leaves those weights out, and call :meth:`finish` later.
    """

    def __init__(self, outputs: Sequence[Tensor], boundary: Boundary) -> None:
        self.first: list[Tensor] | None = None
        self._later: list[tuple[GradientEdge, Callable[[Tensor], Tensor], list[Tensor | None]]] = []
        nodes: list[Any] = walk(output.grad_fn for output in outputs)
        entries = set(map(id, boundary.leaves))
        # A checkpoint or a custom Function may run passes of its own, which `inputs` would upset.
        if any(output.is_leaf for output in outputs) or any(_is_opaque(node, entries) for node in nodes):
            return
        users = Counter(source for node in nodes for source, _ in node.next_functions)
        users.update(output.grad_fn for output in outputs)
        waiting = set()
        for node in nodes:
            position = _WEIGHT_EDGE.get(node.name())
            if position is None or node.next_functions[position - 1][0] is None:
                continue
            edge = node.next_functions[position]
            leaf = _only_leaf(edge[0], users)
            if leaf is not None and id(leaf.variable) not in entries and (compute := _weight_grad(node, edge)):
                waiting.add(leaf)
                arrived: list[Tensor | None] = []
                node.register_prehook(arrived.extend)
                self._later.append((GradientEdge(*edge), compute, arrived))
        self.first = [node.variable for node in nodes if hasattr(node, "variable") and node not in waiting]

    def finish(self) -> None:
        while self._later:
            edge, compute, arrived = self._later.pop()
            if arrived and arrived[0] is not None:
                with torch.no_grad():
                    grad = compute(arrived[0])
                torch.autograd.backward([edge], [grad])  # From here on, casts and the user's hooks run as usual.


def _is_opaque(node: Any, entries: set[int]) -> bool:
    if isinstance(node, BackwardCFunction):
        sources = [getattr(source, "variable", None) for source, _ in node.next_functions]
        return len(sources) != 1 or id(sources[0]) not in entries
    return node.name() in _WEIGHT_EDGE and any(slot.state == "packed" for slot in saved_slots(node))


def _only_leaf(node: Any, users: Counter[Any]) -> Any:
    """The leaf that ``node`` is a transpose or a cast of, if nothing else uses any of them."""
    while node is not None and users[node] == 1:
        if hasattr(node, "variable"):
            return node
        if node.name() not in ("TBackward0", "ToCopyBackward0"):
            break
        node = node.next_functions[0][0]
    return None


def _weight_grad(node: Any, edge: tuple[Any, int]) -> Callable[[Tensor], Tensor] | None:
    """Holds on to the layer's input, which the first pass frees."""
    if node.name() == "ConvolutionBackward0":
        replay = replayer(node, {1: edge})
        return lambda grad: replay({0: grad})[1]
    if (x := linear_input(node)) is None:
        return None
    return (lambda grad: grad.t().mm(x).t()) if edge[0].name() == "TBackward0" else x.t().mm
