"""What both devices do: run the model and the loss under a recording, and outline the graph."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from ...core.boundary import Boundary
from ...core.streams import read_streams
from ..engine.losses import Loss, evaluate
from ..engine.stage import Stage
from .outline import Outline, digest
from .recording import Recording


class Objective(nn.Module):
    """The model and its loss as one module, since the graph that is carried over ends at the loss."""

    def __init__(self, model: nn.Module, loss: Loss) -> None:
        super().__init__()
        self.model, self.loss, self.training = model, loss, model.training

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any], *target: Any) -> Any:
        output = self.model(*args, **kwargs)
        # The clone gives even a loss that is a leaf, or one of several results, a node of its own to start from.
        return evaluate(self.loss, output, *target).clone() if target else output


class Graph(NamedTuple):
    loss: Tensor
    boundary: Boundary
    outline: Outline


class Side(Stage):
    def take_graph(self, key: int, recording: Recording) -> Graph:
        boundary, loss = self.graphs.pop(key)
        return Graph(loss, boundary, Outline(loss, recording, boundary, self.module, self.parameters))

    def read_chance(self) -> dict[str, Any]:
        """The random streams, with that of this side's GPU under a name that the other side understands."""
        streams = read_streams([self.device])
        return streams | {"gpus": list(streams["gpus"].values())}

    def draws_since(self, chance: dict[str, Any]) -> list[str]:
        """Equal on the two devices if they drew the same numbers from torch."""
        now = self.read_chance()
        return [
            digest(state) for state in (now["torch"], *now["gpus"]) if state not in (chance["torch"], *chance["gpus"])
        ]
