"""Tensors that share memory before a cut don't share it after, so a write to one of them has to be refused."""

from collections.abc import Sequence

from torch import Tensor

from ...core.boundary import overlapping
from ...core.internals.tensors import version_of
from .names import CannotCut

WRITTEN_ALIAS = (
    "a tensor that crosses is changed in place after the cut, and shares its memory with another tensor, which would "
    "miss the change. Use the out-of-place form of that operation"
)


def aliased(tensors: Sequence[Tensor], earlier: Sequence[Tensor]) -> list[int]:
    """The positions of the tensors that share memory, or that did so before an ``earlier`` cut."""
    shared = {id(tensor) for tensor in (*overlapping(tensors), *earlier)}
    return [index for index, tensor in enumerate(tensors) if id(tensor) in shared]


def check_unwritten(copies: Sequence[Tensor], cut: str | None) -> None:
    if any(map(version_of, copies)):
        raise CannotCut([str(cut)], WRITTEN_ALIAS)
