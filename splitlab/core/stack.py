"""Looking at the running call stack without keeping its variables alive."""

import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any


def frames(first: FrameType | None = None) -> Iterator[FrameType]:
    """``first``, or the frame that iterates, and then its callers."""
    frame: FrameType | None = first or sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def locals_of(frame: FrameType) -> dict[str, Any]:
    """A copy of a frame's variables."""
    snapshot = frame.f_locals
    variables = dict(snapshot)
    # Before Python 3.13 a function's frame keeps this snapshot, and so its tensors, until it returns. The frame, this
    # function and getrefcount make three references: with more, it is the user's own locals().
    if type(snapshot) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED and sys.getrefcount(snapshot) <= 3:
        snapshot.clear()
    return variables
