"""Noticing that a user's hook changed a gradient. A node doesn't list its tensors' hooks, so compare the values."""

from collections import defaultdict

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ..core.internals.tensors import version_of
from .routes import Edge
from .shares import added


class Ledger:
    """What has been sent along each edge, to compare with what arrives."""

    def __init__(self) -> None:
        self._sent: dict[Edge, list[tuple[Tensor, int]]] = defaultdict(list)

    def note(self, edge: Edge, grad: Tensor) -> None:
        self._sent[edge].append((grad, version_of(grad)))

    def sum_if_changed(self, edge: Edge, arrived: Tensor) -> Tensor | None:
        """The sum of what was sent along ``edge``, if something else has ``arrived``."""
        if not (sent := self._sent.pop(edge, None)):
            return None
        total, version = sent[0]
        if version_of(total) != version:
            return total
        if len(sent) > 1:
            # In autograd's order, so that the sum has the same bits.
            total = added(total, sent[1][0])
            for grad, _ in sent[2:]:
                total = added(total, grad) if total.is_sparse else total.add_(grad)
        return None if total is arrived or _same(total, arrived) else total


def through_hooks(edge: Edge, grad: Tensor) -> Tensor:
    """``grad`` after the hooks of the tensor that ``edge`` stands for."""
    return torch.autograd.grad([GradientEdge(*edge)], [GradientEdge(*edge)], [grad.clone()], retain_graph=True)[0]


def tensor_hooks_explain(edge: Edge, sent: Tensor, arrived: Tensor) -> bool:
    """Whether a change is the work of ``Tensor.register_hook``, and not of a hook on a module or a node."""
    return sent is arrived or not _same(through_hooks(edge, sent), sent)


def _same(expected: Tensor, found: Tensor) -> bool:
    """Equal, but for the order in which several devices' gradients are added. An overflow tells nothing."""
    expected, found = expected.to_dense(), found.to_dense()
    if torch.equal(expected, found):
        return True
    error, size = (expected - found).abs().max(), expected.abs().max()
    return not size.isfinite() or bool(error <= 4 * torch.finfo(size.dtype).eps * size)
