"""What the user's variables can reach, and under which names."""

import contextlib
import itertools
import types
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn, optim

from ...core.internals.modules import is_initialized, members_of
from ...core.nest import ATOMS
from ...core.stack import locals_of
from ..records import Author
from .sites import Sites

_BUDGET = 50_000  # Objects a search.
_WIDTH, _TAIL = 512, 16  # A longer container is probably data: only its newest items are searched.
CONTAINERS = (list, tuple, deque, dict, set)


@dataclass(eq=False, slots=True)
class Found:
    """An object, and how it was reached: it is ``parent``'s item or attribute ``key``, or else the variable ``key``."""

    value: Any
    key: Any
    parent: "Found | None" = None

    def __str__(self) -> str:
        if self.parent is None:
            return self.key
        if not issubclass(type(self.parent.value), CONTAINERS):
            return f"{self.parent}.{self.key}"
        return f"{self.parent}[{repr(self.key) if type(self.key) in (str, int) else '...'}]"

    def path(self) -> Iterator["Found"]:
        """This, then what holds it, and so on up to a variable."""
        found: Found | None = self
        while found is not None:
            yield found
            found = found.parent

    def holds(self, kind: type | tuple[type, ...]) -> bool:
        """``isinstance`` would wake a lazy proxy."""
        return issubclass(type(self.value), kind)


def search(sites: Sites, everywhere: bool = True, frame: types.FrameType | None = None) -> Iterator[Found]:
    """Each object by its shortest path, and a tensor by every path. No property or other user code runs.

    Unless ``everywhere``, the variables of a running ``forward`` and of libraries are left out.
    """
    frames = [each for each in sites.user_frames(frame) if everywhere or each.f_code.co_name != "forward"]
    scopes = [*{id(each.f_globals): dict(each.f_globals) for each in frames}.values(), *map(locals_of, frames)]
    seen: set[int] = set()
    yield from _search(scopes, seen, sites)
    if everywhere:
        yield from _search(list(map(locals_of, sites.library_frames(frame))), seen, sites)


def _search(scopes: list[dict[str, Any]], seen: set[int], sites: Sites) -> Iterator[Found]:
    queue = deque(Found(value, name) for scope in scopes for name, value in _public(scope))
    budget = _BUDGET
    while queue:
        found = queue.popleft()
        if found.holds(Tensor):
            yield found
        elif id(found.value) not in seen:
            seen.add(id(found.value))
            yield found
            parts = [Found(value, key, found) for key, value in _parts(found, sites) if type(value) not in ATOMS]
            queue += parts[:budget]
            budget = max(0, budget - len(parts))


def _public(scope: dict[Any, Any]) -> list[tuple[str, Any]]:
    # IPython keeps its history in `Out` and in names such as `_3`, and its whole shell behind `exit`.
    names = [name for name in scope if type(name) is str and name.strip("_0123456789") and name[:2] != "__"]
    return [(name, scope[name]) for name in names if name not in ("In", "Out", "_oh", "_ih", "exit", "quit")]


def _parts(found: Found, sites: Sites) -> Iterable[tuple[Any, Any]]:
    value = found.value
    if found.holds(optim.Optimizer):
        return ()
    if found.holds(nn.Module):
        return members_of(value).items() if is_initialized(value) else ()
    if found.holds(dict):
        return _newest(dict.items(value), dict.__len__(value))
    for kind in (list, tuple, deque):
        if found.holds(kind):
            size = kind.__len__(value)
            return enumerate(_newest(value, size), 0 if size <= _WIDTH else size - _TAIL)
    if found.holds(types.FunctionType):
        return _closure(value) if sites.is_users(value.__code__) else ()
    attributes = _attributes(value)
    if found.holds(types.ModuleType):
        return _public(attributes) if sites.authors[attributes.get("__file__") or "<frozen"] is Author.USER else ()
    return _public(attributes) if not found.holds(type) or attributes.get("__module__") == "__main__" else ()


def _attributes(value: Any) -> dict[str, Any]:
    slots = vars(type(value)).get("__slots__", ())
    attributes = {}
    for name in (*slots, "__dict__") if isinstance(slots, tuple | list) else ("__dict__",):
        with contextlib.suppress(AttributeError, TypeError):
            attributes[name] = object.__getattribute__(value, name)
    return dict(attributes.pop("__dict__", {})) | attributes


def _closure(function: types.FunctionType) -> list[tuple[str, Any]]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return [(name, cell.cell_contents) for name, cell in cells if cell != types.CellType()]


def _newest(items: Any, size: int) -> list[Any]:
    return list(items) if size <= _WIDTH else list(itertools.islice(reversed(items), _TAIL))[::-1]
