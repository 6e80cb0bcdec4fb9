"""The private fields of modules, of their parameters, and of gradient scalers."""

import sys
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

_NO_HOOK: Any = "not a hook"
_FRESH = vars(nn.Module())
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
BOOKKEEPING = frozenset(_FRESH)
"""The attributes that every module has."""


def lean_state(module: nn.Module) -> dict[str, Any] | None:
    """What to pickle, less a dozen empty hook tables that take most of the time. None if the class has its own way."""
    kind = type(module)
    if kind.__reduce_ex__ is not object.__reduce_ex__ or kind.__reduce__ is not object.__reduce__:
        return None
    # A parametrized module refuses __getstate__ because its class is made on the fly, which cloudpickle can carry.
    made_up = "parametrizations" in module._modules and parametrize.is_parametrized(module)
    state = vars(module) if made_up else module.__getstate__()
    if type(state) is not dict:
        return None
    return {key: value for key, value in state.items() if key not in _FRESH or key == "training" or value}


def blank_module(kind: type[nn.Module]) -> nn.Module:
    module = object.__new__(kind)
    vars(module).update(vars(nn.Module()))
    # transformers fills this in __init__, which unpickling skips, and without it ignores output_hidden_states=True.
    registry = getattr(sys.modules.get("transformers.utils.output_capturing"), "_CAN_RECORD_REGISTRY", None)
    if registry is not None and hasattr(kind, "_can_record_outputs"):
        registry[module] = kind._can_record_outputs  # type: ignore[attr-defined]
    return module


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def count_own_tensors(module: nn.Module) -> int:
    return len(module._parameters) + len(module._buffers)


def parameter_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The tables through which ``module`` holds parameters: its own, and its children."""
    return module._parameters, module._modules


def gradient_hooks(tensor: Tensor) -> tuple[list[Any], list[Any]] | None:
    """Those of ``register_hook`` and of ``register_post_accumulate_grad_hook``, or None if there are none."""
    tables: Any = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return (list((tables[0] or {}).values()), list((tables[1] or {}).values())) if any(tables) else None


def own_call(module: nn.Module) -> tuple[Any, Callable[..., Any]]:
    """What stands in for the module's ``__call__``, as ``module.compile()`` does, or None; and what a call runs now."""
    return module._compiled_call_impl, module._compiled_call_impl or module._call_impl


def set_own_call(module: nn.Module, call: Any, *, also_when_compiled: bool = False) -> None:
    """``torch.compile`` goes straight to ``forward`` unless a table of hooks has an entry, so it can be given one."""
    if call is None:
        vars(module).pop("_compiled_call_impl", None)
    else:
        vars(module)["_compiled_call_impl"] = call
    if also_when_compiled:
        module._forward_hooks_with_kwargs[_NO_HOOK] = True
    else:
        module._forward_hooks_with_kwargs.pop(_NO_HOOK, None)


class ModuleProxy(nn.Module):
    """It has the very parameters, buffers and children of ``original``, which also answers what a parent asks."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        for name in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules", "training"):
            vars(self)[name] = getattr(original, name)
        self.__original = [original]  # A module that is assigned by itself becomes a child.

    def train(self, mode: bool = True) -> Self:
        self.__original[0].train(mode)
        self.training = mode
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        self.__original[0].apply(fn)
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self.__original[0]._apply(*args, **kwargs)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.__original[0].state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.__original[0]._load_from_state_dict(*args, **kwargs)


def was_unscaled(scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> bool:
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"].name == "UNSCALED"


def forget_unscaling(scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> None:
    if was_unscaled(scaler, optimizer):
        del scaler._per_optimizer_states[id(optimizer)]
