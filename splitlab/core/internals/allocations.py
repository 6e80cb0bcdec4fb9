"""The allocator's own record of what it hands out, read through the profiler."""

import contextlib
import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch._C._profiler import ProfilerActivity, ProfilerConfig, ProfilerState, _ExperimentalConfig

from ..errors import SplitlabError

_BACKWARD = "autograd::engine::evaluate_function: "
_STAMP = "splitlab.stamp:"
_one_at_a_time = threading.Lock()


class Allocation(NamedTuple):
    time: int  # Nanoseconds.
    device: torch.device
    address: int
    size: int  # Negative when the block is given back.
    op: str  # The outermost operation that was running, if any.


class Span(NamedTuple):
    """A stamp, or the start of an operation that no other operation encloses."""

    time: int
    name: str
    phase: str | None  # "forward", "backward" or "optimizer"; None for a stamp.


@contextlib.contextmanager
def recorded_allocations(deliver: Callable[[list[Allocation], list[Span]], None]) -> Iterator[None]:
    """Record this thread, and autograd's threads that work for it. ``deliver`` runs on exit, after an error too."""
    if torch.autograd._profiler_enabled() or not _one_at_a_time.acquire(blocking=False):
        raise SplitlabError(
            "another track_memory or torch.profiler block is open, and PyTorch runs one at a time. Close it first. "
            "To measure a part of a tracked block, call memory.mark('name') before and after that part."
        )
    config = ProfilerConfig(ProfilerState.KINETO, False, True, False, False, False, _ExperimentalConfig())
    with contextlib.ExitStack() as stack:
        stack.callback(_one_at_a_time.release)
        stack.enter_context(_no_allocator_log())
        with _no_stderr():
            torch.autograd._prepare_profiler(config, {ProfilerActivity.CPU})
            torch.autograd._enable_profiler(config, {ProfilerActivity.CPU})
        try:
            yield
        finally:
            with _no_stderr():
                result = torch.autograd._disable_profiler()
            deliver(*_read(result.experimental_event_tree()))


def stamp(name: str) -> None:
    """Put a named moment into the record."""
    with torch.profiler.record_function(_STAMP + name):
        pass


def _read(roots: list[Any]) -> tuple[list[Allocation], list[Span]]:
    allocations, spans = [], []
    stack = [(event, "", "forward") for event in reversed(roots)]
    while stack:
        event, op, phase = stack.pop()
        name, time = event.name, event.start_time_ns
        if name == "[memory]":
            block = event.extra_fields
            allocations.append(Allocation(time, block.device, block.ptr, block.alloc_size, op))
            continue
        if name.startswith("Optimizer.step"):
            phase = "optimizer"
        elif not op and name.startswith(("aten::", _BACKWARD)):
            op = name.removeprefix(_BACKWARD)
            spans.append(Span(time, op, phase if op == name else "backward"))
        elif name.startswith(_STAMP):
            spans.append(Span(time, name.removeprefix(_STAMP), None))
        stack += [(child, op, phase) for child in reversed(event.children)]
    return allocations, spans


@contextlib.contextmanager
def _no_stderr() -> Iterator[None]:
    """The profiler announces each start and stop from C++, straight to the file descriptor."""
    kept = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
            yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)


@contextlib.contextmanager
def _no_allocator_log() -> Iterator[None]:
    """The CPU allocator logs a warning when an older tensor is freed, which is expected here."""
    level = ctypes.c_int()
    with contextlib.suppress(ValueError):  # Not every build exports the flag.
        level = ctypes.c_int.in_dll(ctypes.CDLL(torch._C.__file__), "FLAGS_caffe2_log_level")
    before, level.value = level.value, max(level.value, 2)
    try:
        yield
    finally:
        level.value = before
