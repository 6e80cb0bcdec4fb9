"""Checkers for the lesson on ``retain_graph``."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ...core.text import format_bytes
from ...probes.memory import track_memory
from ..exercises import exercise, require


def same_gradients(model: nn.Module, reference: nn.Module, factor: float = 1) -> bool:
    """Whether each of ``model``'s gradients is ``factor`` times that of ``reference``."""
    return all(
        ours.grad is not None and theirs.grad is not None and ours.grad.allclose(factor * theirs.grad, 1e-3, 1e-6)
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True)
    )


def _mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))


@exercise
def check_evaluate(evaluate: Callable[..., Any]) -> str:
    """``evaluate(model, batches)`` returns the mean loss, in memory that doesn't grow with the number of batches."""
    model, batches = _mlp(), [(torch.randn(500, 8), torch.randn(500, 1)) for _ in range(20)]
    peaks = []
    for count in (2, 20):
        with track_memory() as memory:
            result = evaluate(model, batches[:count])
        peaks.append(memory.peak)
    expected = sum(F.mse_loss(model(x), y).item() for x, y in batches) / len(batches)
    require(result is not None and abs(result - expected) < 1e-4, "It should return the mean of the batches' losses.")
    require("backward" not in memory.peaks, "An evaluation shouldn't call backward: that would change .grad.")
    require(
        peaks[1] < 1.5 * peaks[0],
        "The peak grows with the number of batches. No backward frees these graphs: what holds on to them?",
    )
    return "Twenty batches take no more memory than two."


@exercise
def check_truncated(truncated: Callable[..., Any]) -> str:
    """``truncated(cell, sequence, window)`` leaves the gradients of truncated backpropagation in ``cell``."""
    cell, sequence = nn.RNNCell(3, 4), torch.randn(12, 5, 3)

    def reference(window: int, carry: bool = True) -> nn.Module:
        twin, state, total = copy.deepcopy(cell), torch.zeros(5, 4), torch.zeros(())
        for step, x in enumerate(sequence):
            state = twin(x, state if step % window else state.detach() * carry)
            total = total + state.square().sum()
        total.backward()
        return twin

    for window in (4, 5):
        truncated(answer := copy.deepcopy(cell), sequence, window)
        require(not same_gradients(answer, reference(12)), "These gradients go back to the start. Cut at each window.")
        require(not same_gradients(answer, reference(1)), "This is a window of 1. Cut once a window, not once a step.")
        require(not same_gradients(answer, reference(window, False)), "Keep the state's values: cut only its history.")
        require(same_gradients(answer, reference(window)), "Each step's loss should go into .grad exactly once.")
    return "The values flow on, and the gradients stop at the start of each window."


@exercise
def check_accumulate(accumulate: Callable[..., Any]) -> str:
    """``accumulate(model, x, y, size)`` leaves the whole batch's gradients, running ``size`` rows at a time."""
    model, x, y = _mlp(), torch.randn(2100, 8), torch.randn(2100, 1)
    y[2000:] += 5  # The short last piece differs, so a wrong weight for it shows.
    reference = copy.deepcopy(model)
    with track_memory() as whole:
        F.mse_loss(reference(x), y).backward()
    with track_memory() as memory:
        accumulate(model, x, y, 250)
    require(all(weight.grad is not None for weight in model.parameters()), "There are no gradients yet: call backward.")
    require(
        same_gradients(model, reference),
        "The gradients differ from the whole batch's. Weigh each piece's loss by its share of the rows (the last "
        "piece is shorter), and don't clear .grad in between.",
    )
    require(
        memory.peak < whole.peak / 4,
        f"The gradients are right, but the peak is {format_bytes(memory.peak)} and the budget "
        f"{format_bytes(whole.peak / 4)}. Call backward on each piece before you run the next.",
    )
    return "The whole batch's gradient, in under a quarter of its memory."
