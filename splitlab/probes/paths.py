"""Names for the tensors in a nest."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ..core.nest import children


def paths(nest: Any) -> Iterator[tuple[str, Tensor]]:
    """Each tensor in ``nest``, with the Python that reaches it, such as ``[1][0]``."""
    stack, seen = [("", nest)], set()
    while stack:
        path, item = stack.pop()
        if isinstance(item, Tensor):
            yield path, item
        elif id(item) not in seen:
            seen.add(id(item))
            step = "{}[{!r}]" if hasattr(item, "__getitem__") else "{}.{}"
            stack += [(step.format(path, key), part) for key, part in reversed(children(item).items())]
