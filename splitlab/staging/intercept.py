"""Stepping into each torch function and each module that a forward pass calls, and naming those calls."""

import itertools
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, handle_torch_function

from ..core.internals.calls import intercepted
from ..core.internals.modes import leave
from ..core.internals.modules import BOOKKEEPING, buffer_table, parameter_table
from ..core.nest import ATOMS, tensors_in
from ..core.stack import frames, locals_of
from .placeholder import function_name


class Interceptor(TorchFunctionMode):
    """Calls :meth:`on_function` and :meth:`on_module` in place of the real thing, with a ``site`` that names the call.

    The site ``block:12:add#2`` is the second ``add`` at line 12 within the module ``block``, and ``block.norm()`` is
    a call of a module. So a site stays the same when a branch elsewhere goes the other way. A tensor is named after
    the site that returned it.
    """

    def __init__(self) -> None:
        self.scope = [""]
        self.counts: Counter[str] = Counter()
        self.paused = False
        self.thread = threading.get_ident()

    def on_function(self, site: str, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def on_module(self, site: str, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def call_model(self, model: nn.Module, modules: dict[str, nn.Module], args: Any, kwargs: Any) -> Any:
        with intercepted(modules, self._module_called):
            self.__enter__()
            try:
                return model(*args, **kwargs)
            finally:
                leave(self)

    def call_plainly(self, func: Callable[..., Any], *args: Any) -> Any:
        """``func(*args)`` outside of this mode. Some of torch's modules take a slower path while any mode is active."""
        left, self.paused = leave(self), True
        try:
            return func(*args)
        finally:
            self.paused = False
            if left:
                self.__enter__()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Libraries cache the devices that they make, so one process may make more of them than another.
        if self.paused or func is torch.device:
            return func(*args, **kwargs or {})
        caller: Any = sys._getframe(1)
        if caller.f_code is handle_torch_function.__code__:
            caller = caller.f_back.f_back
        line = "" if module_of(caller).startswith("torch.") else caller.f_lineno  # Torch's differ between releases.
        name = function_name(func)
        return self.on_function(self._numbered(f"{self.scope[-1]}:{line}:{name}"), name, func, args, kwargs or {})

    def _module_called(self, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.paused or threading.get_ident() != self.thread:
            return func(*args, **kwargs)
        self.scope.append(name)
        try:
            return self.on_module(self._numbered(f"{name}()"), name, func, args, kwargs)
        finally:
            self.scope.pop()

    def _numbered(self, site: str) -> str:
        self.counts[site] += 1
        return site if self.counts[site] == 1 else f"{site}#{self.counts[site]}"


def tensor_name(site: str, position: int) -> str:
    return f"{site}[{position}]" if position else site


def input_sites(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {f"input {key}": value for key, value in (*enumerate(args), *kwargs.items())}


def containers(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments through which a call can hand out more than its result, such as a list or a cache."""
    return [value for value in (*args, *kwargs.values()) if type(value) not in ATOMS and not isinstance(value, Tensor)]


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def model_frames() -> Iterator[FrameType]:
    """The frames of the forward pass that is under way, innermost first."""
    inside = itertools.takewhile(lambda frame: frame.f_code is not Interceptor.call_model.__code__, frames())
    return (frame for frame in inside if frame.f_globals.get("__package__") != __package__)


def local_tensors() -> list[Tensor]:
    """The tensors in the local variables of that pass."""
    return tensors_in([locals_of(frame) for frame in model_frames()])


def dotted(module: str, key: str) -> str:
    return f"{module}.{key}" if module else key


def own_tensors(modules: dict[str, nn.Module]) -> Iterator[tuple[str, str, Tensor]]:
    """Each parameter, buffer and tensor in a plain attribute, after the name of its module and its own full name."""
    for name, module in modules.items():
        attributes = {key: value for key, value in vars(module).items() if key not in BOOKKEEPING}
        for key, value in (*parameter_table(module).items(), *buffer_table(module).items(), *attributes.items()):
            yield from ((name, dotted(name, key), tensor) for tensor in tensors_in(value))
