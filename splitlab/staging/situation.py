"""As much of a model and its input as a branch in ``forward`` is likely to depend on.

A new situation calls for a new trace. A stage runs the model's own code, so a change that this misses can't give a
wrong result: at worst a stage lacks a tensor, and says so.
"""

import operator
from collections.abc import Collection, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from ..core.devices import DEVICE_TYPES
from ..core.internals.modules import BOOKKEEPING, BUFFERS, HOOKS, PARAMETERS
from ..core.nest import children, tensors_in

_TABLES = operator.attrgetter(PARAMETERS, BUFFERS, *HOOKS)
_SWITCHES = frozenset({type(None), bool, str})
_SHORT = 8  # A longer list in the model is more likely a log than a setting.
_SMALL = 64  # A larger integer is more likely a step count than a switch.


def model_situation(model: nn.Module, assigned: Collection[tuple[str, str]]) -> int:
    """A hash of its modules, hooks and settings. ``assigned`` are the attributes that its forward sets itself."""
    found: list[Any] = []
    kinds: dict[int, Hashable] = {}  # Many modules share one config.
    for name, module in model.named_modules():
        attributes = vars(module)
        found += id(module), *(tuple(table.keys()) for table in _TABLES(module) if table)
        for key in attributes.keys() - BOOKKEEPING:
            if (name, key) not in assigned:
                if id(value := attributes[key]) not in kinds:
                    kinds[id(value)] = _kind(value, None, depth=2)
                found.append(kinds[id(value)])
    return hash(tuple(found))


def input_situation(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Hashable, list[int]]:
    """The kinds of the inputs with torch's modes, and apart from those the sizes of all tensors."""
    sizes: list[int] = []
    modes = torch.is_grad_enabled(), *map(torch.is_autocast_enabled, DEVICE_TYPES)
    return (modes, _kind(args, sizes), _kind(kwargs, sizes)), sizes


def _kind(value: Any, sizes: list[int] | None, depth: int = 4) -> Any:
    if type(value) in _SWITCHES or (isinstance(value, int) and abs(value) <= _SMALL):
        return repr(value)
    if isinstance(value, int | float):
        return type(value), value > 0, value < 0
    if isinstance(value, Tensor):
        if sizes is None or value.is_nested:
            return Tensor
        sizes += value.shape
        return value.dtype, value.ndim
    is_data = isinstance(value, list) and (len(value) > _SHORT if sizes is None else not tensors_in(value))
    if is_data or not depth:
        return type(value)
    return type(value), *((key, _kind(item, sizes, depth - 1)) for key, item in children(value).items())
