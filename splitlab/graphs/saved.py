"""Describe what each node has saved for backward."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from ..core.internals.nodes import shape_of
from ..core.internals.saved import checkpoint_inputs, overwritten_slots, saved_slots
from ..core.internals.tensors import base_of, storages_of
from ..core.nest import children
from .data import Kind, Saved, State

_NARROWER = {torch.float64: torch.float16, torch.int64: torch.int8, torch.complex128: torch.complex64}


class SavedReader:
    """Recognizes a saved tensor by its memory, since a node often saves a view or a detached twin of it."""

    def __init__(self, known: Iterable[tuple[str | None, Tensor]]) -> None:
        self.names: dict[int, str | None] = {}
        self.owners: dict[int, list[Tensor]] = {}
        self.keys: dict[int, int] = {}
        self.checkpoints: set[object] = set()
        for name, tensor in known:
            self.names.setdefault(id(tensor), name)
            for storage in storages_of(tensor):
                self.owners.setdefault(storage, []).append(tensor)

    def saved_by(self, node: Node) -> Iterator[Saved]:
        slots = saved_slots(node)
        changed = overwritten_slots(node, slots)
        for slot in slots:
            if slot.state == "freed":
                yield Saved(slot.name, "freed")
            elif slot.state == "live":
                yield self._describe(slot.name, "overwritten" if slot.name in changed else "live", slot.data)
            elif (inputs := checkpoint_inputs(slot)) is not None:
                if slot.unpack_hook not in self.checkpoints:
                    self.checkpoints.add(slot.unpack_hook)
                    yield from (self._describe("checkpoint input", "live", tensor) for tensor in inputs)
                yield Saved(slot.name, "recomputed")
            else:
                packed = [self._describe(slot.name, "packed", tensor) for tensor in _directly_in(slot.data)]
                yield from packed or [Saved(slot.name, "packed")]
        # A custom Function may keep tensors on ctx, and backward never frees those.
        for attribute, value in getattr(node, "__dict__", {}).items():
            yield from (self._describe(f"ctx.{attribute}", "live", tensor) for tensor in _directly_in(value))

    def _describe(self, slot: str, state: State, tensor: Tensor) -> Saved:
        if _is_python_number(tensor):
            return Saved(slot, state, "number")
        storages = storages_of(tensor)
        owner = self._owner(tensor, storages, computed=slot.startswith("result") or tensor.grad_fn is not None)
        is_leaf = owner.is_leaf and owner.requires_grad
        kind: Kind = "parameter" if isinstance(owner, nn.Parameter) else "leaf" if is_leaf else "activation"
        size = tensor.numel() * tensor.element_size() if tensor.layout == torch.strided else sum(storages.values())
        # Addresses differ from run to run, so number the storages as they come.
        numbered = tuple((self.keys.setdefault(key, len(self.keys)), held) for key, held in storages.items())
        name = self.names.get(id(owner))
        return Saved(slot, state, kind, name, shape_of(tensor), size, device_name(tensor), numbered)

    def _owner(self, tensor: Tensor, storages: dict[int, int], computed: bool) -> Tensor:
        """The known tensor that ``tensor`` stands for, or else its own base."""
        base = base_of(tensor)
        for known in (tensor, base):
            if id(known) in self.names:
                return known
        for twin in self.owners.get(next(iter(storages), 0), ()):
            if isinstance(twin, nn.Parameter):
                return twin
            # Two slices of one data set are not each other, and a result is not the leaf that was detached from it.
            if _region(twin) == _region(tensor) and not (computed and twin.is_leaf):
                return twin
        return base


def device_name(tensor: Tensor) -> str:
    """Its worker, if it is on one, or else its device."""
    return str(getattr(tensor, "worker", None) or tensor.device)


def _region(tensor: Tensor) -> tuple[int, int]:
    return int(tensor.storage_offset()), tensor.numel()


def _directly_in(value: object) -> list[Tensor]:
    """One level only: deeper down, a hook's handle may lead to a store that holds every node's tensors."""
    return [
        item
        for item in ([value] if isinstance(value, Tensor) else children(value).values())
        if isinstance(item, Tensor)
    ]


def _is_python_number(tensor: Tensor) -> bool:
    """The 2 in ``w * 2`` is saved as a tensor, which gives itself away by yielding in type promotion."""
    narrow = None if tensor.dim() else _NARROWER.get(tensor.dtype)
    return narrow is not None and torch.result_type(tensor, torch.empty((), dtype=narrow, device="cpu")) == narrow
