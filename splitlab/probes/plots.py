"""The probes' pictures. This module loads matplotlib."""

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.ticker import EngFormatter

from ..core import palette
from ..core.style import Plot, figure, plain
from ..core.text import format_bytes

if TYPE_CHECKING:
    from .gradients import Stats
    from .memory import Memory

PHASES = {"forward": palette.FORWARD, "backward": palette.BACKWARD, "optimizer": palette.GREEN}
_MOST_MARKS = 12
_MOST_NAMES = 40
_MOST_OUTLINED = 300  # With more samples, an outline is only a black smear.


def plot_memory(memory: "Memory", ax: Any, by_time: bool) -> Plot:
    ax = ax or figure()[1]
    seconds, sizes, phases, _ = (np.array(column) for column in zip(*memory.samples, strict=True))
    x = seconds if by_time else np.arange(len(seconds))
    for phase in memory.peaks:
        height = np.where(phases == phase, sizes, 0)
        ax.fill_between(x, height, step="post", color=PHASES[phase], alpha=0.8, linewidth=0, label=phase)
    if len(x) < _MOST_OUTLINED:
        ax.step(x, sizes, where="post", color=palette.INK, linewidth=0.6)

    peak = memory.peak
    ax.axhline(peak, color=palette.RED, linewidth=0.8, linestyle="--")
    ax.plot(x[sizes.argmax()], peak, "v", color=palette.RED, markersize=5)
    ax.annotate(f"peak {format_bytes(peak)}", (0, peak), (3, 4), textcoords="offset points")
    for mark in memory.marks[:: len(memory.marks) // _MOST_MARKS + 1]:
        at = np.interp(mark.seconds, seconds, x)
        ax.vlines(at, 0, peak, color=palette.INK, linewidth=0.6, linestyle=":")
        ax.annotate(plain(mark.op), (at, peak), (2, -4), textcoords="offset points", rotation=90, va="top", size=8)
    ax.set(xlim=(0, x[-1]), ylim=(0, 1.25 * max(peak, 1)), ylabel="live tensors")
    ax.set_xlabel("time" if by_time else "allocations and releases, in order")
    ax.xaxis.set_major_formatter(EngFormatter("s" if by_time else ""))
    ax.yaxis.set_major_formatter(EngFormatter("B"))
    ax.legend(loc="upper right", ncols=3, frameon=False, fontsize=9, borderaxespad=0, columnspacing=1, handlelength=1)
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
