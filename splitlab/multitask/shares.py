"""A task's share of a gradient, and what one node of the graph does to it."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ..core.internals.replay import fitters, keep_recomputed, linear_input, linear_weight, replayer


class Product(NamedTuple):
    """The gradient of a Linear's weight, ``x.T @ grad``, not yet multiplied out."""

    x: Tensor
    grad: Tensor
    transposed: bool = False


Share = Tensor | Product


def dense(share: Share) -> Tensor:
    if isinstance(share, Product):
        return torch.mm(share.grad.T, share.x) if share.transposed else torch.mm(share.x.T, share.grad)
    return share


def put(shares: dict[int, Share], key: int, share: Share) -> None:
    """Add ``share`` to ``shares[key]``. Never in place: autograd may hold the same tensor."""
    shares[key] = dense(shares[key]) + dense(share) if key in shares else share


def passage(node: Node, wanted: Sequence[bool]) -> Callable[[dict[int, Share]], Sequence[Share | None]]:
    """``node``'s backward, as a function from shares by output number to a share for each ``wanted`` input."""
    if node.name() == "TBackward0":
        return lambda shares: [_transposed(shares[0])]
    keep_recomputed(node)
    if (x := linear_input(node)) is None:
        replay = replayer(node, wanted)
        return lambda shares: replay({number: dense(share) for number, share in shares.items()})

    *fit_bias, _, _ = fitters(node, [*wanted[:-2], False, False])
    weight = linear_weight(node) if wanted[-2] else None

    def linear(shares: dict[int, Share]) -> list[Share | None]:
        grad = dense(shares[0])
        bias = [fit and fit(grad) for fit in fit_bias]
        return [*bias, None if weight is None else grad @ weight.T, Product(x, grad) if wanted[-1] else None]

    return linear


def _transposed(share: Share) -> Share:
    return Product(share.x, share.grad, not share.transposed) if isinstance(share, Product) else share.t()


def norms(shares: Sequence[Share]) -> list[float]:
    """The Euclidean norm of each share of one parameter's gradient."""
    found = _gram_norms(shares) or torch.stack([_norm(share) for share in shares]).tolist()
    # Squares leave float32's range long before their roots do.
    return [
        norm if 1e-15 < norm < math.inf else _norm(share, precise=True).item()
        for norm, share in zip(found, shares, strict=True)
    ]


def _norm(share: Share, precise: bool = False) -> Tensor:
    grad = dense(share)
    if grad.layout != torch.strided:
        grad = grad.to_sparse().coalesce().values()
    if precise:
        grad = grad.cpu().abs().double()
    elif grad.itemsize < 4:
        grad = grad.float()
    return torch.linalg.vector_norm(grad)


def _gram_norms(shares: Sequence[Share]) -> list[float] | None:
    """``|x.T @ g|^2 = <x @ x.T, g @ g.T>``, which is less work when the batch is smaller than the layer is wide."""
    products = [share for share in shares if isinstance(share, Product)]
    if len(products) < len(shares) or any(product.x is not products[0].x for product in products):
        return None
    x, grad, _ = products[0]
    rows, inputs, outputs = *x.shape, grad.shape[1]
    if x.itemsize < 4 or rows * (inputs + outputs * len(shares)) >= inputs * outputs * len(shares):
        return None
    gram = torch.mm(x, x.T)
    terms = (torch.mm(product.grad, product.grad.T).mul_(gram) for product in products)
    sums = torch.stack([total for term in terms for total in (term.sum(), term.trace())]).view(-1, 2).tolist()
    # Where the rows' gradients nearly cancel, the sum has lost its digits.
    return [
        math.sqrt(square) if square > 0.05 * by_row else _norm(product).item()
        for (square, by_row), product in zip(sums, products, strict=True)
    ]
