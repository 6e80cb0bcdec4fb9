"""Finds the line that adds to a container. That is no torch call, so for a moment the user's lines are traced."""

import sys
from collections.abc import Sized
from types import FrameType
from typing import Any

from ..events import Growth
from .sites import Sites

_PATIENCE = 200_000  # Lines.


class LineTracer:
    """After each line, looks at whether a watched container has grown. It stops tracing once all of them have."""

    def __init__(self, sites: Sites) -> None:
        self.sites = sites
        self.watched: list[tuple[Sized, int, Growth]] = []
        self.previous = sites.start
        self.lines = 0

    def watch(self, container: Sized, growth: Growth) -> None:
        """Give ``growth`` the next line after which ``container`` is longer. A debugger's tracing comes first."""
        if sys.gettrace() in (None, self._trace):
            self.watched.append((container, len(container), growth))
            self.lines, self.previous = 0, self.sites.here()
            for frame in self.sites.user_frames():
                frame.f_trace = self._trace
            sys.settrace(self._trace)

    def _trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not self.watched or not self.sites.is_users(frame.f_code):
            return None
        self.watched = [entry for entry in self.watched if self._waits(entry)]
        # After a return, what runs next is the rest of the caller's line.
        returns = event == "return"
        self.previous = self.sites.here(frame=frame.f_back) if returns else self.sites.at(frame.f_code, frame.f_lineno)
        self.lines += 1
        if not self.watched or self.lines > _PATIENCE:
            self.stop()
        return self._trace if self.watched else None

    def _waits(self, entry: tuple[Sized, int, Growth]) -> bool:
        if len(entry[0]) > entry[1]:
            entry[2].line = self.previous
        # With only this entry's references left, the user has dropped the container, and so must we.
        held_here = sum(other[0] is entry[0] for other in self.watched)
        return len(entry[0]) == entry[1] and sys.getrefcount(entry[0]) > held_here + 1

    def stop(self) -> None:
        for entry in self.watched:
            self._waits(entry)
        self.watched = []
        if sys.gettrace() == self._trace:
            sys.settrace(None)
        for frame in self.sites.user_frames():
            if frame.f_trace == self._trace:
                frame.f_trace = None
