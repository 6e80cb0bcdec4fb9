"""Any nest of tensors as one tensor of a fixed size, which is all that a ``PipelineStage`` can send."""

import pickle
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...core.nest import distinct_tensors, map_tensors, tensors_in

_ALIGN = 16
EMPTY_SIZE = 256


def _padded(size: int) -> int:
    return -(-size // _ALIGN) * _ALIGN


def _label(nest: Any) -> bytes:
    """Everything but the values. A meta tensor keeps shape, dtype, memory layout and whether a gradient is wanted."""
    blanks = {id(t): torch.empty_like(t, device="meta", requires_grad=t.requires_grad) for t in tensors_in(nest)}
    return pickle.dumps(map_tensors(lambda tensor: blanks[id(tensor)], nest))


def size_of(nest: Any) -> int:
    """Enough bytes for ``nest``, and for the list of its gradients."""
    return EMPTY_SIZE + _padded(len(_label(nest))) + sum(_padded(tensor.nbytes) for tensor in distinct_tensors(nest))


def wrap(nest: Any, size: int, device: torch.device) -> Tensor:
    """The result is float32, since only a tensor that can have a gradient has a way back."""
    label = _label(nest)
    head = torch.frombuffer(bytearray(len(label).to_bytes(_ALIGN, "little") + label), dtype=torch.uint8)
    parcel = torch.zeros(size, dtype=torch.uint8, device=device)
    parcel[: len(head)] = head
    for tensor, place in _places(nest, parcel[_padded(len(head)) :]):
        place.copy_(tensor.detach())
    return parcel.view(torch.float32)


def unwrap(parcel: Tensor) -> Any:
    """What :func:`wrap` was given, as fresh leaves."""
    parcel = parcel.detach().view(torch.uint8)
    end = _ALIGN + int.from_bytes(parcel[:_ALIGN].cpu().numpy().tobytes(), "little")
    blanks = pickle.loads(parcel[_ALIGN:end].cpu().numpy().tobytes())
    filled = {
        id(blank): torch.empty_like(blank, device=parcel.device).copy_(place).requires_grad_(blank.requires_grad)
        for blank, place in _places(blanks, parcel[_padded(end) :])
    }
    return map_tensors(lambda blank: filled[id(blank)], blanks)


def _places(nest: Any, body: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    for tensor in distinct_tensors(nest):
        yield tensor, body[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        body = body[_padded(tensor.nbytes) :]
