"""What a node's backward depends on besides its saved tensors, and how much of that Python can read."""

import functools
from typing import Any

import torch
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

_SAVED = "_saved_"
# Each has a field that changes the gradient, has no getter, and doesn't follow from the shapes in the graph.
_SECRETIVE = ("CopySlices", "AsStrided", "NativeDropoutBackward0", "ToDenseBackward0")
_JOINS = ("CatBackward0", "BlockDiagBackward0")


def settings_of(node: Node) -> dict[str, Any]:
    """The numbers, sizes and flags that a built-in node saved.

    >>> settings_of((torch.ones(1, requires_grad=True) ** 3).grad_fn)
    {'exponent': 3}
    """
    return {name: getattr(node, _SAVED + name) for name in _setting_names(type(node))}  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _setting_names(kind: type) -> tuple[str, ...]:
    names = (name for name in dir(kind) if name.startswith(_SAVED) and not hasattr(kind, f"_raw{name}"))
    return tuple(name.removeprefix(_SAVED) for name in names)


def is_readable(node: Node) -> bool:
    """A node from a C++ extension, from TorchScript or from most ``_foreach`` operations shows none of its fields."""
    return type(node).__name__ != "CppFunction" or node.name() == "torch::autograd::CopyBackwards"


def keeps_secrets(node: Node) -> bool:
    """Whether two such nodes that look the same can still give different gradients."""
    name = type(node).__name__
    # A join doesn't show the size of a part that needs no gradient, and so where the next part begins.
    return name.startswith(_SECRETIVE) or (name in _JOINS and any(source is None for source, _ in node.next_functions))


def hooks_so_far() -> int:
    """Goes up with each hook that is put on a tensor, a node or a module. A node doesn't show its hooks."""
    return RemovableHandle.next_id


def current_pack_hook() -> Any:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)  # type: ignore[attr-defined]
    return hooks[0] if hooks else None
