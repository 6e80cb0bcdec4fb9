"""Pieces that the lessons' pictures share: a model in parts, boxes and arrows, a wide panel."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib.patches import FancyBboxPatch

from ..core import palette
from ..core.style import Plot, figure

Point = tuple[float, float]


class Part(NamedTuple):
    title: str
    layers: Sequence[str]
    note: str = ""


def draw_parts(parts: Sequence[Part], links: Sequence[tuple[str, str | None]], ax: Any = None) -> Plot:
    """``links`` name what goes forward and what comes back over each cut. None: nothing comes back."""
    ax = ax or figure(size=(9, 2))[1]
    gap, left = 1.7, 0.0
    for index, part in enumerate(parts):
        width = max(len(part.layers) + 0.3, 1.9)
        _box(ax, (left, 0), width, 1.6, "#f3f5f8", palette.GREY)
        label(ax, (left + width / 2, 1.36), part.title, size=10, weight="bold")
        label(ax, (left + width / 2, 0.2), part.note)
        first = left + (width - len(part.layers)) / 2
        for position, name in enumerate(part.layers):
            layer(ax, (first + position + 0.5, 0.78), name)
        left += width
        if index < len(links):
            (forward, back), start, end = links[index], left + 0.08, left + gap - 0.08
            arrow(ax, (start, 0.98), (end, 0.98), palette.FORWARD)
            label(ax, (left + gap / 2, 1.18), forward)
            if back is not None:
                arrow(ax, (end, 0.6), (start, 0.6), palette.BACKWARD)
            label(ax, (left + gap / 2, 0.38), back or "nothing back")
            left += gap
    ax.set(xlim=(-0.1, left + 0.1), ylim=(-0.08, 1.68))
    ax.set_axis_off()
    return ax.figure


def layer(ax: Any, middle: Point, name: str, colour: str = palette.INK) -> None:
    _box(ax, (middle[0] - 0.44, middle[1] - 0.3), 0.88, 0.6, "white", colour)
    label(ax, middle, name)


def label(ax: Any, middle: Point, text: str, size: float = 9, **style: Any) -> None:
    ax.text(*middle, text, ha="center", va="center", size=size, color=palette.INK, **style)


def arrow(ax: Any, start: Point, end: Point, colour: str) -> None:
    ax.annotate("", end, start, arrowprops={"arrowstyle": "-|>", "color": colour, "lw": 2, "shrinkA": 0, "shrinkB": 0})


def _box(ax: Any, corner: Point, width: float, height: float, fill: str, edge: str) -> None:
    ax.add_patch(FancyBboxPatch(corner, width, height, "round,pad=0,rounding_size=0.08", fc=fill, ec=edge, lw=1))


def whole_row(axes: Sequence[Any]) -> Any:
    """One panel in place of a row of them."""
    first, *others = axes
    for ax in others:
        ax.remove()
    first.set_subplotspec(first.get_gridspec()[first.get_subplotspec().rowspan[0], :])
    return first
