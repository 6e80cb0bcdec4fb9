"""Where boxes and arrows go. Graphviz gets sizes only: given text, it would go looking for fonts."""

from collections.abc import Sequence
from typing import NamedTuple

Point = tuple[float, float]
Size = tuple[float, float]

FRAME_MARGIN = 16
_GAP = 24
_WIDEST = 1300
_MOST_WORK = 1500


class Placement(NamedTuple):
    """Each box's top left corner, and each arrow as the control points of a Bezier spline."""

    corners: list[Point]
    curves: list[list[Point]]


def place(sizes: Sequence[Size], frames: Sequence[int | None], edges: Sequence[tuple[int, int]]) -> Placement:
    """Every edge leads from a box to a later one."""
    ranks = [0] * len(sizes)
    for source, target in sorted(edges):
        ranks[target] = max(ranks[target], ranks[source] + 1)
    fed = {target for _, target in edges}
    first_use: dict[int, int] = {}
    for source, target in edges:
        first_use[source] = min(first_use.get(source, ranks[target]), ranks[target])
    # Graphviz's time grows much faster than the number of rows that the arrows cross.
    work = sum(ranks[target] - (ranks[source] if source in fed else first_use[source] - 1) for source, target in edges)
    if min(work, len(edges) * 8) <= _MOST_WORK and work <= 4 * _MOST_WORK:
        placement = _layered(sizes, frames, edges)
        if max(x + width for (x, _), (width, _) in zip(placement.corners, sizes, strict=True)) <= _WIDEST:
            return placement
    return _column(sizes, frames, edges)


def _layered(sizes: Sequence[Size], frames: Sequence[int | None], edges: Sequence[tuple[int, int]]) -> Placement:
    import pygraphviz

    lines = [
        f'digraph {{ nodesep=0.3; ranksep={_GAP / 72}; node [shape=box, label="", fixedsize=true]; edge [dir=none];'
    ]
    for number, ((width, height), frame) in enumerate(zip(sizes, frames, strict=True)):
        line = f"{number} [width={width / 72:.4f}, height={height / 72:.4f}];"
        lines.append(line if frame is None else f"subgraph cluster{frame} {{ margin={FRAME_MARGIN + 14}; {line} }}")
    fed = {target for _, target in edges}
    # Heavier edges between operations keep the main path straight, with the leaves beside it.
    lines += [f"{source} -> {target} [weight={4 if source in fed else 1}];" for source, target in edges]
    plain = pygraphviz.AGraph(string="\n".join([*lines, "}"])).draw(format="plain", prog="dot").decode()

    corners: dict[int, Point] = {}
    curves: dict[tuple[int, int], list[Point]] = {}
    for kind, *fields in map(str.split, plain.replace("\\\n", "").splitlines()):
        if kind == "node":
            width, height = sizes[int(fields[0])]
            corners[int(fields[0])] = (
                round(float(fields[1]) * 72 - width / 2),
                round(-float(fields[2]) * 72 - height / 2),
            )
        elif kind == "edge":
            numbers = [float(field) * 72 for field in fields[3 : 3 + 2 * int(fields[2])]]
            curves[int(fields[0]), int(fields[1])] = [(x, -y) for x, y in zip(numbers[::2], numbers[1::2], strict=True)]
    return Placement([corners[number] for number in range(len(sizes))], [curves[edge] for edge in edges])


def _column(sizes: Sequence[Size], frames: Sequence[int | None], edges: Sequence[tuple[int, int]]) -> Placement:
    """One box under another, and arrows that skip boxes as arcs on the left. It takes linear time."""
    corners: list[Point] = []
    top = 0.0
    for number, (_, height) in enumerate(sizes):
        if number and frames[number] != frames[number - 1]:
            top += 2 * FRAME_MARGIN + 8
        corners.append((0, top))
        top += height + _GAP
    curves = []
    for source, target in edges:
        start, end = corners[source][1], corners[target][1]
        if target == source + 1:
            start += sizes[source][1]
            curves.append([(30.0, start), (30.0, start), (30.0, start), (30.0, end)])
        else:
            reach = -min(30 + 12 * (target - source) ** 0.7, 240)
            start, end = start + sizes[source][1] - 10, end + 10
            curves.append([(0.0, start), (reach, start), (reach, end), (0.0, end)])
    return Placement(corners, curves)
