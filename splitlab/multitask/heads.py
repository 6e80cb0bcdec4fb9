"""Backward through one head at a time, from a cut at the shared features."""

import functools
from collections.abc import Callable, Sequence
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
from .norms import check_reached, seed_for
from .routes import SHARED, edge_of
from .shares import Share, dense, put
from .tally import Tally
from .tasks import Name

Head = Callable[[Any], Tensor | None]


def backward_by_head(
    names: Sequence[Name],
    features: Any,
    heads: Sequence[Head | None],
    factors: Sequence[float],
    parameters: list[Tensor],
    tally: Tally,
) -> list[Tensor | None]:
    """Like ``backward_once``, for losses that ``heads`` compute from ``features``. Returns them, detached."""
    if not (sources := grad_sources(features)):
        raise ValueError("nothing in `features` requires a gradient. Pass the trunk's output, not detached.")
    edges = [edge_of(source) for source in sources]
    carrier = Carrier.tallying(parameters, tally, [(node, SHARED) for node, _ in edges])
    routes, trunk = carrier.routes, set(carrier.routes.nodes)
    hooked = any(hooks[0] for hooks in map(gradient_hooks, parameters) if hooks)
    # With these, the shares wait for the trunk's backward, where checkpoints recompute and hooks show themselves.
    at_once = not (hooked or routes.reentrant or any(map(checkpoint_holders, routes.owners)))

    totals: dict[int, Share] = {}

    def run(task: int, head: Head) -> Tensor | None:
        """A function of its own, so that nothing of this head outlives it."""
        cut = Boundary(features)
        if (loss := head(cut.value)) is None:
            return None
        _check_apart(names[task], loss, trunk)
        with without_autocast(), torch.no_grad():
            _backward_head(loss, factors[task], list(carrier.ends), tally, task)
            for index, grad in enumerate(cut.take_grads()):
                if grad is not None:
                    carrier.deliver(edges[index], task, grad)
                    put(totals, index, grad)
        return loss.detach()

    losses = []
    for task, head in enumerate(heads):
        losses.append(None if head is None else run(task, head))
        if at_once:
            with without_autocast(), torch.no_grad():
                for node in routes.owners:
                    carrier.carry(node)

    for index, total in totals.items():
        carrier.ledger.note(edges[index], dense(total))
    with without_autocast(), carrier.following():
        continue_backward([sources[index] for index in totals], [dense(total) for total in totals.values()])
    carrier.check()
    check_reached(names, [task for task, loss in enumerate(losses) if loss is not None], tally)
    return losses


def _backward_head(loss: Tensor, factor: float, ends: list[Node], tally: Tally, task: int) -> None:
    """A head may use a shared parameter itself, as a tied output layer does."""

    def note(parameter: int, grads: Grads) -> None:
        if grads[0] is not None:
            tally.add(parameter, task, grads[0])

    handles = [end.register_prehook(functools.partial(note, index)) for index, end in enumerate(ends)]
    try:
        loss.backward(seed_for(loss, factor))
    finally:
        for handle in handles:
            handle.remove()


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
