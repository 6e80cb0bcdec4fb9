"""Code on its way to a worker: pickled, with the user's own classes by value and every tensor left outside."""

import functools
import importlib
import io
import marshal
import pickle
import site
import sys
import sysconfig
import types
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
from torch import Tensor, nn

from ..core.errors import SplitlabError
from ..core.internals.modules import blank_module, lean_state
from ..core.nest import children

sent_classes: "weakref.WeakValueDictionary[tuple[str, str], type]" = weakref.WeakValueDictionary()
"""The user's classes that have gone to a worker, by module and name. A reply may hold instances of these."""

_INSTALLED = [
    Path(p).resolve() for p in (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
]
_INSTALLED.append(Path(__file__).resolve().parents[1])
_Cached: Any = type(functools.cache(int))


class Packed(NamedTuple):
    code: bytes
    outside: list[Any]
    """What ``code`` refers to by position: its tensors, and whatever ``keep_out`` chose."""


def pack(value: Any, keep_out: Callable[[Any], bool] | None = None) -> Packed:
    """The same ``value`` gives the same ``code``, so comparing two of them tells whether anything in it changed."""
    try:
        try:
            return _Pickler(keep_out).pack(value)
        except (pickle.PicklingError, TypeError):
            # A file of the user's that is imported whole may hold a lock or a handle that this code never touches.
            return _Pickler(keep_out, thin=True).pack(value)
    except (pickle.PicklingError, TypeError) as error:
        raise SplitlabError(
            f"this can't be sent to a worker: {error}. Whatever runs there is pickled, with the variables that it "
            "uses. Create such an object inside the function that needs it, or keep that part on this side."
        ) from error


def unpack(code: bytes, outside: Sequence[Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return outside.__getitem__ if (module, name) == (__name__, "_outside") else super().find_class(module, name)

    return Unpickler(io.BytesIO(code)).load()


def _outside(index: int) -> Any:
    raise pickle.UnpicklingError("only splitlab.link.pickling.unpack can read this")


@functools.cache
def _is_users(module: str) -> bool:
    """Whether this is a file of the user's own, which a worker may lack or may hold in another state."""
    file = getattr(sys.modules.get(module), "__file__", None)
    if not isinstance(file, str) or not file.endswith(".py"):
        return False
    path = Path(file).resolve()
    return not {"site-packages", "dist-packages"} & set(path.parts) and not any(map(path.is_relative_to, _INSTALLED))


def is_users_code(value: type | types.FunctionType | types.ModuleType) -> bool:
    """Whether ``value`` is from a notebook, a script or a file of the user's own, which a worker needn't have."""
    home = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
    return home == "__main__" or home not in sys.modules or _is_users(home)


def is_library_function(value: Any) -> bool:
    """Whether ``value`` is a function or class that an installed module holds, and so is pickled as a mere name."""
    if not isinstance(value, type | types.FunctionType) or value.__module__ == "__main__":
        return False
    home = sys.modules.get(value.__module__)
    return home is not None and vars(home).get(value.__qualname__) is value and not _is_users(value.__module__)


def _reads_context(value: Any) -> bool:
    """Whether this is an inner function that reads a context variable, as the hooks that transformers adds do."""
    if type(value) is not types.FunctionType or "<locals>" not in value.__qualname__:
        return False
    named = (value.__globals__.get(name) for name in value.__code__.co_names)
    return any(isinstance(item, ContextVar) for thing in named for item in (thing, *children(thing).values()))


def _inner_function(code: types.CodeType, home: str, defaults: Any, cells: list[Any]) -> Callable[..., Any]:
    """With the globals of its own module, where cloudpickle would copy them."""
    variables = vars(importlib.import_module(home))
    return types.FunctionType(code, variables, None, defaults, tuple(map(types.CellType, cells)))


def _cached(function: Callable[..., Any], settings: dict[str, Any]) -> Callable[..., Any]:
    return functools.lru_cache(**settings)(function)


def _can_travel(value: Any) -> bool:
    try:
        _Pickler(lambda part: isinstance(part, types.ModuleType)).pack(value)
    except (pickle.PicklingError, TypeError):
        return False
    return True


class _Pickler(cloudpickle.Pickler):
    def __init__(self, keep_out: Callable[[Any], bool] | None, thin: bool = False) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file)
        self.keep_out, self.thin = keep_out, thin
        self.outside: list[Any] = []
        self.registered: list[types.ModuleType] = []

    def pack(self, value: Any) -> Packed:
        try:
            self.dump(value)
        finally:
            for module in self.registered:
                cloudpickle.unregister_pickle_by_value(module)
        return Packed(self.file.getvalue(), self.outside)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor) or (self.keep_out and self.keep_out(value)):
            self.outside.append(value)
            return _outside, (len(self.outside) - 1,)
        if isinstance(value, nn.Module) and (state := lean_state(value)) is not None:
            return blank_module, (type(value),), state
        if _reads_context(value):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return _inner_function, (value.__code__, value.__module__, value.__defaults__, cells)
        if is_library_function(value):
            return NotImplemented
        if type(value) is _Cached and is_users_code(value):  # Pickle would send only its name.
            return _cached, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, types.ModuleType) and value.__name__ not in sys.modules:
            parent, _, name = value.__name__.rpartition(".")
            if getattr(sys.modules.get(parent), name, None) is value:  # A part of an extension, which can't be copied.
                return getattr, (sys.modules[parent], name)
        if isinstance(value, types.ModuleType) and self.thin and _is_users(value.__name__):
            kept = {k: v for k, v in vars(value).items() if not k.startswith("__") and _can_travel(v)}
            return types.ModuleType, (value.__name__,), kept
        if isinstance(value, functools.cached_property):  # It holds a lock.
            return type(value), (value.func,), {"attrname": value.attrname}
        if isinstance(value, types.CodeType):
            # cloudpickle would drop the file name that a traceback needs. Format 2 doesn't vary with reference counts.
            return marshal.loads, (marshal.dumps(value, 2),)
        if isinstance(value, type | types.FunctionType | types.ModuleType):
            home = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
            if isinstance(value, type) and (home == "__main__" or _is_users(home)):
                sent_classes[home, value.__name__] = value
            if _is_users(home) and home not in cloudpickle.list_registry_pickle_by_value():
                self.registered.append(sys.modules[home])
                cloudpickle.register_pickle_by_value(sys.modules[home])
        return super().reducer_override(value)
