"""The probes' pictures. This module loads matplotlib."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ..core import palette
from ..core.style import Plot, figure, plain
from ..core.text import format_bytes

if TYPE_CHECKING:
    from .memory import Memory

PHASES = {"forward": palette.FORWARD, "backward": palette.BACKWARD, "optimizer": palette.GREEN}
_MOST_LABELS = 12


def plot_memory(memory: "Memory", ax: Any = None) -> Plot:
    ax = ax or figure()[1]
    seconds, sizes, phases, _ = (np.array(column) for column in zip(*memory.samples, strict=True))
    per_second, time_unit = (1, "s") if seconds[-1] > 2 else (1000, "ms")
    unit = format_bytes(memory.peak).split()[1]
    scale = 1000 ** ["B", "kB", "MB", "GB", "TB"].index(unit)
    x, y = seconds * per_second, sizes / scale
    for phase in memory.peaks:
        height = np.where(phases == phase, y, 0)
        ax.fill_between(x, height, step="post", color=PHASES[phase], alpha=0.75, linewidth=0, label=phase)
    ax.step(x, y, where="post", color=palette.INK, linewidth=0.5)

    top = max(y.max(), 1)
    ax.axhline(y.max(), color=palette.RED, linewidth=0.8, linestyle="--")
    ax.plot(memory.at_peak.seconds * per_second, y.max(), "v", color=palette.RED, markersize=5)
    ax.text(0.01, y.max(), f"peak {format_bytes(memory.peak)}", transform=ax.get_yaxis_transform(), va="bottom")
    for mark in memory.marks[:: len(memory.marks) // _MOST_LABELS + 1]:
        at = mark.seconds * per_second
        ax.axvline(at, ymax=0.83, color=palette.GREY, linewidth=0.8, linestyle=":")
        ax.text(at, 0.98 * top, plain(mark.op), rotation=90, ha="right", va="top", fontsize=8)
    ax.set(xlim=(0, x[-1]), ylim=(0, 1.2 * top), xlabel=f"time ({time_unit})", ylabel=f"live tensors ({unit})")
    ax.legend(loc="upper right", ncols=3, frameon=False, fontsize=9, borderaxespad=0)
    return ax.figure
