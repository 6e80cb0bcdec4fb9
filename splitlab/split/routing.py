"""One pass through a model: each torch call computes in the current stage's place.

An operand that is elsewhere crosses, and the call gets the copy. A weight moves instead, if this is its first use. The
model's code never holds a copy: views and in-place calls run where their tensor is, so aliases behave as they would.
"""

import functools
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..core.internals.compiling import eager_only
from ..core.internals.engine import under_a_transform
from ..core.internals.modes import UnseenMode, function_mode_count, keep_fused_kernels, pop_function_modes
from ..core.internals.storages import storage_of
from ..core.internals.tensors import base_of
from ..core.interrupts import Interrupts
from ..core.nest import distinct_tensors, operands_in
from ..remote.calls import Calls
from ..remote.crossing import CPU, Place, place_of
from ..remote.current_stage import in_stage, stages
from ..remote.moving import Mover
from ..remote.tensor import handle_of, zeros_on
from ..remote.transfer import bring_home, can_travel
from .edits import KeptAlike, Mirror
from .functions import Does, what_it_does, what_this_call_does
from .inputs import StageInputs, is_ordinary

if TYPE_CHECKING:
    from .placement import Placement


class _Current(threading.local):
    route: "Route | None" = None


current = _Current()
_LOOKS = Does.LOOKS
_BLANKS = {torch.zeros, torch.empty}


