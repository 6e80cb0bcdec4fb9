"""``send="inputs"``: the second device repeats each of forward's operators, and so has what forward saved already.

Only operators are repeated. The model's Python runs once.
"""

from typing import Any

import torch
from torch import Tensor

from ..core.internals.modes import EagerDispatchMode
from ..core.internals.storages import no_torch_function, storage_of
from ..core.nest import map_operands, operands_in
from ..remote.crossing import CPU, Place, device_behind, place_of
from ..remote.dispatch import operator_of, written_by
from ..remote.plans import RemoteOperator
from ..remote.transfer import can_travel, has_its_own_operators
from .copies import Copies


class RepeatOperators(EagerDispatchMode):
    """``copies`` gets a copy of each result. It sends whatever else is needed: the batch, constants, and buffers."""

    def __init__(self, first: Place, copies: Copies) -> None:
        super().__init__()
        self.first, self.copies = first, copies
        self.same_draws = all(device_behind(place) == CPU for place in (first, copies.place))

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(has_its_own_operators, types)):
            return NotImplemented  # A subclass, such as a jagged tensor, goes first. Its plain operators come here.
        kwargs, operator = kwargs or {}, operator_of(function)
        if operator.is_view or (operator.is_inplace_view and not operator.resizes):
            return function(*args, **kwargs)
        with no_torch_function():
            operands = operands_in([*args, *kwargs.values()])
            written = [tensor for tensor in written_by(operator, args, kwargs) if can_travel(tensor)]
            if not self._can_repeat(operator, operands, [*args, *kwargs.values()]):
                return self._once(function, args, kwargs, written)
            copies = dict(zip(map(id, operands), self.copies.of(operands), strict=True))
            if any(storage_of(copies[id(tensor)]) is storage_of(tensor) for tensor in written):
                return function(*args, **kwargs)  # A weight, where both devices are one.
            far_args, far_kwargs = map_operands(lambda tensor: copies[id(tensor)], args, kwargs)
            state = torch.get_rng_state() if operator.is_random else None
            repeated = function(*far_args, **far_kwargs)
            if state is not None:
                torch.set_rng_state(state)
            result = function(*args, **kwargs)
            for tensor in written:
                self.copies.forget_others(tensor)
            for here, there in zip(operands_in([result]), operands_in([repeated]), strict=False):
                if id(here) not in copies and can_travel(here) and here.shape == there.shape:
                    self.copies.add(here, there)
            return result

    def _can_repeat(self, operator: RemoteOperator, operands: list[Tensor], arguments: list[Any]) -> bool:
        if not operands or not operator.is_aten or operator.resizes or operator.runs_only_here:
            return False
        own_generator = any(isinstance(argument, torch.Generator) for argument in arguments)
        if operator.is_random and "for_cpu" not in operator.name and (own_generator or not self.same_draws):
            return False
        gives_tensors = bool(operator.writes) or any("Tensor" in kind for kind in operator.returns)
        return gives_tensors and all(can_travel(operand) and place_of(operand) == self.first for operand in operands)

    def _once(self, function: Any, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
        """The results are sent later, if they are needed."""
        for tensor in written:
            self.copies.forget(tensor)
        return function(*args, **kwargs)
