"""Variables outside any module that a worker has only a copy of: globals, closures and class attributes."""

import contextlib
import enum
import sys
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from torch import nn

from ...core.errors import SplitlabError
from ...link.pickling import is_users_code, pack
from .attributes import can_change, fingerprint

Scope = Callable[[], Mapping[str, Any]]


class VariableWatch:
    """A pass that changed one of these would change it unseen by the notebook, the loss and the other stages.

    ``followed`` has the ids of the objects whose changes do go back.
    """

    def __init__(self, stage: nn.Module, followed: Collection[int]) -> None:
        self.followed = followed
        self.scopes: dict[int, tuple[str, Scope]] = {}
        pack(stage, keep_out=self._meet)
        self._read()  # The first pickling of a class leaves a note on it.

    def _meet(self, part: Any) -> bool:
        if isinstance(part, types.FunctionType) and is_users_code(part):
            self.scopes[id(part.__globals__)] = "the global ", lambda: part.__globals__
            if part.__closure__:
                self.scopes[id(part)] = "the variable ", lambda: _closure(part)
        elif isinstance(part, types.ModuleType) and sys.modules.get(part.__name__) is not part:
            self.scopes[id(part)] = f"{part.__name__}.", lambda: vars(part)
        elif callable(part) and not isinstance(part, nn.Module | enum.EnumType) and hasattr(part, "__dict__"):
            owner = part if isinstance(part, type) else type(part)
            if is_users_code(owner):
                self.scopes[id(part)] = f"{owner.__name__}.", lambda: vars(part)
        return False

    def _read(self) -> dict[tuple[int, str], Any]:
        return {
            (key, name): (id(value), self._contents(value), value)
            for key, (_, scope) in self.scopes.items()
            for name, value in scope().items()
            if not name.startswith("__")
        }

    def _contents(self, value: Any) -> Any:
        if isinstance(value, types.BuiltinMethodType | types.MethodType):  # Such as a list's append.
            value = value.__self__
        is_code = isinstance(value, types.ModuleType) or hasattr(type(value), "__get__")
        if is_code or not can_change(value) or id(value) in self.followed:
            return None
        return fingerprint(value, self.followed)

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        before = self._read()
        yield
        for (key, name), now in self._read().items():
            if now[:2] != before.get((key, name), ())[:2]:
                raise SplitlabError(
                    f"code on a worker changes {self.scopes[key][0]}{name}. There that is a copy, which this process "
                    "would never see. Make it an attribute of a layer, or run that code in this process. For a cache, "
                    "use functools.cache."
                )


def _closure(function: types.FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
