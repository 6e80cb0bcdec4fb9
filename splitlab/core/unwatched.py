"""Marks what a helper runs for its own ends, such as a back end on a few rows, or a hook on one task's gradient."""

import contextlib
import contextvars
from collections.abc import Iterator

is_unwatched = contextvars.ContextVar("is_unwatched", default=False)


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """``watch`` ignores the modules that are called in this block, and the gradients that arrive in it."""
    token = is_unwatched.set(True)
    try:
        yield
    finally:
        is_unwatched.reset(token)
