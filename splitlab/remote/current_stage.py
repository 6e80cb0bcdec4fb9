"""Which stage of a model is running. That decides what a worker may be sent."""

import bisect
import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from ..core.internals.engine import running_node
from ..core.internals.nodes import next_sequence_nr, sequence_nr
from .calls import Calls

Place = torch.device | Calls


class _Stages(threading.local):
    """Which place's stage is running, and which was when each of the latest autograd nodes was made.

    A worker may be sent whatever its own stage uses, in forward or in backward, and nothing that another stage does.
    """

    def __init__(self) -> None:
        self.current: Place | None = None
        self._changes: list[tuple[int, Place | None]] = []

    def begin(self, place: Place | None) -> None:
        if len(self._changes) > 20_000:
            del self._changes[:10_000]
        self.current = place
        self._changes.append((next_sequence_nr(), place and _weakly(place)))

    def place_of_this_call(self) -> Place | None:
        """None outside every stage."""
        if self.current is not None or (node := running_node()) is None:
            return self.current
        index = bisect.bisect_right(self._changes, sequence_nr(node), key=lambda change: change[0])
        place: Any = self._changes[index - 1][1] if index else None
        return place() if isinstance(place, weakref.ref) else place


def _weakly(place: Place) -> Any:
    return weakref.ref(place) if isinstance(place, Calls) else place


stages = _Stages()


@contextlib.contextmanager
def in_stage(place: Place) -> Iterator[None]:
    outer = stages.current
    try:
        stages.begin(place)
        yield
    finally:
        stages.begin(outer)
