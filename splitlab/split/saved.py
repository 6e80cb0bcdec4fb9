"""What a Relay's two devices hand each other: the weights one way, and the tensors that forward saved the other."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from ..core.errors import SplitlabError
from ..core.internals.engine import running_node
from ..core.internals.nodes import next_sequence_nr, sequence_nr
from ..core.internals.storages import no_torch_function, storage_of, version_counter_of
from ..core.internals.tensors import version_of
from ..core.interrupts import interrupt_safe
from ..core.walk import walk
from ..remote.crossing import CPU, Place, copy_all, fetch_gradient, fetch_its_gradient, place_of
from ..remote.layout import layout_of, offset_of
from ..remote.moving import Mover
from ..remote.tensor import handle_of, view_on
from ..remote.transfer import can_travel
from .copies import Copies
from .edits import Witness
from .placement import Placement
from .routing import Route


class SavedTensors:
    """`pack` puts each saved tensor in a slot, `send` swaps in a copy on the second device, and `unpack` returns that.

    With ``repeated``, a `RepeatOperators` reports every write to ``copies``.
    """

    def __init__(self, place: Place, repeated: bool) -> None:
        self.copies = Copies(place, watch_versions=not repeated)
        self.weights: list[tuple[Tensor, int, Tensor]] = []
        """Each weight, its version when it was copied for forward, and that copy."""
        self.crossed: list[tuple[Tensor, Tensor]] = []
        """Each tensor that forward has used on the first device through a copy, with that copy."""
        self._slots: list[weakref.ref[PackedTensor]] = []

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        try:
            with interrupt_safe(saved_tensors_hooks(self.pack, self.unpack)):
                yield
        finally:
            for slot in self._still_saved():  # An input that is changed in place would keep its own node alive.
                slot.tensor = slot.tensor.detach()

    def _still_saved(self) -> list["PackedTensor"]:
        return [slot for reference in self._slots if (slot := reference())]

    def pack(self, tensor: Tensor) -> "PackedTensor":
        with no_torch_function():
            slot = PackedTensor(tensor)
        self._slots.append(weakref.ref(slot))
        return slot

    def unpack(self, slot: "PackedTensor") -> Tensor:
        if version_of(slot.version_source) != slot.version:  # Autograd leaves this check to whoever has hooks.
            saver = node.name() if (node := running_node()) else "a node"
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a tensor of shape {tuple(slot.tensor.shape)} that {saver} saved is at version "
                f"{version_of(slot.version_source)}; expected version {slot.version} instead."
            )
        if slot.witness and slot.witness.saw_an_edit():
            raise SplitlabError(
                f"a tensor of shape {tuple(slot.tensor.shape)} that forward saved was edited through .data or NumPy "
                "during backward, after its copy had been sent. Edit a clone, or edit it in forward."
            )
        return slot.tensor

    def send(self) -> None:
        """Replace what the slots hold by copies on the second device. A weight is there already."""
        for weight, version, copy in self.weights:
            if version_of(weight) != version:
                self.copies.forget(copy)
        slots = [slot for slot in self._still_saved() if can_travel(slot.tensor)]
        # Some nodes read lengths in C++, with no operator. So lists of integers go when an operator uses them.
        later = {slot for slot in slots if _is_a_list_of_integers(slot.tensor) and not self.copies.has(slot.tensor)}
        self.copies.bytes += sum(slot.tensor.nbytes for slot in later)
        slots = [slot for slot in slots if slot not in later]
        views = {s: (weakref.ref(storage_of(s.tensor)), layout_of(s.tensor), offset_of(s.tensor)) for s in slots}
        for slot, copy in zip(slots, self.copies.of([slot.tensor for slot in slots]), strict=True):
            slot.tensor, slot.version_source = copy, version_counter_of(slot.version_source)
        self.copies.clear()
        self._watch_for_edits(views)
        self.weights, self.crossed = [], []

    def _watch_for_edits(self, views: "dict[PackedTensor, Any]") -> None:
        """Most of what forward saved has now been freed. What the user's code still holds, a hook could edit."""
        weights = {storage_of(copy) for *_, copy in self.weights}
        by_id = {id(copy): original for original, copy in self.crossed}
        by_storage = {storage_of(copy): original for original, copy in self.crossed}
        for slot, (reference, layout, offset) in views.items():
            if (storage := reference()) in weights:
                slot.tensor = by_id.get(id(slot.source()), slot.tensor)  # The weight itself, with any edit.
            elif storage in by_storage:
                slot.witness = Witness(by_storage[storage].detach(), weakref.ref(by_storage[storage]))
            elif storage is not None:
                slot.witness = Witness(view_on(storage, layout, offset), slot.source)


class PackedTensor:
    """What autograd keeps in place of a saved tensor."""

    __slots__ = ("__weakref__", "source", "tensor", "version", "version_source", "witness")

    def __init__(self, tensor: Tensor) -> None:
        # Autograd keeps an input itself, and so follows `h.data = other`. Of a node's own output it keeps an alias.
        is_output = tensor.grad_fn is not None and sequence_nr(tensor.grad_fn) == next_sequence_nr() - 1
        self.version_source = tensor.detach()
        self.tensor = self.version_source if is_output else tensor
        self.version = version_of(tensor)
        self.source = weakref.ref(self.tensor)
        self.witness: Witness | None = None


def _is_a_list_of_integers(tensor: Tensor) -> bool:
    return tensor.dim() == 1 and tensor.dtype is torch.int64 and place_of(tensor) == CPU


class WeightCopies:
    """The first device's copies of the weights. One that a worker hasn't written to since is used again."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self._latest: dict[tuple[int, int, Any], Tensor] = {}

    def copy_for_forward(self, route: Route, saved: SavedTensors) -> None:
        """Move the weights to the second device if they aren't there yet, and give ``route`` copies on the first."""
        placement, mover = self.placement, Mover()
        first, second = placement.places
        for weight in placement.model.parameters():
            placement.move(weight, second, mover)
        weights = [w for w in placement.model.parameters() if place_of(w) == second and can_travel(w)]
        if first == second:
            copies: list[Any] = weights
        else:
            keys = [(handle.id, handle.writes, id(w)) if (handle := handle_of(w)) else None for w in weights]
            copies = [self._latest.get(key) if key else None for key in keys]
            self.forget()
            fresh = iter(copy_all([w for w, copy in zip(weights, copies, strict=True) if copy is None], first))
            copies = [next(fresh) if copy is None else copy for copy in copies]
            self._latest = {key: copy for key, copy in zip(keys, copies, strict=True) if key}
        for weight, copy in zip(weights, copies, strict=True):
            route.preloaded.append((weight, copy))
            # If autograd saves the copy, backward uses the weight itself, which is on the second device already.
            saved.copies.add(copy, weight.detach(), watch_version=False)
            saved.weights.append((weight, version_of(weight), copy))

    def forget(self) -> None:
        self._latest = {}


def fetch_gradients_that_leave_the_pass(loss: Tensor, first_sequence_nr: int) -> None:
    """Backward runs on the second device down to the pass's first node. A graph from before that stays where it is."""

    def is_outside(node: Any) -> bool:
        return hasattr(node, "variable") or sequence_nr(node) < first_sequence_nr

    def bring_home(grads: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        return tuple(grad if (here := fetch_gradient(grad)) is None else here for grad in grads)

    for node in filter(is_outside, walk([loss.grad_fn], stop=is_outside)):
        if hasattr(node, "variable"):
            fetch_its_gradient(node.variable)
        else:
            node.register_prehook(bring_home)
