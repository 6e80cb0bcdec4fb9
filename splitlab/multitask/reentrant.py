"""A reentrant checkpoint builds its graph anew and runs a backward pass of its own. Another tracker follows that."""

import contextlib
from collections.abc import Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.autograd.graph import Node

from ..core.internals.replay import Grads, Recomputation
from .routes import SHARED, Routes, edge_of

if TYPE_CHECKING:
    from .tracker import Tracker


def follow_inside(outer: "Tracker", node: Node, outer_inputs: Collection[Node]) -> list[Any]:
    """Hooks that take the tasks' gradients into the checkpoint ``node``, and from its inputs back to ``outer``."""
    inner_hooks = contextlib.ExitStack()

    def start(inputs: list[Tensor], outputs: Sequence[Any]) -> None:
        pairs: Any = zip(inputs, node.next_functions, strict=True)
        exits = {edge_of(leaf): partial(outer.deliver, edge) for leaf, edge in pairs if leaf.requires_grad}
        roots = {n: edge_of(out) for n, out in enumerate(outputs) if getattr(out, "requires_grad", False)}
        ends: dict[Any, Any] = {**outer.ends, **exits}
        routes = Routes([(root, SHARED) for root, _ in roots.values()], ends)
        inner = type(outer)(routes, ends, outer.other_terms, outer.only_measure)
        for number, edge in roots.items():
            parts, grad = outer.at_checkpoint[number]
            if grad is not None:
                inner.user_hooks.sent.note(edge, grad)
            inner.deliver(edge, parts)
            parts.clear()
        inner_hooks.callback(outer.refusals.extend, inner.refusals)
        inner_hooks.enter_context(inner.hooked({*outer_inputs, *(leaf for leaf, _ in exits)}))

    def finish(*_: Grads) -> None:
        outer.at_checkpoint = []
        inner_hooks.close()

    return [Recomputation(node, start, inner_hooks.close), node.register_hook(finish)]