class Route(UnseenMode):
    """A ``TorchFunctionMode`` that sees each torch call of a pass, and copies its inputs to the current stage.

    ``is_whole_model`` says that the pass began outside all the cuts, so that it finds out each module's stage.
    """

    def __init__(self, placement: "Placement", is_whole_model: bool, moves_weights: bool = True) -> None:
        super().__init__()
        self.placement, self.is_whole_model, self.moves_weights = placement, is_whole_model, moves_weights
        self.stage = -1
        self.place: Place = CPU
        self.calls_so_far: dict[nn.Module, int] = {}
        """For each module that a cut follows."""
        self.last_cut = 0
        self.lists_entered: set[int] = set()
        self.used: set[int] = set()
        """The ids of the tensors that this pass has used where they are. A weight among them no longer moves."""
        self.preloaded: list[tuple[Tensor, Tensor]] = []
        """Tensors whose copy is in the first stage's place already, each with that copy."""
        self.mirrors: dict[int, Mirror] = {}
        """For each copy that autograd may have saved, by the copy's id."""
        self._handed_over: list[KeptAlike] = []
        self._mover = Mover()

    def enter_stage(self, stage: int, output: Any = None) -> None:
        """``output`` is what the stage before it returned."""
        self.leave_stage()
        self.stage, self.place = stage, self.placement.places[stage]
        self.inputs = StageInputs(self.placement, stage, output, self.mirrors)
        while self.preloaded:
            self.inputs.copies.add(*self.preloaded.pop())
        stages.begin(self.place)
        if step := self.placement.step:
            step.enter_stage(stage, output)

    def hand_over(self, output: Any) -> Any:
        """What the model's code gets for a cut's ``output``. On a GPU of this process, that is a copy after all.

        A checkpoint or a custom Function uses it again in backward, where no route is there to bring it.
        """
        if isinstance(self.place, Calls) or not isinstance(output, Tensor) or not is_ordinary(output):
            return output
        if output.device == self.place or handle_of(output):
            return output
        copy = self.inputs.copy_of(output)
        self._handed_over.append(KeptAlike(output, copy))
        return copy

    def leave_stage(self) -> None:
        for pair in self._handed_over:
            pair.repeat_inplace_change()
        if isinstance(self.place, Calls):
            self.place.start_working()

    def finish(self, output: Any) -> None:
        """Forward has returned ``output``."""
        self.leave_stage()
        for mirror in filter(Mirror.changed_in_place, self.mirrors.values()):
            mirror.drop_graphs()
        for pair in self._handed_over:
            pair.follow_into_backward(distinct_tensors(output))

    def update_copies(self) -> list[tuple[Tensor, Tensor]]:
        """Give the copies their originals' edits, and stop following them. Returns each original with its copy."""
        pairs = [(mirror.original, mirror.copy) for mirror in self.mirrors.values() if mirror.copy is not None]
        while self.mirrors:
            self.mirrors.popitem()[1].update()
        return pairs

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        keep_fused_kernels(sys._getframe(1))
        if what_it_does(function) is _LOOKS or current.route is not self:
            return function(*args, **kwargs)
        operands = operands_in([*args, *kwargs.values()] if kwargs else args)
        place = self.place
        for operand in operands:
            if place_of(operand) != place:
                return self._call_across(function, args, kwargs, operands)
        self.used.update(map(id, operands))
        if function in _BLANKS and not operands and isinstance(place, Calls):
            return zeros_on(place, function(*args, **kwargs))  # The stage is about to fill it.
        return function(*args, **kwargs)

    def _call_across(self, function: Any, args: Any, kwargs: dict[str, Any], operands: list[Tensor]) -> Any:
        """A call with an operand that is not in this stage's place.

        A weight moves here at its first use. A view or an in-place call runs where its tensor is. Any other call gets
        copies of its operands, and runs here.
        """
        transformed = under_a_transform()
        for pair in self._handed_over:
            pair.repeat_inplace_change()
        for operand in operands if self.moves_weights and not transformed else ():
            target = (self.placement.weights_stay_on if isinstance(operand, nn.Parameter) else None) or self.place
            if id(operand) not in self.used and place_of(operand) != target and self._is_a_weight(operand):
                self.placement.move(operand, target, self._mover)
        self.used.update(map(id, operands))
        does, place = what_this_call_does(function, args, kwargs), self.place
        elsewhere = [operand for operand in operands if place_of(operand) != place]
        if does is Does.VIEWS or not elsewhere:
            return function(*args, **kwargs)
        places = set(map(place_of, operands))
        meets_a_worker = any(isinstance(each, Calls) for each in (place, *places))
        # A transform's tensors can't cross to a worker, nor can sparse ones. Each operator finds a place for those.
        if meets_a_worker and (transformed or not all(map(can_travel, operands))):
            return function(*args, **kwargs)
        if does is Does.WRITES:
            return self._write(function, args, kwargs, operands)
        if len(places) == 1 and all(map(_is_bookkeeping, operands)):
            return function(*args, **kwargs)
        return self.inputs.compute(function, args, kwargs, elsewhere)

    def _write(self, function: Any, args: Any, kwargs: dict[str, Any], operands: list[Tensor]) -> Any:
        targets = operands_in([kwargs["out"]] if kwargs.get("out") is not None else args[:1]) or operands[:1]
        target = targets[0]
        takes_ours = any(place_of(operand) == self.place for operand in operands)
        if self.place == CPU and takes_ours and handle_of(target) and not self._is_a_weight(base_of(target)):
            bring_home([storage_of(target)])  # Or the worker would see this stage's tensors, the labels among them.
        result = self.inputs.write(function, args, kwargs, targets)
        for pair in self._handed_over:
            pair.update()
        return result

    def _is_a_weight(self, tensor: Tensor) -> bool:
        if not tensor.is_leaf:
            return False
        return id(tensor) in (self._parameters if isinstance(tensor, nn.Parameter) else self._buffers)

    @functools.cached_property
    def _parameters(self) -> set[int]:
        return set(map(id, self.placement.model.parameters()))

    @functools.cached_property
    def _buffers(self) -> set[int]:
        return self.placement.buffer_ids()


def _is_bookkeeping(tensor: Tensor) -> bool:
    """Masks, positions, labels and single numbers are worked on where they are, since Python often reads them next."""
    return not tensor.requires_grad and not (tensor.dim() and (tensor.is_floating_point() or tensor.is_complex()))


def run_routed(route: Route, stage: int, function: Callable[[], Any]) -> Any:
    """``function()``, with ``route`` as the current one, from ``stage`` on."""
    outer, placement, depth = current.route, route.placement, function_mode_count()
    as_before = Interrupts(allowed=Interrupts.are_allowed())
    # An interrupt in the middle of the rest would leave this stage current for good.
    with (
        Interrupts(allowed=False),
        eager_only(),
        placement.autocast_everywhere(),
        in_stage(placement.places[stage]),
    ):
        try:
            current.route = route
            placement.running += 1
            route.enter_stage(stage)
            route.__enter__()
            with as_before:
                result = function()
        finally:
            current.route = outer
            placement.running -= 1
            pop_function_modes(depth)
    route.finish(result)
    return result
