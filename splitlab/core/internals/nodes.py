"""A node's private fields: what its operation produced, when it was made, and the Function behind it."""

import math
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from .freeing import touched
from .names import C

LeafNode: Any = C._functions.AccumulateGrad


class Layout(NamedTuple):
    shape: tuple[int, ...] | None
    dtype: torch.dtype
    device: torch.device


_BLANK = Layout((), torch.float32, torch.device("cpu"))


def results_of(node: Node, used: Container[tuple[Node | None, int]]) -> list[Layout]:
    """The tensors that ``node``'s forward operation returned. A nested one has no shape.

    A custom Function's result that has no gradient looks like a CPU scalar. ``used`` has the edges known to be real.
    """
    found = [
        Layout(None if m.is_cpp_nested_tensor else _plain(m.shape), m.dtype, m.device) for m in node._input_metadata
    ]
    return found if len(found) < 2 else [r for number, r in enumerate(found) if r != _BLANK or (node, number) in used]


def shape_of(tensor: Tensor) -> tuple[int, ...] | None:
    return None if tensor.is_nested else _plain(tensor.shape)


def _plain(shape: Any) -> tuple[int, ...] | None:
    """A jagged dimension is a symbol whose number differs from run to run."""
    return tuple(shape) if all(type(size) is int for size in shape) else None


def sequence_nr(node: Node) -> int:
    """A thread numbers its nodes as it makes them. A leaf's node has no such number."""
    return node._sequence_nr()  # type: ignore[attr-defined]


def next_sequence_nr() -> int:
    """The number that this thread's next node will get."""
    return C._autograd._get_sequence_nr()


def outputs_like(node: Any) -> list[Tensor]:
    """A meta tensor with the shape and type of each of ``node``'s outputs."""
    return [torch.empty(like.shape, dtype=like.dtype, device="meta") for like in node._input_metadata]


def expected_by(node: Any, number: int) -> tuple[tuple[int, ...], torch.dtype]:
    """The shape and type of ``node``'s output."""
    like = node._input_metadata[number]
    return tuple(like.shape), like.dtype


def dtypes_of(nodes: Iterable[Any]) -> set[torch.dtype]:
    """The types of the tensors that ``nodes`` produced."""
    return {output.dtype for node in nodes for output in node._input_metadata}


def bytes_of(nodes: Iterable[Any]) -> int:
    """The size of the tensors that ``nodes`` produced, views included. 0 if one is ragged, and so has no shape."""
    outputs = [output for node in nodes for output in node._input_metadata]
    if any(output.is_nested_tensor for output in outputs):
        return 0
    return sum(math.prod(output.shape) * output.dtype.itemsize for output in outputs)


def is_readable(node: Node) -> bool:
    """A node from a C++ extension, from TorchScript or from most ``_foreach`` operations shows none of its fields."""
    return type(node).__name__ != "CppFunction" or node.name() == "torch::autograd::CopyBackwards"


def function_of(node: Any) -> Any:
    """The ``autograd.Function`` subclass behind ``node``, or ``None`` for a built-in operation."""
    return getattr(node, "_forward_cls", None)


def attach(node: Node, key: str, note: object) -> None:
    """Put ``note`` in the node's metadata."""
    node.metadata[key] = note  # type: ignore[index]
    touched(node)


def run_last(node: Any, turn: int) -> None:
    """Autograd runs the youngest node that is ready. Make ``node`` look older than all but those of a lower turn."""
    node._set_sequence_nr(turn)
