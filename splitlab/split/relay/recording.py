"""Watching one forward pass: the tensors that it saves, and the calls whose nodes can't be read afterwards."""

import bisect
import contextlib
import numbers
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node, saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from ...core.internals.anatomy import base_of, birth, next_birth
from ...core.internals.observing import in_transform, never_compiled
from ...core.internals.settings import current_pack_hook, hooks_so_far
from ...core.internals.tensors import version_of
from ...core.interrupts import Interrupts
from .kernels import portable_kernels


class Kept:
    """What a node holds in place of a saved tensor. The twin fills it anew for each pass."""

    __slots__ = ("__weakref__", "device", "maker", "tensor", "user", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.device, self.user = tensor.device, "an operation"
        self.maker = None if tensor.grad_fn is None else birth(tensor.grad_fn)
        self.fill(tensor.detach())  # An output would otherwise hold its own node, and neither would ever be freed.

    def fill(self, tensor: Tensor | None) -> None:
        self.tensor, self.version = tensor, 0 if tensor is None else version_of(tensor)

    def intact(self) -> Tensor | None:
        """None if it has changed in place. PyTorch doesn't check that for a tensor that hooks look after."""
        return self.tensor if self.tensor is not None and version_of(self.tensor) == self.version else None

    def unpack(self) -> Tensor:
        if (tensor := self.intact()) is None:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"{self.user} saved it, and forward then changed it. Make that change out of place, or on a clone."
            )
        return tensor


class Witnessed(NamedTuple):
    """A call, the number that its first node got and the one after its last, and what it saved."""

    start: int
    end: int
    text: str
    kept: "list[weakref.ref[Kept]]"


class Recording(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Witnessed] = []
        self.tensor_hooks: list[Callable[..., Any]] = []
        self._kept: list[weakref.ref[Kept]] = []

    def run(self, forward: Callable[[], Any], keep: bool, witness: bool, portable: bool) -> None:
        """``keep`` puts saved tensors in slots. To ``witness`` each call costs time, and few kinds of node need it."""
        torch.clear_autocast_cache()  # A cast from an earlier pass would bring its node along.
        self.start, hooks = next_birth(), hooks_so_far()
        with Interrupts(allowed=False), contextlib.ExitStack() as stack:  # Hooks left on would outlive the pass.
            stack.callback(torch.clear_autocast_cache)
            if keep:
                stack.enter_context(saved_tensors_hooks(self._pack, Kept.unpack))
            if portable:
                stack.enter_context(portable_kernels())
            if witness:
                stack.enter_context(self)
            try:
                with Interrupts(allowed=True):
                    forward()
            except RuntimeError as error:
                if keep and "saved tensor hooks" in str(error):
                    error.add_note("Relay reads the saved tensors through such hooks. send='inputs' doesn't.")
                raise
        self.end, self.hooked = next_birth(), hooks_so_far() != hooks

    def _pack(self, tensor: Tensor) -> Kept:
        kept = Kept(tensor)
        self._kept.append(weakref.ref(kept))
        return kept

    @never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **kwargs or {})
        start, saved = next_birth(), len(self._kept)
        result = func(*args, **kwargs or {})
        if func is Tensor.register_hook:
            self.tensor_hooks.append(args[1])
        if (end := next_birth()) > start and current_pack_hook() == self._pack and not in_transform():
            text = f"{getattr(func, '__name__', '')}{_described(args)}{_described(kwargs) if kwargs else ''}"
            self.calls.append(Witnessed(start, end, text, self._kept[saved:]))
        return result

    def call_behind(self, node: Node) -> Witnessed | None:
        at = bisect.bisect_right(self.calls, birth(node), key=lambda call: call.start) - 1
        return self.calls[at] if at >= 0 and birth(node) < self.calls[at].end else None


def _described(value: Any) -> Any:
    """All of an argument that a node can have kept, apart from a tensor's contents."""
    if isinstance(value, Tensor):
        if value.layout != torch.strided or value.is_nested:
            return value.layout
        if value.requires_grad:
            base = base_of(value)
            return tuple(value.shape), value.stride(), base.stride(), value.storage_offset() - base.storage_offset()
        # One number can serve as an index or a slope, and then the node keeps it as a Python number.
        return (value.dim(), value.item()) if value.numel() == 1 else tuple(value.shape)
    if isinstance(value, tuple | list):
        return [_described(item) for item in value]
    if isinstance(value, dict):
        return {key: _described(item) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*_described((value.start, value.stop, value.step)))
    if isinstance(value, torch.device):
        return "device"
    if value is None or isinstance(value, numbers.Number | str | torch.dtype | torch.memory_format):
        return value
    return value.item() if getattr(value, "shape", None) == () else type(value).__name__
