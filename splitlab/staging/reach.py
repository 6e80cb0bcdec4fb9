"""The Python objects that a model's code can get at, read and written as if each were a dict.

Lists and dicts hold values. So do the attributes of an object, a class or an imported module, the globals of a
function, and the cells of a closure. Here all of these are *containers*.
"""

import argparse
import functools
import pickle
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator, MutableMapping, Set
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..core.internals.modules import BOOKKEEPING, hook_tables, slots_of
from ..core.nest import ATOMS
from ..core.streams import GENERATORS
from ..link.pickling import is_users_code

_WIDTH = 256  # What a longer container holds is taken for data.
_ARRAY_BYTES = 1 << 20  # So is a larger array.
_NAMESPACES = SimpleNamespace, argparse.Namespace, threading.local
_MISSING = object()


class Closure(MutableMapping[str, Any]):
    """A function's ``nonlocal`` variables, by name. Reads and writes go through to their cells."""

    def __init__(self, function: FunctionType) -> None:
        self.cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))

    def __getitem__(self, key: str) -> Any:
        try:
            return self.cells[key].cell_contents
        except ValueError:  # The variable has no value yet.
            raise KeyError(key) from None

    def __setitem__(self, key: str, value: Any) -> None:
        self.cells[key].cell_contents = value

    def __delitem__(self, key: str) -> None:
        del self.cells[key].cell_contents

    def __iter__(self) -> Iterator[str]:
        return filter(self.__contains__, self.cells)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class DictSubset(MutableMapping[str, Any]):
    """Some keys of a dict, or some attributes of a class. Reads and writes go through to it."""

    def __init__(self, owner: Any, keys: Iterable[str]) -> None:
        self.owner, self.shown = owner, dict.fromkeys(keys)

    def __getitem__(self, key: str) -> Any:
        if key not in self.shown:
            raise KeyError(key)
        return table_of(self)[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if isinstance(self.owner, type):
            setattr(self.owner, key, value)
        else:
            self.owner[key] = value

    def __delitem__(self, key: str) -> None:
        del self.owner[key]

    def __iter__(self) -> Iterator[str]:
        return filter(table_of(self).__contains__, self.shown)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def is_container(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.nbytes <= _ARRAY_BYTES and not value.dtype.hasobject
    return isinstance(value, (dict, list, set, deque, Closure, DictSubset, *GENERATORS))


def within_reach(
    roots: Iterable[Any], depth: float, names: Set[str] | None = None, libraries: Set[str] = frozenset()
) -> list[Any]:
    """``roots``, and the objects that they lead to within ``depth`` steps. Tensors and plain values lead nowhere.

    With ``names``, only attributes and submodules of those names are followed. Without, all attributes are, and no
    submodule. Classes and imported modules are followed if they are the user's, or belong to one of the ``libraries``.

    >>> block = SimpleNamespace(notes={"log": [0.5]}, other=[1])
    >>> within_reach([block], depth=3, names={"notes"})[-2:]
    [{'log': [0.5]}, [0.5]]
    """
    ends = (Tensor, nn.Module) if names is None else Tensor
    queue = [(root, depth) for root in roots]
    found = {id(root): root for root, _ in queue}
    for value, steps_left in queue:
        steps_left -= not isinstance(value, DictSubset | Closure | type)  # The code doesn't spell these out.
        for each in _one_step(value, names, libraries) if steps_left >= 0 else ():
            if type(each) not in ATOMS and id(each) not in found and not isinstance(each, ends):
                found[id(each)] = each
                queue.append((each, steps_left))
    return list(found.values())


def _one_step(value: Any, names: Set[str] | None, libraries: Set[str]) -> Iterable[Any]:
    """What ``value`` leads to. The objects of torch and of the standard library are left alone."""
    if isinstance(value, DictSubset | Closure):
        return contents_of(value).values()
    if isinstance(value, dict | list | tuple | deque):
        return contents_of(value).values() if len(value) <= _WIDTH else ()
    if isinstance(value, MethodType | staticmethod | classmethod):
        return getattr(value, "__self__", None), value.__func__
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, nn.Module):
        hooks = [hook for table in hook_tables(value) for hook in table.values()]
        code = *hooks, type(value), getattr(type(value), "forward", None)
        if names is None:
            return *code, *(attribute for key, attribute in vars(value).items() if key not in BOOKKEEPING)
        children = [child for key, child in slots_of(value).items() if key in names]
        return *code, DictSubset(vars(value), names & vars(value).keys()), *children

    library = library_of(value)
    if (library == "torch" or library in sys.stdlib_module_names) and not isinstance(value, _NAMESPACES):
        return ()
    if isinstance(value, FunctionType):
        # The names in its code include those of the modules that it imports for itself.
        named = [name for name in value.__code__.co_names if names is None or name in names]
        variables = DictSubset(value.__globals__, named), Closure(value)
        return *variables, *map(sys.modules.get, named), *(value.__defaults__ or ())
    if not isinstance(value, type | ModuleType):
        attributes = getattr(value, "__dict__", {})
        return attributes if names is None else DictSubset(attributes, names & attributes.keys()), type(value)
    if library not in libraries and not is_users_code(value):
        return ()
    keys = [key for key in vars(value) if not key.startswith("__")] if names is None else names & vars(value).keys()
    if isinstance(value, type):
        return DictSubset(value, keys), *value.__bases__
    # Without names, a module's functions would lead through the user's whole project.
    return [DictSubset(vars(value), (key for key in keys if names or not callable(vars(value)[key])))]


def library_of(value: Any) -> str:
    """The top-level package that a module, a class, a function or an object's class belongs to."""
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0]
    return str((value if isinstance(value, type | FunctionType) else type(value)).__module__).partition(".")[0]


