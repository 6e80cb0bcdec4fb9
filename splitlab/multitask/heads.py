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
from ..core.internals.modules import gradient_hooks
from ..core.internals.replay import Grads, checkpoint_holders
from ..core.walk import walk
from .carrier import Carrier
from .once import check_reached, seed_for
from .routes import SHARED, edge_of
from .shares import added, passage
from .tally import Tally
from .tasks import Name

Head = Callable[[Any], Tensor | None]


def backward_by_head(
    features: Any, heads: Mapping[Name, Head], factors: Mapping[Name, float], parameters: list[Tensor], tally: Tally
) -> dict[Name, Tensor]:
    """Like ``backward_once``, for losses that ``heads`` compute from ``features``. Returns them, detached."""
    if not (sources := grad_sources(features)):
        raise ValueError("nothing in `features` requires a gradient. Pass the trunk's output, not detached.")
    edges = [edge_of(source) for source in sources]
    carrier = Carrier.tallying(parameters, tally, [(node, SHARED) for node, _ in edges])
    trunk, early = set(carrier.routes.nodes), _early_passages(carrier, parameters)
    losses: dict[Name, Tensor] = {}
    totals: dict[int, Tensor] = {}  # By source.

    def run_head(task: Name) -> None:
        """A function of its own, so that nothing of this head outlives it."""
        cut = Boundary(features)
        if (loss := heads[task](cut.value)) is None:
            return
        _check_apart(task, loss, trunk)
        losses[task] = loss.detach()
        with without_autocast():
            loss.backward(seed_for(loss, factors[task]))
        for index, grad in enumerate(cut.take_grads()):
            if grad is not None:
                carrier.deliver(edges[index], task, grad)
                totals[index] = added(totals[index], grad) if index in totals else grad

    def note_direct_use(parameter: int, grads: Grads) -> None:
        """A head may use a shared parameter itself, as a tied output layer does."""
        if grads[0] is not None:
            tally.add(parameter, task, grads[0])

    with contextlib.ExitStack() as hooks:
        for index, end in enumerate(carrier.ends):
            hooks.enter_context(end.register_prehook(partial(note_direct_use, index)))
        for task in heads:
            run_head(task)
            with without_autocast(), torch.no_grad():
                for node in early:
                    carrier.carry(node, early[node])
    early.clear()  # They hold tensors that the trunk's backward should free as it goes.

    for index, total in totals.items():
        carrier.ledger.note(edges[index], total)
    with without_autocast(), carrier.following():
        continue_backward([sources[index] for index in totals], list(totals.values()))
    carrier.check()
    check_reached(losses, tally)
    return losses


def _early_passages(carrier: Carrier, parameters: list[Tensor]) -> dict[Node, Any]:
    """The way to ``parameters``, for a head's share to take at once.

    With a checkpoint or a hook there is none: the shares wait for the trunk's backward, where those show themselves.
    """
    routes = carrier.routes
    hooked = any(hooks[0] for hooks in map(gradient_hooks, parameters) if hooks)
    if hooked or routes.reentrant or any(map(checkpoint_holders, routes.owners)):
        return {}
    return {node: None if node in carrier.ends else passage(node, routes.edges[node]) for node in routes.owners}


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
