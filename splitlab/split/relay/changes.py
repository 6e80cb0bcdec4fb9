"""Noticing that a tensor has changed by its values, since a write through ``.data`` advances no version counter."""

from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

import torch
from torch import Tensor

from ...core.internals.tensors import version_of

K = TypeVar("K", bound=Hashable)


def fresh_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


class Copies(Generic[K]):
    """A copy of each of some tensors. A copy is never written to, and stays the same object while it is right."""

    def __init__(self) -> None:
        self.held: dict[K, Tensor] = {}
        self._versions: dict[K, tuple[Tensor, int]] = {}

    def refresh(self, tensors: Mapping[K, Tensor]) -> dict[K, Tensor]:
        """Follow ``tensors``, and forget any others. Returns the new copies."""
        new = {
            key: fresh_copy(tensor)
            for key, tensor in tensors.items()
            if key not in self.held or not self._is_right(key, tensor)
        }
        self.held = {key: new[key] if key in new else self.held[key] for key in tensors}
        self._versions = {key: (t, version_of(t)) for key, t in tensors.items() if t.layout != torch.strided}
        return new

    def _is_right(self, key: K, tensor: Tensor) -> bool:
        copy = self.held[key]
        if (copy.requires_grad, copy.device, copy.layout) != (tensor.requires_grad, tensor.device, tensor.layout):
            return False
        if key in self._versions:  # Sparse tensors can't be compared.
            return self._versions[key][0] is tensor and self._versions[key][1] == version_of(tensor)
        return copy.dtype == tensor.dtype and torch.equal(copy, tensor)
