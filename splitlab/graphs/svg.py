"""A view as an SVG picture. It is a white card with no style sheet, so it looks the same in any theme or program."""

import base64
import html
import itertools
from collections.abc import Sequence

from ..core.palette import BLUE, GREEN, GRID, INK, ORANGE, PURPLE, RED
from .boxes import Box, printable
from .layout import FRAME_MARGIN, Point, Size, place
from .pen import FONT, LINE, arrow, rect, text, text_width, times, wrap
from .view import View

FILLS = {"operation": "#fafbfc", "folded": "#fff", "parameter": "#d6ebf9", "leaf": "#e0f5ee", "output": "#dfe2e7"}
_STROKES = {"operation": "#9aa1ab", "folded": "#6b7280", "parameter": BLUE, "leaf": GREEN, "output": INK}
_MUTED, _SHARED, _BAR = "#5c6470", "#a23b78", "#fbe3ae"
_IN_LEGEND = "shared"
_HEAD, _ROW, _PAD = 28, 18, 20

# Each mark has a shape of its own, drawn about (0, 0), so that colour is never the only difference.
_MARKS = {
    "activation": ("saved activation", f'<circle r="4.5" fill="{ORANGE}"/>'),
    "parameter": ("saved parameter", f'<path d="M0-5.5 5.5 0 0 5.5-5.5 0z" fill="{BLUE}"/>'),
    "leaf": ("saved leaf", f'<path d="M-4-4h8v8h-8z" fill="{GREEN}"/>'),
    "number": ("saved Python number", f'<circle r="2" fill="{LINE}"/>'),
    "packed": ("packed by a hook", f'<path d="M-4-4h8v8h-8zM-4-1h8" fill="none" stroke="{INK}"/>'),
    "recomputed": ("recomputed in backward", f'<circle r="4" fill="none" stroke="{ORANGE}" stroke-width="1.5"/>'),
    "freed": ("freed", f'<path d="M-4-4 4 4M4-4-4 4" stroke="{RED}" stroke-width="1.8"/>'),
    "overwritten": ("changed in place since saved", f'<path d="M0-5 5.5 4.5h-11z" fill="{RED}"/>'),
    "grad": ("gradient", f'<path d="M0 5V-4M-4 0 0-4 4 0" fill="none" stroke="{INK}" stroke-width="1.6"/>'),
}
_KINDS = {"parameter": "parameter", "leaf": "leaf tensor", "folded": "folded"}


def to_svg(view: View) -> str:
    return to_svgs([view])[0]


def to_svgs(views: Sequence[View]) -> list[str]:
    """Pictures of one graph at several moments, with each box in the same place and of the same size in all."""
    view = views[0]
    # If all that is shared is shared by the same outputs, the legend says so once.
    sharers = {box.shared for box in view.boxes} - {""}
    sharing = sharers.pop() if len(sharers) == 1 else _IN_LEGEND
    views = [v._replace(boxes=[b._replace(shared=_IN_LEGEND) if b.shared == sharing else b for b in v.boxes]) for v in views]
    sizes = _sizes(views)
    edges = [(edge.source, edge.target) for edge in view.edges]
    corners, curves = place(sizes, [box.frame for box in view.boxes], edges) if sizes else ([], [])
    frames, extent = _frames(view, corners, sizes, curves)
    arrows = [arrow(curve, dashed=edge.loop) for curve, edge in zip(curves, view.edges, strict=True)]
    extent += [point for curve in curves for point in curve]
    extent += [p for (x, y), (w, h) in zip(corners, sizes, strict=True) for p in ((x - 3, y - 3), (x + w + 4, y + h))]
    xs, ys = zip(*extent or [(0, 0)], strict=True)
    inner = max(max(xs) - min(xs), 440, *(text_width(moment.title, 14, bold=True) for moment in views))
    notes = [[line for note in moment.notes for line in wrap(note, 12, inner)] for moment in views]
    top = _PAD + (22 if view.title else 0) + 17 * max(map(len, notes)) + (10 if sizes else 0)
    legend, bottom = _legend(views, sharing, top + max(ys) - min(ys) + 16, inner)
    width, height = round(inner + 2 * _PAD), round(bottom + _PAD - 6 if sizes else top + _PAD)
    shift = _PAD + (inner - max(xs) - min(xs)) / 2, top - min(ys)
    most = max((row.weight for moment in views for box in moment.boxes for row in box.rows), default=0)

    def picture(moment: View, lines: list[str]) -> str:
        parts = [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
            f'font-family="{FONT}" role="img">',
            rect(0, 0, width, height, 8, "#fff", GRID),
            text(_PAD, _PAD + 11, moment.title, 14, bold=True),
            *(
                text(_PAD, _PAD + (34 if view.title else 12) + 17 * n, line, fill=_MUTED)
                for n, line in enumerate(lines)
            ),
            f'<g transform="translate({shift[0]:.0f} {shift[1]:.0f})">',
            *frames,
            *(_box(*placed, most) for placed in zip(moment.boxes, corners, sizes, strict=True)),
            *arrows,
            "</g>",
            *legend,
            "</svg>\n",
        ]
        return "\n".join(parts)

    return list(map(picture, views, notes))


