"""Putting back what a forward pass changes: Python objects, buffers and random streams."""

from collections import defaultdict, deque
from collections.abc import Iterable, MutableMapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..core.internals.modules import buffer_table, global_hooks, parameter_table
from ..core.internals.tensors import set_version, version_of
from ..core.streams import read_streams, write_streams
from .reach import changed_keys, contents_of, is_container, within_reach, write_contents

_DEPTH = 5


class PythonState:
    """A shallow copy of each container that ``modules``, their hooks and ``inputs`` reach within a few steps.

    With ``deep=False`` only the modules' attributes are copied.
    """

    def __init__(self, modules: Iterable[nn.Module], inputs: Any = (), deep: bool = True) -> None:
        modules = list(modules)
        tables = [table for each in modules for table in (vars(each), parameter_table(each), buffer_table(each))]
        reached = within_reach([*modules, *inputs, *global_hooks()], _DEPTH) if deep else []
        self.containers = {id(each): each for each in (*tables, *reached) if is_container(each)}
        self.saved = {key: contents_of(container) for key, container in self.containers.items()}

    @cached_property
    def holders(self) -> dict[int, list[tuple[Any, Any]]]:
        """By the id of each saved value, the containers that hold it, each with the key."""
        found = defaultdict(list)
        for identity, contents in self.saved.items():
            for key, value in contents.items():
                found[id(value)].append((self.containers[identity], key))
        return found

    def changes(self) -> dict[int, dict[Any, Any]]:
        """The present contents of the containers that have changed."""
        contents = {key: contents_of(container) for key, container in self.containers.items()}
        return {key: now for key, now in contents.items() if changed_keys(self.saved[key], now)}

    def restore(self) -> None:
        for key in self.changes():
            write_contents(self.containers[key], self.saved[key])

    def undo(self, changes: dict[int, dict[Any, Any]]) -> None:
        """Take back earlier ``changes``, but keep what has been done since."""
        for key, changed in changes.items():
            container, before, now = self.containers[key], self.saved[key], contents_of(self.containers[key])
            if isinstance(container, MutableMapping):
                undone = changed_keys(before, changed) - changed_keys(changed, now)
                now = {name: value for name, value in now.items() if name not in undone}
                now |= {name: value for name, value in before.items() if name in undone}
            elif isinstance(container, list | deque) and not changed_keys(changed, now) & {*changed}:
                now = dict(enumerate([*before.values(), *list(now.values())[len(changed) :]]))
            elif isinstance(container, np.ndarray):
                now = {0: _undo_elements(before[0], changed[0], now[0], 2 * container.itemsize)}
            write_contents(container, now)


class Rollback:
    """The state of a model and of the random streams as it is now. :meth:`restore` goes back to it."""

    def __init__(self, python: PythonState, tensors: Iterable[Tensor], devices: set[torch.device]) -> None:
        self.python, self.devices, self.streams = python, devices, read_streams(devices)
        self.tensors: dict[Tensor, tuple[Tensor, Tensor, int]] = {}
        for tensor in tensors:
            self.save(tensor)

    def save(self, tensor: Tensor) -> None:
        """Keep its values, and its memory too, in case it is given another."""
        if tensor not in self.tensors and has_plain_values(tensor):
            self.tensors[tensor] = tensor.data, tensor.detach().clone(), version_of(tensor)

    def restore(self) -> None:
        write_streams(self.streams)
        self.python.restore()
        for tensor, (data, values, version) in reversed(self.tensors.items()):
            if not torch.equal(data, values):  # A write would fail on an expanded tensor.
                data.copy_(values)
            tensor.data = data
            set_version(tensor, version)


def _undo_elements(before: str, changed: str, now: str, digits: int) -> str:
    """Three states of an array, with ``digits`` for each element. One that hasn't changed since goes back."""
    old, replayed, present = (np.frombuffer(state.encode(), f"S{digits}") for state in (before, changed, now))
    return np.where(present == replayed, old, present).tobytes().decode()


def has_plain_values(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_meta and not tensor.is_nested
