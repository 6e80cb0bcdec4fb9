"""Stepping into the call of a module, around its hooks and its ``forward``."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torch import nn

from ..stack import locals_of
from .modules import OWN_CALL

_NO_HOOK: Any = "not a hook"
# The functions between a call of a module and its operations, innermost first.
MODULE_CALL = ["forward", "_call_impl", "_wrapped_call_impl"]


@contextlib.contextmanager
def intercepted(named: dict[str, nn.Module], handler: Callable[..., Any]) -> Iterator[None]:
    """Send each call of the ``named`` modules, hooks and all, to ``handler(name, call, args, kwargs)``."""

    def detour(name: str, call: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: handler(name, call, args, kwargs)

    before = [(vars(module), vars(module).get(OWN_CALL)) for module in named.values()]
    try:
        for name, module in named.items():
            vars(module)[OWN_CALL] = detour(name, module._call_impl)
        yield
    finally:
        for attributes, override in before:
            attributes.pop(OWN_CALL, None)
            if override is not None:
                attributes[OWN_CALL] = override


def own_call(module: nn.Module) -> tuple[Any, Callable[..., Any]]:
    """What stands in for the module's ``__call__``, as ``module.compile()`` does, or None; and what a call runs now."""
    return module._compiled_call_impl, module._compiled_call_impl or module._call_impl


def set_own_call(module: nn.Module, call: Any, *, also_when_compiled: bool = False) -> None:
    """``torch.compile`` goes straight to ``forward`` unless a table of hooks has an entry, so it can be given one."""
    if call is None:
        vars(module).pop(OWN_CALL, None)
    else:
        vars(module)[OWN_CALL] = call
    if also_when_compiled:
        module._forward_hooks_with_kwargs[_NO_HOOK] = True
    else:
        module._forward_hooks_with_kwargs.pop(_NO_HOOK, None)


@contextlib.contextmanager
def around_every_module(before: Callable[..., None], after: Callable[..., None]) -> Iterator[None]:
    """Global forward hooks. Torch's own get a new key each time, and a new key has the code compiled again."""
    hooks: Any = nn.modules.module._global_forward_pre_hooks
    key = next(key for key in itertools.count(-1, -1) if hooks.setdefault(key, before) is before)
    nn.modules.module._global_forward_hooks[key] = after
    try:
        yield
    finally:
        del nn.modules.module._global_forward_hooks[key], hooks[key]


def decorated_by(frame: FrameType) -> Any:
    """The function, if ``frame`` is that of a decorator such as ``@torch.no_grad()``. The frame's name varies."""
    return locals_of(frame).get("func") if frame.f_globals.get("__name__") == "torch.utils._contextlib" else None
