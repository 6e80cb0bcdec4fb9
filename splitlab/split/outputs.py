"""What a split model returns: it stays on the last stage's worker, or comes back to the caller."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..core.internals.engine import under_a_transform
from ..core.internals.tensors import base_of
from ..core.nest import distinct_tensors, map_tensors
from ..remote.crossing import copy_all, cross, place_of
from ..remote.tensor import Origin, handle_of
from ..remote.transfer import can_travel
from .edits import Mirror, update_before_backward


def let_labels_join(output: Any) -> None:
    """A worker that has the last stage also takes the loss, even though that is computed outside the model."""
    for handle in filter(None, map(handle_of, distinct_tensors(output))):
        handle.origin = max(handle.origin, Origin.OUTPUT)


def bring_back(output: Any, inputs: Iterable[Any], home: torch.device, codec: str | None = None) -> Any:
    """``output`` with its tensors on ``home``. What it has from ``inputs``, such as a cache, stays as it is."""
    given = tuple(id(value) for value in inputs if not isinstance(value, Tensor))
    away = [t for t in distinct_tensors(output, given) if place_of(t) != home and not under_a_transform()]
    copies: dict[int, Tensor] = {}
    for code in dict.fromkeys([codec, None]):
        # Among several outputs, one that needs no gradient may be a mask, which mustn't be compressed.
        group = [t for t in away if code == (codec if t.requires_grad or t is output else None)]
        for tensor, values in zip(group, copy_all(group, home, code), strict=True):
            copy = copies[id(tensor)] = cross(tensor, home, code, values)
            if copy.grad_fn and base_of(tensor).grad_fn and can_travel(tensor):
                # Here the caller may edit the copy, and the last layer may have saved the tensor itself.
                mirror = Mirror(copy, tensor)
                mirror.drop_graphs()
                update_before_backward([copy], [mirror])
    return map_tensors(lambda tensor: copies.get(id(tensor), tensor), output, given)
