"""Taking the loss once, on the joined outputs of all micro-batches. That is exact for any loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core.autocast import without_autocast
from ..core.boundary import Boundary
from ..core.nest import map_tensors, tensors_in, with_tensors
from ..core.walk import walk

Loss = Callable[[Any, Any], Tensor]
Grads = list[Tensor | None]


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


class JoinedLoss:
    """The loss of ``outputs``, in a graph of its own. ``device`` is where it is computed."""

    def __init__(self, function: Loss, outputs: list[Any], target: Any, device: torch.device) -> None:
        self.boundaries = [Boundary(output, device, copy=False) for output in outputs]
        joined = join([boundary.value for boundary in self.boundaries])
        try:
            self.value = evaluate(function, joined, map_tensors(lambda tensor: tensor.to(device), target))
        except RuntimeError as error:
            if "allow_unused" in str(error):
                error.add_note("The loss's graph starts at the model's output. For the whole graph, use sl.Split.")
            raise
        ours = {id(leaf) for boundary in self.boundaries for leaf in boundary.leaves}
        self.nodes = walk([self.value.grad_fn])
        leaves = (getattr(node, "variable", None) for node in self.nodes)
        self.other_leaves = [leaf for leaf in leaves if leaf is not None and id(leaf) not in ours]
        """What it depends on besides the outputs, such as the weights in a penalty."""

    def backward(self, scale: float) -> list[Grads]:
        """The gradients for each output."""
        # A term that reaches into a stage, through features that a hook kept, must leave that stage's graph whole.
        backpropagate(self.value, scale, retain_graph=bool(self.other_leaves))
        return [boundary.take_grads() for boundary in self.boundaries]
