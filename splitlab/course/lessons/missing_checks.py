"""Lesson 8's exercises."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..exercises import exercise, require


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
