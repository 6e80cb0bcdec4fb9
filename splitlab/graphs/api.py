"""``graph`` and ``print_graph``."""

import os
from pathlib import Path
from typing import Any

from ..core.collector import collector_paused
from .data import Node, Output, Snapshot, bytes_of
from .dot import to_dot
from .names import Model
from .notes import summary
from .snapshot import take_snapshot
from .svg import as_img, to_svg
from .text import to_text
from .view import View, build_view

# About two screens of each, counted in the picture's lines: text needs no room for arrows.
_PICTURE_LINES, _TEXT_LINES = 112, 200


class Graph:
    """An autograd graph at one moment. It holds no tensor, and doesn't change when the graph does."""

    def __init__(self, snapshot: Snapshot, depth: int | None = None, fold: bool = True) -> None:
        self._snapshot, self._depth, self._fold = snapshot, depth, fold

    @property
    def nodes(self) -> tuple[Node, ...]:
        """Every operation and leaf, in forward order, however the picture is folded."""
        return self._snapshot.nodes

    @property
    def outputs(self) -> tuple[Output, ...]:
        return self._snapshot.outputs

    @property
    def saved_bytes(self) -> int:
        """The bytes still saved for backward: each storage once, parameters apart."""
        return bytes_of(self.nodes, parameters=False)

    @property
    def saved_parameter_bytes(self) -> int:
        """The bytes of the parameters that backward will read. The model holds those anyway."""
        return bytes_of(self.nodes, parameters=True)

    def view(self, lines: int = _PICTURE_LINES) -> View:
        """The boxes and arrows to show, folded to about ``lines`` lines."""
        return build_view(self._snapshot, self._depth, lines if self._fold else None)

    @collector_paused()
    def to_svg(self) -> str:
        return to_svg(self.view())

    @collector_paused()
    def to_dot(self) -> str:
        return to_dot(self.view())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a ``.svg``, ``.dot``, ``.gv`` or ``.txt`` file."""
        writers = {".svg": self.to_svg, ".dot": self.to_dot, ".gv": self.to_dot, ".txt": lambda: f"{self}\n"}
        file = Path(path)
        if file.suffix.lower() not in writers:
            raise ValueError(
                f"can't tell what to write to {file.name!r}. End the name with one of {', '.join(writers)}."
            )
        file.write_text(writers[file.suffix.lower()](), encoding="utf-8")

    @collector_paused()
    def __str__(self) -> str:
        return to_text(self.view(_TEXT_LINES))

    def __repr__(self) -> str:
        return f"<graph: {summary(self._snapshot)}>" if self.nodes else str(self)

    def _repr_html_(self) -> str | None:
        return as_img(self.to_svg()) if self.nodes else None


def graph(outputs: Any, model: Model = None, *, depth: int | None = None, fold: bool = True) -> Graph:
    """A snapshot of the graph behind ``outputs``: a picture in a notebook, a listing when printed.

    ``outputs`` is a tensor or a nest of them; a dict's keys name them. ``model`` only supplies names: it is a module,
    or a dict of names to modules and tensors. A big graph folds to about two screens. ``depth`` sets how many levels of
    modules are opened instead, and ``fold=False`` shows every node.

    >>> import torch
    >>> w = torch.ones(3, requires_grad=True)
    >>> loss = w.exp().sum()
    >>> graph(loss)
    <graph: 3 nodes, 12 B saved for backward>
    >>> loss.backward()
    >>> graph(loss)
    <graph: 3 nodes, 0 B saved for backward, 1 tensor freed>
    """
    if depth is not None:
        if type(depth) is not int:
            raise TypeError(f"depth is {depth!r}. Pass a whole number of module levels, or fold=False for every node.")
        if depth < 1:
            raise ValueError(
                f"depth is {depth}. Pass 1 for the model's children, or more; fold=False shows every node."
            )
        if not fold:
            raise ValueError(f"depth={depth} folds the graph, and fold=False forbids that. Pass one of them.")
    with collector_paused():
        return Graph(take_snapshot(outputs, model), depth, fold)


def print_graph(outputs: Any, model: Model = None, *, depth: int | None = None, fold: bool = True) -> None:
    """Print the graph behind ``outputs``, in forward order. The arguments are those of :func:`graph`.

    >>> import torch
    >>> w = torch.ones(3, requires_grad=True)
    >>> print_graph({"loss": w.exp().sum()}, {"w": w})
    3 nodes, 12 B saved for backward
       w (3,) leaf
    #1 ExpBackward0 (3,) <- w
           saved result (3,): activation, 12 B
    #2 SumBackward0 () <- #1
       loss () <- #2
    """
    print(graph(outputs, model, depth=depth, fold=fold))
