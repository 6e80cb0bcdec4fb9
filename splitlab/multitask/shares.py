"""A task's share of a gradient, and what one node of the graph does to it."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ..core.internals.replay import expected_by, fit, keep_recomputed, linear_input, linear_weight, replayer
from .routes import Edge

_STRIP = 64  # Rows. Thinner strips skip more of a symmetric matrix, and multiply less efficiently.


class LinearInput:
    """What a Linear was given, which is the same for all tasks."""

    def __init__(self, x: Tensor) -> None:
        self.x = x

    @functools.cached_property
    def gram(self) -> Tensor:
        """The symmetric ``x @ x.T``, with its upper half folded onto its lower."""
        whole = torch.mm(self.x, self.x.T)
        return whole.tril() + whole.tril(-1)


@dataclass(slots=True)
class Product:
    """The gradient of a Linear's weight, ``x.T @ grad``, not yet multiplied out."""

    input: LinearInput
    grad: Tensor
    transposed: bool = False

    def t(self) -> "Product":
        return Product(self.input, self.grad, not self.transposed)


Share = Tensor | Product
Passage = Callable[[dict[int, Share]], Mapping[int, Share]]


def dense(share: Share) -> Tensor:
    if isinstance(share, Product):
        return share.grad.T.mm(share.input.x) if share.transposed else share.input.x.T.mm(share.grad)
    return share


def added(first: Tensor, second: Tensor) -> Tensor:
    """torch adds a sparse tensor to a dense one, but not the other way round."""
    return second + first if first.is_sparse else first + second


def put(shares: dict[Any, Share], key: Hashable, share: Share) -> None:
    """Add ``share`` to ``shares[key]``. Never in place: autograd may hold the same tensor."""
    shares[key] = added(dense(shares[key]), dense(share)) if key in shares else share


def passage(node: Node, onward: dict[int, Edge]) -> Passage:
    """``node``'s backward, as a function from shares by output number to shares by position in ``onward``."""
    if node.name() == "TBackward0":
        return lambda shares: {0: shares[0].t()}
    keep_recomputed(node)
    last = len(node.next_functions) - 1  # A Linear's inputs are a bias, if there is one, then x, then the weight.
    if (x := linear_input(node)) is None:
        replay = replayer(node, onward)
        return lambda shares: replay({number: dense(share) for number, share in shares.items()})

    given = LinearInput(x)
    bias = expected_by(*onward[last - 2]) if last - 2 in onward else None
    weight = linear_weight(node).T if last - 1 in onward else None

    def linear(shares: dict[int, Share]) -> dict[int, Share]:
        grad = dense(shares[0])
        results: dict[int, Share] = {last: Product(given, grad)} if last in onward else {}
        if weight is not None:
            results[last - 1] = grad.mm(weight)
        if bias is not None:
            results[0] = fit(grad, *bias)
        return results

    return linear


def norm(share: Share) -> float:
    """The Euclidean norm of a gradient."""
    if isinstance(share, Product) and (found := _norm_by_rows(share)):
        return found
    grad = dense(share)
    if grad.layout != torch.strided:
        grad = grad.to_sparse().coalesce().values()
    if grad.is_complex() or grad.itemsize < 4:
        grad = grad.abs() if grad.is_complex() else grad.float()
    # torch.linalg.vector_norm adds the squares one after another: over millions of them, float32 loses whole percents.
    square = (grad * grad).sum().item()
    if 1e-30 < square < math.inf:
        return math.sqrt(square)
    return torch.linalg.vector_norm(grad.cpu().double()).item()  # Squares leave float32's range before their roots.


def by_rows_is_cheaper(rows: float, inputs: int, outputs: int) -> bool:
    """Whether a Linear is wide enough for its batch, given that at least two tasks share its input."""
    return rows * (inputs / 2 + outputs) < inputs * outputs and inputs * outputs >= _STRIP**2


def _norm_by_rows(product: Product) -> float | None:
    """``|x.T @ g|^2 = <x @ x.T, g @ g.T>``, of which the lower half is enough. None where that is slow or inexact."""
    grad, (rows, inputs) = product.grad, product.input.x.shape
    if grad.itemsize < 4 or not by_rows_is_cheaper(rows, inputs, grad.shape[1]):
        return None
    square = diagonal = 0.0
    for start in range(0, rows, _STRIP):
        stop = start + _STRIP
        terms = grad[start:stop].mm(grad[:stop].T).mul_(product.input.gram[start:stop, :stop])
        square += terms.sum().item()
        diagonal += terms[:, start:].trace().item()
    # Where the rows' gradients nearly cancel, the sum has lost its digits.
    return math.sqrt(square) if max(0.05 * diagonal, 1e-30) < square < math.inf else None
