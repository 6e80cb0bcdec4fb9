"""Taking the loss once, on the joined outputs of all micro-batches. That is exact for any loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core.autocast import without_autocast
from ..core.nest import tensors_in, with_tensors

Loss = Callable[[Any, Any], Tensor]


def join(outputs: list[Any]) -> Any:
    if len(outputs) == 1:
        return outputs[0]
    return with_tensors(outputs[0], map(torch.cat, zip(*map(tensors_in, outputs), strict=True)))


def evaluate(function: Loss, output: Any, target: Any) -> Tensor:
    loss = function(output, target)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        what = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise ValueError(f"the loss returned {what}. It must return a tensor of one number, such as a mean or a sum.")
    if not loss.requires_grad:
        raise ValueError("the loss needs no gradient: every parameter is frozen, or the loss detaches the output.")
    return loss


def backpropagate(loss: Tensor, scale: float, retain_graph: bool = False) -> None:
    with without_autocast():
        loss.backward(None if scale == 1 else torch.ones_like(loss) * scale, retain_graph=retain_graph)
