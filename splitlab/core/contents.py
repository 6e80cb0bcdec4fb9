"""A tensor's bytes, and noticing that they have changed: a write through ``.data`` advances no version counter."""

import ctypes
import zlib
from typing import Any

import torch
from torch import Tensor

from .internals.tensors import version_of

_Bytes = ctypes.c_ubyte * (1 << 46)
_SMALL = 1 << 16
# Sums of runs of 8-byte words. A prime length keeps the runs out of step with rows, so swapping two rows shows.
_RUN = 8 * 509


def checksum(tensor: Tensor) -> Any:
    """It reads the tensor about as fast as memory allows."""
    if tensor.layout != torch.strided:
        return version_of(tensor)
    if tensor.is_cpu and tensor.nbytes <= _SMALL and tensor.is_contiguous():
        return zlib.crc32(raw_bytes(tensor.resolve_conj()))
    data = tensor.detach()
    if not data.is_contiguous():
        data = data.permute(sorted(range(data.dim()), key=data.stride, reverse=True)).contiguous()
    raw = data.as_strided((data.numel(),), (1,)).resolve_conj().view(torch.uint8)
    if raw.storage_offset() % 8:
        raw = raw.clone()
    # Changes within a run can cancel, as two counters' do, so a small tensor is read byte by byte.
    if len(raw) > _SMALL:
        whole = len(raw) - len(raw) % _RUN
        sums = raw[:whole].view(torch.int64).view(-1, _RUN // 8).sum(1)
        raw = torch.cat([sums.view(torch.uint8), raw[whole:]])
    return zlib.crc32(raw_bytes(raw.cpu()))


def raw_bytes(tensor: Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor. ``numpy()`` would forbid resizing it ever after, which observers do."""
    window: Any = _Bytes.from_address(tensor.data_ptr() or 1)
    window.owner = tensor
    return memoryview(window).cast("B")[: tensor.nbytes]
