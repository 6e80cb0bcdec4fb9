"""Reading the sizes of many tensors with few waits for a device."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

K = TypeVar("K")
_READABLE = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128}


def readable(tensor: Tensor | None) -> bool:
    """Whether there are numbers to read: it isn't on the meta device, fake, sharded, nested or quantized."""
    return (
        tensor is not None
        and tensor.dtype in _READABLE
        and not (tensor.is_meta or tensor.is_nested)
        and (type(tensor) is Tensor or not (hasattr(tensor, "__tensor_flatten__") or hasattr(tensor, "fake_mode")))
    )


def norms(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The norms of readable tensors, as scalars that haven't been read yet."""
    dense = [t if t.layout is torch.strided and not t.requires_grad else _dense(t) for t in tensors]
    return torch._foreach_norm(dense) if _are_plain(dense) else list(map(torch.linalg.vector_norm, dense))


def sizes_of(tensors: Mapping[K, Tensor | None]) -> dict[K, float]:
    """The magnitudes of those that are readable."""
    present = {key: tensor for key, tensor in tensors.items() if tensor is not None and readable(tensor)}
    return dict(zip(present, magnitudes(list(present.values())), strict=True)) if present else {}


def magnitudes(tensors: Sequence[Tensor]) -> list[float]:
    """A size for each readable tensor: 0 only if all of it is, and NaN or infinite only if some of it is."""
    sizes = numbers(norms(tensors))
    if 0 not in sizes and math.inf not in sizes:
        return sizes
    # A norm can underflow or overflow where the elements don't.
    doubtful = [index for index, size in enumerate(sizes) if size in (0, math.inf) and tensors[index].numel()]
    for index, size in zip(doubtful, numbers([_dense(tensors[index]).abs().max() for index in doubtful]), strict=True):
        sizes[index] = size
    return sizes


def numbers(scalars: Sequence[Tensor]) -> list[float]:
    """Read scalars, waiting once for each kind of tensor and device."""
    if len(scalars) < 2 or (_are_plain(scalars) and scalars[0].is_cpu):
        return [scalar.item() for scalar in scalars]
    groups: dict[object, list[Tensor]] = {}
    for scalar in scalars:
        groups.setdefault((type(scalar), scalar.device), []).append(scalar)
    values = {key: iter(torch.stack(group).tolist()) for key, group in groups.items()}
    return [next(values[type(scalar), scalar.device]) for scalar in scalars]


def _are_plain(tensors: Sequence[Tensor]) -> bool:
    """A subclass may keep its numbers elsewhere, so that each read is a wait, and mixing it with others a copy."""
    return set(map(type, tensors)) == {Tensor}


def _dense(tensor: Tensor) -> Tensor:
    tensor = tensor.detach() if tensor.requires_grad else tensor
    if tensor.layout is torch.strided:
        return tensor
    return tensor._values() if tensor.is_sparse else tensor.values()
