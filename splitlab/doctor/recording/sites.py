"""Which line of the user's code is running."""

import dis
import inspect
import itertools
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from ...core.cells import file_of
from ...core.internals.calls import decorated_by
from ...core.lines import Author, Authors
from ...core.stack import frames, locals_of
from ..records import Site
from .identity import IdTable

_DEPTH = 4  # Lines kept from each end of a call stack, so that recursion makes a bounded number of sites.
_OWN = dict.fromkeys(map(str, Path(__file__).parents[1].rglob("*.py")), Author.TORCH)  # These only pass calls on.
_SEQUENTIAL = torch.nn.Sequential.forward.__code__


class SourceSpan(NamedTuple):
    """Where an expression is in its file."""

    file: str
    line: int | None
    end_line: int | None
    column: int | None
    end_column: int | None


@dataclass(eq=False, slots=True)
class Expression:
    """One of the expressions on a site's line, then those of its callers. There is one object for each."""

    site: Site
    spans: tuple[SourceSpan, ...] = ()
    discards: bool = False  # Whether it is a whole statement, so that nothing takes its value.


class Sites:
    """Turns the call stack into a :class:`Site`. ``top`` is the frame that opened the block."""

    def __init__(self, top: FrameType) -> None:
        self.top: FrameType | None = top
        self.authors = Authors(_OWN)
        if self.authors[top.f_code.co_filename] is Author.LIBRARY:  # An installed project diagnosing itself.
            self.authors[top.f_code.co_filename] = Author.USER
        self.start = Site(file_of(top.f_code) or top.f_code.co_filename, top.f_lineno)
        self.layers: IdTable[Site] = IdTable()
        self.calls: dict[tuple[Any, ...], Expression] = {}
        self._known: dict[tuple[Any, ...], Site] = {}

    def here(self, layered: bool = False, frame: FrameType | None = None) -> Site:
        return self.call(layered, frame).site

    def call(self, layered: bool = False, frame: FrameType | None = None) -> Expression:
        """The running expression. If ``layered``, each layer of an ``nn.Sequential`` gets a site of its own."""
        frame, authors, top, user = frame or sys._getframe(1), self.authors, self.top, Author.USER
        first, steps, author, layer = frame, [], user, None
        while frame is not None:
            code = frame.f_code
            whose = authors[code.co_filename]
            if whose is user:
                steps.append((code.co_filename, frame.f_lineno, frame.f_lasti))
            elif not steps:
                if whose > author:  # Another mode only passes the call on.
                    author = user if code.co_name == "__torch_function__" else whose
                elif layered and code is _SEQUENTIAL:
                    layer, layered = self.layers.get(locals_of(frame).get("module")), False
            frame = None if frame is top else frame.f_back
        del steps[_DEPTH:-_DEPTH]
        key = author, layer, *steps
        return self.calls.get(key) or self.calls.setdefault(key, self._new_call(first, author, layer))

    def _new_call(self, first: FrameType, author: Author, layer: Site | None) -> Expression:
        stack = list(frames(first))
        stack = stack[: stack.index(self.top) + 1] if self.top in stack else stack
        running = [(frame, file) for frame in stack if self.is_users(frame.f_code) and (file := file_of(frame.f_code))]
        if not running:
            return Expression(self.start)
        spans = tuple(SourceSpan(file, *_position(frame)) for frame, file in running)
        lines = [(file, frame.f_lineno) for frame, file in running]
        del lines[_DEPTH:-_DEPTH]
        return Expression(self.site(tuple(lines), author, layer), spans, _discards(running[0][0]))

    def is_users(self, code: CodeType | None) -> bool:
        return code is not None and self.authors[code.co_filename] is Author.USER

    def at(self, code: CodeType, line: int) -> Site:
        """A line that isn't running now."""
        return self.site(((file_of(code) or code.co_filename, line),))

    def last_line(self, functions: Iterable[Any], opname: str, name: str | None = None) -> Site | None:
        """The last line with such an instruction, in the first of the user's ``functions`` that has one."""
        for function in functions:
            code: Any = getattr(inspect.unwrap(function), "__code__", None)
            steps = dis.get_instructions(code) if self.is_users(code) else ()
            found = [step.positions for step in steps if step.opname.startswith(opname) and name in (None, step.argval)]
            if lines := [position.lineno for position in found if position and position.lineno]:
                return self.at(code, max(lines))
        return None

    def site(self, lines: tuple[tuple[str, int], ...], author: Author = Author.USER, layer: Site | None = None) -> Site:
        site = self._known.get((lines, author, layer))
        if site is None:
            caller = self.site(lines[1:]) if len(lines) > 1 else None
            site = self._known[lines, author, layer] = Site(*lines[0], caller, author, layer)
        return site

    def of_grad_switch(self) -> Site:
        """The ``with torch.no_grad()`` that is being entered, or the same used as a decorator."""
        for frame in self._torch_frames():
            code: Any = getattr(inspect.unwrap(decorated_by(frame)), "__code__", None)
            if self.is_users(code):
                return self.at(code, code.co_firstlineno)
        return self.here()

    def could_rsample(self) -> bool:
        """Whether this is the ``sample`` of a distribution that could have kept its graph."""
        samplers = [locals_of(frame).get("self") for frame in self._torch_frames() if frame.f_code.co_name == "sample"]
        return bool(samplers) and getattr(samplers[-1], "has_rsample", False)

    def _torch_frames(self) -> Iterator[FrameType]:
        return itertools.takewhile(lambda frame: self.authors[frame.f_code.co_filename] is Author.TORCH, frames())

    def library_frames(self, first: FrameType | None = None) -> list[FrameType]:
        """The frames of a trainer or the like that runs inside the block, outermost first."""
        inside = itertools.takewhile(lambda frame: frame is not self.top, frames(first))
        return [frame for frame in inside if self.authors[frame.f_code.co_filename] is Author.LIBRARY][::-1]

    def user_frames(self, first: FrameType | None = None) -> list[FrameType]:
        """The user's running frames, outermost first."""
        return [frame for frame in frames(first) if self.is_users(frame.f_code)][::-1]


def _position(frame: FrameType) -> tuple[int | None, int | None, int | None, int | None]:
    return next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))


def _discards(frame: FrameType) -> bool:
    """Whether the next instruction pops the result. Python 3.11 may make a call one instruction early."""
    following = (dis.opname[opcode] for opcode in frame.f_code.co_code[frame.f_lasti :: 2])
    skipped = ("CACHE", "CALL") if next(following) == "PRECALL" else ("CACHE",)
    return next((name for name in following if name not in skipped), "") == "POP_TOP"