def as_img(svg: str, alt: str) -> str:
    """Untrusted notebooks drop SVG outputs and inline SVG, but keep an image with a data URI."""
    data = base64.b64encode(svg.encode()).decode()
    return f'<img src="data:image/svg+xml;base64,{data}" alt="{html.escape(printable(alt))}" style="max-width:100%;height:auto">'


def _sizes(views: Sequence[View]) -> list[Size]:
    """Room for each box at every moment. Folded boxes have one width, so that their bars compare."""
    measured = zip(*([_size(box) for box in view.boxes] for view in views), strict=True)
    sizes = [(max(width for width, _ in each), max(height for _, height in each)) for each in measured]
    folded = [box.kind == "folded" for box in views[0].boxes]
    widest = max((width for width, _ in itertools.compress(sizes, folded)), default=0)
    return [(widest if is_folded else width, height) for (width, height), is_folded in zip(sizes, folded, strict=True)]


def _detail(box: Box) -> str:
    return times(box.detail.replace("()", "scalar"))


def _sharers(box: Box) -> str:
    return "" if box.shared == _IN_LEGEND else box.shared


def _size(box: Box) -> Size:
    widths = [text_width(box.title, 13, bold=True) + text_width(_detail(box), 12) + (34 if box.detail else 24)]
    widths += [text_width(row.text, 12) + text_width(_status(row.mark, row.size), 12) + 56 for row in box.rows]
    widths.append(text_width(_sharers(box), 11, bold=True) + 24)
    lines = len(box.rows) + bool(_sharers(box))
    return 2 * round(max(widths) / 2), _HEAD + _ROW * lines + (4 if lines else 0)


def _status(mark: str, size: str) -> str:
    return f"{mark} {size}".strip() if mark in ("freed", "recomputed", "packed", "overwritten") else size


def _outline(box: Box, x: float, y: float, width: float, height: float) -> str:
    radius = min(5 if box.kind in ("operation", "folded") else 14, height / 2)
    fill = "#fff3d6" if box.highlighted else INK if box.kind == "output" else FILLS[box.kind]
    stroke, more = _STROKES[box.kind], 'stroke-dasharray="4 2"' if box.kind == "leaf" else ""
    parts = []
    if box.kind == "folded":
        parts.append(rect(x + 4, y + 4, width, height, radius, "#fff", "#9aa1ab"))
    if box.shared:
        parts.append(rect(x - 3, y - 3, width + 6, height + 6, radius + 3, "#fff", PURPLE, 'stroke-width="1.5"'))
        stroke = _SHARED
    if box.highlighted:
        stroke, more = ORANGE, 'stroke-width="3"'
    return "".join([*parts, rect(x, y, width, height, radius, fill, stroke, more)])


