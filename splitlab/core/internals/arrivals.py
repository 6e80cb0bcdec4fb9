"""Hear a tensor's gradient arrive."""

from collections.abc import Callable

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .replay import running_pass
from .tensors import version_of


def in_backward() -> bool:
    """Whether a backward pass is running on this thread, as it is while a checkpoint recomputes."""
    return running_pass() != -1


def on_gradient(tensor: Tensor, hear: Callable[[Tensor], None]) -> list[RemovableHandle]:
    """Call ``hear`` with the gradient of the values that ``tensor`` holds now. The tensor is not kept alive.

    An in-place change of a view takes the view's node out of the graph, and any hook with it. A linear layer's output
    is such a view once it has three dimensions. The gradient is then read where it enters the view's base.
    """

    def hook(watched: Tensor, read: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        def call(grad: Tensor | None) -> None:
            if grad is not None and (found := read(grad.detach())) is not None:
                hear(found)

        return watched.register_hook(call)

    base = tensor._base
    if base is None or base.grad_fn is None or base.dtype != tensor.dtype or tensor.is_nested:
        return [hook(tensor, lambda grad: grad)]

    counter, version = tensor.detach(), version_of(tensor)
    counter.data = counter.new_empty(0)  # It still counts the view's changes, and holds none of its memory.
    whole = base.shape, base.stride()
    part = tensor.shape, tensor.stride(), tensor.storage_offset() - base.storage_offset()

    def from_view(grad: Tensor) -> Tensor | None:
        return grad if version_of(counter) == version else None

    def from_base(grad: Tensor) -> Tensor | None:
        return None if version_of(counter) == version else grad.new_empty_strided(*whole).copy_(grad).as_strided(*part)

    return [hook(tensor, from_view), hook(base, from_base)]
