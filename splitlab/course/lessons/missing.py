"""Lesson 8: a word to find by gradient descent, with a choice in the way."""

import string
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...core.palette import BLUE, GREEN, ORANGE, PURPLE, RED

if TYPE_CHECKING:
    from ...core.style import Plot
    from ..widgets import Explorer

LETTERS = string.ascii_uppercase
SECRET = "GRADIENT"
_STEPS = 40


def puzzle() -> tuple[nn.Module, Tensor]:
    """A fixed decoder from eight one-hot letters to a signal, and the signal of a secret word."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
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


def opening() -> "Plot":
    from ...core.style import figure

    plot, ax = figure(size=(7, 2.8))
    for choice, label in (("one_hot(argmax)", "as first written"), ("straight-through", "with one line changed")):
        run = search(choice)
        ax.plot(run.errors, color=_COLOURS[choice], linewidth=2)
        ax.annotate(
            f"{label}: {run.word}",
            (_STEPS - 1, run.errors[-1]),
            (0, 7),
            textcoords="offset points",
            ha="right",
            color=_COLOURS[choice],
        )
    ax.set(xlabel="step", ylabel="loss", ylim=(-0.05, 1.25 * run.errors[0]))
    ax.set_title("Two searches for a secret word. Neither raises an error.", loc="left", fontsize=11)
    return plot


def draw(choice: str, temperature: float) -> "Plot":
    from ...core.style import figure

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


def explorer() -> "Explorer":
    import ipywidgets

    from ..widgets import Explorer

    return Explorer(
        draw,
        choice=ipywidgets.Dropdown(options=list(CHOICES), value="straight-through", description="The decoder gets"),
        temperature=ipywidgets.FloatLogSlider(1, min=-2, max=1, step=0.25, description="Temperature"),
    )
