"""Hearing that a module is about to be called, saved, loaded or copied."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .modules import OVERRIDE, SAVING_HOOKS


class BeforeUse:
    """Runs ``notice(module)`` first, until it is removed. Copies and pickles of the module carry none of this.

    Calls come through the slot that ``Module.compile`` uses: a forward hook would switch off torch's fast paths.
    """

    def __init__(self, module: nn.Module, notice: Callable[[nn.Module], None]) -> None:
        self.module, self.notice, self.compiled = module, notice, module._compiled_call_impl
        self.attributes = {OVERRIDE: _Local(self._call), "__getstate__": _Local(self._state)}
        self.hooks = []
        if not isinstance(module, torch.jit.ScriptModule):
            hook = _Hook(notice)
            self.hooks = [module.register_state_dict_pre_hook(hook), module.register_load_state_dict_pre_hook(hook)]
            vars(module).update(self.attributes)

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        self.notice(self.module)
        return (self.compiled or self.module._call_impl)(*args, **kwargs)

    def _state(self) -> Any:
        self.notice(self.module)
        state = type(self.module).__getstate__(self.module)
        if not isinstance(state, dict):
            return state
        ours = {hook.id for hook in self.hooks}
        return {
            key: OrderedDict(item for item in value.items() if item[0] not in ours) if key in SAVING_HOOKS else value
            for key, value in state.items()
            if key not in self.attributes
        }

    def remove(self) -> None:
        for hook in self.hooks:
            hook.remove()
        for key, ours in self.attributes.items():
            if vars(self.module).get(key) is ours:
                del vars(self.module)[key]
        if self.compiled and not self.module._compiled_call_impl:
            self.module._compiled_call_impl = self.compiled


class _Local:
    """A function that a class with its own way of copying itself copies as None."""

    __slots__ = ("__call__",)

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__call__ = function

    def __reduce__(self) -> Any:
        return type(None), ()


class _Hook:
    """The same for a hook, whose copy has to be callable, and does nothing."""

    def __init__(self, notice: Callable[[nn.Module], None] = id) -> None:  # type: ignore[assignment]
        self.notice = notice

    def __call__(self, module: nn.Module, *_: Any) -> None:
        self.notice(module)

    def __reduce__(self) -> Any:
        return _Hook, ()
