"""A module's own tables, and how to step into its call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

TABLES = ("_parameters", "_buffers", "_modules")
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
_OVERRIDE = "_compiled_call_impl"


def slots_of(module: nn.Module) -> dict[str, Any]:
    """The children by name. Unlike ``named_children``, it lists a module under each name that it has."""
    return module._modules


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks) or has_backward_hooks(module)


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def version_of(tensor: Tensor) -> int:
    """How often the tensor's memory has been written in place. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def memory_of(tensor: Tensor) -> int:
    """A number that two tensors have in common if they are views of the same memory."""
    return tensor.untyped_storage()._cdata if tensor.layout is torch.strided else id(tensor)


@contextmanager
def intercepted(modules: dict[str, nn.Module], handler: Callable[..., Any]) -> Iterator[None]:
    """Send each call of ``modules``, hooks and all, to ``handler(name, call, args, kwargs)``."""

    def detour(name: str, call: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: handler(name, call, args, kwargs)

    before = [(vars(module), vars(module).get(_OVERRIDE)) for module in modules.values()]
    for name, module in modules.items():
        vars(module)[_OVERRIDE] = detour(name, module._call_impl)
    try:
        yield
    finally:
        for attributes, override in before:
            attributes.pop(_OVERRIDE, None)
            if override is not None:
                attributes[_OVERRIDE] = override
