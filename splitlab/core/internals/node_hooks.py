"""The order of a node's hooks. Autograd runs its tensors' hooks, then ``retain_grad``'s, then the node's own."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .engine import running_node


def has_company(handle: RemovableHandle) -> bool:
    """Whether a node has other hooks of the same kind as the one that ``handle`` stands for."""
    return len(handle.hooks_dict_ref() or ()) > 1


def moved_first(handle: RemovableHandle) -> RemovableHandle:
    """Put a node's hook ahead of the hooks that were there."""
    hooks: Any = handle.hooks_dict_ref()
    for key in [key for key in hooks if key != handle.id]:
        hooks[key] = hooks.pop(key)
    return handle


class RetainGradBypass:
    """Carries gradients past the hook of ``retain_grad``, which no node lists and none can turn off.

    A last tensor hook puts the gradient aside and hands on zeros. ``restore``, as the node's first pre-hook, swaps
    it back.
    """

    def __init__(self) -> None:
        self._covered: set[Any] = set()
        self._aside: dict[tuple[Any, int], Tensor] = {}
        self._holders: list[Any] = []  # By output number, a tensor that has this number and our hook.

    def cover(self, node: Any) -> None:
        if node in self._covered or hasattr(node, "variable"):  # On a leaf, retain_grad does nothing.
            return
        self._covered.add(node)
        for number in range(len(node._input_metadata)):
            if number == len(self._holders):
                with torch.enable_grad():
                    self._holders.append(torch.empty(number + 1, device="cpu", requires_grad=True).unbind()[number])
                self._holders[number].register_hook(partial(self._put_aside, number))
            node._register_hook_dict(self._holders[number])

    def _put_aside(self, number: int, grad: Tensor | None) -> Tensor | None:
        if grad is None:
            return None
        self._aside[running_node(), number] = grad
        return grad.clone().zero_()  # zeros_like lacks some layouts.

    def take(self, edge: tuple[Any, int], arrived: Any) -> Any:
        """The gradient that would have ``arrived`` along ``edge``."""
        return self._aside.pop(edge, arrived)

    def restore(self, grads: Sequence[Tensor | None]) -> tuple[Any, ...]:
        node = running_node()
        return tuple([self._aside.pop((node, number), grad) for number, grad in enumerate(grads)])

    def remove(self) -> None:
        for holder in self._holders:
            holder._backward_hooks.clear()
