"""Tensors on their way to the twin: each storage once, no parameter at all, and every stride as it was.

Strides and alignment choose the kernels, and so the last bits of a gradient. A parcel is a list of pieces to
send, and a plan for putting the tensors together again. The plan is text, which is much quicker to send than a nest.
"""

import functools
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ...core.internals.anatomy import memory_of, storages_of

T = TypeVar("T")
_ALIGNMENT = 64
_MESSAGE = 1 << 24


class Place(NamedTuple):
    """``start`` is in bytes."""

    dtype: torch.dtype
    start: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Place":
        return cls(tensor.dtype, int(tensor.storage_offset()) * tensor.itemsize, tuple(tensor.shape), tensor.stride())

    @classmethod
    def from_plan(cls, fields: list[Any]) -> "Place":
        return cls(getattr(torch, fields[0].removeprefix("torch.")), *fields[1:])

    @property
    def end(self) -> int:
        last = sum([(size - 1) * step for size, step in zip(self.shape, self.stride, strict=True)])
        return self.start + (0 if 0 in self.shape else (last + 1) * self.dtype.itemsize)

    def without_repeats(self) -> "Place":
        sizes = [size if step else min(size, 1) for size, step in zip(self.shape, self.stride, strict=True)]
        return Place(self.dtype, self.start, tuple(sizes), self.stride)

    def counted_from(self, origin: int) -> "Place":
        return Place(self.dtype, self.start - origin, self.shape, self.stride)

    def within(self, memory: Tensor, origin: int = 0) -> Tensor:
        offset = (origin + self.start) // self.dtype.itemsize
        view = torch.empty(0, dtype=self.dtype, device=memory.device)
        return view.set_(memory.untyped_storage(), offset, self.shape, self.stride)


def _is_dense(tensor: Tensor) -> bool:
    odd = tensor.is_nested or tensor.is_quantized or tensor.is_neg()
    return tensor.layout == torch.strided and not odd and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def can_travel(tensor: Tensor) -> bool:
    return (_is_dense(tensor) and type(tensor) is Tensor) or (tensor.is_sparse and tensor.is_coalesced())


def wrap(tensors: Sequence[Tensor | None], parameters: Mapping[str, Tensor]) -> tuple[str, list[Tensor]]:
    """The plan and the pieces. The pieces are views, not copies."""
    weights = defaultdict(list)
    for name, parameter in parameters.items():
        if _is_dense(parameter) and (whole := Place.of(parameter)).end - whole.start == parameter.nbytes:
            weights[memory_of(parameter)].append((name, whole))  # The twin lacks what lies in a parameter's gaps.
    labels: list[Any] = [None] * len(tensors)
    pieces: list[Tensor] = []
    sharing: dict[int, list[tuple[int, Tensor, Place]]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if tensor is None:
            continue
        if not _is_dense(tensor):
            labels[index] = [len(pieces)]
            pieces.append(tensor.detach())
            continue
        place, memory = Place.of(tensor), memory_of(tensor)
        for name, whole in weights.get(memory, ()):
            if whole.start <= place.start and place.end <= whole.end:
                labels[index] = name, place.counted_from(whole.start), tensor.is_conj(), whole.stride
                break
        else:
            sharing[memory].append((index, tensor, place))

    blocks = {}
    for views in sharing.values():
        origin, size, parts = _block({place.without_repeats() for _, _, place in views})
        for index, tensor, place in views:
            labels[index] = len(pieces), place.counted_from(origin), tensor.is_conj()
        blocks[len(pieces)] = size, [part.counted_from(origin) for part in parts]
        pieces += [part.within(views[0][1]) for part in parts]
    return json.dumps((labels, blocks), default=str), pieces


def _block(places: set[Place]) -> tuple[int, int, list[Place]]:
    """The origin and the size of the stretch of memory that ``places`` span, and the parts of it to send.

    That is all of it, or each place by itself if that is less, as for a column of a large table.
    """
    start, end = min([place.start for place in places]), max([place.end for place in places])
    origin = start - start % _ALIGNMENT
    if sum([math.prod(place.shape) * place.dtype.itemsize for place in places]) >= end - start:
        places = {Place(torch.uint8, start, (end - start,), (1,))}
    return origin, end - origin, list(places)


def unwrap(
    plan: str, pieces: Sequence[Tensor], parameters: Mapping[str, Tensor], devices: Sequence[torch.device]
) -> list[Tensor | None]:
    """The tensors that :func:`wrap` was given, each on its entry of ``devices``."""
    labels, blocks = json.loads(plan)

    @functools.cache
    def block(first: int, device: torch.device) -> Tensor:
        size, parts = blocks[str(first)]
        if parts[0] == ["torch.uint8", 0, [size], [1]]:
            return pieces[first].to(device)
        memory = torch.empty(size, dtype=torch.uint8, device=device)
        for number, part in enumerate(parts, first):
            Place.from_plan(part).within(memory).copy_(pieces[number])
        return memory

    def tensor(device: torch.device, home: Any, place: Any = None, conjugate: bool = False, stride: Any = ()) -> Tensor:
        """``home`` is a parameter's name, or the number of the first piece."""
        if place is None:
            return pieces[home].to(device)
        if isinstance(home, int):
            view = Place.from_plan(place).within(block(home, device))
        else:
            whole = parameters[home].detach()
            if whole.stride() != tuple(stride):  # One side has assigned to `.data`.
                whole = whole.new_empty_strided(whole.shape, stride).copy_(whole)
            view = Place.from_plan(place).within(whole, Place.of(whole).start)
        return view.conj() if conjugate else view

    return [label and tensor(device, *label) for label, device in zip(labels, devices, strict=True)]


def in_messages(items: Iterable[T], size: Callable[[T], int]) -> Iterator[tuple[list[T], int]]:
    """Runs of ``items``, and their sizes. Small messages bound the extra memory, and fit the shared memory."""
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
