"""A tensor's own private fields."""

from torch import Tensor


def version_of(tensor: Tensor) -> int:
    """A counter that every in-place change of ``tensor``, or of a view of it, advances. Inference tensors have none."""
    return 0 if tensor.is_inference() else tensor._version
