"""Finds the line that adds to a container. That is no torch call, so for a moment the user's lines are traced."""

import sys
from collections.abc import Callable, Sized
from types import FrameType
from typing import Any

from .sites import Origin, Site, Sites

_PATIENCE = 200_000  # Lines.


class Tripwire:
    def __init__(self, sites: Sites) -> None:
        self.sites = sites
        self.watched: list[tuple[Sized, int, Callable[[Site], None]]] = []
        self.previous: tuple[str, int] | None = None
        self.lines = 0

    def watch(self, container: Sized, report: Callable[[Site], None]) -> None:
        """Call ``report`` with the next line after which ``container`` is longer. A debugger's tracing comes first."""
        if sys.gettrace() in (None, self._trace):
            self.watched.append((container, len(container), report))
            self.lines = 0
            for frame in self.sites.user_frames():
                frame.f_trace, self.previous = self._trace, (frame.f_code.co_filename, frame.f_lineno)
            sys.settrace(self._trace)

    def _trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not self.watched or self.sites.origins[frame.f_code.co_filename] is not Origin.USER:
            return None
        self.watched = [entry for entry in self.watched if self._waits(entry)]
        # After a return, what runs next is the rest of the caller's line.
        running = frame.f_back if event == "return" else frame
        site = self.sites.here(frame=running) if event == "return" else None
        self.previous = (site.file, site.line) if site else (frame.f_code.co_filename, frame.f_lineno)
        self.lines += 1
        if not self.watched or self.lines > _PATIENCE:
            self.disarm()
        return self._trace if self.watched else None

    def _waits(self, entry: tuple[Sized, int, Callable[[Site], None]]) -> bool:
        if len(entry[0]) > entry[1] and self.previous:
            entry[2](self.sites.site((self.previous,)))
        # With only this entry's references left, the user has dropped the container, and so must we.
        held_here = sum(other[0] is entry[0] for other in self.watched)
        return len(entry[0]) == entry[1] and sys.getrefcount(entry[0]) > held_here + 1

    def disarm(self) -> None:
        for entry in self.watched:
            self._waits(entry)
        self.watched = []
        if sys.gettrace() == self._trace:
            sys.settrace(None)
        for frame in self.sites.user_frames():
            if frame.f_trace == self._trace:
                frame.f_trace = None
