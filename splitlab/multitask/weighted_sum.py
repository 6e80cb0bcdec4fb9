"""The weighted sum of the losses, as a tensor that measures each task's gradient whoever calls backward on it."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..core.internals.engine import after_this_pass
from ..core.internals.nodes import expected_by
from .routes import Routes, edge_of
from .tasks import Loss, Name, check_paths, trainable
from .tracker import Tracker
from .window import Measurement


def measured_sum(
    losses: Mapping[Name, Loss],
    weights: Mapping[Name, float],
    shared: list[Tensor],
    start: Callable[[float], Measurement],
    finish: Callable[[Measurement], None] | None = None,
) -> Tensor:
    """``sum(weights[task] * losses[task])``, or a zero with a backward if there are no losses.

    Each backward pass through it calls ``start`` with what the sum has been multiplied by, such as a loss scale over a
    number of micro-batches. It fills the measurement that it gets, and hands that to ``finish``. With no ``finish``,
    the caller runs backward itself, on this sum alone.
    """
    routes = routes_from(losses, shared)
    # The graph holds this function, so it mustn't hold the losses' tensors.
    tasks = [(task, loss.value, loss.edge, loss.tensor.device) for task, loss in losses.items()]

    def backward(grad: Tensor) -> list[Tensor]:
        found = start(grad.item())
        found.keep |= bool(routes.reentrant)  # Each inner pass may bring a parameter more.
        tracker, seeds = Tracker(routes, found.receivers(), other_terms=finish is not None), []
        for task, value, edge, device in tasks:
            shape, dtype = expected_by(*edge)
            seed = (grad * found.factors[task]).to(device, dtype)
            seeds.append(seed.view(shape) if shape else seed)
            tracker.send(edge, task, seeds[-1])
            found.losses[task] = value
        # Only `end` holds this stack. If the pass fails, autograd drops `end`, which takes the hooks off too.
        hooks = contextlib.ExitStack()
        hooks.enter_context(tracker.following())

        def end() -> None:
            hooks.close()
            # A pass that asks for other gradients, as torch.autograd.grad(loss, x) does, never reaches `shared`.
            if found.reached or routes.reentrant or not finish or not any(found.losses.values()):
                check_paths(found.losses, found.reached)
                if finish:
                    finish(found)

        after_this_pass(end)
        return seeds

    terms = [loss.tensor for loss in losses.values()] or [shared[0].new_zeros((), requires_grad=True)]
    value = sum([weights[task] * loss.value for task, loss in losses.items()])
    dtype = functools.reduce(torch.promote_types, {term.dtype for term in terms})
    return WeightedSum.apply(torch.tensor(value, dtype=dtype, device=terms[0].device), backward, *terms)


class WeightedSum(torch.autograd.Function):
    """Its backward runs before that of any loss, which is the moment to put the hooks on their graphs."""

    @staticmethod
    def forward(ctx: Any, total: Tensor, backward: Callable[[Tensor], list[Tensor]], *losses: Tensor) -> Tensor:
        ctx.seeds_for = backward
        return total.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(ctx.seeds_for(grad) or [None])


def routes_from(losses: Mapping[Name, Loss], shared: list[Tensor]) -> Routes:
    """The nodes between ``losses`` and ``shared``. A loss with no way there is refused."""
    ends = [edge_of(tensor) for tensor in trainable(shared).values()]
    routes = Routes([(loss.edge[0], task) for task, loss in losses.items()], ends)
    connected = {task for task, loss in losses.items() if loss.edge[0] in routes.edges}
    check_paths({task: loss.value for task, loss in losses.items()}, connected)
    return routes
