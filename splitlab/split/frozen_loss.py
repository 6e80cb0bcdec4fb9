"""Train through a frozen back end while holding the graph of only a few rows at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core.boundary import grad_sources
from ..core.errors import SplitlabError
from .frozen_backend import BackEnd
from .frozen_gradient import RowGradients
from .frozen_rows import check_rows_are_independent, count_rows, take_rows


def frozen_loss(fn: Callable[..., Tensor], z: Any, *others: Any, chunks: int = 16, check: bool = True) -> Tensor:
    """``fn(z, *others)``, one loss a row, in about ``1 / chunks`` of the memory. ``fn``'s modules get no gradient.

    ``fn`` runs on a few rows at a time, forward and at once backward, and only the gradient of those rows is kept.
    That is exact if each row's loss depends on that row alone. ``check`` tests this, on two or three rows.

    >>> front, back = torch.nn.Linear(2, 3), torch.nn.Linear(3, 1)
    >>> z, y = front(torch.ones(4, 2)), torch.zeros(4)
    >>> losses = frozen_loss(lambda z, y: (back(z)[:, 0] - y).square(), z, y, chunks=2)
    >>> losses.mean().backward()
    >>> losses.shape, front.weight.grad is None, back.weight.grad is None
    (torch.Size([4]), False, True)
    """
    if isinstance(chunks, bool) or not isinstance(chunks, int):
        raise TypeError(f"chunks is {chunks!r}, but must be a whole number: how many parts the batch is run in.")
    if chunks < 1:
        raise ValueError(f"chunks is {chunks}, but must be at least 1.")
    args = (z, *others)
    rows = count_rows(args)
    sources = grad_sources(args) if torch.is_grad_enabled() else []
    gradients = RowGradients()
    parts = []
    with BackEnd(fn) as back_end:
        for chunk in torch.arange(rows).tensor_split(max(1, min(chunks, rows))):
            boundary = take_rows(args, chunk)
            losses = back_end.run(boundary.value, len(chunk))
            gradients.add(losses, boundary, torch.float16 in back_end.dtypes)
            parts.append(losses.detach().clone())  # A slice of a larger tensor would keep all of it alive.
            del losses, boundary  # This chunk's graph goes before the next one's is built.
        if torch.is_grad_enabled():
            back_end.refuse_weights_meant_to_learn()
            back_end.refuse_shared_weights(sources)
        losses = torch.cat(parts)
        if check:
            check_rows_are_independent(back_end, args, losses, len(parts[0]))
    return FrozenLoss.apply(losses, gradients.result(), *sources) if sources else losses


class FrozenLoss(torch.autograd.Function):
    """Stands for the whole back end in the graph. Row i's gradient is the stored one, times that of loss i."""

    @staticmethod
    def forward(ctx: Any, losses: Tensor, grads: list[Tensor | None], *sources: Tensor) -> Tensor:
        ctx.save_for_backward(*grads)
        return losses.clone()

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise SplitlabError(
                "create_graph=True can't go through frozen_loss, which keeps the back end's gradient, not its graph. "
                "For a second-order gradient, call the back end directly inside `with sl.frozen(back):`."
            )

        def weighted(grad: Tensor) -> Tensor:
            return grad * weights.to(grad.device).reshape(len(grad), *[1] * (grad.dim() - 1))

        return None, None, *(None if grad is None else weighted(grad) for grad in ctx.saved_tensors)
