"""Lesson 2: continuing backward from a gradient that someone hands you."""

import copy
from collections.abc import Callable
from typing import Any

import ipywidgets
import torch
from torch import Tensor, nn

from ...core import palette
from ...core.style import Plot, figure
from ...split.cut import cut
from ..data import seeded
from ..diagrams import Part, draw_parts
from ..exercises import exercise, require, same_gradients
from ..widgets import Explorer

LAYERS = ("Linear", "Tanh", "Linear", "Tanh", "Linear")


def opening() -> Plot:
    front = Part("front", ["Linear\n4 → 3", "Tanh"], "its own graph and optimizer")
    back = Part("back", ["Linear\n3 → 1", "Sigmoid", "loss"], "its own graph and optimizer")
    return draw_parts([front, back], [("activation a", "gradient ∂loss/∂a")])


def loss_curve(losses: list[float]) -> Plot:
    plot, ax = figure(size=(7, 2.3))
    ax.semilogy(losses)
    ax.set(xlabel="step", ylabel="loss")
    return plot


def small_net() -> tuple[nn.Sequential, Tensor]:
    """Two outputs, and one row of input."""
    with seeded():
        model = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 2), nn.Tanh(), nn.Linear(2, 2))
    with seeded(3):
        for parameter in model.parameters():
            nn.init.normal_(parameter, std=0.7)
    return model, torch.tensor([1.0, -0.6])


def gradients(model: nn.Sequential, x: Tensor, after: int, v: Tensor, carry: bool) -> tuple[Tensor, Tensor]:
    """All parameters' gradients through a cut, and ``v`` times the uncut model's whole Jacobian."""
    model.zero_grad()
    c = cut(model[:after](x))
    model[after:](c.value).backward(v)
    if carry:
        c.backward()
    found = [torch.zeros(p.numel()) if p.grad is None else p.grad.flatten() for p in model.parameters()]
    rows = [torch.autograd.grad(model(x)[output], list(model.parameters())) for output in range(2)]
    return torch.cat(found), v @ torch.stack([torch.cat([grad.flatten() for grad in row]) for row in rows])


def explorer() -> Explorer:
    model, x = small_net()

    def draw(after: int, v1: float, v2: float, carry: bool) -> Plot:
        found, expected = gradients(model, x, after, torch.tensor([v1, v2]), carry)
        plot, (top, ax) = figure(2, 1, (9, 4.4), height_ratios=[1, 1.5])
        parts = [Part("front", LAYERS[:after]), Part("back", LAYERS[after:], f"out.backward([{v1:g}, {v2:g}])")]
        draw_parts(parts, [("activation", "its gradient" if carry else None)], top)
        sizes = [sum(p.numel() for p in layer.parameters()) for layer in model]
        ax.bar(range(len(found)), found.numpy(), color=palette.BACKWARD, label="through the cut")
        ax.plot(expected, "o", ms=5, color=palette.INK, mfc="none", label="v × Jacobian, uncut")
        ax.axvline(sum(sizes[:after]) - 0.5, color=palette.GREY, ls="--", label="the cut")
        middles = [sum(sizes[:layer]) + (sizes[layer] - 1) / 2 for layer in (0, 2, 4)]
        ax.set_xticks(middles, [f"weights and biases of Linear {n}" for n in (1, 2, 3)])
        limit = max(1.2, 1.15 * float(expected.abs().max()))
        ax.set(ylabel="gradient", ylim=(-limit, limit))
        ax.grid(False, axis="x")
        ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False, fontsize=9, borderaxespad=0)
        return plot

    return Explorer(
        draw,
        after=ipywidgets.IntSlider(2, min=1, max=4, description="cut after layer"),
        v1=ipywidgets.FloatSlider(1, min=-2, max=2, step=0.5, description="v₁", readout_format=".1f"),
        v2=ipywidgets.FloatSlider(0, min=-2, max=2, step=0.5, description="v₂", readout_format=".1f"),
        carry=ipywidgets.Checkbox(True, description="carry the gradient back", indent=False),
    )


def _require_same_gradients(name: str, module: nn.Module, twin: nn.Module, hint: str) -> None:
    require(next(module.parameters()).grad is not None, f"`{name}` got no gradient. Has backward gone on into it?")
    require(same_gradients(module, twin), f"The gradient of `{name}` is wrong. {hint}")


class _Far(nn.Linear):
    """Stands for a part on another machine, which can only be given tensors with no history."""

    def forward(self, input: Tensor) -> Tensor:
        require(input.grad_fn is None, "A part was given a tensor that still has its graph. Detach it first.")
        return super().forward(input).tanh()


@exercise
def check_three_parts(answer: Callable[..., Any]) -> str:
    parts = {"first": _Far(4, 4), "second": _Far(4, 4), "third": _Far(4, 1)}
    twins, x = copy.deepcopy(parts), torch.randn(5, 4)
    answer(*parts.values(), x)
    for twin in twins.values():
        x = nn.Linear.forward(twin, x).tanh()
    x.sum().backward()
    for name, part in parts.items():
        _require_same_gradients(name, part, twins[name], "It needs the .grad of the leaf made from its output.")
    return "Backward crossed both cuts, last one first."


@exercise
def check_auxiliary_loss(answer: Callable[..., Any]) -> str:
    front, x, handed = nn.Sequential(nn.Linear(4, 3), nn.Tanh()), torch.randn(5, 4), torch.randn(5, 3)
    twin = copy.deepcopy(front)
    passes: list[Tensor] = []
    next(front.parameters()).register_hook(passes.append)
    a = front(x)
    answer(a, handed, a.square().mean())
    a = twin(x)
    ((a * handed).sum() + a.square().mean()).backward()
    _require_same_gradients("front", front, twin, "It should be the sum of both contributions.")
    require(len(passes) == 1, "The gradient is right, but took two passes. torch.autograd.backward takes lists.")
    return "Both gradients met at `a`, and the front ran backward once."


@exercise
def check_jacobian_row(answer: Callable[..., Any]) -> str:
    matrix = torch.randn(3, 4)
    for row in range(3):
        x = torch.randn(4, requires_grad=True)
        answer(matrix @ x, row)
        require(x.grad is not None, "x got no gradient. Call out.backward(v).")
        right = x.grad is not None and x.grad.allclose(matrix[row])
        require(right, f"That isn't row {row}. Which v makes v @ J pick out one row of J?")
    return "One backward pass gives one row, so a whole Jacobian takes one for each output."
