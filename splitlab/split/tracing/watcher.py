"""What a survey and a stage share: they see each operation and module call, and give its results the same names."""

import itertools
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, handle_torch_function

from ...core.internals.calls import BOOKKEEPING, BUFFERS, PARAMETERS, intercepted, leave
from ...core.nest import ATOMS, tensors_in
from ...core.stack import frames, locals_of
from .ghost import operation_name
from .notes import encode

INPUT = "input "
_DISPATCH = handle_torch_function.__code__


class Watcher(TorchFunctionMode):
    """Calls ``operation`` for each torch function and ``call`` for each module, with the ``site`` that names it.

    The site ``block:12:add#2`` is the second ``add`` at line 12 within the module ``block``, and ``block.norm()`` is
    a call of a module. So a site stays the same when a branch elsewhere goes the other way.
    """

    def __init__(self) -> None:
        self.scope = [""]
        self.counts: dict[str, int] = {}
        self.muted = False
        self.thread = threading.get_ident()

    def operation(self, site: str, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def call(self, site: str, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def watch(self, model: nn.Module, modules: dict[str, nn.Module], args: Any, kwargs: Any) -> Any:
        with intercepted(modules, self._module_called):
            self.__enter__()
            try:
                return model(*args, **kwargs)
            finally:
                leave(self)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Libraries cache the devices that they make, so one process may make more of them than another.
        if self.muted or func is torch.device:
            return func(*args, **kwargs or {})
        frame: Any = sys._getframe(1)
        if frame.f_code is _DISPATCH:
            frame = frame.f_back.f_back
        # Line numbers within torch differ between its releases.
        line = "" if home(frame) == "torch" else frame.f_lineno
        name = operation_name(func)
        return self.operation(self._count(f"{self.scope[-1]}:{line}:{name}"), name, func, args, kwargs or {})

    def _module_called(self, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.muted or threading.get_ident() != self.thread:
            return func(*args, **kwargs)
        self.scope.append(name)
        try:
            return self.call(self._count(name + "()"), name, func, args, kwargs)
        finally:
            self.scope.pop()

    def _count(self, site: str) -> str:
        count = self.counts[site] = self.counts.get(site, 0) + 1
        return site if count == 1 else f"{site}#{count}"

    def unwatched(self, func: Callable[..., Any], *args: Any) -> Any:
        """``func(*args)`` as in eager. Some of torch's modules take a slower path while any mode is active."""
        left, self.muted = leave(self), True
        try:
            return func(*args)
        finally:
            self.muted = False
            if left:
                self.__enter__()


def part(site: str, index: int) -> str:
    """The name of one of several tensors that a site gave."""
    return f"{site}[{index}]" if index else site


def named_inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {f"{INPUT}{key}": value for key, value in (*enumerate(args), *kwargs.items())}


def containers(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments through which a call can hand out more than its result, such as a list or a cache."""
    return [value for value in (*args, *kwargs.values()) if type(value) not in ATOMS and not isinstance(value, Tensor)]


def fingerprint(values: list[Any]) -> Any:
    """It stays equal until one of ``values`` is changed. The weak reference tells two tensors at one address apart."""
    return values and encode(values, lambda tensor: (id(tensor), weakref.ref(tensor)), id)


def home(frame: types.FrameType) -> str:
    """The package that a frame's code is from."""
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def watched_frames() -> Iterator[types.FrameType]:
    """The frames of the forward pass that is being watched, innermost first."""
    inside = itertools.takewhile(lambda frame: frame.f_code is not Watcher.watch.__code__, frames())
    return (frame for frame in inside if frame.f_globals.get("__package__") != __package__)


def variables() -> dict[str, Tensor]:
    """The tensors in the local variables of the forward pass."""
    return {
        part(f"{frame.f_code.co_qualname}.{variable}", index): tensor
        for frame in watched_frames()
        for variable, value in locals_of(frame).items()
        for index, tensor in enumerate(tensors_in(value))
    }


def dotted(module: str, key: str) -> str:
    return f"{module}.{key}" if module else key


def tensors_of(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """A module's own parameters and buffers, and the tensors in its plain attributes, by attribute name."""
    attributes = vars(module)
    for table in (PARAMETERS, BUFFERS):
        yield from ((key, tensor) for key, tensor in attributes[table].items() if tensor is not None)
    for key, value in attributes.items():
        if key not in BOOKKEEPING and type(value) not in ATOMS:
            yield from ((key, tensor) for tensor in tensors_in(value))
