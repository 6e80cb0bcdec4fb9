"""What a forward pass does to Python objects: finding what it can change, and changing it back."""

import functools
import operator
import pickle
import sys
import types
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...core.internals.calls import BOOKKEEPING, BUFFERS, PARAMETERS, global_hooks, hook_tables
from ...core.nest import ATOMS
from ...core.streams import GENERATORS

ABSENT = object()
_DEPTH, _WIDTH = 5, 256


class _Globals(NamedTuple):
    """The global variables that one function names."""

    variables: dict[str, Any]
    names: tuple[str, ...]


class Snapshot:
    """The contents of everything that ``modules``, their hooks and ``others`` can reach within a few steps."""

    def __init__(self, modules: Iterable[nn.Module], others: Any = None) -> None:
        self.holders: dict[int, Any] = {}
        self._seen: set[int] = set()
        for module in modules:
            attributes = vars(module)
            for table in (attributes, attributes[PARAMETERS], attributes[BUFFERS]):
                if isinstance(table, dict):
                    self.holders[id(table)] = table
            hooks = [hook for table in hook_tables(module) for hook in table.values()]
            own = [value for key, value in attributes.items() if key not in BOOKKEEPING]
            self._visit([*hooks, *own, getattr(type(module), "forward", None)], _DEPTH)
        self._visit([others, *global_hooks()], _DEPTH)
        self.contents = self.read()

    def _visit(self, values: Iterable[Any], depth: int) -> None:
        for value in values if depth else ():
            if type(value) in ATOMS or id(value) in self._seen or isinstance(value, Tensor | nn.Module | type):
                continue
            self._seen.add(id(value))
            if isinstance(value, (dict, list, set, deque, types.CellType, *GENERATORS)):
                self.holders[id(value)] = value
            self._visit(self._inside(value), depth - (not isinstance(value, types.CellType)))

    def _inside(self, value: Any) -> Iterable[Any]:
        if isinstance(value, dict | list | tuple | deque):
            return () if len(value) > _WIDTH else list(value.values() if isinstance(value, dict) else value)
        if isinstance(value, types.CellType):
            return _read(value)
        if isinstance(value, types.MethodType):
            return value.__self__, value.__func__
        if isinstance(value, functools.partial):
            return value.func, *value.args, *value.keywords.values()
        home = str(getattr(value, "__module__", None) or "builtins").partition(".")[0]
        if (
            isinstance(value, types.ModuleType)
            or home == "torch"
            or (home in sys.stdlib_module_names and home != "types")
        ):
            return ()
        if isinstance(value, types.FunctionType):
            named = _Globals(value.__globals__, value.__code__.co_names)
            self.holders[id(named)] = named
            return *_read(named).values(), *(value.__closure__ or ()), *(value.__defaults__ or ())
        return [vars(value)] if isinstance(getattr(value, "__dict__", None), dict) else ()

    def read(self) -> dict[int, Any]:
        return {key: _read(holder) for key, holder in self.holders.items()}

    def changes(self) -> dict[int, Any]:
        """The present contents of the holders that have changed."""
        return {key: now for key, now in self.read().items() if not _same(now, self.contents[key])}

    def restore(self) -> None:
        for key in self.changes():
            _write(self.holders[key], self.contents[key])

    def undo(self, changes: dict[int, Any]) -> None:
        """Take back ``changes``, but keep what has been done since."""
        for key, changed in changes.items():
            before, now = self.contents[key], _read(self.holders[key])
            if isinstance(now, dict):
                for name in changed_keys(before, changed) - changed_keys(changed, now):
                    now[name] = before.get(name, ABSENT)
                now = {name: value for name, value in now.items() if value is not ABSENT}
            elif isinstance(now, list) and _same(now[: len(changed)], changed):
                now = before + now[len(changed) :]
            _write(self.holders[key], now)


def changed_keys(before: dict[Any, Any], after: dict[Any, Any]) -> set[Any]:
    pairs = ((key, before.get(key, ABSENT), after.get(key, ABSENT)) for key in before.keys() | after.keys())
    return {key for key, old, new in pairs if not _equal(old, new)}


def _equal(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in ATOMS and old == new)


def _same(now: Any, then: Any) -> bool:
    if isinstance(now, dict):
        return len(now) == len(then) and (
            all(map(operator.is_, now.values(), then.values())) and now.keys() == then.keys()
        )
    if isinstance(now, list):
        return len(now) == len(then) and all(map(operator.is_, now, then))
    return bool(now == then) if isinstance(now, set) else now[0] == then[0]


def _read(holder: Any) -> Any:
    """A dict, a list or a set; for a generator, a comparable form of its state and the state."""
    if isinstance(holder, dict):
        return dict(holder.items())
    if isinstance(holder, _Globals):
        return {name: holder.variables[name] for name in holder.names if name in holder.variables}
    if isinstance(holder, list | deque):
        return list(holder)
    if isinstance(holder, set):
        return set(holder)
    if isinstance(holder, types.CellType):
        return [] if holder == types.CellType() else [holder.cell_contents]
    state = next(get(holder) for kind, (get, _) in GENERATORS.items() if isinstance(holder, kind))
    return pickle.dumps(state.numpy() if isinstance(state, Tensor) else state), state


def _write(holder: Any, contents: Any) -> None:
    if isinstance(holder, dict | _Globals):
        target, now = holder.variables if isinstance(holder, _Globals) else holder, _read(holder)
        for key in now.keys() - contents.keys():
            del target[key]
        for key, value in contents.items():
            if now.get(key, ABSENT) is not value:
                target[key] = value
    elif isinstance(holder, list | deque | set):
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(contents)
    elif isinstance(holder, types.CellType):
        holder.cell_contents = contents[-1] if contents else None
    else:
        next(put for kind, (_, put) in GENERATORS.items() if isinstance(holder, kind))(holder, contents[1])
