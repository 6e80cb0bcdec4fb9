"""Backward through one head at a time, from a cut at the shared features."""

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ..core.autocast import without_autocast
from ..core.boundary import Boundary, continue_backward, grad_sources
from ..core.errors import SplitlabError
from ..core.gradients import add
from ..core.internals.nodes import outputs_like
from ..core.internals.replay import Grads, checkpoint_holders, is_users_function
from ..core.internals.tensors import gradient_hooks
from ..core.walk import walk
from .nodes import backward_of
from .routes import SHARED, Edge, Routes, edge_of
from .tasks import Name, check_paths, check_sign, read_loss
from .tracker import Tracker
from .window import Measurement

Head = Callable[[Any], Tensor | None]


def backward_by_head(
    features: Any, heads: Mapping[Name, Head], found: Measurement, allow_negative: bool
) -> dict[Name, Tensor]:
    """Backpropagate the weighted losses that ``heads`` compute from ``features``, fill ``found``, and return them."""
    for name, head in heads.items():
        if not callable(head):
            raise TypeError(
                f"the head of task {name!r} is a {type(head).__name__}. Pass a callable from the features to the "
                "loss, or pass finished losses to GradNorm.backward."
            )
    if not (sources := grad_sources(features)):
        raise ValueError("nothing in `features` requires a gradient. Pass the trunk's output, not detached.")
    edges, ends = [edge_of(source) for source in sources], found.receivers()
    routes = Routes([(node, SHARED) for node, _ in edges], ends)
    tracker, trunk, early = Tracker(routes, ends), set(routes.nodes), _early_backwards(routes, found)
    found.keep |= bool(routes.reentrant)  # Each inner pass may bring a parameter more.
    totals: list[Tensor | None] = [None] * len(sources)
    losses: dict[Name, Tensor] = {}

    def run_head(task: Name) -> None:
        """A function of its own, so that nothing of this head outlives it."""
        cut = Boundary(features)
        if (loss := read_loss(task, heads[task](cut.value))) is None:
            return
        check_sign(task, loss, allow_negative)
        _check_apart(task, loss.tensor, trunk)
        losses[task], found.losses[task] = loss.tensor.detach(), loss.value
        with without_autocast():
            loss.tensor.backward(loss.tensor.new_tensor(found.factors[task]).view_as(loss.tensor))
        for index, grad in enumerate(cut.take_grads()):
            totals[index] = add(totals[index], grad)
            if grad is not None and edges[index][0] in routes.edges:
                tracker.deliver(edges[index], {task: grad})

    def note_direct_use(end: Edge, grads: Grads) -> None:
        """A head may use a shared parameter itself, as a tied output layer does."""
        if grads[0] is not None and end[0] in early:
            tracker.deliver(end, {task: grads[0]})
        elif grads[0] is not None:
            found.keep = True  # The trunk's backward may bring this task more.
            ends[end]({task: grads[0]})

    with contextlib.ExitStack() as hooks:
        for end in ends:
            hooks.enter_context(end[0].register_prehook(partial(note_direct_use, end)))
        for task in heads:
            run_head(task)
            with without_autocast(), torch.no_grad():
                for node in early:
                    tracker.run_early(node, *early[node])
    early.clear()  # They hold tensors that the trunk's backward should free as it goes.

    for edge, total in zip(edges, totals, strict=True):
        if total is not None:
            tracker.user_hooks.sent.note(edge, total)
    with without_autocast(), tracker.following():
        continue_backward(sources, totals)
    check_paths(found.losses, found.reached)
    return losses


def _early_backwards(routes: Routes, found: Measurement) -> dict[Node, Any]:
    """The backward and outputs of each node on the way to `shared`, to run on a head's gradient at once.

    With a checkpoint, a hook or a Function there are none. The gradients then wait for the trunk's own backward, where
    hooks show themselves and a Function draws its random numbers.
    """
    hooked = any(hooks[0] for hooks in map(gradient_hooks, found.parameters.values()) if hooks)
    if hooked or routes.reentrant or any(checkpoint_holders(node) or is_users_function(node) for node in routes.owners):
        return {}
    edges = routes.edges
    return {node: (edges[node] and backward_of(node, edges[node], []), outputs_like(node)) for node in routes.owners}


def _check_apart(name: Name, loss: Tensor, trunk: set[Node]) -> None:
    """Of the trunk's graph, a head may share the parameters and autocast's copies of them."""
    nodes = walk([loss.grad_fn], stop=trunk.__contains__)
    for node in trunk.intersection(nodes):
        source: Any = node.next_functions[0][0] if node.name() == "ToCopyBackward0" else node
        if not hasattr(source, "variable"):
            raise SplitlabError(
                f"the head of task {name!r} uses a tensor from the trunk ({node.name()}) that it wasn't handed, and "
                "its backward would free the trunk. Add that tensor to `features`, and use the head's argument."
            )
