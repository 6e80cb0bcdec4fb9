"""A module's own tables, its pickled state, and the kinds of layer that torch has no public class for."""

import sys
from collections.abc import Callable
from typing import Any, Self

from torch import nn
from torch.nn.utils import parametrize

_FRESH = vars(nn.Module())
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
OWN_CALL = "_compiled_call_impl"
"""A module with this attribute calls it in place of its hooks and ``forward``. ``module.compile()`` sets it."""
BOOKKEEPING = _FRESH.keys() - {"training"} | {OWN_CALL}
"""The attributes that are torch's, and not the model's."""
PARAMETERS, BUFFERS = "_parameters", "_buffers"
# The functions that copy or load a parameter.
PARAMETER_COPIERS = ("__deepcopy__", "_rebuild_parameter")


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


def parameter_table(module: nn.Module) -> dict[str, Any]:
    return module._parameters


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


def slots_of(module: nn.Module) -> dict[str, Any]:
    """The children by name. Unlike ``named_children``, it lists a module under each name that it has."""
    return module._modules


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    return [getattr(module, table) for table in HOOKS]


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks) or has_backward_hooks(module)


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def global_hooks() -> list[Callable[..., Any]]:
    return [hook for table in HOOKS for hook in getattr(nn.modules.module, f"_global{table}").values()]


def unsaved_buffers(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def is_initialized(module: nn.Module) -> bool:
    """Whether ``nn.Module.__init__`` has run on it."""
    return "_modules" in vars(module)


def members_of(module: nn.Module) -> dict[str, Any]:
    """Everything that is read as ``module.name``, registered or not."""
    registered = [*module._modules.items(), *module._parameters.items(), *module._buffers.items()]
    return dict(registered) | {name: value for name, value in vars(module).items() if name not in _FRESH}


def has_modes(module: nn.Module) -> bool:
    """Whether this layer itself computes something else in eval mode."""
    if isinstance(module, nn.modules.batchnorm._BatchNorm):
        return module.track_running_stats
    if isinstance(module, nn.modules.dropout._DropoutNd):
        return module.p > 0
    return isinstance(module, nn.RNNBase | nn.MultiheadAttention) and module.dropout > 0


def uses_batch_statistics(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm) and (module.training or module.running_mean is None)


def is_replica(module: nn.Module) -> bool:
    """Whether ``module`` is one of the copies that ``nn.DataParallel`` makes for a call, and then throws away."""
    return getattr(module, "_is_replica", False)


def allow_missing_extra_state(module: nn.Module) -> None:
    """A state without ``module``'s entry then loads strictly too, and ``set_extra_state`` is given None."""
    module.register_load_state_dict_pre_hook(_fill_in_extra_state)


def _fill_in_extra_state(_module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    state.setdefault(prefix + "_extra_state", None)