def _box(box: Box, corner: Point, size: Size, most: int) -> str:
    (x, y), (width, height) = corner, size
    dark = box.kind == "output" and not box.highlighted
    parts = [
        _outline(box, x, y, width, height),
        text(
            x + 12,
            y + 19,
            times(box.title) if box.kind == "folded" else box.title,
            13,
            "#fff" if dark else INK,
            bold=True,
        ),
        text(x + width - 12, y + 19, _detail(box), fill="#d5d9df" if dark else _MUTED, end=True),
    ]
    y += _HEAD + 11
    for row in box.rows:
        bad = row.mark in ("freed", "overwritten")
        parts += [
            rect(x + 8, y - 12, (width - 16) * row.weight / most, 16, 3, _BAR) if row.weight else "",
            _mark(row.mark, x + 17, y - 4) if row.mark else "",
            text(x + (28 if row.mark else 12), y, row.text, fill=INK if row.mark and not bad else _MUTED),
            text(x + width - 12, y, _status(row.mark, row.size), fill="#b34700" if bad else INK, end=True),
        ]
        y += _ROW
    return "".join([*parts, text(x + 12, y, _sharers(box), 11, _SHARED, bold=True)])


def _mark(mark: str, x: float, y: float) -> str:
    return f'<g transform="translate({x:.0f} {y:.0f})">{_MARKS[mark][1]}</g>'


def _frames(
    view: View, corners: list[Point], sizes: list[Size], curves: list[list[Point]]
) -> tuple[list[str], list[Point]]:
    """A frame around each repetition, and the frames' corners."""
    inside: dict[int | None, list[Point]] = {}
    for box, (x, y), (width, height) in zip(view.boxes, corners, sizes, strict=True):
        inside.setdefault(box.frame, []).extend([(x, y - 4), (x + width, y + height)])
    for edge, curve in zip(view.edges, curves, strict=True):
        if edge.loop:
            inside[view.boxes[edge.source].frame] += curve
    parts, extent = [], []
    for frame, label in view.frames.items():
        left, top = (min(axis) - FRAME_MARGIN for axis in zip(*inside[frame], strict=True))
        right, bottom = (max(axis) + FRAME_MARGIN for axis in zip(*inside[frame], strict=True))
        parts += [
            rect(left, top, right - left, bottom - top, 10, "#f1f4f9", "#9db1d1"),
            rect(left + 10, top - 11, text_width(label, 13, bold=True) + 18, 22, 11, "#41608f"),
            text(left + 20, top + 5, times(label), 13, "#fff", bold=True),
        ]
        extent += [(left, top - 11), (right, bottom)]
    return parts, extent


def _legend(views: Sequence[View], sharing: str, top: float, width: float) -> tuple[list[str], float]:
    """A key to what these pictures use, and where it ends."""
    boxes = [box for view in views for box in view.boxes]
    marks, kinds = {row.mark for box in boxes for row in box.rows}, {box.kind for box in boxes}
    entries = [("forward", arrow([(0, 0), (0, 0), (0, 0), (20, 0)]))] if boxes else []
    if any(edge.loop for edge in views[0].edges):
        entries.append(("to the next repetition", arrow([(0, 0), (0, 0), (0, 0), (20, 0)], dashed=True)))
    entries += [(label, _outline(Box(kind, "", ""), 0, -6, 20, 12)) for kind, label in _KINDS.items() if kind in kinds]  # type: ignore[arg-type]
    if any(box.shared for box in boxes):
        entries.append((sharing, _outline(Box("operation", "", "", shared=sharing), 2, -4, 16, 8)))
    entries += [(label, _mark(mark, 14, 0)) for mark, (label, _) in _MARKS.items() if mark in marks]
    if any(row.weight for box in boxes for row in box.rows):
        entries.append(("bytes, to scale", rect(0, -6, 20, 12, 3, _BAR)))
    parts = [f'<path d="M{_PAD} {top:.0f}h{width:.0f}" stroke="{GRID}"/>'] if boxes else []
    x, y = 0.0, top + 17
    for label, symbol in entries:
        room = text_width(label, 11) + 27
        if x + room > width:
            x, y = 0, y + 20
        parts.append(f'<g transform="translate({_PAD + x:.0f} {y:.0f})">{symbol}{text(27, 4, label, 11, _MUTED)}</g>')
        x += room + 14
    return parts, y + 4
