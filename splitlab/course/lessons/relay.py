"""Lesson 5: forward here, backward there."""

import copy
import pickle
from collections.abc import Callable
from typing import Any

import ipywidgets
import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.ticker import LogLocator
from torch import Tensor, nn

from ...core import palette
from ...core.nest import tensors_in
from ...core.style import Plot, figure
from ...core.text import format_bytes
from ..diagrams import arrow, label, layer
from ..exercises import LAST_LINE, Where, exercise, last_line_of, reject, require, require_number, same_gradients
from ..widgets import PlotExplorer, fix_margins
from .relay_costs import FASTEST, MODELS, SLOWEST, break_even, measure, verdict_on

_COLOURS = {"saved": palette.PURPLE, "inputs": palette.GREEN}
_NAMES = {"saved": "send what was saved", "inputs": "send the input"}


def opening() -> Plot:
    """The two devices, and the question of what passes between them."""
    plot, ax = figure(size=(9, 2.3))
    ax.set(xlim=(-1.2, 7.8), ylim=(-1.1, 1.1))
    ax.set_axis_off()
    label(ax, (-0.3, 0.7), "here: forward", size=10, weight="bold")
    label(ax, (-0.3, -0.7), "there: backward", size=10, weight="bold")
    for x, name in (1.4, "layer 1"), (3, "layer 2"), (4.6, "layer 3"), (6.2, "loss"):
        layer(ax, (x, 0.7), name, palette.FORWARD)
        layer(ax, (x, -0.7), name, palette.BACKWARD)
        if name != "loss":
            arrow(ax, (x + 0.5, 0.7), (x + 1.1, 0.7), palette.FORWARD)
            arrow(ax, (x + 1.1, -0.7), (x + 0.5, -0.7), palette.BACKWARD)
            arrow(ax, (x, 0.33), (x, -0.33), palette.GREY)
            label(ax, (x + 0.2, 0), "?")
    arrow(ax, (6.2, 0.33), (6.2, -0.33), palette.INK)
    label(ax, (6.9, 0), "is this enough?")
    return plot


def draw(model: str, rows: int) -> Plot:
    costs = measure(model, rows)
    plot, (size, speed) = figure(1, 2, size=(9, 3.2))
    fix_margins(plot, left=0.02, right=0.97, bottom=0.16, top=0.9, wspace=0.22)
    for at, (way, cost) in enumerate(costs.items()):
        size.barh(at, cost.sent / 1e6, color=_COLOURS[way], height=0.5)
        size.barh(at, cost.returned / 1e6, left=cost.sent / 1e6, color=palette.GREY, height=0.5)
        text = f"{_NAMES[way]}: {format_bytes(cost.sent)} out, {format_bytes(cost.returned)} back"
        size.text(0, at - 0.3, " " + text, fontsize=9, va="bottom")
        bandwidths = np.geomspace(SLOWEST, FASTEST, 80)
        speed.loglog(bandwidths, cost.over(bandwidths), color=_COLOURS[way], lw=2, label=_NAMES[way])
    size.set(yticks=[], ylim=(1.5, -0.7), xlabel="MB a step (grey: the new weights)")
    size.set_title("Bytes", fontsize=10)

    speed.set_xticks([1e8, 1e9, 1e10, 1e11, 1e12], ["0.1", "1", "10", "100", "1000"])
    speed.set(xlabel="link, in Gbit/s", ylabel="seconds a step", xlim=(SLOWEST, FASTEST))
    speed.set_ylim(speed.get_ylim()[0] / 1.6, speed.get_ylim()[1] * 1.6)  # Room for two ticks, however flat the lines.
    speed.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    speed.yaxis.set_major_formatter("{x:g}")
    speed.minorticks_off()
    speed.legend(frameon=False, fontsize=9)
    if SLOWEST <= (turn := break_even(costs)) <= FASTEST:
        speed.axvline(turn, color=palette.INK, lw=1, ls=":")
    speed.set_title(verdict_on(costs), fontsize=10)
    return plot


def explorer() -> PlotExplorer:
    model = ipywidgets.Dropdown(options=list(MODELS), value="ResNet-18, quarter width", description="model")
    rows = ipywidgets.SelectionSlider(options=[2, 4, 8, 16, 32], value=16, description="batch size")
    return PlotExplorer(draw, timed=True, model=model, rows=rows)


