"""A crossing is ``h.to(device)`` for workers too: values go to another place, and their gradient comes back.

It does in one autograd node what lesson 4 does by hand between two graphs. A *place* is a torch device of this process,
or a worker, which is represented by its queue of calls.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from ..core.internals.nodes import run_last
from ..core.internals.tensors import hook_table
from . import tensor as remote
from . import transfer
from .calls import CHUNK, Calls, in_batches
from .current_stage import Place

CPU = torch.device("cpu")


class Crossing(torch.autograd.Function):
    """Forward copies a tensor to ``place``. Backward copies its gradient to where the tensor was."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, place: Place, codec: str | None, given: list[Any], arrivals: Any) -> Tensor:
        ctx.source, ctx.place, ctx.codec, ctx.arrivals = place_of(tensor), place, codec, arrivals
        ctx.set_materialize_grads(False)
        return copy_to(tensor, place, codec) if given[0] is None else given[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is not None and ctx.arrivals is not None and remote.handle_of(grad) and not torch.is_grad_enabled():
            ctx.arrivals.append(transfer.start_fetch([grad], ctx.codec))
        elif grad is not None:
            grad = _send_gradient(grad, ctx.source, ctx.codec)
        return grad, None, None, None, None


def cross(
    tensor: Tensor, place: Place, codec: str | None = None, values: Tensor | None = None, turn: int | None = None
) -> Tensor:
    """``tensor`` in ``place``. ``values`` is its copy there, if the caller has one already.

    With a ``turn``, backward asks for the gradient as soon as it can, and waits for it only when nothing else is left
    to do, the highest turn first. That lets both sides work at once, but changes the order of sums.
    """
    source = place_of(tensor)
    if source == place:
        return tensor
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return copy_to(tensor, place, codec) if values is None else values
    arrivals: list[Callable[[], list[Tensor]]] | None = None
    if turn is not None and isinstance(place, Calls):
        tensor = WaitForGradient.apply(tensor, arrivals := [], codec)
        run_last(tensor.grad_fn, turn)
    return Crossing.apply(tensor, place, codec, [values], arrivals)


def place_of(tensor: Tensor) -> Place:
    handle = remote.handle_of(tensor)
    return handle.calls if handle else tensor.device


def device_behind(place: Place) -> torch.device:
    return place.device if isinstance(place, Calls) else place


def copy_all(tensors: Sequence[Tensor], place: Place, codec: str | None = None) -> list[Tensor]:
    """A copy of each in ``place``, with no graph. Those on workers are fetched together."""
    copies: list[Tensor] = []
    for batch in in_batches(tensors, lambda tensor: tensor.numel() * tensor.element_size(), 8 * CHUNK):
        away = [tensor for tensor in batch if remote.handle_of(tensor)]
        fetched = iter(transfer.start_fetch(away, codec)() if away else ())
        for tensor in batch:
            values = next(fetched) if remote.handle_of(tensor) else transfer.fetch(tensor)
            if isinstance(place, Calls):
                copies.append(transfer.upload(values, place, codec))
            else:
                copies.append(transfer.copy_here(values) if place == place_of(tensor) else values.to(place))
    return copies


def copy_to(tensor: Tensor, place: Place, codec: str | None = None) -> Tensor:
    return copy_all([tensor], place, codec)[0]


class WaitForGradient(torch.autograd.Function):
    """Stands before a crossing, and waits for the gradient that the crossing has asked for."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, arrivals: list[Any], codec: str | None) -> Tensor:
        ctx.source, ctx.arrivals, ctx.codec = place_of(tensor), arrivals, codec
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.arrivals:
            grad = _send_gradient(ctx.arrivals.pop()()[0], ctx.source, ctx.codec)
        return grad, None, None


def _send_gradient(grad: Tensor, place: Place, codec: str | None) -> Tensor:
    """It goes by a crossing of its own, so that it can be differentiated again."""
    is_lost = isinstance(place, Calls) and place.connection.lost
    return cross(grad, place, codec) if transfer.can_travel(grad) and not is_lost else grad


def fetch_its_gradient(tensor: Tensor) -> None:
    """For a tensor of this process that reaches a worker with no crossing, as the input of a custom Function does.

    Otherwise the earlier layers' backward would run on that worker, and all that they saved would be sent there.
    """
    if tensor.requires_grad and not remote.handle_of(tensor) and fetch_gradient not in hook_table(tensor).values():
        tensor.register_hook(fetch_gradient)


@unserializable_hook
def fetch_gradient(grad: Tensor | None) -> Tensor | None:
    return cross(grad, CPU) if grad is not None and remote.handle_of(grad) else None
