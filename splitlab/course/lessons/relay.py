"""Pictures and the widget for the lesson on running forward here and backward there."""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import ipywidgets
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from ...core import palette
from ...core.style import Plot, figure
from ...core.text import format_bytes
from ...split.relay.relay import WAYS, Relay
from ..models import ResNet18, lenet
from ..widgets import Explorer


def _mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))


MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "LeNet": (lenet, (1, 28, 28)),
    "ResNet-18, quarter width": (functools.partial(ResNet18, width=16), (3, 64, 64)),
    "ResNet-18": (ResNet18, (3, 64, 64)),
    "wide MLP": (_mlp, (784,)),
}
_COLOURS = {"saved": palette.PURPLE, "inputs": palette.GREEN}
_NAMES = {"saved": "send what was saved", "inputs": "send the input"}


def opening() -> Plot:
    """The two devices, and the question of what passes between them."""
    plot, ax = figure(size=(8, 2.7))
    ax.set(xlim=(0, 16), ylim=(-2.7, 2.7))
    ax.axis("off")

    def arrow(start: tuple[float, float], end: tuple[float, float], colour: str, line: str = "-") -> None:
        ax.annotate("", end, start, arrowprops={"arrowstyle": "-|>", "color": colour, "lw": 2, "linestyle": line})

    def label(x: float, y: float, text: str, colour: str = palette.INK) -> None:
        ax.text(x, y, text, ha="center", va="center", fontsize=11, color=colour)

    for y, colour, title in ((1.6, palette.FORWARD, "here:\nforward"), (-1.6, palette.BACKWARD, "there:\nbackward")):
        label(1, y, title, colour)
        for index, left in enumerate((3, 6.2, 9.4)):
            ax.fill_between([left, left + 2.2], y - 0.55, y + 0.55, facecolor=colour + "22", edgecolor=colour, lw=1.5)
            label(left + 1.1, y, f"layer {index + 1}")
            ends = (left + 2.2, y), (left + 3.2, y)
            arrow(*(ends if y > 0 else ends[::-1]), colour)  # type: ignore[call-arg]
            if y > 0:
                arrow((left + 1.1, 1.05), (left + 1.1, -1.05), palette.GREY, ":")
                label(left + 1.45, 0, "?")
        label(13.3, y, "loss")
    arrow((13.3, 1.2), (13.3, -1.2), palette.INK)
    label(14.7, 0, "is this\nenough?")
    return plot


class Cost(NamedTuple):
    """Of one step. ``seconds`` has no link in it."""

    sent: int
    returned: int
    seconds: float

    def over(self, bandwidth: np.ndarray | float) -> np.ndarray | float:
        return self.seconds + 8 * (self.sent + self.returned) / bandwidth


@functools.cache
def measure(model: str, rows: int) -> dict[str, Cost]:
    """Real steps each way, with both devices in this process."""
    make, shape = MODELS[model]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        network, x, y = make(), torch.randn(rows, *shape), torch.randint(10, (rows,))
    weights = sum(parameter.nbytes for parameter in network.parameters())
    sgd, sent, times = functools.partial(torch.optim.SGD, lr=0.01), {}, dict.fromkeys(WAYS, float("inf"))
    with Relay(network, ["cpu", "cpu"], F.cross_entropy, sgd, snapshot_share=0) as relay:
        relay.step(x, y)
        for relay.send in WAYS * 3:
            start = time.perf_counter()
            relay.step(x, y)
            assert relay.last is not None
            sent[relay.send], times[relay.send] = relay.last.sent, min(times[relay.send], time.perf_counter() - start)
    return {way: Cost(sent[way], weights, times[way]) for way in WAYS}


def break_even(costs: dict[str, Cost]) -> float:
    """The bits a second above which sending the saved tensors is the faster way."""
    saved, inputs = costs["saved"], costs["inputs"]
    gain = inputs.seconds - saved.seconds
    return 8 * (saved.sent - inputs.sent) / gain if gain > 0 else float("inf")


def draw(model: str, rows: int) -> Plot:
    costs = measure(model, rows)
    plot, (size, speed) = figure(1, 2, size=(9, 3.2))
    for at, (way, cost) in enumerate(costs.items()):
        size.barh(at, cost.sent / 1e6, color=_COLOURS[way], height=0.5)
        size.barh(at, cost.returned / 1e6, left=cost.sent / 1e6, color=palette.GREY, height=0.5)
        text = f"{_NAMES[way]}: {format_bytes(cost.sent)} out, {format_bytes(cost.returned)} back"
        size.text(0, at - 0.3, " " + text, fontsize=9, va="bottom")
        bandwidths = np.geomspace(1e8, 1e12, 80)
        speed.loglog(bandwidths, cost.over(bandwidths), color=_COLOURS[way], lw=2, label=_NAMES[way])
    size.set(yticks=[], ylim=(1.5, -0.7), xlabel="MB a step (grey: the new weights)")
    size.set_title("Bytes", fontsize=10)

    speed.set_xticks([1e8, 1e9, 1e10, 1e11, 1e12], ["0.1", "1", "10", "100", "1000"])
    speed.set(xlabel="link, in Gbit/s", ylabel="seconds a step", xlim=(1e8, 1e12))
    speed.yaxis.set_major_formatter("{x:g}")
    speed.minorticks_off()
    speed.legend(frameon=False, fontsize=9)
    if (turn := break_even(costs)) < 1e12:
        speed.axvline(turn, color=palette.INK, lw=1, ls=":")
        speed.set_title(f"The input is faster below about {turn / 1e9:.{int(turn < 1e10)}f} Gbit/s", fontsize=10)
    else:
        speed.set_title("The input is faster on any link", fontsize=10)
    return plot


def explorer() -> Explorer:
    model = ipywidgets.Dropdown(options=list(MODELS), value="ResNet-18, quarter width", description="model")
    rows = ipywidgets.SelectionSlider(options=[2, 4, 8, 16, 32, 64], value=32, description="batch size")
    return Explorer(draw, model=model, rows=rows)
