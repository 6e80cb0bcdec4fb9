"""``track_memory(worker)``: the worker's allocator keeps the record, and this process says what each call was for."""

import contextlib
import itertools
from typing import TYPE_CHECKING, Any, Self

from ..core.internals.allocations import Allocation, Event, Operation, Stamp, recorded_allocations, stamp

if TYPE_CHECKING:
    from .worker import Worker

_CALL = "splitlab.remote call "


class WorkerAllocations:
    """Inside its block, both processes put a numbered stamp into their own records before each call."""

    def __init__(self, worker: "Worker") -> None:
        self.worker, self._numbers = worker, itertools.count()
        self._blocks: dict[str, list[tuple[int, int]]] = {}

    def __enter__(self) -> Self:
        self.worker.calls.ask("start_recording")
        self.worker.calls.before_each = self._stamp
        return self

    def __exit__(self, *_: object) -> None:
        calls = self.worker.calls
        calls.before_each = None
        if not calls.connection.lost:
            calls.add(self._stamp())  # What the block has freed at its end.
            calls.add(("stop_recording",))
            self._blocks = calls.ask("recorded_blocks")

    def _stamp(self) -> Any:
        stamp(name := f"{_CALL}{next(self._numbers)}")
        return "stamp", name

    def among(self, events: list[Event]) -> list[Event]:
        """This process's ``events``, with the worker's allocations at the moments when their calls were made."""
        merged: list[Event] = []
        operation = None
        for event in events:
            operation = event if isinstance(event, Operation) else operation
            if isinstance(event, Stamp) and event.name.startswith(_CALL):
                worker: Any = self.worker
                merged += [
                    Allocation(event.time, worker, *block, operation) for block in self._blocks.get(event.name, ())
                ]
            else:
                merged.append(event)
        return merged


class AllocatorRecord:
    """On the worker: the address and the size of what was allocated or freed after each stamp."""

    stamp = staticmethod(stamp)

    def __init__(self, device: Any) -> None:
        self.device = device
        self._blocks: dict[str, list[tuple[int, int]]] = {}
        self._recording = contextlib.ExitStack()

    def start_recording(self) -> None:
        self._recording.enter_context(recorded_allocations(self._sort))

    def stop_recording(self) -> None:
        self._recording.close()

    def recorded_blocks(self) -> dict[str, list[tuple[int, int]]]:
        return self._blocks

    def _sort(self, events: list[Event]) -> None:
        self._blocks = {}
        latest = self._blocks[f"{_CALL}0"] = []
        for event in events:
            if isinstance(event, Stamp):
                latest = self._blocks.setdefault(event.name, [])
            elif isinstance(event, Allocation) and event.device == self.device:
                latest.append((event.address, event.size))
