"""Checkers for the lesson on training only the front."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...probes.memory import track_memory
from ..exercises import exercise, require
from .frozen import deep
from .retain_checks import same_gradients


def _judge(
    answer: Callable[..., Any],
    net2: nn.Module,
    x: Tensor,
    reduce: Callable[[Tensor], Tensor] = torch.mean,
    budget: float = 2,
    advice: str = "",
) -> None:
    """``answer(net1, net2, x, y)`` must give net1 the gradient of ``reduce(losses)``, in a share of the plain peak."""
    net1, y = nn.Conv1d(1, 1, 3, padding=1), torch.randint(10, (len(x),))
    front, back = copy.deepcopy((net1, net2))
    with track_memory() as plain:
        reduce(F.cross_entropy(back(front(x)), y, reduction="none")).backward()
    with track_memory() as memory:
        answer(net1, net2, x, y)
    require(net1.weight.grad is not None, "net1 got no gradient. It has to pass through net2, so net2 needs a graph.")
    require(all(weight.grad is None for weight in net2.parameters()), "net2's weights still get gradients.")
    require(
        [weight.requires_grad for weight in net2.parameters()]
        == [weight.requires_grad for weight in back.parameters()],
        "net2's requires_grad flags have changed. Some of them were off to begin with.",
    )
    require(same_gradients(net1, front), "net1's gradient differs from plain PyTorch's for this loss.")
    share = memory.peak / plain.peak
    require(share < budget, f"The peak is {share:.0%} of a plain step's, and the budget is {budget:.0%}. {advice}")


@exercise
def check_front_only(front_only: Callable[..., Any]) -> str:
    net2 = deep()
    net2[0].requires_grad_(False)
    _judge(front_only, net2, torch.randn(8, 1, 40))
    return "net1 has its gradient, and net2 is as it was."


@exercise
def check_hardest_half(hardest_half: Callable[..., Any]) -> str:
    def hardest(losses: Tensor) -> Tensor:
        return losses.topk(len(losses) // 2).values.mean()

    _judge(hardest_half, deep(), torch.randn(64, 1, 40), hardest, 0.25, "Run net2 on fewer rows at a time.")
    return "The rows were chosen after net2's graph had gone, and the gradient is still exact."


@exercise
def check_one_long_row(one_long_row: Callable[..., Any]) -> str:
    advice = "One row can't be chunked. Recompute net2 in several segments."
    _judge(one_long_row, deep(), torch.randn(1, 1, 4000), budget=0.6, advice=advice)
    return "With one row, the way to split the work is by layers."
