"""Which line of the user's code is running."""

import enum
import inspect
import itertools
import os
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import torch

from ..core.stack import frames, locals_of
from .identity import IdTable

_DEPTH = 4  # Lines kept from each end of a call stack, so that recursion makes a bounded number of sites.
_SEQUENTIAL = torch.nn.Sequential.forward.__code__


class Origin(enum.IntEnum):
    """Whose code it is. Of several between the user's line and an operation, the highest answers for it."""

    TORCH = 0
    USER = 1
    LIBRARY = 2
    SPLITLAB = 3
    COMPILED = 4


@dataclass(eq=False, slots=True)
class Site:
    """A line of the user's code, reached through one chain of calls. There is one object for each."""

    file: str
    line: int
    caller: "Site | None" = None
    origin: Origin = Origin.USER
    layer: "Site | None" = None  # Where the running layer was built, if an nn.Sequential is calling it.
    reached: bool = False  # Whether a backward has passed through a node made here.

    def stack(self) -> list["Site"]:
        """This line and its callers, outermost first."""
        return [*(self.caller.stack() if self.caller else ()), self]

    def seen_from(self, other: "Site") -> "Site":
        """The line that leads here from the deepest function that also leads to ``other``."""
        for mine, theirs in zip(self.stack(), other.stack(), strict=False):
            if (mine.file, mine.line) != (theirs.file, theirs.line):
                return mine
        return self


class Span(NamedTuple):
    """Where an expression is in its file."""

    file: str
    line: int | None
    end_line: int | None
    column: int | None
    end_column: int | None


@dataclass(eq=False, slots=True)
class Call:
    """One of the expressions on a site's line, then those of its callers. There is one object for each."""

    site: Site
    spans: tuple[Span, ...]


def _folder(path: str) -> str:
    return os.path.join(path, "")


_TORCH = _folder(os.path.dirname(torch.__file__))
_STANDARD = _folder(sysconfig.get_path("stdlib")), "<frozen"
_DOCTOR = _folder(os.path.dirname(__file__))
_PACKAGE = _folder(os.path.dirname(os.path.dirname(__file__)))


class _Origins(dict[str, Origin]):
    def __missing__(self, file: str) -> Origin:
        if file.startswith(_TORCH):
            compiler = file.startswith(("_dynamo", "_inductor"), len(_TORCH)) and not file.endswith("eval_frame.py")
            origin = Origin.COMPILED if compiler else Origin.TORCH
        elif file.startswith("<eval_with_key>") or "torchinductor" in file or "codegen(" in file:
            origin = Origin.COMPILED
        elif file.startswith(_DOCTOR):
            origin = Origin.TORCH
        elif file.startswith(_PACKAGE):
            origin = Origin.LIBRARY if file.startswith("course", len(_PACKAGE)) else Origin.SPLITLAB
        elif "site-packages" in file or "dist-packages" in file:
            origin = Origin.LIBRARY
        else:
            origin = Origin.TORCH if file.startswith(_STANDARD) else Origin.USER
        self[file] = origin
        return origin


class Sites:
    """Turns the call stack into a :class:`Site`. ``top`` is the frame that opened the block."""

    def __init__(self, top: FrameType) -> None:
        self.top: FrameType | None = top
        self.origins = _Origins()
        if self.origins[top.f_code.co_filename] is Origin.LIBRARY:  # An installed project diagnosing itself.
            self.origins[top.f_code.co_filename] = Origin.USER
        self.start = Site(top.f_code.co_filename, top.f_lineno)
        self.layers: IdTable[Site] = IdTable()
        self.calls: dict[tuple[Any, ...], Call] = {}
        self._known: dict[tuple[Any, ...], Site] = {}

    def here(self, layered: bool = False, frame: FrameType | None = None) -> Site:
        return self.call(layered, frame).site

    def call(self, layered: bool = False, frame: FrameType | None = None) -> Call:
        """The running expression. If ``layered``, each layer of an ``nn.Sequential`` gets a site of its own."""
        frame, origins, top, user = frame or sys._getframe(1), self.origins, self.top, Origin.USER
        first, steps, origin, layer = frame, [], user, None
        while frame is not None:
            code = frame.f_code
            whose = origins[code.co_filename]
            if whose is user:
                steps.append((code.co_filename, frame.f_lineno, frame.f_lasti))
            elif not steps:
                if whose > origin:
                    origin = whose
                elif layered and code is _SEQUENTIAL:
                    layer, layered = self.layers.get(locals_of(frame).get("module")), False
            frame = None if frame is top else frame.f_back
        del steps[_DEPTH:-_DEPTH]
        key = origin, layer, *steps
        call = self.calls.get(key)
        if call is None:
            site = self.site(tuple(step[:2] for step in steps), origin, layer) if steps else self.start
            inside = [*itertools.takewhile(lambda outer: outer is not top, frames(first)), top]
            spans = [_span_of(outer) for outer in inside if outer and origins[outer.f_code.co_filename] is user]
            call = self.calls[key] = Call(site, tuple(spans))
        return call

    def site(self, lines: tuple[tuple[str, int], ...], origin: Origin = Origin.USER, layer: Site | None = None) -> Site:
        site = self._known.get((lines, origin, layer))
        if site is None:
            caller = self.site(lines[1:]) if len(lines) > 1 else None
            site = self._known[lines, origin, layer] = Site(*lines[0], caller, origin, layer)
        return site

    def of_function_call(self) -> Site:
        """Inside a custom ``Function``'s forward: the line that applied it."""
        static = (f for f in frames() if f.f_code.co_name == "forward" and f.f_code.co_varnames[:1] != ("self",))
        return self.here(frame=next((frame.f_back for frame in static), None))

    def of_grad_switch(self) -> Site:
        """The ``with torch.no_grad()`` that is being entered, or the same used as a decorator."""
        for frame in self._torch_frames():
            if frame.f_code.co_name == "decorate_context":
                code = getattr(inspect.unwrap(locals_of(frame).get("func", len)), "__code__", None)
                if code is not None and self.origins[code.co_filename] is Origin.USER:
                    return self.site(((code.co_filename, code.co_firstlineno),))
        return self.here()

    def could_rsample(self) -> bool:
        """Whether this is the ``sample`` of a distribution that could have kept its graph."""
        samplers = [locals_of(frame).get("self") for frame in self._torch_frames() if frame.f_code.co_name == "sample"]
        return bool(samplers) and getattr(samplers[-1], "has_rsample", False)

    def _torch_frames(self) -> Iterator[FrameType]:
        return itertools.takewhile(lambda frame: self.origins[frame.f_code.co_filename] is Origin.TORCH, frames())

    def library_frames(self) -> list[FrameType]:
        """The frames of a trainer or the like that runs inside the block, outermost first."""
        inside = itertools.takewhile(lambda frame: frame is not self.top, frames())
        return [frame for frame in inside if self.origins[frame.f_code.co_filename] is Origin.LIBRARY][::-1]

    def user_frames(self) -> list[FrameType]:
        """The user's running frames, outermost first."""
        return [frame for frame in frames() if self.origins[frame.f_code.co_filename] is Origin.USER][::-1]


def _span_of(frame: FrameType) -> Span:
    positions = itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None)
    return Span(frame.f_code.co_filename, *next(positions))
