"""Models, pictures and the widget for the lesson on training only the front."""

import time
from collections.abc import Callable
from typing import NamedTuple

import ipywidgets
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint_sequential

from ...core import palette
from ...core.style import Plot, figure
from ...core.text import format_bytes
from ...probes.memory import Memory, track_memory
from ...split.frozen_loss import frozen_loss
from ..data import Digits, batches, mnist1d
from ..models import cnn
from ..widgets import Explorer


def classifier(data: Digits) -> nn.Module:
    """The course's small CNN, trained on ``data``."""
    model = cnn()
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for x, y in batches(data.x, data.y, size=100, steps=700):
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def wide() -> nn.Sequential:
    """A back end that is mostly weights: 8.6 MB of them."""
    hidden = [nn.Sequential(nn.Linear(inputs, 1024), nn.ReLU()) for inputs in (40, 1024, 1024)]
    return _lively(nn.Sequential(nn.Flatten(), *hidden, nn.Linear(1024, 10)))


def deep() -> nn.Sequential:
    """A back end that is mostly activations: 24 thin convolutions, for signals of any length."""
    blocks = [nn.Sequential(nn.Conv1d(inputs, 32, 3, padding=1), nn.ReLU()) for inputs in [1] + [32] * 23]
    return _lively(nn.Sequential(*blocks, nn.Sequential(nn.AdaptiveAvgPool1d(5), nn.Flatten(), nn.Linear(160, 10))))


def _lively(model: nn.Sequential) -> nn.Sequential:
    """With the default initialization, almost no signal would get through an untrained deep network."""
    for name, weight in model.named_parameters():
        _ = nn.init.zeros_(weight) if name.endswith("bias") else nn.init.kaiming_normal_(weight)
    return model


def opening() -> Plot:
    """What must flow where."""
    plot, ax = figure(size=(8, 2.3))
    ax.set(xlim=(0, 16), ylim=(-2.3, 2.3))
    ax.axis("off")

    def box(left: float, right: float, title: str, colour: str) -> None:
        ax.fill_between([left, right], -0.9, 0.9, facecolor=colour + "22", edgecolor=colour, linewidth=1.5)
        ax.text((left + right) / 2, 0, title, ha="center", va="center", fontsize=12)

    def arrow(start: tuple[float, float], end: tuple[float, float], colour: str, line: str = "-") -> None:
        ax.annotate("", end, start, arrowprops={"arrowstyle": "-|>", "color": colour, "lw": 2, "linestyle": line})

    box(1.6, 4.4, "net1\nlearns", palette.GREEN)
    box(6, 13.2, "net2\nlarge, and must not change", palette.GREY)
    for start, end in ((0.5, 1.6), (4.4, 6), (13.2, 14.7)):
        arrow((start, 0.4), (end, 0.4), palette.FORWARD)
    for start, end in ((14.7, 13.2), (6, 4.4)):
        arrow((start, -0.4), (end, -0.4), palette.BACKWARD)
    arrow((3, -0.9), (3, -1.6), palette.BACKWARD)
    arrow((9.6, -0.9), (9.6, -1.6), palette.GREY, ":")
    for x, y, text in (
        (0.2, 0.4, "x"),
        (5.2, 0.8, "z"),
        (5.2, -0.9, "z.grad"),
        (15.3, 0, "loss"),
        (3, -1.95, "weight gradients: wanted"),
        (9.6, -1.95, "weight gradients: wasted"),
        (9.6, 1.4, "saved activations: needed, but not all at once"),
    ):
        ax.text(x, y, text, ha="center", va="center", fontsize=10.5, color=palette.INK)
    return plot


def signals(*panels: tuple[str, Tensor, float]) -> Plot:
    """One signal in each panel, under a title and an accuracy."""
    plot, axes = figure(1, len(panels), size=(8, 2.1), sharey=True)
    for ax, colour, (title, signal, accuracy) in zip(axes, palette.CYCLE, panels, strict=False):
        ax.plot(signal.detach().flatten(), color=colour)
        ax.set_title(f"{title}: {accuracy:.0%} right", fontsize=10)
    return plot


