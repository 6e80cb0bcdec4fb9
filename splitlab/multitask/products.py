"""A task's gradient and its norm. For a wide Linear, that norm takes less work than forming the gradient would."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

_STRIP = 64  # Rows. Thinner strips skip more of a symmetric matrix, and multiply less efficiently.


class LinearInput:
    """What a Linear was given, which is the same for all tasks. It is a copy, since the user may refill a batch."""

    def __init__(self, x: Tensor) -> None:
        self.x = x.detach().clone()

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


TaskGrad = Tensor | Product


def is_wide(x: Tensor, outputs: int) -> bool:
    """Whether a Linear with the input ``x`` is wide enough for a Product to pay, if two tasks share it."""
    rows, inputs = x.shape
    return rows * (inputs / 2 + outputs) < inputs * outputs and inputs * outputs >= _STRIP**2


def as_tensor(grad: Any) -> Tensor:
    if type(grad) is Product:
        return grad.grad.T.mm(grad.input.x) if grad.transposed else grad.input.x.T.mm(grad.grad)
    return grad


def own_copy(grad: TaskGrad) -> TaskGrad:
    """``grad`` in memory that nobody else may change, to keep beyond the pass."""
    return replace(grad, grad=grad.grad.detach().clone()) if isinstance(grad, Product) else grad.detach().clone()


def norm(grad: TaskGrad) -> float:
    """The Euclidean norm of a gradient."""
    if isinstance(grad, Product) and (found := _norm_by_rows(grad)):
        return found
    grad = as_tensor(grad)
    if grad.layout != torch.strided:
        grad = grad.to_sparse().coalesce().values()
    if grad.is_complex() or grad.itemsize < 4:
        grad = grad.abs() if grad.is_complex() else grad.float()
    # torch.linalg.vector_norm adds the squares one after another: over millions of them, float32 loses whole percents.
    square = (grad * grad).sum().item()
    if 1e-30 < square < math.inf:
        return math.sqrt(square)
    return torch.linalg.vector_norm(grad.cpu().double()).item()  # Squares leave float32's range before their roots.


def _norm_by_rows(product: Product) -> float | None:
    """``|x.T @ g|^2 = <x @ x.T, g @ g.T>``, of which the lower half is enough. None where that is inexact."""
    grad = product.grad
    if grad.itemsize < 4:
        return None
    square = diagonal = 0.0
    for start in range(0, len(grad), _STRIP):
        stop = start + _STRIP
        terms = grad[start:stop].mm(grad[:stop].T).mul_(product.input.gram[start:stop, :stop])
        square += terms.sum().item()
        diagonal += terms[:, start:].trace().item()
    # Where the rows' gradients nearly cancel, the sum has lost its digits.
    return math.sqrt(square) if max(0.05 * diagonal, 1e-30) < square < math.inf else None
