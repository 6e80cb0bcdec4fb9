"""Lesson 9: sharing a server, and what the cut gives away."""

from collections.abc import Callable
from typing import Any, NamedTuple

import ipywidgets
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...core import palette
from ...core.style import Plot, figure
from ...link.codecs import compress, expand
from ..data import Digits
from ..diagrams import Part, draw_parts, whole_row
from ..exercises import exercise, require
from ..widgets import Explorer

BITS = {32: None, 16: "bf16", 8: "int8", 4: "int4"}
CUTS = ("conv1", "conv2", "conv3", "conv4", "head")


def opening() -> Plot:
    parts = [
        Part("data owner", ["conv1"], "keeps the signals"),
        Part("server", ["conv2", "conv3", "conv4"], "sees only tensors"),
        Part("data owner", ["head", "loss"], "keeps the labels"),
    ]
    return draw_parts(parts, [("activations", "gradient")] * 2)


def scores(accuracies: dict[str, float]) -> Plot:
    plot, ax = figure(size=(8, 0.8 + 0.4 * len(accuracies)))
    bars = ax.barh(list(accuracies), [100 * value for value in accuracies.values()], height=0.6)
    ax.bar_label(bars, fmt="%.0f%%", padding=3)
    ax.set(xlim=(0, 105), xlabel="test accuracy, %")
    ax.grid(False, axis="y")
    ax.invert_yaxis()
    return plot


def draw_rebuilt(true: Tensor, rebuilt: Tensor, axes: Any = None) -> Plot:
    row = list(figure(1, 3, (9, 2.1), sharey=True)[1] if axes is None else axes)
    for ax, signal, guess in zip(row, true.flatten(1), rebuilt.flatten(1), strict=False):
        ax.plot(signal, color=palette.GREY, lw=3, alpha=0.6, label="private signal")
        ax.plot(guess, "--", color=palette.RED, lw=1.3, label="the server's guess")
        ax.set(xticks=[], yticks=[])
    row[0].legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False, fontsize=8, borderaxespad=0)
    return row[0].figure


class Leak(NamedTuple):
    accuracy: float
    explained: float
    """The share of the private signals' variance that the server's guesses explain."""
    rebuilt: Tensor


@torch.no_grad()
def measure(model: nn.Sequential, data: Digits, depth: int, bits: int) -> Leak:
    """Cut after ``depth`` children, send ``bits`` a number, and rebuild the test signals by ridge regression."""

    def seen(x: Tensor) -> Tensor:
        h, codec = model[:depth](x), BITS[bits]
        parts = compress(h, codec) if codec else None
        return expand(parts, codec, list(h.shape), h.dtype) if codec and parts else h

    known, private = seen(data.x).flatten(1), seen(data.x_test)
    mean, target = known.mean(0), data.x.flatten(1)
    gram = ((known - mean).T @ (known - mean)).double()
    gram.diagonal().add_(1e-3 * gram.diagonal().mean())
    decoder = torch.linalg.solve(gram, ((known - mean).T @ target).double()).float()
    rebuilt, true = (private.flatten(1) - mean) @ decoder + target.mean(0), data.x_test.flatten(1)
    accuracy = (model[depth:](private).argmax(1) == data.y_test).float().mean()
    return Leak(float(accuracy), float(1 - F.mse_loss(rebuilt, true) / true.var(0).mean()), rebuilt[:3].clone())


def explorer(model: nn.Sequential, data: Digits) -> Explorer:
    depths = range(1, len(CUTS) + 1)
    measured = {bits: [measure(model, data, depth, bits) for depth in depths] for bits in BITS}

    def draw(cut: str, bits: int) -> Plot:
        leaks, chosen = measured[bits], CUTS.index(cut)
        plot, (top, signals) = figure(2, 3, (9, 4.4), height_ratios=[1.3, 1])
        ax = whole_row(top)
        ax.axvspan(chosen - 0.3, chosen + 0.3, color=palette.GRID)
        ax.plot(CUTS, [100 * each.accuracy for each in leaks], "o-", color=palette.BLUE, label="test accuracy")
        ax.plot(CUTS, [100 * each.explained for each in leaks], "s--", color=palette.RED, label="input rebuilt")
        ax.set(ylim=(0, 105), xlim=(-0.4, len(CUTS) - 0.6), ylabel="%")
        ax.legend(loc="lower left", frameon=False, fontsize=9)
        here = leaks[chosen]
        title = f"After {cut}, {bits} bits: accuracy {here.accuracy:.0%}, {here.explained:.0%} of the variance rebuilt"
        ax.set_title(title, loc="left", size=10)
        draw_rebuilt(data.x_test, here.rebuilt, signals)
        return plot

    return Explorer(
        draw,
        cut=ipywidgets.SelectionSlider(options=CUTS, value="conv3", description="cut after"),
        bits=ipywidgets.SelectionSlider(options=list(BITS), description="bits a number"),
    )


@exercise
def check_labels(answer: Callable[[Tensor], Tensor]) -> str:
    logits, labels = torch.randn(50, 10, requires_grad=True), torch.randint(10, (50,))
    guess = answer(torch.autograd.grad(F.cross_entropy(logits, labels), logits)[0])
    require(isinstance(guess, Tensor) and guess.shape == (50,), "Return a tensor with one label for each row.")
    require(guess.equal(labels), "The gradient is softmax(logits) - one_hot(label), scaled. Which entry is negative?")
    return "All 50 labels, from the gradient alone."


@exercise
def check_vertical(answer: Callable[..., Tensor]) -> str:
    left, right, server = nn.Linear(3, 4), nn.Linear(2, 4), nn.Linear(8, 3)
    ids, x = torch.tensor([7, 2, 9, 4, 5]), torch.randn(5, 5)
    shuffle = torch.tensor([3, 0, 4, 1, 2])
    out = answer(left, right, server, (ids, x[:, :3]), (ids[shuffle], x[shuffle, 3:]))
    expected = server(torch.cat([left(x[:, :3]), right(x[:, 3:])], dim=1))[ids.argsort()]
    require(out.shape == expected.shape, "Return one row of three logits for each person.")
    require(out.allclose(expected, atol=1e-6), "These rows mix up people. Sort each owner's rows by id first.")
    require(out.requires_grad, "The output has lost its graph, so nobody would learn.")
    return "Each row now holds one person's two halves."
