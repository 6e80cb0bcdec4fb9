"""Pictures and the widget for the lesson on ``retain_graph``."""

import bisect
from typing import Any

import ipywidgets
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...core import palette
from ...core.style import Plot, figure
from ...probes.memory import Memory, track_memory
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
