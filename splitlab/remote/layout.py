"""How a tensor reads its storage, and packing its values so that a copy reads them the same way."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.internals.storages import set_conj, set_neg
from ..core.internals.tensors import is_zero_tensor
from ..core.strides import span

Layout = tuple[torch.dtype, Sequence[int], Sequence[int], bool, bool]
"""The dtype, the shape, the strides, and whether the values are to be conjugated and negated when read."""
Geometry = tuple[Sequence[int], Sequence[int], int]
"""The shape, the strides and the offset."""
ALIGNMENT = 64

offset_of: Callable[[Tensor], int] = Tensor.storage_offset  # type: ignore[assignment]


def layout_of(tensor: Tensor) -> Layout:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()


def view_of(storage: Any, layout: Layout, offset: int) -> Tensor:
    """A plain tensor on ``storage``."""
    dtype, shape, stride, conj, neg = layout
    view = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, stride)
    set_conj(view, conj)
    set_neg(view, neg)
    return view


def bytes_of(storage: Any) -> Tensor:
    return view_of(storage, (torch.uint8, (storage.nbytes(),), (1,), False, False), 0)


def without_repeats(shape: Sequence[int], stride: Sequence[int]) -> torch.Size:
    """The shape that a tensor had before ``expand``."""
    return torch.Size([min(size, 1) if step == 0 else size for size, step in zip(shape, stride, strict=True)])


def geometry_of_a_copy(tensor: Tensor) -> Geometry:
    """Strides and alignment decide the order of a kernel's sums, so a copy keeps them, unless it is mostly gaps."""
    return tensor.shape, _strides_of_a_copy(tensor), offset_of(tensor) % (ALIGNMENT // tensor.element_size())


def _strides_of_a_copy(tensor: Tensor) -> Sequence[int]:
    shape, stride = tensor.shape, tensor.stride()
    if tensor.is_contiguous() or span(shape, stride) <= 4 * without_repeats(shape, stride).numel():
        return stride
    packed, length = list(stride), 1
    for dim in sorted(range(len(shape)), key=stride.__getitem__):
        if stride[dim]:
            packed[dim], length = length, length * shape[dim]
    return tuple(packed)


def pack(tensor: Tensor) -> Tensor:
    """What has to travel of a plain ``tensor``: each of its values once."""
    if is_zero_tensor(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    stride = tensor.stride()
    values = tensor.detach()
    return values.as_strided(without_repeats(tensor.shape, stride), stride) if 0 in stride else values


def unpack(values: Tensor, shape: Sequence[int], stride: Sequence[int], offset: int) -> Tensor:
    """The packed ``values`` with that geometry. It may use their memory."""
    if not offset and values.stride() == stride and values.shape == shape:
        return values
    steps = zip(values.shape, values.stride(), stride, strict=True)
    if offset or any(size > 1 and has != needs for size, has, needs in steps):
        values = values.new_empty(offset + span(shape, stride)).as_strided(values.shape, stride, offset).copy_(values)
    return values.as_strided(shape, stride, offset).detach()
