"""The worker's memory: one client's storages, by id."""

from typing import Any

import torch
from torch import Tensor

from ..core.errors import SplitlabError
from ..core.internals.storages import storage_of
from ..core.nest import map_tensors
from ..link.codecs import Lossy
from .calls import RESULTS_PER_CALL
from .layout import Layout, bytes_of, layout_of, pack, unpack, view_of


class StorageTable:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.tensors: dict[int, Tensor] = {}
        """For each storage, some tensor that views it."""
        self.uploads: list[Tensor] = []
        """The values that came with the current message, the next one last."""

    def view(self, layout: Layout, id: int, offset: int) -> Tensor:
        if (known := self.tensors.get(id)) is None:
            raise SplitlabError("it uses a tensor that was never computed, because of an earlier error.")
        dtype, shape, stride, conj, neg = layout
        if known.dtype is dtype and not (conj or neg or dtype.is_complex or known.is_neg()):
            return known.as_strided(shape, stride, offset)
        return view_of(storage_of(known), layout, offset)

    def put(self, id: int, *geometry: Any) -> None:
        self.tensors[id] = unpack(self.uploads.pop().to(self.device), *geometry)

    def allocate(self, id: int, size: int) -> None:
        self.tensors[id] = torch.empty(size, dtype=torch.uint8, device=self.device)

    def zeros(self, id: int, count: int, dtype: torch.dtype) -> None:
        self.tensors[id] = torch.zeros(count, dtype=dtype, device=self.device)

    def write(self, id: int, start: int) -> None:
        chunk = self.uploads.pop()
        bytes_of(storage_of(self.tensors[id]))[start : start + len(chunk)] = chunk

    def get(self, views: list[tuple[int, int, Layout]], codec: str | None) -> list[Any]:
        values = [pack(self.view(layout, id, offset)) for id, offset, layout in views]
        return [Lossy(tensor, codec) for tensor in values] if codec else values

    def stored_ids(self) -> list[int]:
        return list(self.tensors)

    def free(self, ids: list[int]) -> None:
        for id in ids:
            self.tensors.pop(id, None)

    def free_results(self, first: int) -> None:
        """Those of a call that the client has stopped waiting for."""
        self.free([id for id in self.tensors if first <= id < first + RESULTS_PER_CALL])

    def keep(self, result: Any, first_id: int, ids: dict[int, int]) -> tuple[Any, list[Any]]:
        """Store the tensors of ``result``. Returns it with a number for each, and a description for each number.

        ``ids`` has those of the storages that are here already, by Python's ``id``.
        """
        kept: list[Any] = []

        def keep(tensor: Tensor) -> Tensor:
            if tensor.layout is not torch.strided or tensor.is_nested:
                raise TypeError(f"only dense tensors can be kept on a worker, and this one is {tensor.layout}.")
            there = tensor.detach().to(self.device)
            storage = storage_of(there)
            number = ids.setdefault(id(storage), first_id + len(kept))
            self.tensors.setdefault(number, there)
            kept.append((number, storage.nbytes(), layout_of(there), there.storage_offset(), tensor.requires_grad))
            return torch.tensor(len(kept) - 1)

        return map_tensors(keep, result), kept
