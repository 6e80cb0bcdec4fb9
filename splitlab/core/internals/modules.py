"""The private fields of a module and of its parameters, for copying them to another process."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

_FRESH = vars(nn.Module())
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_SAVING = ("_state_dict_pre_hooks", "_load_state_dict_pre_hooks")  # Nothing is saved or loaded on a worker.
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
    return {
        key: value
        for key, value in state.items()
        if key not in BOOKKEEPING or key == "training" or (value and key not in _SAVING)
    }


def blank_module(kind: type[nn.Module]) -> nn.Module:
    module = object.__new__(kind)
    vars(module).update(vars(nn.Module()))
    return module


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def parameter_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The tables through which ``module`` holds parameters: its own, and its children."""
    return module._parameters, module._modules


def module_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [hook for table in HOOKS for hook in getattr(module, table).values()]


def gradient_hooks(tensor: Tensor) -> tuple[list[Any], list[Any]] | None:
    """Those of ``register_hook`` and of ``register_post_accumulate_grad_hook``, or None if there are none."""
    tables: Any = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return (list((tables[0] or {}).values()), list((tables[1] or {}).values())) if any(tables) else None


def asking_method() -> str | None:
    """For a module's ``named_modules``: the method of ``nn.Module`` that wants them for their parameters, if any."""
    frame: Any = sys._getframe(1)
    while frame and frame.f_code.co_name in ("named_modules", "_named_members", "named_parameters", "parameters"):
        frame = frame.f_back
    return frame.f_code.co_name if frame and frame.f_globals is vars(torch.nn.modules.module) else None


def step_hooks(optimizer: torch.optim.Optimizer) -> list[int]:
    return [*optimizer._optimizer_step_pre_hooks, *optimizer._optimizer_step_post_hooks]


def count_as_stepped(optimizer: torch.optim.Optimizer) -> None:
    """A scheduler warns if it is stepped before its optimizer is."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def backward_keeps_graph() -> bool:
    """Whether the running backward pass was given ``retain_graph=True``."""
    return torch._C._autograd._get_current_graph_task_keep_graph()  # type: ignore[attr-defined]


def backward_will_run(node: Any) -> bool:
    """Whether the running backward pass needs ``node``. One that was given ``inputs`` may not."""
    return torch._C._will_engine_execute_node(node)
