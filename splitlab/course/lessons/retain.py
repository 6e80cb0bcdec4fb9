"""Lesson 3: ``retain_graph``, and what really runs out of memory."""

import bisect
import copy
from collections.abc import Callable
from typing import Any

import ipywidgets
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ...core import palette
from ...core.style import Plot, figure
from ...core.text import format_bytes
from ...probes.memory import Memory, track_memory
from ..exercises import exercise, require, same_gradients
from ..widgets import Explorer

STEPS = 8
_DEPTH, _ROWS, _WIDTH = 8, 1024, 16
_STEP_BYTES = _DEPTH * _ROWS * _WIDTH * 4  # What one step saves for backward.


def run_loop(
    retain: bool = False, keep: bool = False, detach: bool = True, checkpointed: bool = False
) -> tuple[Memory, bool]:
    """The memory of a recurrent network's loop, with a mark after each step, and whether the loop got to its end."""
    weight = torch.eye(_WIDTH).requires_grad_()
    x, state = torch.ones(_ROWS, _WIDTH), torch.zeros(_ROWS, _WIDTH)
    history = []

    def unroll(state: Tensor) -> Tensor:
        for _ in range(_DEPTH // 2):
            state = torch.addmm(x, state, weight).tanh_()
        return state

    with track_memory() as memory:
        for _ in range(STEPS):
            state = state.detach() if detach else state
            for _ in range(2):
                state = checkpoint(unroll, state, use_reentrant=False) if checkpointed else unroll(state)
            loss = state.sum()
            try:
                loss.backward(retain_graph=retain)
            except RuntimeError:
                break
            history.append(loss if keep else loss.item())
            memory.mark("")
    return memory, len(history) == STEPS


def _curve(ax: Any, memory: Memory) -> None:
    """The probe's own plot, on one scale for all loops and with the steps counted below it."""
    memory.plot(ax, by_time=False)
    times = [sample.seconds for sample in memory.samples]
    ax.set_xticks([bisect.bisect(times, mark.seconds) - 1 for mark in memory.marks], range(1, len(memory.marks) + 1))
    ax.set(xlabel="steps done", ylim=(0, _STEP_BYTES * (STEPS + 2.5)))


def opening() -> Plot:
    """Three loops side by side."""
    loops = {
        "loss.backward()": {},
        "…with retain_graph=True": {"retain": True},
        "…and losses.append(loss)": {"retain": True, "keep": True},
    }
    plot, axes = figure(1, 3, size=(9, 3), sharey=True)
    for ax, (title, switches) in zip(axes, loops.items(), strict=True):
        _curve(ax, run_loop(**switches)[0])
        ax.set_title(title, fontsize=10, family="monospace")
    for ax in axes[1:]:
        ax.set_ylabel("")
        ax.get_legend().remove()
    return plot


def draw(retain: bool, keep: bool, detach: bool, checkpointed: bool) -> Plot:
    memory, finished = run_loop(retain, keep, detach, checkpointed)
    plot, ax = figure(size=(8, 3.2))
    _curve(ax, memory)
    if not finished:
        verdict = "Step 2 raises: its backward runs into step 1's graph, which is freed."
    elif memory.marks[-1].bytes > 1.5 * memory.marks[1].bytes:
        holder = "the list of losses" if detach else "the state"
        verdict = f"Memory grows{', more slowly' * checkpointed}: {holder} holds every step's graph."
    elif retain:
        verdict = "Flat: a retained graph goes when the next step's loss takes its name."
    else:
        verdict = "Flat: each backward frees what its forward saved."
    ax.set_title(verdict, loc="left", fontsize=11, color=palette.INK if verdict.startswith("Flat") else palette.RED)
    return plot


def explorer() -> Explorer:
    def switch(description: str, value: bool) -> ipywidgets.Checkbox:
        return ipywidgets.Checkbox(value, description=description, indent=False, layout={"width": "auto"})

    return Explorer(
        draw,
        retain=switch("retain_graph", True),
        keep=switch("keep the loss", False),
        detach=switch("detach the state", False),
        checkpointed=switch("checkpoint", False),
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
