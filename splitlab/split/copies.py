"""Copies of tensors in another place, for the length of one pass. Each range of a storage travels once."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.internals.storages import storage_of
from ..core.internals.tensors import version_of
from ..core.strides import byte_range
from ..remote.crossing import Place, copy_all
from ..remote.layout import layout_of, offset_of, without_repeats
from ..remote.tensor import view_on
from ..remote.transfer import fingerprint, numpy_may_write_to


class CopiedRange(NamedTuple):
    """The bytes from ``start`` to ``end`` of a storage, as they were at ``version``, and their ``copy``."""

    start: int
    end: int
    version: int | None
    copy: Tensor
    only_for: Any
    """None if the copy has all those bytes in order, and so can serve any view of them. Else the one view's layout."""
    fingerprint: Any = None
    """Of those bytes, if NumPy shared them when they were copied."""


class Copies:
    """A cache of copies in one place. Views of one storage share a transfer.

    A write through ``.data`` is the caller's to report, with `forget`.
    """

    def __init__(self, place: Place, watch_versions: bool = True) -> None:
        self.place, self.watch_versions = place, watch_versions
        self.bytes = 0
        """How many have travelled, before compression."""
        self._ranges: weakref.WeakKeyDictionary[Any, list[CopiedRange]] = weakref.WeakKeyDictionary()

    def of(self, tensors: Sequence[Tensor], codec: str | None = None) -> list[Tensor]:
        """A copy of each, with no graph. Those that are still missing travel together."""
        for storage in set(map(storage_of, filter(numpy_may_write_to, tensors))):
            ranges = self._ranges.get(storage, [])
            ranges[:] = [copied for copied in ranges if copied.fingerprint == _fingerprint_of(copied, storage)]
        missing: list[Tensor] = []
        planned: dict[int, list[CopiedRange]] = {}
        for tensor in sorted(tensors, key=Tensor.numel, reverse=True):
            if self._find(tensor) is None:
                others = planned.setdefault(id(storage_of(tensor)), [])
                if not any(self._serves(copied, tensor) for copied in others):
                    others.append(self._describe(tensor, tensor))
                    missing.append(tensor)
        for tensor, copy in zip(missing, copy_all(missing, self.place, codec), strict=True):
            self.add(tensor, copy)
            self.bytes += without_repeats(tensor.shape, tensor.stride()).numel() * tensor.element_size()
        return [self._view(tensor) for tensor in tensors]

    def has(self, tensor: Tensor) -> bool:
        return self._find(tensor) is not None

    def add(self, tensor: Tensor, copy: Tensor, watch_version: bool = True) -> None:
        """``copy`` has the values of ``tensor`` already."""
        copied = self._describe(tensor, copy)
        if numpy_may_write_to(tensor):
            copied = copied._replace(fingerprint=_fingerprint_of(copied, storage_of(tensor)))
        self._ranges.setdefault(storage_of(tensor), []).append(
            copied if watch_version else copied._replace(version=None)
        )

    def forget(self, tensor: Tensor) -> None:
        """Its storage has been written to."""
        self._ranges.pop(storage_of(tensor), None)

    def clear(self) -> None:
        self._ranges.clear()

    def forget_others(self, tensor: Tensor) -> None:
        """``tensor`` and its copy have been written to alike, which other copies from its storage haven't seen."""
        if (copied := self._find(tensor)) is not None:
            self._ranges[storage_of(tensor)] = [copied]

    def _describe(self, tensor: Tensor, copy: Tensor) -> CopiedRange:
        layout = layout_of(tensor)
        _, shape, stride, conj, neg = layout
        has_gaps = not _is_dense(shape, stride)
        whole = not (has_gaps or conj or neg) and layout_of(copy) == layout
        return CopiedRange(*byte_range(tensor), version_of(tensor), copy, None if whole else layout)

    def _serves(self, copied: CopiedRange, tensor: Tensor) -> bool:
        if self.watch_versions and copied.version not in (None, version_of(tensor)):
            return False
        start, end = byte_range(tensor)
        if copied.only_for is not None:
            return start == copied.start and copied.only_for == layout_of(tensor)
        return copied.start <= start and end <= copied.end and tensor.dtype == copied.copy.dtype

    def _find(self, tensor: Tensor) -> CopiedRange | None:
        ranges = self._ranges.get(storage_of(tensor), ())
        return next((copied for copied in reversed(ranges) if self._serves(copied, tensor)), None)

    def _view(self, tensor: Tensor) -> Tensor:
        copied = self._find(tensor)
        assert copied is not None
        copy = copied.copy
        if copied.only_for is not None:
            return view_on(storage_of(copy), layout_of(copy), offset_of(copy))
        shift = offset_of(tensor) - copied.start // tensor.element_size()
        return view_on(storage_of(copy), layout_of(tensor), offset_of(copy) + shift)


def _fingerprint_of(copied: CopiedRange, storage: Any) -> Any:
    return fingerprint(view_on(storage, (torch.uint8, (copied.end - copied.start,), (1,), False, False), copied.start))


def _is_dense(shape: Sequence[int], stride: Sequence[int]) -> bool:
    """Whether it is a contiguous tensor, transposed or expanded."""
    length = 1
    for step, size in sorted(zip(stride, shape, strict=True)):
        if size > 1 and step:
            if step != length:
                return False
            length *= size
    return True
