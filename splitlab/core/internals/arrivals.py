"""Hear a tensor's gradient arrive."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ..unwatched import is_unwatched
from .freeing import touched
from .storages import version_counter_of
from .tensors import is_batched, version_of


class ArrivedGrad(NamedTuple):
    grad: Tensor | None  # None if it is batched, since that can't be read or kept.
    via_base: bool


def on_gradient(tensor: Tensor, hear: Callable[[ArrivedGrad], None]) -> list[RemovableHandle]:
    """Call ``hear`` with the gradient of the values that ``tensor`` holds now. The tensor is not kept alive.

    An in-place change of a view takes the view's node out of the graph, and any hook with it. A linear layer's output
    is such a view once it has three dimensions. The gradient is then read where it enters the view's base. By
    then autograd has added that of the base's other users, if there are any.
    """

    def hook(watched: Tensor, applies: Callable[[], bool], read: Callable[[Tensor], Tensor]) -> RemovableHandle:
        watched_is_base = watched is not tensor

        def call(grad: Tensor | None) -> None:
            if grad is not None and applies() and not is_unwatched.get():
                hear(ArrivedGrad(None if is_batched(grad) else read(grad.detach()), via_base=watched_is_base))

        if watched.grad_fn is not None:
            touched(watched.grad_fn)
        return watched.register_hook(call)

    base = tensor._base
    if base is None or base.grad_fn is None or base.dtype != tensor.dtype or tensor.is_nested:
        return [hook(tensor, lambda: True, lambda grad: grad)]

    counter, version = version_counter_of(tensor), version_of(tensor)
    whole = base.shape, base.stride()
    part = tensor.shape, tensor.stride(), tensor.storage_offset() - base.storage_offset()

    def from_base(grad: Tensor) -> Tensor:
        return grad.new_empty_strided(*whole).copy_(grad).as_strided(*part)

    return [
        hook(tensor, lambda: version_of(counter) == version, lambda grad: grad),
        hook(base, lambda: version_of(counter) != version, from_base),
    ]