def table_of(container: Any) -> Any:
    """``container`` itself, or all of the dict that it shows a part of."""
    if not isinstance(container, DictSubset):
        return container
    return vars(container.owner) if isinstance(container.owner, type) else container.owner


def contents_of(container: Any) -> dict[Any, Any]:
    """The contents of any container, as a dict."""
    if isinstance(container, dict | Closure):
        return dict(container.items())
    if isinstance(container, DictSubset):
        table = table_of(container)
        return {key: table[key] for key in container.shown if key in table}
    if isinstance(container, list | tuple | deque | set):
        return dict(enumerate(container))
    if isinstance(container, np.ndarray):
        return {0: container.tobytes().hex()}  # As text, which the check of the stages can compare.
    state = next(get(container) for kind, (get, _) in GENERATORS.items() if isinstance(container, kind))
    return {0: pickle.dumps(state.numpy() if isinstance(state, Tensor) else state)}


def write_contents(container: Any, contents: dict[Any, Any]) -> None:
    if isinstance(container, dict | DictSubset | Closure):
        for key in changed_keys(contents_of(container), contents):
            if key in contents:
                container[key] = contents[key]
            else:
                del container[key]
    elif isinstance(container, list | deque | set):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents.values())
    elif isinstance(container, np.ndarray):
        container[...] = np.frombuffer(bytes.fromhex(contents[0]), container.dtype).reshape(container.shape)
    else:
        state = pickle.loads(contents[0])
        put = next(put for kind, (_, put) in GENERATORS.items() if isinstance(container, kind))
        put(container, torch.from_numpy(state) if isinstance(container, torch.Generator) else state)


def changed_keys(before: dict[Any, Any], after: dict[Any, Any]) -> set[Any]:
    replaced = (key for key, old in before.items() if old is not after.get(key, _MISSING))
    return {key for key in replaced if not _equal(before[key], after.get(key, _MISSING))} | (after.keys() - before)


def _equal(old: Any, new: Any) -> bool:
    return type(old) is type(new) and (type(old) in ATOMS or type(old) is bytes) and old == new
