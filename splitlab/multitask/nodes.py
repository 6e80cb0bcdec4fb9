"""Running one node's backward once more, on each task's gradient, so that training doesn't notice."""

import contextlib
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from ..core.internals.modes import OperatorMode
from ..core.internals.nodes import expected_by
from ..core.internals.replay import (
    is_plain_sum,
    is_users_function,
    keep_recomputed,
    linear_input,
    linear_weight,
    replayer,
)
from ..core.rounding import nearly_equal
from ..core.streams import streams_kept
from .products import LinearInput, Product, as_tensor, is_wide
from .tasks import Name

Parts = dict[Name, Any]  # Each task's part of the gradient along one edge.
NodeBackward = Callable[[list[Parts]], Any]

_KEEPS_STATE = (
    "{} gives another result each time that it runs, so running it once a task would change the training. Have it "
    "keep no state and draw from torch, or choose a `shared` that lies after it."
)


def backward_of(node: Node, wanted: Collection[int], refusals: list[str]) -> NodeBackward:
    """A function from the parts for each of ``node``'s outputs to those for its inputs, by the positions wanted."""
    if node.name() == "TBackward0":  # A Product passes through this without being multiplied out.
        return lambda by_output: [{task: grad.t() for task, grad in by_output[0].items()}]
    if is_plain_sum(node):
        return lambda by_output: 2 * [{task: as_tensor(grad) for task, grad in by_output[0].items()}]
    keep_recomputed(node)
    if (x := linear_input(node)) is not None:
        return _linear(node, x, wanted)
    replay = replayer(node, wanted)
    if isinstance(node, BackwardCFunction):  # No backward of torch's own draws random numbers or keeps a state.
        replay = _unnoticed(node, replay, refusals)
    return partial(_for_each_task, replay, wanted)


def _for_each_task(replay: Callable[..., Any], wanted: Collection[int], by_output: list[Parts]) -> dict[int, Parts]:
    """Each part is dropped as soon as it is used, which makes room for the next result."""
    by_input: dict[int, Parts] = {position: {} for position in wanted}
    for task in {task: None for parts in by_output for task in parts}:
        results = replay(*[as_tensor(parts.pop(task, None)) for parts in by_output])
        for position, parts in by_input.items():
            # A node with one input returns its gradient, and not a tuple.
            if (grad := results[position] if type(results) is tuple else results) is not None:
                parts[task] = grad
    return by_input


def _linear(node: Node, x: Tensor, wanted: Collection[int]) -> NodeBackward:
    """The backward of ``bias + x @ weight``, or of ``x @ weight``. The node itself would form every gradient."""
    inputs = len(node.next_functions)
    weight = linear_weight(node).t() if inputs - 2 in wanted else None
    wide = LinearInput(x) if inputs - 1 in wanted and is_wide(x, expected_by(node, 0)[0][1]) else None
    x = x.t()

    def backward(by_output: list[Parts]) -> list[Parts]:
        at_bias: Parts = {task: as_tensor(grad) for task, grad in by_output[0].items()}
        at_x = {task: grad.mm(weight) for task, grad in at_bias.items() if weight is not None}
        at_weight: Parts = {
            task: Product(wide, grad) if wide else x.mm(grad) for task, grad in at_bias.items() if inputs - 1 in wanted
        }
        return [at_bias, at_x, at_weight][-inputs:]

    return backward


def _unnoticed(node: Node, replay: Callable[..., Any], refusals: list[str]) -> Callable[..., Any]:
    """``replay`` for a Function. A user's own is run twice at first, to see whether it keeps a state."""
    verified = not is_users_function(node)

    def run(*grads: Any) -> Any:
        nonlocal verified
        results = _with_draws_undone(node, replay, grads)
        if not verified and not all(map(agree, results, _with_draws_undone(node, replay, grads))):
            refusals.append(_KEEPS_STATE.format(node.name()))
        verified = True
        return results

    return run


def _with_draws_undone(node: Node, replay: Callable[..., Any], grads: tuple[Any, ...]) -> Any:
    """A Function's backward may draw random numbers, as one that drops gradients does.

    Each extra run starts from the generators' present state and puts it back. So all tasks meet the same mask, and
    the real backward draws what it would have drawn.
    """

    def note_generator(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for value in (*args, *kwargs.values()):
            if isinstance(value, torch.Generator):
                undo.callback(value.set_state, value.get_state())
        return operator(*args, **kwargs)

    # Finding a user's own torch.Generator takes a look at every operator, which compiled code has no need of.
    looking = OperatorMode(note_generator) if is_users_function(node) else contextlib.nullcontext()
    with streams_kept({grad.device for grad in grads if grad is not None}), contextlib.ExitStack() as undo, looking:
        return replay(*grads)


def agree(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    return nearly_equal(first.to_dense(), second.to_dense())
