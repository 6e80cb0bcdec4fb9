"""The picture of a model in parts, with what crosses each cut."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib.patches import FancyBboxPatch

from ..core import palette
from ..core.style import Plot, figure


class Part(NamedTuple):
    title: str
    layers: Sequence[str]
    note: str = ""


def draw_parts(parts: Sequence[Part], links: Sequence[tuple[str, str | None]], ax: Any = None) -> Plot:
    """``links`` name what goes forward and what comes back over each cut. None: nothing comes back."""
    if ax is None:
        _, ax = figure(size=(9, 2))
    ax.set_axis_off()
    gap, left = 1.7, 0.0
    for index, part in enumerate(parts):
        width = max(len(part.layers) + 0.3, 1.9)
        _box(ax, left, 0, width, 1.6, "#f3f5f8", palette.GREY)
        ax.text(left + width / 2, 1.36, part.title, ha="center", va="center", weight="bold", color=palette.INK)
        ax.text(left + width / 2, 0.2, part.note, ha="center", va="center", size=9, color=palette.INK)
        first = left + (width - len(part.layers)) / 2
        for position, layer in enumerate(part.layers):
            _box(ax, first + position + 0.06, 0.48, 0.88, 0.6, "white", palette.INK)
            ax.text(first + position + 0.5, 0.78, layer, ha="center", va="center", size=9, color=palette.INK)
        left += width
        if index < len(links):
            forward, back = links[index]
            ends = left + 0.08, left + gap - 0.08
            _arrow(ax, *ends, 0.98, palette.FORWARD, "-")
            ax.text(left + gap / 2, 1.1, forward, ha="center", va="bottom", size=9, color=palette.INK)
            if back is not None:
                _arrow(ax, *ends[::-1], 0.6, palette.BACKWARD, "--")
            ax.text(left + gap / 2, 0.46, back or "nothing back", ha="center", va="top", size=9, color=palette.INK)
            left += gap
    ax.set(xlim=(-0.1, left + 0.1), ylim=(-0.08, 1.68))
    return ax.figure


def _box(ax: Any, x: float, y: float, width: float, height: float, fill: str, edge: str) -> None:
    ax.add_patch(FancyBboxPatch((x, y), width, height, "round,pad=0,rounding_size=0.08", fc=fill, ec=edge, lw=1))


def _arrow(ax: Any, start: float, end: float, y: float, colour: str, line: str) -> None:
    ax.plot([start, end], [y, y], line, color=colour, lw=2)
    ax.plot([end], [y], ">" if end > start else "<", color=colour, ms=8)
