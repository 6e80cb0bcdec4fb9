"""Tensors on their way to the twin: each storage once, no parameter at all, and every stride as it was.

Strides and alignment choose the kernels, and so the last bits of a gradient.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ...core.internals.anatomy import memory_of, storages_of

T = TypeVar("T")
_ALIGNMENT = 64
_MESSAGE = 1 << 22

Block = tuple[int, list[tuple[Any, Tensor]]]
"""A size in bytes, and the parts of it that are used: where each lies, and its values."""
Label = tuple[Any, ...] | None
"""A block's number or a parameter's name, a place in it, whether it is conjugated, and a parameter's strides."""


class Place(NamedTuple):
    """``start`` is in bytes."""

    dtype: torch.dtype
    start: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Place":
        return cls(tensor.dtype, int(tensor.storage_offset()) * tensor.itemsize, tuple(tensor.shape), tensor.stride())

    @property
    def end(self) -> int:
        last = sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        return self.start + (0 if 0 in self.shape else (last + 1) * self.dtype.itemsize)

    def without_repeats(self) -> "Place":
        sizes = (size if step else min(size, 1) for size, step in zip(self.shape, self.stride, strict=True))
        return self._replace(shape=tuple(sizes))

    def counted_from(self, origin: int) -> tuple[Any, ...]:
        return self.dtype, self.start - origin, self.shape, self.stride

    def within(self, memory: Tensor, origin: int = 0) -> Tensor:
        offset = (origin + self.start) // self.dtype.itemsize
        view = torch.empty(0, dtype=self.dtype, device=memory.device)
        return view.set_(memory.untyped_storage(), offset, self.shape, self.stride)


def _is_dense(tensor: Tensor) -> bool:
    odd = tensor.is_nested or tensor.is_quantized or tensor.is_neg()
    return tensor.layout == torch.strided and not odd and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def can_travel(tensor: Tensor) -> bool:
    return (_is_dense(tensor) and type(tensor) is Tensor) or (tensor.is_sparse and tensor.is_coalesced())


def wrap(tensors: Sequence[Tensor | None], parameters: Mapping[str, Tensor]) -> tuple[list[Label], list[Block]]:
    """A label for each tensor, and the blocks that the labels point into. The blocks are views, not copies."""
    weights = defaultdict(list)
    for name, parameter in parameters.items():
        weights[memory_of(parameter)].append(name)
    labels: list[Label] = [None] * len(tensors)
    blocks: list[Block] = []
    sharing: dict[int, list[tuple[int, Tensor, Place]]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if tensor is None:
            continue
        if not _is_dense(tensor):
            labels[index] = len(blocks), None, False
            blocks.append((0, [(None, tensor.detach())]))
            continue
        place, memory = Place.of(tensor), memory_of(tensor)
        if home := next((name for name in weights.get(memory, ()) if _holds(parameters[name], place)), None):
            whole = Place.of(parameters[home])
            labels[index] = home, place.counted_from(whole.start), tensor.is_conj(), whole.stride
        else:
            sharing[memory].append((index, tensor, place))
    for views in sharing.values():
        origin, block = _block(views[0][1], {place.without_repeats() for _, _, place in views})
        for index, tensor, place in views:
            labels[index] = len(blocks), place.counted_from(origin), tensor.is_conj()
        blocks.append(block)
    return labels, blocks


def _holds(parameter: Tensor, place: Place) -> bool:
    """The twin doesn't have what lies in a parameter's gaps."""
    whole = Place.of(parameter)
    return whole.end - whole.start == parameter.nbytes and whole.start <= place.start and place.end <= whole.end


def _block(memory: Tensor, places: set[Place]) -> tuple[int, Block]:
    """The stretch that ``places`` span, or each by itself if that is less, as for a column of a large table."""
    start, end = min(place.start for place in places), max(place.end for place in places)
    origin = start - start % _ALIGNMENT
    if sum(torch.Size(place.shape).numel() * place.dtype.itemsize for place in places) >= end - start:
        places = {Place(torch.uint8, start, (end - start,), (1,))}
    return origin, (end - origin, [(place.counted_from(origin), place.within(memory)) for place in places])


def unwrap(
    labels: Sequence[Label], blocks: Sequence[Block], parameters: Mapping[str, Tensor], devices: Sequence[torch.device]
) -> list[Tensor | None]:
    """The tensors that :func:`wrap` was given, each on its entry of ``devices``."""
    memories: dict[int, Tensor] = {}

    def tensor(device: torch.device, home: int | str, place: Any, conjugate: bool, stride: Any = None) -> Tensor:
        if isinstance(home, str):
            whole = parameters[home]
            if whole.stride() != stride:  # One side has assigned to `.data`.
                whole = whole.new_empty_strided(whole.shape, stride).copy_(whole.detach())
            view = Place(*place).within(whole, Place.of(whole).start)
        elif place is None:
            view = blocks[home][1][0][1].to(device)
        else:
            if home not in memories:
                memories[home] = _memory(*blocks[home], device)
            view = Place(*place).within(memories[home])
        return view.conj() if conjugate else view

    return [None if label is None else tensor(device, *label) for label, device in zip(labels, devices, strict=True)]


def _memory(size: int, parts: list[tuple[Any, Tensor]], device: torch.device) -> Tensor:
    if parts[0][0] == (torch.uint8, 0, (size,), (1,)):
        return parts[0][1].to(device)
    memory = torch.empty(size, dtype=torch.uint8, device=device)
    for place, values in parts:
        Place(*place).within(memory).copy_(values)
    return memory


def in_messages(items: Iterable[T], size: Callable[[T], int]) -> Iterator[tuple[list[T], int]]:
    """Runs of ``items``, and their sizes. Each is small enough to stay in the cache from one copy to the next."""
    run: list[T] = []
    total = 0
    for item in items:
        if run and total + size(item) > _MESSAGE:
            yield run, total
            run, total = [], 0
        run.append(item)
        total += size(item)
    if run:
        yield run, total


def size_of(tensor: Tensor) -> int:
    return tensor.nbytes if tensor.layout == torch.strided else sum(storages_of(tensor).values())


def block_size(block: Block) -> int:
    return sum(size_of(values) for _, values in block[1])