def bars(peaks: dict[str, dict[str, int]]) -> Plot:
    """A panel for each back end, with a bar for each method."""
    methods = list(next(iter(peaks.values())))
    plot, axes = figure(1, len(peaks), size=(8, 1 + 0.32 * len(methods)), sharex=True, sharey=True)
    for ax, (back_end, sizes) in zip(axes, peaks.items(), strict=True):
        colours = [palette.GREEN if size < 0.6 * sizes[methods[0]] else palette.GREY for size in sizes.values()]
        drawn = ax.barh(methods, [size / 1e6 for size in sizes.values()], 0.65, color=colours)
        ax.bar_label(drawn, [f"{size / 1e6:.1f}" for size in sizes.values()], padding=3, fontsize=9)
        ax.set_title(back_end, fontsize=10)
        ax.set(xlabel="peak (MB)", xmargin=0.12)
        ax.yaxis.grid(False)
    axes[0].invert_yaxis()
    return plot


BACK_ENDS = {"deep: mostly activations": deep, "wide: mostly weights": wide}
METHODS = ("as it is", "eval()", "no_grad", "detach", "requires_grad_(False)", "checkpoint_sequential", "frozen_loss")


class Trial(NamedTuple):
    memory: Memory
    seconds: float
    losses: list[float]


def _losses(method: str, net2: nn.Sequential, parts: int) -> Callable[[Tensor, Tensor], Tensor]:
    def distance(output: Tensor, y: Tensor) -> Tensor:
        return (output - y).square().mean(1)

    def direct(z: Tensor, y: Tensor) -> Tensor:
        return distance(net2(z), y)

    net2.requires_grad_(method not in METHODS[4:]).train(method != "eval()")
    special: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "no_grad": torch.no_grad()(direct),
        "detach": lambda z, y: direct(z.detach(), y),
        "checkpoint_sequential": lambda z, y: distance(
            checkpoint_sequential(net2, min(parts, len(net2)), z, use_reentrant=False), y
        ),
        "frozen_loss": lambda z, y: frozen_loss(direct, z, y, chunks=parts),
    }
    return special.get(method, direct)


def trial(back_end: str, method: str, parts: int) -> Trial:
    """Train a front to amplify a faint signal until the back end answers as it does to the original."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        net1, net2 = nn.Conv1d(1, 1, 1, bias=False), BACK_ENDS[back_end]()
    nn.init.ones_(net1.weight)
    x = mnist1d().x[:64]
    with torch.no_grad():
        faint, y = x / 3, net2(x)
    losses_of, optimizer = _losses(method, net2, parts), torch.optim.Adam(net1.parameters(), lr=0.25)

    def step() -> float:
        loss = losses_of(net1(faint), y).mean()
        if loss.requires_grad:
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        net2.zero_grad()
        return loss.item()

    losses, times = [], []
    for _ in range(6):
        start = time.perf_counter()
        losses.append(step())
        times.append(time.perf_counter() - start)
    with track_memory() as memory:
        losses.append(step())
    return Trial(memory, min(times), losses)


def draw(method: str, back_end: str, parts: int) -> Plot:
    base = trial(back_end, METHODS[0], parts)
    ours = base if method == METHODS[0] else trial(back_end, method, parts)
    plot, (memory, seconds, learning) = figure(1, 3, size=(9, 3), width_ratios=[3, 1.4, 2])

    ours.memory.plot(memory, by_time=False)
    memory.set_ylim(0, 1.3 * max(base.memory.peak, ours.memory.peak))
    memory.set_title(f"One step (as it is: {format_bytes(base.memory.peak)})", fontsize=10)

    seconds.bar(["as it is", "this way"], [base.seconds * 1e3, ours.seconds * 1e3], color=[palette.GREY, palette.BLUE])
    seconds.set_title("Time a step (ms)", fontsize=10)

    learns = ours.losses[-1] < ours.losses[0] / 2
    colour = palette.GREEN if learns else palette.RED
    learning.plot(ours.losses, "o-", color=colour, markersize=4)
    learning.set(xlabel="step", ylabel="loss", ylim=(0, 1.1 * max(ours.losses)))
    learning.set_title("net1 learns" if learns else "net1 gets no gradient", fontsize=10, color=colour)
    return plot


def explorer() -> Explorer:
    method = ipywidgets.Dropdown(options=METHODS, value="frozen_loss", description="method")
    parts = ipywidgets.IntSlider(4, 2, 16, description="chunks or segments", layout={"width": "340px"})
    method.observe(lambda change: setattr(parts, "disabled", change.new not in METHODS[-2:]), "value")
    back_end = ipywidgets.Dropdown(options=list(BACK_ENDS), description="net2")
    return Explorer(draw, method=method, back_end=back_end, parts=parts)
