"""Start a worker on this machine."""

import contextlib
import json
import math
import mmap
import os
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from pathlib import Path

import psutil
import torch

from ..core.devices import resolve_device
from .channel import SHARED
from .client import Remote, Worker
from .errors import SILENCE

# glibc would hand each step's tensors back to the system, and fault them in again at the next step.
_KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(1 << 28), "MALLOC_MMAP_THRESHOLD_": str(1 << 25)}


def spawn(
    device: torch.device | str = "cpu", threads: int = 1, *, bandwidth: float | None = None, latency: float = 0.0
) -> "LocalWorker":
    """Start a worker process that computes on ``device`` with ``threads`` threads, and ends when this process does.

    ``bandwidth`` (bits a second, each way) and ``latency`` (seconds, one way) hold messages back as a slow link would.

    >>> with spawn() as worker:
    ...     worker.run(lambda x: x * 2, torch.ones(2)), worker.pid == os.getpid()
    (tensor([2., 2.]), False)
    """
    from .connection import Connection
    from .pipe import Pipe

    if not isinstance(threads, int) or threads < 1:
        raise ValueError(f"threads={threads!r}: a worker needs a whole number of threads, 1 or more.")
    _check_link(bandwidth, latency)
    path = [*map(str, sys.path), str(Path(__file__).parents[2])]
    settings = {"device": str(resolve_device(device)), "threads": threads, "owner": os.getpid(), "path": path}
    with contextlib.ExitStack() as theirs:
        ours, end = socket.socketpair()
        theirs.enter_context(end)
        shared, memory = None, []
        if hasattr(os, "memfd_create"):
            # This memory has no name, so only a process that is handed the descriptor can map it.
            memory = [os.memfd_create("splitlab")]
            theirs.callback(os.close, memory[0])
            os.ftruncate(memory[0], 2 * SHARED)
            shared = mmap.mmap(memory[0], 0)
        # Not multiprocessing: its spawn imports the user's script again, and a fork after a threaded backward hangs.
        # A session of its own keeps Ctrl-C away from the worker.
        process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("child.py"))],
            stdin=subprocess.PIPE,
            stdout=2,
            pass_fds=[] if sys.platform == "win32" else [end.fileno(), *memory],
            start_new_session=True,
            env=_KEEP_MEMORY | dict(os.environ),
            bufsize=0,
        )
        settings |= {"socket": end.fileno(), "shared": memory}
        if sys.platform == "win32":
            settings["socket"] = end.share(process.pid).hex()
    connection = Connection(Pipe(ours, _pulse(process)), f"the worker (pid {process.pid})", shared)
    connection.why_lost = lambda: _ending(process)
    assert process.stdin
    with contextlib.suppress(BrokenPipeError):  # The first request says how it ended.
        process.stdin.write(json.dumps(settings).encode() + b"\n")
    worker = LocalWorker(connection, lambda: _stop(process, settings["owner"]))
    worker.clock_offset = 0.0
    worker.emulate(bandwidth, latency)
    return worker


class LocalWorker(Worker):
    def emulate(self, bandwidth: float | None = None, latency: float = 0.0) -> None:
        """From now on, hold messages back as a link of ``bandwidth`` bits a second and ``latency`` seconds would."""
        _check_link(bandwidth, latency)
        Remote(self, 0).mention("emulate", bandwidth, latency)
        self.connection.channel.bandwidth, self.connection.channel.latency = bandwidth, latency


def _check_link(bandwidth: float | None, latency: float) -> None:
    if bandwidth is not None and not (isinstance(bandwidth, int | float) and bandwidth >= 1000):
        raise ValueError(f"bandwidth={bandwidth!r} must be bits a second, 1000 or more. 100 Mbit/s is 100e6.")
    if not (isinstance(latency, int | float) and math.isfinite(latency) and 0 <= latency <= 10):
        raise ValueError(f"latency={latency!r} must be seconds, from 0 to 10. 20 ms is 0.02.")


def _pulse(process: subprocess.Popen[bytes]) -> Callable[[], bool]:
    """Asked once a second: whether the process lives, and hasn't been stopped for all of the last few."""
    recent = deque([False], maxlen=SILENCE)

    def is_alive() -> bool:
        if process.poll() is not None:
            return False
        recent.append(psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
        return not all(recent)

    return is_alive


def _ending(process: subprocess.Popen[bytes]) -> str:
    try:
        code = process.wait(0.2)
    except subprocess.TimeoutExpired:
        return "it has stopped answering"
    if code == -9:
        return "it was killed, perhaps for lack of memory"
    return f"it ended on signal {-code}" if code < 0 else f"it ended with status {code}"


def _stop(process: subprocess.Popen[bytes], owner: object) -> None:
    if os.getpid() == owner:  # A forked child, such as a DataLoader's, has a copy of every finalizer.
        process.kill()
        with contextlib.suppress(BrokenPipeError), process:
            pass
