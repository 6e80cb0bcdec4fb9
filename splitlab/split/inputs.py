"""Running a torch call in one stage, on copies of the operands that are somewhere else."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..core.internals.engine import under_a_transform
from ..core.internals.storages import storage_of
from ..core.internals.tensors import base_of, version_of
from ..core.nest import map_operands, operands_in
from ..remote.calls import Calls
from ..remote.crossing import Place, cross, fetch_its_gradient, place_of
from ..remote.tensor import handle_of
from ..remote.transfer import can_travel
from .copies import Copies
from .edits import Mirror, update_before_backward
from .functions import keeps_statistics, reads_lengths

if TYPE_CHECKING:
    from .placement import Placement


class StageInputs:
    """What ``stage`` takes from other places in one pass. ``cut_output`` is what the stage before it returned.

    ``mirrors`` is the pass's table of copies, by their id. This adds to it.
    """

    def __init__(self, placement: "Placement", stage: int, cut_output: Any, mirrors: dict[int, Mirror]) -> None:
        self.placement, self.stage, self.place, self.mirrors = placement, stage, placement.places[stage], mirrors
        self.copies = Copies(self.place)
        self._crossed: dict[tuple[int, bool], Mirror] = {}
        """By the original's id, and whether the copy has a graph."""
        self._crossed_weights = placement.step.crossed_weights(stage) if placement.step else self._crossed
        lone = isinstance(cut_output, Tensor) and can_travel(cut_output) and cut_output.is_floating_point()
        self._cut_output = storage_of(cut_output) if lone and placement.compress else None

    def copy_of(self, tensor: Tensor) -> Tensor:
        """``tensor`` in this stage's place. All its uses in this stage share one crossing, and so one gradient."""
        if not handle_of(tensor) and not isinstance(self.place, Calls) and not is_ordinary(tensor):
            return tensor.to(self.place)
        needs_graph = tensor.requires_grad and torch.is_grad_enabled()
        crossed = self._crossed_weights if needs_graph and tensor.is_leaf else self._crossed
        if (earlier := crossed.get((id(tensor), needs_graph))) and (copy := earlier.reusable_copy()) is not None:
            return copy
        if not needs_graph:
            fetch_its_gradient(tensor)
        codec, step = self._codec_for(tensor), self.placement.step
        [values] = self.copies.of([tensor], codec)
        copy = cross(tensor, self.place, codec, values, step.next_turn() if step else None)
        if torch.is_grad_enabled():
            crossed[id(tensor), needs_graph] = self.mirrors[id(copy)] = Mirror(tensor, copy, codec)
        return copy

    def compute(self, function: Any, args: Any, kwargs: dict[str, Any], elsewhere: list[Tensor]) -> Any:
        """A call that should only make new tensors. If it does write to a copy, the original gets that too."""
        if reads_lengths(function):
            elsewhere = [operand for operand in elsewhere if operand.is_floating_point()]
        originals = {id(operand): operand for operand in elsewhere}
        copies = {key: self.copy_of(operand) for key, operand in originals.items()}
        versions = {key: version_of(copy) for key, copy in copies.items()}
        result = _call_on_copies(function, args, kwargs, copies)

        first, written = operands_in([*args, *kwargs.values()])[0], False
        for key, copy in copies.items():
            original = originals[key]
            if version_of(copy) != versions[key]:
                with torch.set_grad_enabled(torch.is_grad_enabled() and not original.is_leaf):
                    original.copy_(cross(copy, place_of(original)))
                self._forget(original)
                written = True
            elif keeps_statistics(function) and copy.dim() <= 1 and not copy.requires_grad and original is not first:
                if original.shape != copy.shape:
                    original.resize_(copy.shape)
                original.data.copy_(cross(copy, place_of(original)))
                self._forget(original)
        results = [tensor for tensor in operands_in([result]) if is_ordinary(tensor)]
        memory = {id(storage_of(copy)) for copy in copies.values() if can_travel(copy)} if results else set()
        if not any(id(storage_of(tensor)) in memory for tensor in results):
            self._follow_edits(results, copies)
            return result
        if written:
            return next((originals[key] for key, copy in copies.items() if copy is result), result)
        return function(*args, **kwargs)  # It was a view after all, as dropout is in eval mode.

    def write(self, function: Any, args: Any, kwargs: dict[str, Any], targets: list[Tensor]) -> Any:
        """An in-place call. It runs where its ``targets`` are, which may be an earlier stage's place."""
        place, ours = place_of(targets[0]), set(map(id, targets))
        others = {id(t): t for t in operands_in([*args, *kwargs.values()]) if id(t) not in ours}
        copies = {key: self._copy_in(place, operand) for key, operand in others.items() if place_of(operand) != place}
        for target in filter(can_travel, targets):
            self._forget(target)
        result = _call_on_copies(function, args, kwargs, copies)
        self._follow_edits(targets, copies)
        return result

    def _copy_in(self, place: Place, tensor: Tensor) -> Tensor:
        if place == self.place:
            return self.copy_of(tensor)
        copy = cross(tensor, place)
        if torch.is_grad_enabled() and is_ordinary(tensor):
            self.mirrors[id(copy)] = Mirror(tensor, copy)
        return copy

    def _follow_edits(self, results: list[Tensor], copies: dict[int, Tensor]) -> None:
        # A Relay's step updates the copies itself, before it sends them to its second device.
        if not (self.placement.kind == "Relay" and self.placement.step):
            update_before_backward(results, [self.mirrors[id(c)] for c in copies.values() if id(c) in self.mirrors])

    def _forget(self, tensor: Tensor) -> None:
        """Its storage has been written to."""
        self.copies.forget(tensor)
        for crossed in (self._crossed, self._crossed_weights):
            for key in [key for key, mirror in crossed.items() if storage_of(mirror.original) is storage_of(tensor)]:
                del crossed[key]

    def _codec_for(self, tensor: Tensor) -> str | None:
        """Only activations are compressed. Beside a cut's lone output, one that needs no gradient may be a mask."""
        placement = self.placement
        if placement.compress is None or (self.stage == 0 and not placement.open_ends):
            return None
        if storage_of(tensor) is self._cut_output:
            return placement.compress
        is_activation = tensor.requires_grad and not isinstance(base_of(tensor), nn.Parameter)
        return placement.compress if is_activation else None


def _call_on_copies(function: Any, args: Any, kwargs: dict[str, Any], copies: dict[int, Tensor]) -> Any:
    """``copies`` has what replaces an operand, by the operand's id."""
    args, kwargs = map_operands(lambda tensor: copies.get(id(tensor), tensor), args, kwargs)
    return function(*args, **kwargs)


def is_ordinary(tensor: Tensor) -> bool:
    """Not sparse, nested or quantized, and not one of ``torch.func``'s."""
    return can_travel(tensor) and not under_a_transform()
