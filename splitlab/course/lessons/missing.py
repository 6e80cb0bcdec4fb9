"""Lesson 8: missing gradients."""

import copy
import string
from collections.abc import Callable
from typing import Any, NamedTuple

import ipywidgets
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...core.palette import BLUE, GREEN, ORANGE, PURPLE, RED
from ...core.style import Plot, figure
from ..data import seeded
from ..exercises import exercise, require
from ..widgets import Explorer

LETTERS = string.ascii_uppercase
SECRET = "GRADIENT"
_STEPS = 40


def puzzle() -> tuple[nn.Module, Tensor]:
    """A fixed decoder from eight one-hot letters to a signal, and the signal of a secret word."""
    with seeded():
        decoder = nn.Sequential(nn.Flatten(0), nn.Linear(len(SECRET) * len(LETTERS), 512, bias=False))
    with torch.no_grad():
        next(decoder.parameters()).mul_(6)
        secret = torch.tensor([LETTERS.index(letter) for letter in SECRET])
        return decoder, decoder(F.one_hot(secret, len(LETTERS)).float())


def word(z: Tensor) -> str:
    """The letter with the highest score in each row."""
    return "".join(LETTERS[index] for index in z.argmax(-1))


def _one_hot(soft: Tensor) -> Tensor:
    return F.one_hot(soft.argmax(-1), len(LETTERS)).float()


CHOICES: dict[str, Callable[[Tensor], Tensor]] = {
    "one_hot(argmax)": _one_hot,
    "torch.tensor(soft)": lambda soft: torch.tensor(soft.tolist(), requires_grad=True),
    "soft.round()": torch.round,
    "soft": lambda soft: soft,
    "straight-through": lambda soft: _one_hot(soft) + (soft - soft.detach()),
}
_COLOURS = dict(zip(CHOICES, (RED, PURPLE, ORANGE, BLUE, GREEN), strict=True))


class Search(NamedTuple):
    errors: list[float]  # Of the word that z spells, whatever the decoder was given.
    norms: list[float | None]
    word: str


def search(choice: str, temperature: float = 1.0) -> Search:
    """Optimize the letters' scores, handing the decoder ``CHOICES[choice]`` of their softmax."""
    decoder, target = puzzle()
    z = 0.1 * torch.randn(len(SECRET), len(LETTERS), generator=torch.Generator().manual_seed(0))
    optimizer = torch.optim.Adam([z.requires_grad_()], lr=0.05)
    errors, norms = [], []
    for _ in range(_STEPS):
        optimizer.zero_grad()
        F.mse_loss(decoder(CHOICES[choice]((z / temperature).softmax(-1))), target).backward()
        with torch.no_grad():
            errors.append(F.mse_loss(decoder(_one_hot(z)), target).item())
        norms.append(None if z.grad is None else z.grad.norm().item())
        optimizer.step()
    return Search(errors, norms, word(z))


def opening() -> Plot:
    plot, ax = figure(size=(7, 2.8))
    for choice, label in (("one_hot(argmax)", "as first written"), ("straight-through", "with one line changed")):
        run = search(choice)
        ax.plot(run.errors, color=_COLOURS[choice], linewidth=2)
        ax.text(_STEPS - 1, run.errors[-1] + 0.03, f"{label}: {run.word}", ha="right", color=_COLOURS[choice])
    ax.set(xlabel="step", ylabel="loss", ylim=(-0.05, 1.25 * run.errors[0]))
    ax.set_title("Two searches for a secret word. Neither raises an error.", loc="left", fontsize=11)
    return plot


def draw(choice: str, temperature: float) -> Plot:
    run, colour = search(choice, temperature), _COLOURS[choice]
    plot, (left, right) = figure(1, 2, size=(8, 2.8))
    left.plot(run.errors, color=colour, linewidth=2)
    left.set(xlabel="step", ylabel="error of the word", ylim=(-0.05, 1.25 * max(run.errors)))
    left.set_title(f"z spells {run.word}", loc="left", fontsize=11)
    if run.norms[0] is None:
        verdict = "z.grad is None: the graph is cut"
        right.set(xlim=left.get_xlim(), yticks=[])
    else:
        verdict = "z.grad arrives" if any(run.norms) else "z.grad is exactly 0: the graph is flat"
        right.plot(run.norms, color=colour, linewidth=2)
    right.set(xlabel="step", ylabel="norm of z.grad")
    right.set_title(verdict, loc="left", fontsize=11)
    return plot


def explorer() -> Explorer:
    return Explorer(
        draw,
        choice=ipywidgets.Dropdown(options=list(CHOICES), value="straight-through", description="the decoder gets"),
        temperature=ipywidgets.FloatLogSlider(1, min=-2, max=1, step=0.25, description="temperature"),
    )


@exercise
def check_train(train: Callable[..., object]) -> str:
    start = nn.Linear(5, 1)
    batches = [(torch.randn(8, 5), torch.randn(8, 1)) for _ in range(4)]

    def expected(strength: float) -> Tensor:
        model = copy.deepcopy(start)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x, y in batches:
            optimizer.zero_grad()
            (F.mse_loss(model(x), y) + strength * model.weight.abs().sum()).backward()
            optimizer.step()
        return model.weight

    model = copy.deepcopy(start)
    train(model, torch.optim.SGD(model.parameters(), lr=0.1), batches)
    require(not torch.equal(model.weight, start.weight), "The weights haven't changed at all.")
    require(not torch.allclose(model.weight, expected(0)), "It trains exactly as if there were no penalty.")
    require(torch.allclose(model.weight, expected(0.1)), "Each step should use its own batch's gradient, and no other.")
    return "Every step follows the gradient of the whole loss."


@exercise
def check_pooler(build: Callable[[], nn.Module]) -> str:
    model = build()
    start = [parameter.detach().clone() for parameter in model.parameters()]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        scores = model(torch.randn(6, 5, 8))
        require(scores.shape == (6, 3), f"6 sequences should give scores of shape (6, 3), not {tuple(scores.shape)}.")
        F.cross_entropy(scores, torch.randint(3, (6,))).backward()
        optimizer.step()
    require(len(start) >= 7, f"The model should have 7 parameters, and the optimizer was given {len(start)}.")
    still = [name for (name, now), old in zip(model.named_parameters(), start, strict=True) if torch.equal(now, old)]
    require(not still, f"{', '.join(still)} never changes.")
    x = torch.randn(6, 5, 8)
    require(
        torch.allclose(model(x)[:2], model(x[:2]), atol=1e-6), "A sequence's scores depend on the rest of its batch."
    )
    return "All of its weights learn."


@exercise
def check_log_cosh(function: Any) -> str:
    def gradient(x: Tensor, incoming: Tensor) -> Tensor:
        return torch.autograd.grad(function.apply(x.requires_grad_()), x, incoming)[0]

    x, incoming = torch.linspace(-3, 3, 8), torch.randn(8)
    require(torch.allclose(gradient(x, torch.ones(8)), x.tanh()), "The slope is wrong. Differentiate log(cosh(x)).")
    require(torch.allclose(gradient(x, incoming), incoming * x.tanh()), "The slope is right, but `grad` plays no part.")
    far = gradient(torch.tensor([-200.0, 200.0]), torch.ones(2))
    require(
        far.tolist() == [-1, 1], f"Right on paper, but at x = ±200 it gives {far[1]}. Which function is that ratio?"
    )
    return "It is right, and stays finite far from zero."
