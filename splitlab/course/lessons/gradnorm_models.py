"""Lesson 7's models and training runs."""

import functools
import itertools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...multitask.gradnorm import GradNorm
from ..data import batches, mnist1d, seeded
from ..widgets import reported

STEPS = 1000


def dense_prediction(tasks: int) -> tuple[nn.Sequential, list[nn.Module], Tensor]:
    """A conv trunk, a decoder a task that ends in its loss, and a batch of images."""

    def convs(*widths: int) -> nn.Sequential:
        pairs = itertools.pairwise(widths)
        return nn.Sequential(*(part for pair in pairs for part in (nn.Conv2d(*pair, 3, padding=1), nn.ReLU())))

    class TaskDecoder(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.layers = convs(32, 16, 16, 16, 16).append(nn.Conv2d(16, 1, 1))

        def forward(self, features: Tensor) -> Tensor:
            return (self.layers(features) - 1).square().mean()

    with seeded():
        return convs(3, 32, 32), [TaskDecoder() for _ in range(tasks)], torch.randn(16, 3, 32, 32)


class TwoTasks(nn.Module):
    """Name an MNIST-1D signal's digit, and redraw the signal. The second loss is multiplied by ``scale``."""

    def __init__(self, scale: float = 1000) -> None:
        super().__init__()
        self.scale = scale
        with seeded():
            self.trunk = nn.Sequential(nn.Conv1d(1, 16, 5, 2, 2), nn.ReLU(), nn.Conv1d(16, 16, 3, 2, 1), nn.ReLU())
            self.shared = nn.Conv1d(16, 16, 3, 2, 1)
            self.digit, self.redraw = nn.Linear(80, 10), nn.Linear(80, 40)

    def features(self, x: Tensor) -> Tensor:
        return self.shared(self.trunk(x)).relu().flatten(1)

    def forward(self, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        h = self.features(x)
        return {"digit": F.cross_entropy(self.digit(h), y), "redraw": self.scale * F.mse_loss(self.redraw(h), x[:, 0])}

    @torch.no_grad()
    def scores(self, x: Tensor, y: Tensor) -> tuple[float, float]:
        """The share of digits that are right, and the mean squared error of the redrawn signals."""
        h = self.features(x)
        return (self.digit(h).argmax(1) == y).float().mean().item(), F.mse_loss(self.redraw(h), x[:, 0]).item()


class TrainingRun(NamedTuple):
    """Test scores as training went, and the GradNorm that steered it, if one did."""

    steps: list[int]
    accuracy: list[float]
    error: list[float]
    gradnorm: GradNorm | None


@functools.lru_cache(maxsize=64)
def train(scale: float, alpha: float | None, steps: int | None = None, lr: float = 0.025) -> TrainingRun:
    """Train :class:`TwoTasks` with GradNorm, or on the plain sum if ``alpha`` is None. ``lr`` is GradNorm's."""
    data, model, steps = mnist1d(), TwoTasks(scale), steps or STEPS
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, betas=(0.9, 0.95), fused=True)
    run = TrainingRun([], [], [], None if alpha is None else GradNorm(model.shared, alpha, lr=lr))
    label = "training on the plain sum" if alpha is None else "training with GradNorm"
    for step, (x, y) in enumerate(reported(batches(data.x, data.y, 64, steps), steps, label), start=1):
        _learn(optimizer, run.gradnorm, model(x, y))
        if step % 50 == 0:
            accuracy, error = model.scores(data.x_test, data.y_test)
            run.steps.append(step)
            run.accuracy.append(accuracy)
            run.error.append(error)
    return run


@functools.lru_cache(maxsize=64)
def papers_toy(weights: tuple[float, float] = (1, 1), alpha: float | None = None) -> float:
    """Train on ``y = sigma * tanh((B + eps) @ x)`` for sigmas of 1 and 100. Gives the mean test loss / sigma**2."""
    sigmas = {"small": 1, "large": 100}
    with seeded():
        maps = 10 * torch.randn(250, 100) + 3.5 * torch.randn(2, 250, 100)
        layers = [nn.Linear(inputs, 100) for inputs in (250, 100, 100, 100)]
        trunk = nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())))
        heads = nn.ModuleList(nn.Linear(100, 100) for _ in sigmas)

        def losses(rows: int) -> dict[str, Tensor]:
            x = F.normalize(torch.randn(rows, 250))
            h, tasks = trunk(x), zip(sigmas.items(), heads, maps, strict=True)
            return {name: F.mse_loss(head(h), sigma * (x @ map_).tanh()) for (name, sigma), head, map_ in tasks}

        optimizer = torch.optim.Adam([*trunk.parameters(), *heads.parameters()], lr=0.001, fused=True)
        gradnorm = None if alpha is None else GradNorm(layers[-1], alpha)
        for _ in range(STEPS):
            terms = zip(losses(100).items(), weights, strict=True)
            _learn(optimizer, gradnorm, {name: weight * loss for (name, loss), weight in terms})
        return sum(loss.item() / sigmas[name] ** 2 for name, loss in losses(2000).items()) / 2


def _learn(optimizer: torch.optim.Optimizer, gradnorm: GradNorm | None, losses: dict[str, Tensor]) -> None:
    optimizer.zero_grad()
    if gradnorm is None:
        torch.stack(list(losses.values())).sum().backward()
    else:
        gradnorm.backward(losses)
    optimizer.step()