def _pair(result: Any, name: str, first: str, at: Where) -> tuple[Tensor, bytes]:
    """What ``name`` returned, with its message as the bytes that a link would carry."""
    is_pair = isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[0], Tensor)
    require(is_pair, f"`{name}` must return two things: {first}, and then the message.", at=at)
    try:
        return result[0], pickle.dumps(result[1])
    except (pickle.PicklingError, AttributeError, TypeError):
        reject("The message can't be turned into bytes. Send data, such as tensors and numbers.", at=at)


@exercise
def check_relu(relu_here: Callable[..., Any], relu_there: Callable[..., Any]) -> str:
    here, there = last_line_of(relu_here), last_line_of(relu_there)
    xs, grad = [torch.randn(256, 256, requires_grad=True) for _ in range(2)], torch.randn(256, 256)
    for x in xs:
        x.data[:, 0], x.data[:, 1] = 0, 1e-4
    # Both go forward before either goes back, so nothing can pass through a global variable.
    results = [_pair(relu_here(x.detach().clone()), "relu_here", "`relu(x)`", here) for x in xs]
    for x, (y, message) in zip(xs, results, strict=True):
        require(torch.equal(y, x.relu()), "The first thing that `relu_here` returns isn't `relu(x)`.", at=here)
        found = relu_there(grad.clone(), pickle.loads(message))
        is_like_x = isinstance(found, Tensor) and found.shape == x.shape
        require(is_like_x, "`relu_there` must return the gradient of `x`, a tensor of its shape.", at=there)
        if not torch.equal(found, grad * (x > 0)):
            for mistake, hint, line in (
                (grad, "That is `grad` unchanged. ReLU lets it through only where `x` was positive.", there),
                (x > 0, "That is ReLU's slope. The chain rule multiplies it by `grad`.", there),
                (grad * (x >= 0), "Where `x` is exactly 0, PyTorch's ReLU lets no gradient through.", here),
                (grad * (x < 0), "That lets `grad` through where `x` was negative.", here),
                (grad * (x <= 0), "That lets `grad` through where `x` wasn't positive.", there),
            ):
                require(not torch.equal(found.float(), mistake.float()), hint, at=line)
            reject("That is not ReLU's gradient.", at=there)
        share = len(message) / x.nbytes
        require(
            share < 0.26,  # A little is for the wrapping.
            f"The message is {share:.0%} of the size of `x`. Backward needs only to know where `x > 0`.",
            at=here,
        )
        require(
            8 * len(message) > 0.9 * x.numel(),
            "The message has less than a bit for each entry of `x`, so the signs got there some other way. "
            "Two devices share no variable.",
            at=here,
        )
    return f"{share:.0%} of the bytes, and the same gradient."


@exercise
def check_bytes_to_send(bytes_to_send: Callable[..., Any]) -> str:
    model, x, h = nn.Sequential(nn.Linear(30, 20), nn.Linear(20, 5)), torch.randn(8, 30), torch.randn(8, 20)
    weight, last = (layer.get_parameter("weight") for layer in model)
    activation, mask = model[0](x), h > 0
    # What is saved, what has to travel, and the hint for each count that a known mistake gives.
    cases: list[tuple[str, list[Tensor], int, dict[int, str]]] = [
        ("x, h", [x, h], x.nbytes + h.nbytes, {x.numel() + h.numel(): "That counts numbers, and not their bytes."}),
        ("h > 0", [mask], mask.nbytes, {h.nbytes: "Not every number takes four bytes. A `bool` takes one."}),
        ("h, h.clone()", [h, h.clone()], 2 * h.nbytes, {h.nbytes: "Tensors that look alike may have a storage each."}),
        ("h, h.T", [h, h.T], h.nbytes, {2 * h.nbytes: "Views share a storage, which travels once."}),
        (
            "h[2:], h",
            [h[2:], h],
            h.nbytes,
            {h[2:].nbytes + h.nbytes: _SLICE_ADDRESS, 2 * h.nbytes: _SLICE_ADDRESS, h[2:].nbytes: _SLICE_SIZE},
        ),
        ("h[:2]", [h[:2]], h.nbytes, {h[:2].nbytes: _SLICE_SIZE}),
        ("x, weight", [x, weight], x.nbytes, {x.nbytes + weight.nbytes: "The other side has the parameters already."}),
        (
            "x, weight.T",
            [x, last.T],
            x.nbytes,
            {x.nbytes + last.nbytes: "A linear layer saves `weight.T`: another tensor, on a parameter's storage."},
        ),
        ("model[0](x)", [activation], h.nbytes, {0: "An activation requires grad too, and it does have to travel."}),
    ]
    for names, saved, expected, mistakes in cases:
        given = require_number(bytes_to_send(saved, model), "the number of bytes")
        differs = f"For `[{names}]` it gives {given:,} bytes, where {expected:,} have to travel."
        require(given == expected, f"{differs} {mistakes.get(given, '')}".strip(), at=("nbytes|numel", LAST_LINE))
    return "Each storage once, and no parameter."


