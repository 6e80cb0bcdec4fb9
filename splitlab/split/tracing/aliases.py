"""Tensors that share memory before a cut don't share it after, so a write to one of them has to be refused."""

from collections import Counter
from collections.abc import Iterable, Sequence

from torch import Tensor

from ...core.errors import SplitlabError
from ...core.internals.calls import memory_of


def aliased(tensors: Sequence[Tensor], others: Iterable[Tensor] = ()) -> list[int]:
    """The positions of the tensors that share memory with one another, or with one of ``others``."""
    users = Counter(memory_of(tensor) for tensor in (*tensors, *others))
    return [index for index, tensor in enumerate(tensors) if users[memory_of(tensor)] > 1]


def written_alias(cut: str) -> SplitlabError:
    return SplitlabError(
        f"a tensor that crosses the cut after {cut!r} is changed in place later, and shares its memory with another "
        "tensor, which would miss the change. Use the out-of-place form of that operation, or cut elsewhere."
    )
