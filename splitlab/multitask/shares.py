"""A task's share of a gradient, and what one node of the graph does to it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ..core.internals.replay import expected_by, fit, keep_recomputed, linear_input, linear_weight, replayer
from .routes import Edge

_BLOCK = 1024


@dataclass(slots=True)
class Product:
    """The gradient of a Linear's weight, ``x.T @ grad``, not yet multiplied out."""

    x: Tensor
    grad: Tensor
    transposed: bool = False


Share = Tensor | Product


def dense(share: Share) -> Tensor:
    if isinstance(share, Product):
        return torch.mm(share.grad.T, share.x) if share.transposed else torch.mm(share.x.T, share.grad)
    return share


def added(first: Tensor, second: Tensor) -> Tensor:
    """torch adds a sparse tensor to a dense one, but not the other way round."""
    return second + first if first.is_sparse else first + second


def put(shares: dict[int, Share], key: int, share: Share) -> None:
    """Add ``share`` to ``shares[key]``. Never in place: autograd may hold the same tensor."""
    shares[key] = added(dense(shares[key]), dense(share)) if key in shares else share


def passage(node: Node, onward: dict[int, Edge]) -> Callable[[dict[int, Share]], Mapping[int, Share]]:
    """``node``'s backward, as a function from shares by output number to shares by position in ``onward``."""
    if node.name() == "TBackward0":
        return lambda shares: {0: _transposed(shares[0])}
    keep_recomputed(node)
    if (x := linear_input(node)) is None:
        replay = replayer(node, onward)
        return lambda shares: replay({number: dense(share) for number, share in shares.items()})

    last = len(node.next_functions) - 1  # The inputs are a bias, if there is one, then x, then the weight.
    bias = expected_by(*onward[last - 2]) if last - 2 in onward else None
    weight = linear_weight(node) if last - 1 in onward else None

    def linear(shares: dict[int, Share]) -> dict[int, Share]:
        grad = dense(shares[0])
        results: dict[int, Share] = {last: Product(x, grad)} if last in onward else {}
        if weight is not None:
            results[last - 1] = grad @ weight.T
        if bias is not None:
            results[0] = fit(grad, *bias)
        return results

    return linear


def _transposed(share: Share) -> Share:
    return Product(share.x, share.grad, not share.transposed) if isinstance(share, Product) else share.t()


def norms(shares: Sequence[Share]) -> list[float]:
    """The Euclidean norm of each share of one parameter's gradient."""
    found = _gram_norms(shares) or [norm.item() for norm in list(map(_norm, shares))]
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
    # On a CPU, torch adds the squares one after another: over millions of entries, float32 loses whole percents.
    while grad.numel() > 8 * _BLOCK:
        whole, rest = grad.flatten().tensor_split([grad.numel() // _BLOCK * _BLOCK])
        grad = torch.cat([torch.linalg.vector_norm(part, dim=1) for part in (whole.view(-1, _BLOCK), rest[None])])
    return torch.linalg.vector_norm(grad)


def _gram_norms(shares: Sequence[Share]) -> list[float] | None:
    """``|x.T @ g|^2 = <x @ x.T, g @ g.T>``, which is less work when the batch is smaller than the layer is wide."""
    products = [share for share in shares if isinstance(share, Product)]
    if len(products) < len(shares) or any(product.x is not products[0].x for product in products):
        return None
    x, grad = products[0].x, products[0].grad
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
