"""Follow the torch calls of one thread, and leave them to run as they would have."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import nn

from ..lines import Line, applying_frames, author_of_block, running_line
from .compiling import never_compiled
from .modes import UnseenMode, keep_fused_kernels
from .nodes import next_sequence_nr

_MODULE_CALL = nn.Module.__call__.__code__


class Follower(UnseenMode):
    """Inside its block, each torch call goes through :meth:`run`. Autograd's nodes are reported to :meth:`made`."""

    def __init__(self) -> None:
        self._home = author_of_block()
        self._seen = next_sequence_nr()  # The nodes before this one are accounted for.

    def run(self, func: Callable[..., Any], args: Any, kwargs: Any, caller: FrameType) -> Any:
        return func(*args, **kwargs)

    def made(self, sequence_nrs: range, caller: FrameType, tensors: Any) -> None:
        """The code at ``caller`` made the nodes with these numbers, and the nest ``tensors`` leads to them."""

    def line_at(self, frame: FrameType) -> Line | None:
        return running_line(frame, self._home)

    @never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        caller, first = sys._getframe(1), next_sequence_nr()
        keep_fused_kernels(caller)
        # Function.apply is no torch call. Its node is made just before its forward runs, and is noticed from there.
        if first != self._seen and (applying := _applying(func, caller)[: first - self._seen]):
            self.made(range(first - len(applying), first), applying[-1], args)
        try:
            result = self.run(func, args, kwargs or {}, caller)
        finally:
            self._seen = next_sequence_nr()
        if self._seen != first:
            self.made(range(first, self._seen), caller, args[:1] if result is None else result)
        return result


def _applying(func: Any, caller: FrameType) -> list[FrameType]:
    """A forward that returns its input makes no call. ``apply`` then makes a view of it, with gradients off."""
    is_applys_own = func is torch.Tensor.view_as and not torch.is_grad_enabled()
    return applying_frames(caller) or [caller] * is_applys_own


def running_modules(frame: FrameType | None) -> tuple[nn.Module, nn.Module] | None:
    """The outermost and the innermost module that are being called, from ``frame`` outwards."""
    calls = []
    while frame is not None:
        if frame.f_code is _MODULE_CALL:
            calls.append(frame)
        frame = frame.f_back
    return (calls[-1].f_locals["self"], calls[0].f_locals["self"]) if calls else None
