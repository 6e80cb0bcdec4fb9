"""Copying values to a worker and back. Nothing here is differentiable: that is ``crossing``."""

import contextlib
import math
import mmap
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ..core.contents import checksum, raw_bytes
from ..core.internals.storages import no_dispatch, no_torch_function, replace_memory, storage_of
from ..core.internals.tensors import is_legacy_batched
from ..core.interrupts import Interrupts
from ..link.codecs import Lossy
from . import tensor as remote
from .calls import CHUNK, LOCK, Calls, in_batches
from .layout import ALIGNMENT, bytes_of, geometry_of_a_copy, layout_of, pack, unpack

LARGE = 1 << 25
"""From this many bytes on, copies of whole storages go to a memory-mapped file."""


def has_its_own_operators(kind: type[Tensor]) -> bool:
    """Whether a subclass other than ours defines ``__torch_dispatch__``. A jagged tensor does; a Parameter doesn't."""
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ and not issubclass(kind, remote.RemoteTensor)


def can_travel(tensor: Tensor) -> bool:
    """Whether ``tensor`` is only numbers in a storage. Sparse, nested and quantized tensors are more than that."""
    if isinstance(tensor, remote.RemoteTensor):
        return True
    ordinary = not has_its_own_operators(type(tensor)) and not is_legacy_batched(tensor)
    return (
        ordinary and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
    )


def fingerprint(tensor: Tensor) -> Any:
    """A value that changes when ``tensor`` is written to, even through ``.data`` or NumPy, which count no version."""
    if handle := remote.handle_of(tensor):
        return handle.id, handle.writes
    with no_dispatch(), no_torch_function():
        return checksum(pack(fetch(tensor)).resolve_neg())


def numpy_may_write_to(tensor: Tensor) -> bool:
    """Memory that is NumPy's, or has been lent to it, can't be resized."""
    return not remote.handle_of(tensor) and not storage_of(tensor).resizable()


def upload(tensor: Tensor, calls: Calls, codec: str | None = None) -> Tensor:
    """A copy of ``tensor`` on a worker."""
    with LOCK:
        if isinstance(tensor, remote.RemoteTensor):
            tensor = fetch(tensor)
        id, (shape, stride, offset) = next(calls.ids), geometry_of_a_copy(tensor)
        copy = remote.new_tensor(calls, id, (tensor.dtype, shape, stride, False, False), offset)
        with no_dispatch(), no_torch_function():
            values = pack(tensor)
            calls.add_with_values(
                ("put", id, shape, stride, offset), Lossy(values, codec) if codec else values, values.nbytes
            )
        return copy


def start_fetch(tensors: Sequence[Tensor], codec: str | None = None) -> Callable[[], list[Tensor]]:
    """Ask for the values of ``tensors``, which are on workers. The result is a function that waits for them."""
    with LOCK:
        wanted: dict[Calls, list[Any]] = {}
        order = []
        for tensor in tensors:
            handle = storage_of(tensor).handle
            views = wanted.setdefault(handle.calls, [])
            order.append((handle.calls, len(views), geometry_of_a_copy(tensor)))
            views.append((handle.id, tensor.storage_offset(), layout_of(tensor)))
        replies = {calls: calls.request("get", views, codec) for calls, views in wanted.items()}

    def wait() -> list[Tensor]:
        with no_dispatch(), no_torch_function():
            values = {calls: calls.wait(reply) for calls, reply in replies.items()}
            return [unpack(values[calls][index], *geometry) for calls, index, geometry in order]

    return wait


def fetch(tensor: Tensor) -> Tensor:
    """The values of ``tensor`` as a plain tensor with no graph. It is a copy only if they were on a worker."""
    with LOCK:
        if handle := remote.handle_of(tensor):
            identity, wait = getattr(handle, "early", (None, None))
            if wait and identity == _identity(tensor, handle):
                return wait()[0].clone()
            return start_fetch([tensor])()[0]
    return remote.plain_view(tensor) if isinstance(tensor, remote.RemoteTensor) else tensor.detach()


def copy_here(tensor: Tensor) -> Tensor:
    """A copy of a plain tensor, on its device, with the strides that a worker's copy would have."""
    with no_dispatch(), no_torch_function():
        return unpack(pack(tensor).clone(), *geometry_of_a_copy(tensor))


def ask_early(tensor: Tensor) -> None:
    """Have a small tensor's values travel while this process does something else. `fetch` finds them."""
    with LOCK:
        if handle := remote.handle_of(tensor):
            handle.early = _identity(tensor, handle), start_fetch([tensor])


def _identity(tensor: Tensor, handle: "remote.Handle") -> Any:
    return layout_of(tensor), tensor.storage_offset(), handle.writes