_SLICE_ADDRESS = "A slice starts at another address, in the same storage."
_SLICE_SIZE = "A slice's own `nbytes` is less than its storage's, and the storage travels whole."


class _NotedDropout(nn.Dropout):
    """Keeps the masks that it has drawn, and the generator's state before and after each."""

    def __init__(self) -> None:
        super().__init__()
        self.masks: list[Tensor] = []
        self.states: list[tuple[Tensor, Tensor]] = []

    def forward(self, x: Tensor) -> Tensor:
        require(self.training and self.p == 0.5, "Dropout is switched off or changed here. Leave the model as it is.")
        before = torch.get_rng_state()
        self.masks.append(super().forward(torch.ones_like(x)))
        self.states.append((before, torch.get_rng_state()))
        return x * self.masks[-1]


@exercise
def check_recompute(forward_here: Callable[..., Any], backward_there: Callable[..., Any]) -> str:
    untouched = nn.Sequential(nn.Linear(8, 1024), nn.ReLU(), _NotedDropout(), nn.Linear(1024, 3))
    returned, last = last_line_of(forward_here), last_line_of(backward_there)
    here, x, y = copy.deepcopy(untouched), torch.randn(64, 8), torch.randint(3, (64,))
    drawn = _dropout_of(here)
    # Both go forward before either goes back, so nothing can pass through a global variable.
    results = [_pair(forward_here(here, x, y), "forward_here", "the batch's loss", returned) for _ in range(2)]
    require(len(drawn.masks) == 2, "`forward_here` must call the model once.", at=returned)
    require(
        not torch.equal(*drawn.masks),
        "Two passes drew the same masks, so the same units would be dropped at every step. Each needs new ones.",
        at=(last_line_of(forward_here, r"seed\(|rng"), returned),
    )
    for (loss, message), mask, (before, after) in zip(results, drawn.masks, drawn.states, strict=True):
        reference, there = copy.deepcopy(untouched), copy.deepcopy(untouched)
        expected = F.cross_entropy(reference[3](reference[:2](x) * mask), y)
        expected.backward()
        is_the_loss = loss.numel() == 1 and torch.allclose(loss, expected)
        require(is_the_loss, "The first thing that `forward_here` returns isn't the batch's loss.", at=returned)
        require(
            len(message) < 20_000,
            f"The message takes {format_bytes(len(message))}, and 20 kB is the most. Send what the other side needs "
            "to compute the rest for itself.",
            at=returned,
        )
        torch.default_generator.manual_seed(1)  # The other device has a random stream of its own.
        backward_there(there, pickle.loads(message))
        has_gradients = all(parameter.grad is not None for parameter in there.parameters())
        require(has_gradients, "`backward_there` must leave gradients in the model that it is given.", at=last)
        if same_gradients(there, reference):
            continue
        redrawn = _dropout_of(there).masks
        if not redrawn or torch.equal(redrawn[-1], mask):
            reject("The gradient isn't that of the loss that `forward_here` reported.", at=last)
        sent = [tensor for tensor in tensors_in(pickle.loads(message)) if tensor.dtype == torch.uint8]
        require(
            not any(torch.equal(tensor, after) for tensor in sent),
            "The message holds the generator's state from after forward, when the masks had been drawn already.",
            at=(last_line_of(forward_here, "get_rng_state"), returned),
        )
        require(
            not any(torch.equal(tensor, before) for tensor in sent),
            "The message holds the right state, but the other side's generator isn't in it when the model runs.",
            at=(last_line_of(backward_there, "set_rng_state"), last),
        )
        reject(
            "The other side drew other dropout masks. What decides them, and when?",
            at=(last_line_of(backward_there, r"seed\("), last),
        )
    return "The other side repeats the very same pass."


def _dropout_of(model: nn.Module) -> _NotedDropout:
    return next(module for module in model.modules() if isinstance(module, _NotedDropout))
