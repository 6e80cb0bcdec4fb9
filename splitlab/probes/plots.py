"""The probes' pictures. This module loads matplotlib."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ..core import palette
from ..core.style import Plot, figure, plain
from ..core.text import format_bytes

if TYPE_CHECKING:
    from .gradients import Stats
    from .memory import Memory

PHASES = {"forward": palette.FORWARD, "backward": palette.BACKWARD, "optimizer": palette.GREEN}
_MOST_MARKS = 12
_MOST_NAMES = 40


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
    for mark in memory.marks[:: len(memory.marks) // _MOST_MARKS + 1]:
        at = mark.seconds * per_second
        ax.axvline(at, ymax=0.83, color=palette.GREY, linewidth=0.8, linestyle=":")
        ax.annotate(plain(mark.op), (at, 0.97 * top), (2, 0), textcoords="offset points", rotation=90, va="top", size=8)
    ax.set(xlim=(0, x[-1]), ylim=(0, 1.2 * top), xlabel=f"time ({time_unit})", ylabel=f"live tensors ({unit})")
    ax.legend(loc="upper right", ncols=3, frameon=False, fontsize=9, borderaxespad=0)
    return ax.figure


def plot_flow(stats: "dict[str, Stats]") -> Plot:
    parameters = {name: row for name, row in stats.items() if row.kind == "parameter"}
    others = {name: row for name, row in stats.items() if row.kind != "parameter"}
    panels = {title: rows for title, rows in (("Tensors and outputs", others), ("Parameters", parameters)) if rows}
    plot, axes = figure(len(panels) or 1, size=(8, 3 * (len(panels) or 1)), squeeze=False)
    for (ax,), (title, rows) in zip(axes, panels.items(), strict=False):
        _flow_panel(ax, rows)
        ax.set_title(title, loc="left", fontsize=10)
    return plot


def _flow_panel(ax: Any, stats: "dict[str, Stats]") -> None:
    rows = list(stats.values())
    norms = np.array([row.norm or np.nan for row in rows])
    size = 5 if len(rows) <= _MOST_NAMES else 2.5
    ax.plot(norms, "o-", color=palette.BACKWARD, markersize=size, linewidth=1)
    # A log scale has no place for these, so they sit on the panel's edges.
    for label, marker, colour, height, applies in (
        ("never arrived", "x", palette.INK, 0.04, lambda row: not row.arrived),
        ("all zero", "v", palette.BLUE, 0.04, lambda row: row.norm == 0),
        ("NaN or inf", "^", palette.RED, 0.96, lambda row: row.nan or row.inf),
    ):
        if at := [index for index, row in enumerate(rows) if applies(row)]:
            ax.plot(at, [height] * len(at), marker, color=colour, label=label, transform=ax.get_xaxis_transform())
            ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False, fontsize=9, borderaxespad=0)
    shown = norms[np.isfinite(norms)] if np.isfinite(norms).any() else np.ones(1)
    room = 3 * (shown.max() / shown.min()) ** 0.1
    ax.set(ylim=(shown.min() / room, shown.max() * room), xlim=(-0.6, len(rows) - 0.4), ylabel="gradient norm")
    ax.set_yscale("log")
    every = (len(rows) - 1) // _MOST_NAMES + 1
    names = [plain(name if len(name) <= 24 else "…" + name[-23:]) for name in list(stats)[::every]]
    ax.set_xticks(range(0, len(rows), every), names, rotation=45, ha="right", rotation_mode="anchor", fontsize=8)
