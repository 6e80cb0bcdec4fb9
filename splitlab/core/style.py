"""The look of every plot. This module loads matplotlib, so import it where a plot is first drawn."""

import io
from typing import Any

from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from .palette import CYCLE, GRID, INK


class Plot(Figure):
    """A figure that shows itself in a notebook and leaves pyplot's state alone."""

    def png(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", facecolor="white", metadata={"Software": None})
        return buffer.getvalue()

    def _repr_png_(self) -> bytes:
        return self.png()

    def __repr__(self) -> str:
        return "<plot>"


def figure(rows: int = 1, columns: int = 1, size: tuple[float, float] = (8, 3), **options: Any) -> tuple[Plot, Any]:
    """A styled figure and its axes; ``options`` go to ``Figure.subplots``. White, so that it reads in any theme."""
    layout = ConstrainedLayoutEngine(w_pad=0.08, h_pad=0.08)  # On a dark page, the edge of the white shows.
    plot = Plot(figsize=size, dpi=100, layout=layout, facecolor="white")
    axes = plot.subplots(rows, columns, **options)
    for ax in plot.axes:
        ax.set_prop_cycle(color=CYCLE)
        ax.spines[["top", "right"]].set_visible(False)
        ax.spines[["left", "bottom"]].set_color(INK)
        ax.tick_params(colors=INK, labelsize=9)
        ax.grid(color=GRID, linewidth=0.6)
        ax.set_axisbelow(True)
    return plot, axes


def plain(text: object) -> str:
    """A user's name as a plot label: matplotlib would read ``$...$`` as a formula."""
    return str(text).replace("$", r"\$")
