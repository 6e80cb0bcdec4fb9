"""The last rank's loss, taken once on the outputs of all micro-batches and cut off from their graphs."""

from typing import Any

import torch

from ..core.boundary import Boundary
from ..core.nest import map_tensors
from ..core.walk import walk
from ..split.losses import Loss, backpropagate, evaluate, join

Grads = list[torch.Tensor | None]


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
