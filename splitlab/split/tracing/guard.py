"""Deciding, quickly, whether an input or a change to the model calls for a new survey.

A stage runs the model's own code, so a change that this misses can't give a wrong result. At worst a stage lacks a
tensor, and says so.
"""

from collections.abc import Hashable, ValuesView
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ...core.internals.calls import BOOKKEEPING, BUFFERS, PARAMETERS, hook_tables, slots_of
from ...core.nest import children, tensors_in

_REMEMBERED = 64
_SHORT = 8  # A longer list in the model is more likely a log than a setting.
_SMALL = 64  # A larger integer is more likely a step count than a switch.


class Guard:
    """For each situation that has been surveyed, the least and the greatest size of each input dimension.

    A branch such as ``if len(x) > 1`` has then been seen both ways for every size in between.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.ranges: dict[Hashable, list[range]] = {}
        self.layout: list[int] = []
        self._views: list[ValuesView[Any]] = []  # Of every table of attributes, weights and hooks in the model.
        self._assigned: set[tuple[str, str]] = set()
        self._contents: list[int] | None = None

    def situation(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], assigned: set[tuple[str, str]]
    ) -> tuple[Hashable, list[int]]:
        """``assigned`` are the attributes that the model's forward sets itself."""
        if self._identities() != self._contents or assigned != self._assigned:
            self._assigned = assigned
            self._read_model(assigned)
        sizes: list[int] = []
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
        return (self._state, modes, _kind(args, sizes), _kind(kwargs, sizes)), sizes

    def covers(self, key: Hashable, sizes: list[int]) -> bool:
        return key in self.ranges and all(map(range.__contains__, self.ranges[key], sizes))

    def add(self, key: Hashable, sizes: list[int]) -> None:
        seen = self.ranges.pop(key, None) or [range(size, size + 1) for size in sizes]
        self.ranges[key] = [range(min(r.start, n), max(r.stop, n + 1)) for r, n in zip(seen, sizes, strict=True)]
        if len(self.ranges) > _REMEMBERED:
            del self.ranges[next(iter(self.ranges))]

    def _identities(self) -> list[int]:
        return list(map(id, chain.from_iterable(filter(None, self._views))))

    def _read_model(self, assigned: set[tuple[str, str]]) -> None:
        tables: dict[int, Any] = {}
        state: list[Any] = []
        kinds: dict[int, Hashable] = {}
        self.layout = []
        for name, module in self.model.named_modules():
            attributes, hooks = vars(module), hook_tables(module)
            registered = [attributes[PARAMETERS], attributes[BUFFERS], slots_of(module)]
            self.layout += [id(module), *(hash(key) for table in registered for key in table.keys())]  # noqa: SIM118
            state += [tuple(table) for table in hooks]
            tables |= {id(table): table for table in (attributes, *registered, *hooks)}
            for key, value in attributes.items():
                if key not in BOOKKEEPING and (name, key) not in assigned:
                    if id(value) not in kinds:
                        kinds[id(value)] = _kind(value, None, 2)
                        if not isinstance(value, list | tuple | Tensor) and (inside := children(value)):
                            tables[id(inside)] = inside
                    state.append(kinds[id(value)])
        self._views = [dict.values(table) for table in tables.values() if isinstance(table, dict)]
        self._state = hash((*self.layout, *state))
        self._contents = self._identities()


def _kind(value: Any, sizes: list[int] | None, depth: int = 4) -> Any:
    """As much of ``value`` as a branch is likely to depend on. The sizes of its tensors go to ``sizes``."""
    if isinstance(value, Tensor):
        if sizes is None or value.is_nested:
            return Tensor
        sizes += value.shape
        return value.dtype, value.ndim
    if value is None or isinstance(value, bool | str) or (isinstance(value, int) and abs(value) <= _SMALL):
        return repr(value)
    if isinstance(value, int | float):
        return type(value), value > 0, value < 0
    is_data = isinstance(value, list) and (len(value) > _SHORT if sizes is None else not tensors_in(value))
    if is_data or not depth:
        return type(value)
    return type(value), *((key, _kind(item, sizes, depth - 1)) for key, item in children(value).items())
