"""What a step of a Relay costs each way, for lesson 5's widget."""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from ...core.collector import collector_paused
from ...split.relay import WAYS, Relay
from ..data import seeded
from ..models import ResNet18, lenet
from ..widgets import reported


def _mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))


MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "LeNet": (lenet, (1, 28, 28)),
    "ResNet-18, quarter width": (functools.partial(ResNet18, width=16), (3, 48, 48)),
    "ResNet-18": (ResNet18, (3, 48, 48)),
    "wide MLP": (_mlp, (784,)),
}
SLOWEST, FASTEST = 1e8, 1e12
_LONG_STEP = 0.05  # Seconds. A shorter step is timed twice, since one interruption could double it.


class Cost(NamedTuple):
    """Of one step. ``seconds`` has no link in it."""

    sent: int
    returned: int
    seconds: float

    def over(self, bandwidth: np.ndarray | float) -> np.ndarray | float:
        return self.seconds + 8 * (self.sent + self.returned) / bandwidth


def measure(model: str, rows: int) -> dict[str, Cost]:
    """Real steps each way, with both devices in this process."""
    make, shape = MODELS[model]
    with seeded():
        network, x, y = make(), torch.randn(rows, *shape), torch.randint(10, (rows,))
    weights = sum(parameter.nbytes for parameter in network.parameters())
    costs: dict[str, list[Cost]] = {way: [] for way in WAYS}
    sgd = functools.partial(torch.optim.SGD, lr=0.01)
    with Relay(network, ["cpu", "cpu"], F.cross_entropy, sgd, snapshot_share=0) as relay, collector_paused():
        relay.step(x, y)  # The first step also makes the optimizer and picks kernels for this shape, so it isn't timed.
        for way in reported(WAYS * 2, 2 * len(WAYS), f"timing {model}"):
            if costs[way] and costs["saved"][0].seconds > _LONG_STEP:
                break
            relay.send, start = way, time.perf_counter()
            relay.step(x, y)
            assert relay.last is not None
            costs[way].append(Cost(relay.last.sent, weights, time.perf_counter() - start))
    return {way: min(costs[way], key=lambda cost: cost.seconds) for way in WAYS}


def break_even(costs: dict[str, Cost]) -> float:
    """The bits a second above which sending the saved tensors is the faster way."""
    saved, inputs = costs["saved"], costs["inputs"]
    gain = inputs.seconds - saved.seconds
    return 8 * (saved.sent - inputs.sent) / gain if gain > 0 else float("inf")


def verdict_on(costs: dict[str, Cost]) -> str:
    """The title of the plot of times, which has to be true of the links that it shows."""
    saved, inputs, turn = costs["saved"], costs["inputs"], break_even(costs)
    if saved.sent - inputs.sent < 0.1 * saved.returned:
        return "On a slow link, the weights are nearly all of it"
    if turn > FASTEST:
        return "The input is faster on all of these links"
    if turn < SLOWEST:
        return "What was saved is faster on all of these links"
    return f"The input is faster below about {turn / 1e9:.{int(turn < 1e10)}f} Gbit/s"