def upload_bytes(values: Tensor, offset: int, calls: Calls) -> Any:
    """A storage on a worker that has ``values`` from ``offset`` on. They go in chunks, with no second copy here."""
    size, id = offset + len(values), next(calls.ids)
    with calls.counted_as_snapshots(), no_dispatch(), no_torch_function():
        calls.add(("allocate", id, size))
        copy = remote.new_tensor(calls, id, (torch.uint8, (size,), (1,), False, False))
        for start in range(0, len(values), calls.chunk):
            chunk = values[start : start + calls.chunk]
            calls.add_with_values(("write", id, offset + start), chunk, len(chunk))
    return storage_of(copy)


def copy_storages(storages: Sequence[UntypedStorage]) -> list[UntypedStorage]:
    """A copy of each on the CPU of this process. Large copies are in a temporary file, which takes no memory."""
    with LOCK, no_dispatch(), no_torch_function():
        sizes = [storage.nbytes() for storage in storages]
        chunks = _read_chunks(storages)
        if sum(sizes) < LARGE:
            copies = [torch.empty(size, dtype=torch.uint8, device="cpu") for size in sizes]
            for index, start, chunk in chunks:
                copies[index][start : start + len(chunk)] = chunk
        else:
            copies = _through_a_file(sizes, chunks)
    for copy in copies:
        storage_of(copy).made_here = True
    return list(map(storage_of, copies))


def _through_a_file(sizes: list[int], chunks: Iterable[tuple[int, int, Tensor]]) -> list[Tensor]:
    offsets = [0]
    for size in sizes:
        offsets.append(offsets[-1] + math.ceil(size / ALIGNMENT) * ALIGNMENT)
    with tempfile.TemporaryFile(prefix="splitlab-") as file:
        file.truncate(offsets[-1])
        for index, start, chunk in chunks:
            file.seek(offsets[index] + start)
            file.write(raw_bytes(chunk))
        file.flush()
        memory = mmap.mmap(file.fileno(), offsets[-1], access=mmap.ACCESS_COPY)
    return [
        torch.frombuffer(memory, dtype=torch.uint8, count=size, offset=offset)
        if size >= 1 << 16
        else torch.frombuffer(memory, dtype=torch.uint8)[offset : offset + size].clone()  # A buffer may be resized.
        for size, offset in zip(sizes, offsets, strict=False)
    ]


def _read_chunks(storages: Sequence[Any]) -> Iterator[tuple[int, int, Tensor]]:
    """Each chunk of bytes, with its storage's index and its place in that storage."""
    remote_chunks: dict[Calls, list[tuple[int, int, int]]] = {}
    for index, storage in enumerate(storages):
        most = storage.handle.calls.chunk if storage.handle else CHUNK
        for start in range(0, storage.nbytes(), most):
            size = min(most, storage.nbytes() - start)
            if storage.handle:
                remote_chunks.setdefault(storage.handle.calls, []).append((index, start, size))
            else:
                yield index, start, bytes_of(storage)[start : start + size].cpu()
    for calls, chunks in remote_chunks.items():
        for batch in in_batches(chunks, lambda chunk: chunk[2], calls.chunk):
            views = [
                (storages[i].handle.id, start, (torch.uint8, (size,), (1,), False, False)) for i, start, size in batch
            ]
            with calls.counted_as_snapshots():
                values = calls.ask("get", views, None)
            yield from ((index, start, chunk) for (index, start, _), chunk in zip(batch, values, strict=True))


def bring_home(storages: Iterable[Any]) -> None:
    """Give real memory to those of ``storages`` that are on a worker. Every tensor that views one follows."""
    with LOCK:
        away = list({id(storage): storage for storage in storages if storage.handle}.values())
        if away:
            for storage, copy in zip(away, copy_storages(away), strict=True):
                settle(storage, copy)


def settle(storage: Any, memory: UntypedStorage) -> None:
    """``storage`` takes ``memory`` for its own, and its worker frees what it had."""
    with Interrupts(allowed=False):
        replace_memory(storage, memory)
        handle, storage.handle, storage.made_here = storage.handle, None, True
        handle.calls.unused.append(handle)


def shared_copy(storage: Any) -> UntypedStorage:
    """The contents of ``storage``, to read only. While one caller holds the copy, the next gets the same one."""
    with LOCK:
        if not (handle := storage.handle):
            return storage
        with contextlib.suppress(AttributeError):
            writes, reference = handle.fetched
            if writes == handle.writes and (copy := reference()) is not None:
                return copy
        [copy] = copy_storages([storage])
        handle.fetched = handle.writes, weakref.ref(copy)
        return copy
