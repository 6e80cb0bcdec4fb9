"""Python values as JSON, which is how they cross a cut: nothing in it can make the reader run code."""

import dataclasses
import enum
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...core.nest import ATOMS, children
from .ghost import opaque

NEW = ["tensor"]
_PLAIN = {kind.__name__: kind for kind in (tuple, list, set, frozenset)}
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_DEPTH = 8


class Reference(NamedTuple):
    """The form of the first tensor that crosses a cut."""

    shape: tuple[int, ...] = ()
    device: torch.device | None = None

    @classmethod
    def of(cls, tensors: Sequence[Tensor]) -> "Reference":
        return cls(() if tensors[0].is_nested else tensors[0].shape, tensors[0].device) if tensors else cls()


@dataclasses.dataclass(slots=True)
class Relative:
    """A size or a device. Where it is the same as the :class:`Reference`'s, None is written in its place.

    The notes of most models then don't depend on the batch, and need not cross at all.
    """

    value: Any
    dim: int | None = None

    def beside(self, first: Reference) -> Any:
        if isinstance(self.value, torch.device):
            return ["device", None if first.device == self.value else str(self.value)]
        if self.dim is not None:
            same = 0 <= self.dim < len(first.shape) and first.shape[self.dim] == self.value
            return ["dim", self.dim] if same else self.value
        shared = [None if size == other else size for size, other in zip(self.value, first.shape, strict=False)]
        return ["size", *shared, *self.value[len(shared) :]]


def encode(value: Any, tensor: Callable[[Tensor], Any], place: Callable[[Any], int | None], depth: int = 0) -> Any:
    """``tensor`` writes each tensor. ``place`` gives the number of a class or function that both sides know."""
    kind = type(value)
    if kind in ATOMS:
        return value
    if isinstance(value, Tensor):
        return tensor(value)
    if kind is torch.Size or kind is torch.device:
        return Relative(value)
    if kind in _CONSTANTS:
        return ["torch", str(value).removeprefix("torch.")]
    if isinstance(value, np.number | np.bool_) and type(value.item()) in ATOMS:
        return ["numpy", value.dtype.name, value.item()]

    def each(items: Any) -> list[Any]:
        return [encode(item, tensor, place, depth + 1) for item in items]

    if depth < _DEPTH:
        if kind in _PLAIN.values():
            return [kind.__name__, *each(value)]
        if kind is slice:
            return ["slice", *each((value.start, value.stop, value.step))]
        if kind is dict:
            return ["dict", each(value), each(value.values())]
        if kind.__module__ == "torch.return_types":
            return ["returned", kind.__name__, each(value)]
        if callable(value) or isinstance(value, enum.Enum):
            if (number := place(value)) is not None:
                return ["known", number]
        elif _is_record(value) and (number := place(kind)) is not None:
            return ["object", number, each(children(value)), each(children(value).values())]
    return ["opaque", kind.__name__]


def _is_record(value: Any) -> bool:
    """Whether ``children`` gives all that there is to ``value``."""
    if isinstance(value, tuple | list | dict) or dataclasses.is_dataclass(value):
        return True
    home = type(value).__module__.partition(".")[0]
    return hasattr(value, "__dict__") and (home == "types" or home not in {*sys.stdlib_module_names, "torch"})


def decode(note: Any, tensor: Callable[[list[Any]], Tensor], known: Sequence[Any], first: Reference) -> Any:
    """The value that :func:`encode` wrote. ``tensor`` reads what its namesake there wrote."""
    if type(note) is not list:
        return note

    def each(notes: list[Any]) -> list[Any]:
        return [decode(item, tensor, known, first) for item in notes]

    match note:
        case ["size", *sizes]:
            return torch.Size([first.shape[dim] if size is None else size for dim, size in enumerate(sizes)])
        case ["dim", dim]:
            return first.shape[dim]
        case ["device", name]:
            return first.device if name is None else torch.device(name)
        case ["torch", name] if isinstance(vars(torch).get(name), _CONSTANTS):
            return vars(torch)[name]
        case ["numpy", dtype, number]:
            return np.dtype(dtype).type(number)
        case [name, *items] if name in _PLAIN:
            return _PLAIN[name](each(items))
        case ["slice", *parts]:
            return slice(*each(parts))
        case ["dict", keys, values]:
            return dict(zip(each(keys), each(values), strict=True))
        case ["returned", name, items] if issubclass(kind := getattr(torch.return_types, name), tuple):
            return kind(each(items))
        case ["known", number]:
            return known[number]
        case ["object", number, keys, values]:
            return _rebuild(known[number], each(keys), each(values))
        case ["opaque", name]:
            return opaque(name)
    return tensor(note)


def _rebuild(kind: Any, keys: list[Any], values: list[Any]) -> Any:
    if issubclass(kind, tuple | list):
        return getattr(kind, "_make", kind)(values)
    made = kind.__new__(kind)
    for key, value in zip(keys, values, strict=True):
        if isinstance(made, dict):
            made[key] = value
        else:
            object.__setattr__(made, key, value)
    return made
