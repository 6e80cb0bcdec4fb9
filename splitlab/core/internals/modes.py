"""Function modes, which see each torch call, and dispatch modes, which see each ATen call below it."""

import os
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from .higher_order import HigherOrderOperator
from .names import C

_SPLITLAB = f"{Path(__file__).parents[2]}{os.sep}"
_ATTENTION = nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder
_FUSED = {id(kind.forward.__code__) for kind in _ATTENTION}  # Hashing a code object itself reads all of it.
_has_torch_function: Any = torch.overrides.has_torch_function
# The names under which a mode sees these calls.
SET_GRAD_ENABLED = "_set_grad_enabled"
PROFILER_OPS = ("_record_function_enter_new", "_record_function_exit._RecordFunction")


class UnseenMode(TorchFunctionMode):
    """Its ``__torch_function__`` calls :func:`keep_fused_kernels` first."""

    def __exit__(self, *error: Any) -> None:
        keep_fused_kernels(None)
        super().__exit__(*error)


def keep_fused_kernels(caller: FrameType | None) -> None:
    """In evaluation, torch's attention layers give up their fused kernels if any mode is active.

    That changes their memory, and their values at padded positions. So from a torch call in one of their ``forward``
    methods until the next call from elsewhere, their question is answered as it would be with no unseen mode.
    """
    if caller and caller.f_code.co_filename.startswith(_SPLITLAB):
        return  # A mode above this one is passing the call on, and has seen the real caller.
    answer: Any = _has_other_torch_function if caller and id(caller.f_code) in _FUSED else _has_torch_function
    torch.overrides.has_torch_function = answer


def _has_other_torch_function(tensors: Any) -> bool:
    modes = [C._pop_torch_function_stack() for _ in range(function_mode_count())]
    try:
        return _has_torch_function(tensors) or not all(isinstance(mode, UnseenMode) for mode in modes)
    finally:
        for mode in reversed(modes):
            C._push_on_torch_function_stack(mode)


def function_mode_count() -> int:
    return C._len_torch_function_stack()


def pop_function_modes(count: int) -> None:
    """Leave the lowest ``count`` of the active ``TorchFunctionMode``s."""
    while function_mode_count() > count:
        C._pop_torch_function_stack()
    keep_fused_kernels(None)


def leave(mode: TorchFunctionMode) -> bool:
    """Step out of ``mode``, unless another one was entered after it. ``mode.__enter__()`` steps back in."""
    if on_top := torch.overrides._get_current_function_mode() is mode:
        torch.overrides._pop_mode()
    return on_top


def remove_mode(mode: TorchFunctionMode) -> None:
    """Take ``mode`` off this thread's stack, wherever it is."""
    stack = [C._pop_torch_function_stack() for _ in range(function_mode_count())]
    for other in reversed(stack):
        if other is not mode:
            C._push_on_torch_function_stack(other)


def dispatch_is_watched() -> bool:
    """A selective checkpoint counts operations, so an extra one in forward would derail its recomputation."""
    return C._len_torch_dispatch_stack() > 0


class FunctionWatcher(TorchFunctionMode):
    """Inside this block ``before(func, args, kwargs)`` is told of each torch call."""

    def __init__(self, before: Callable[..., None]) -> None:
        super().__init__()
        self.before = before

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling():
            self.before(func, args, kwargs or {})
        return func(*args, **kwargs or {})


class OperatorMode(TorchDispatchMode):
    """Inside this block ``handle(operator, args, kwargs)`` stands in for each ATen call, in backward too."""

    supports_higher_order_operators = True  # Such as torch.cond. They are no ATen calls, and run as they are.

    def __init__(self, handle: Callable[..., Any]) -> None:
        super().__init__()
        self.handle = handle

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, HigherOrderOperator):
            return func(*args, **kwargs or {})
        return self.handle(func, args, kwargs or {})


class EagerDispatchMode(TorchDispatchMode):
    """For a block in which nothing is compiled. It spares each operator a wrapper, and the import of the compiler."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False
