"""Each task's gradient at the shared parameters, from one ordinary backward pass.

Every node between the losses and ``shared`` gets a hook before it runs, and one after. There are two cases:

- The gradient that reaches the node is one task's alone, as in a head. Autograd's results are then that task's too.
- It is a sum, of several tasks or of a task and a penalty. The node is then run on each task's part, just before
  autograd runs it on the sum and frees it.

Autograd's own gradients are never touched. That is all of the idea: ``user_hooks.py`` and ``reentrant.py`` deal with
the two things that running a node again doesn't repeat.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ..core.collector import collector_paused
from ..core.errors import SplitlabError
from ..core.gradients import add
from ..core.internals.engine import running_node, running_pass
from ..core.internals.node_hooks import has_company, moved_first
from ..core.internals.nodes import expected_by
from ..core.internals.replay import Grads, fit
from .nodes import NodeBackward, Parts, backward_of
from .products import Product, TaskGrad, as_tensor
from .reentrant import follow_inside
from .routes import SHARED, Edge, Routes
from .tasks import Name
from .user_hooks import UserHooks, same

Receiver = Callable[[Parts], None]

_INNER_PASS = (
    "an autograd.Function runs a backward pass of its own that reaches {}, where the tasks can't be told apart. If it "
    "is a checkpoint, use torch.utils.checkpoint; otherwise choose a `shared` that lies after it."
)


class Tracker:
    """Follows each task's gradient along ``routes``, and hands it to the receiver of each edge in ``ends``.

    ``other_terms`` says that the pass may also hold the gradient of a loss that is no task, such as a penalty.
    ``only_measure`` keeps the pass from adding to any ``.grad``.
    """

    def __init__(
        self, routes: Routes, ends: dict[Edge, Receiver], other_terms: bool = False, only_measure: bool = False
    ) -> None:
        self.routes, self.ends, self.other_terms, self.only_measure = routes, ends, other_terms, only_measure
        self.refusals: list[str] = []
        self.user_hooks = UserHooks(other_terms, self.refusals)
        self.at_checkpoint: list[tuple[Parts, Any]] = []  # During a reentrant one, what arrived for each output.
        self._waiting: dict[Edge, Parts] = {}
        self._alone: dict[Node, Name] = {}  # The nodes whose results are one task's.
        self._pass: int | None = None

    def send(self, edge: Edge, task: Name, grad: Tensor) -> None:
        """The pass sends ``grad`` along ``edge``, and all of it is ``task``'s."""
        if edge[0] in self.routes.edges and (self.other_terms or self.routes.owners[edge[0]] is SHARED):
            self.user_hooks.sent.note(edge, grad)
            self.deliver(edge, {task: grad})

    def deliver(self, edge: Edge, parts: Parts) -> None:
        """Add ``parts`` to those that wait at ``edge``."""
        waiting = self._waiting.setdefault(edge, {})
        for task, grad in parts.items():
            waiting[task] = _sum(waiting[task], grad, edge) if task in waiting else grad

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Follow the backward pass that runs inside this block. A refusal waits until that pass is complete."""
        with self.hooked():
            yield
        if self.refusals:
            raise SplitlabError(f"the tasks' gradients can't be found: {self.refusals[0]}")

    @contextlib.contextmanager
    def hooked(self, inputs: Collection[Node] = ()) -> Iterator[None]:
        """The nodes have our hooks in this block. In a checkpoint, ``inputs`` are the leaves for its arguments."""
        handles: list[Any] = [self.user_hooks.bypass]
        try:
            with collector_paused():
                handles += self._register()
                if self.only_measure:
                    handles += self._leave_grads_alone(inputs)
                for node in self.routes.reentrant:
                    handles += follow_inside(self, node, inputs)
            yield
        finally:
            for handle in handles:
                handle.remove()

    def _register(self) -> Iterator[Any]:
        owners, before, after = self.routes.owners, self._before, self._after
        for node, onward in self.routes.edges.items():
            if owners[node] is SHARED or self.other_terms:
                yield (first := node.register_prehook(before))
                yield (last := node.register_hook(after))
                if has_company(first) or has_company(last):
                    yield from self.user_hooks.refuse_changes(node, unless_in=self._alone)
                    moved_first(first)
            elif any(owners[source] is SHARED for source, _ in onward.values()):
                # Nothing else can enter this head, so only its last nodes need a hook.
                self._alone[node] = owners[node]
                yield node.register_hook(after)

    def _before(self, grads: Grads) -> Grads | None:
        """Autograd has brought ``grads`` to a node, one for each of its outputs."""
        node, restored = running_node(), self.user_hooks.bypass.restore(grads) if self.only_measure else None
        if not self._ours():
            if not self.at_checkpoint:
                self.refusals.append(_INNER_PASS.format(node.name()))
            return restored
        grads, task = restored or grads, self.routes.owners[node]
        by_output = [self._take((node, number), grad) for number, grad in enumerate(grads)]
        if task is not SHARED and _is_all_of(task, by_output, grads):
            self._alone[node] = task
        elif node in self.routes.reentrant:
            self.at_checkpoint = list(zip(by_output, grads, strict=True))
        else:
            self._run_for_each_task(node, by_output)
        return restored

    def _after(self, results: Grads, _: Grads) -> None:
        node = running_node()
        for position, edge in self.routes.edges[node].items() if self._ours() else ():
            if (grad := results[position]) is not None and node in self._alone:
                self.send(edge, self._alone[node], grad)
            elif grad is not None:
                self.user_hooks.sent.note(edge, grad)

    def _take(self, edge: Edge, arrived: Tensor | None) -> Parts:
        """The parts that wait at ``edge``, treated as autograd has treated the gradient that has ``arrived`` there."""
        parts = self._waiting.pop(edge, {})
        shape, dtype = expected_by(*edge) if arrived is None else (arrived.shape, arrived.dtype)
        for task, part in parts.items():
            if type(part) is not Product and (part.shape != shape or part.dtype != dtype):
                parts[task] = fit(part, shape, dtype)
        if (sent := self.user_hooks.sent.sum_if_changed(edge, arrived)) is not None:
            self.user_hooks.repeat(edge, parts, sent, arrived)
        if edge in self.ends:  # The receiver may empty its dict, which past a leaf nothing else needs.
            self.ends[edge](parts if hasattr(edge[0], "variable") else dict(parts))
        return parts

    def _run_for_each_task(self, node: Node, by_output: list[Parts], backward: NodeBackward | None = None) -> None:
        """Run ``node``'s backward on each task's part of its outputs' gradients, and pass the results on."""
        if (onward := self.routes.edges[node]) and any(by_output):
            by_input = (backward or backward_of(node, onward, self.refusals))(by_output)
            for position, edge in onward.items():
                self.deliver(edge, by_input[position])

    def _ours(self) -> bool:
        """Whether the pass that fired a hook is the one that we follow, and not one inside it."""
        if self._pass is None:
            self._pass = running_pass()
        return self._pass == running_pass()

    # For `backward_heads` and for measuring.

    def run_early(self, node: Node, backward: NodeBackward, outputs: list[Tensor]) -> None:
        """Pass on what waits at ``node`` before autograd gets there. ``outputs`` give the shapes and types."""
        by_output = [self._take((node, number), like) for number, like in enumerate(outputs)]
        self._run_for_each_task(node, by_output, backward)

    @torch.no_grad()
    def arrive_at_end(self, edge: Edge, total: Tensor | None) -> None:
        """``torch.autograd.grad`` has returned ``total`` for ``edge``, perhaps without running its node."""
        self._take(edge, self.user_hooks.bypass.take(edge, total))

    def _leave_grads_alone(self, inputs: Collection[Node]) -> Iterator[Any]:
        """Hooks with which the pass adds to no ``.grad``, whether of a leaf, a cut or a tensor that retains it."""

        def drop(grads: Grads) -> Grads | None:
            return (None,) * len(grads) if self._ours() else None

        # A reentrant checkpoint needs a full backward. Any other pass stays on the routes, and stops at the leaves.
        full, bypass = self.routes.reentrant or inputs, self.user_hooks.bypass
        for node in self.routes.nodes if full else self.routes.edges:
            if not (leaf := hasattr(node, "variable")):
                bypass.cover(node)
                if self.routes.owners.get(node) is not SHARED:  # There, `_before` restores it.
                    yield moved_first(node.register_prehook(bypass.restore))
            if full and (leaf or node not in self.routes.edges) and node not in inputs:
                yield node.register_prehook(drop)


def _sum(first: TaskGrad, second: TaskGrad, edge: Edge) -> Tensor | None:
    """Of two gradients for ``edge``. Never in place: autograd may hold the same tensor."""
    first, second = as_tensor(first), as_tensor(second)
    if first.shape != second.shape:  # Broadcasting is undone as late as possible, so once for many uses.
        first, second = fit(first, *expected_by(*edge)), fit(second, *expected_by(*edge))
    return add(first, second)


def _is_all_of(task: Name, by_output: list[Parts], grads: Grads) -> bool:
    return all(
        grad is None or (task in parts and same(as_tensor(parts[task]), grad))
        for parts, grad in zip(by_output, grads, strict=True)
    )
