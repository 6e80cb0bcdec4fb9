"""What autograd is doing on this thread right now."""

from collections.abc import Callable
from typing import Any

import torch

from .names import C

# A number for the backward pass that this thread is working on.
running_pass: Callable[[], int] = C._current_graph_task_id
# The node that it is working on, during that node's hooks too.
running_node: Callable[[], Any] = C._current_autograd_node
backward_retains_graph: Callable[[], bool] = C._autograd._get_current_graph_task_keep_graph


def after_this_pass(callback: Callable[[], None]) -> None:
    """Call ``callback`` when the running backward pass is complete. If the pass fails, it is dropped instead."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def in_backward() -> bool:
    """Whether a backward pass is running on this thread, as it is while a checkpoint recomputes."""
    return running_pass() != -1


def in_evaluation() -> bool:
    """Whether gradients are off by ``no_grad`` or the like, and not for a Function's forward, as a checkpoint's is."""
    return not torch.is_grad_enabled() and not in_function_forward()


def in_function_forward() -> bool:
    """``Function.apply`` switches off forward-mode gradients too, which ``no_grad`` doesn't."""
    return not C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def in_transform() -> bool:
    """Under ``torch.func`` or ``jit.trace``, tensors are stand-ins and an extra operation would be recorded."""
    return C._are_functorch_transforms_active() or C._is_tracing()


def autocast_depth() -> int:
    """How many autocast blocks are open. Casts of weights are cached until the outermost one ends."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def under_a_transform() -> bool:
    """Whether ``torch.func`` or forward-mode differentiation is at work."""
    forward_mode = torch.autograd.forward_ad._current_level >= 0
    return C._are_functorch_transforms_active() or forward_mode
