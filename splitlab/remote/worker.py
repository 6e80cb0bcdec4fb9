"""A worker, as its user sees it."""

import contextlib
import math
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from ..core.devices import resolve_device
from ..core.errors import SplitlabError
from ..core.internals.storages import storage_of
from ..core.nest import map_tensors
from ..link.channel import check_address, versions
from ..link.errors import RemoteError, WorkerLost
from ..link.pickling import pack
from ..link.traffic import Traffic
from .calls import LOCK, Calls
from .layout import Layout, layout_of
from .memory import WorkerAllocations
from .tensor import Origin, RemoteTensor, handle_of, new_tensor, view_on
from .transfer import bring_home, fetch

if TYPE_CHECKING:
    from ..link.connection import Connection


def spawn(
    device: torch.device | str = "cpu", threads: int = 1, *, bandwidth: float | None = None, latency: float = 0.0
) -> "LocalWorker":
    """Start a worker process that computes on ``device`` with ``threads`` threads, and ends when this process does.

    ``bandwidth`` (bits a second, each way) and ``latency`` (seconds, one way) hold messages back as a slow link would.

    >>> import os
    >>> with spawn() as worker:
    ...     worker.run(lambda x: x * 2, torch.ones(2)), worker.pid == os.getpid()
    (tensor([2., 2.]), False)
    """
    from ..link.process import start_process

    if not isinstance(threads, int) or threads < 1:
        raise ValueError(f"threads={threads!r}: a worker needs a whole number of threads, 1 or more.")
    _check_link(bandwidth, latency)
    settings = {"device": str(resolve_device(device)), "threads": threads}
    worker = LocalWorker(*start_process(Path(__file__).with_name("child.py"), settings))
    worker.clock_offset = 0.0
    worker.emulate(bandwidth, latency)
    return worker


def connect(address: str, *, key: str) -> "Worker":
    """Connect to a worker that ``splitlab worker`` started, with the ``host:port`` and the key that it printed.

    >>> with connect("gpu-box:7733", key="the key that it printed") as worker:  # doctest: +SKIP
    ...     print(worker.device)
    cuda:0
    """
    from ..link.connection import Connection
    from ..link.network import Dealer

    check_address(address)
    return Worker(Connection(Dealer(address, key), f"the worker at {address}"))


class Worker:
    """Another process that holds tensors and computes with them. ``sl.spawn`` and ``sl.connect`` make one.

    It is a context manager. It also closes when nothing refers to it, or to a tensor on it, any more.

    >>> with spawn() as worker:
    ...     worker.device, worker.run(torch.add, torch.ones(2), 1), worker.traffic.sent > 0
    (device(type='cpu'), tensor([2., 2.]), True)
    """

    def __init__(self, connection: "Connection", stop: Callable[[], None] = lambda: None) -> None:
        self.connection = connection
        self.calls = Calls(connection)
        self._close = weakref.finalize(self.calls, _close, connection, stop)
        try:
            hello = self._say_hello()
            self._versions = hello["versions"]
            self._check_versions("splitlab", "torch")
            self.pid: int = hello["pid"]
            self.device = self.calls.device = torch.device(hello["device"])
            connection.channel.limit = hello["limit"]
            round_trip, self.clock_offset = min(self._sound_clock() for _ in range(3))
            self.calls.latency = round_trip / 2
        except BaseException:
            self._close()
            raise

    @property
    def traffic(self) -> Traffic:
        """The bytes so far."""
        return Traffic(**self.connection.bytes)

    @property
    def closed(self) -> bool:
        return not self._close.alive

    def run(self, function: Callable[..., Any], *args: Any, keep: bool = False) -> Any:
        """``function(*args)``, run on the worker. The result must be data: it is not unpickled.

        With ``keep=True`` the result's tensors stay there. They can be computed with, and passed to ``run`` again.

        >>> with spawn() as owner:
        ...     rows = owner.run(lambda: torch.arange(1000.0), keep=True)
        ...     (2 * rows).mean().item()
        999.0
        """
        self._check_versions("Python")
        calls, (code, tensors) = self.calls, pack((function, args))
        first = next(calls.ids)
        with LOCK:
            reply = calls.request("call", code, list(map(self._as_argument, tensors)), first if keep else None)
        try:
            result, changed, kept = calls.wait(reply)
        except KeyboardInterrupt:
            self.connection.cancel()
            calls.add(("free_results", first))
            raise
        for tensor in (tensors[index] for index in changed):
            if (handle := handle_of(tensor)) and handle.calls is calls:
                torch.autograd.graph.increment_version(tensor)
        if kept is None:
            return result
        views = [self._view_of_kept(*description) for description in kept]
        return map_tensors(lambda number: views[int(number)], result)

    def _view_of_kept(self, id: int, size: int, layout: Layout, offset: int, requires_grad: bool) -> Tensor:
        storage = self.calls.handles[id]() if id in self.calls.handles else None
        if storage is None:
            whole = torch.uint8, (size,), (1,), False, False
            storage = storage_of(new_tensor(self.calls, id, whole, origin=Origin.KEPT))
        return view_on(storage, layout, offset).requires_grad_(requires_grad)

    def allocations(self) -> WorkerAllocations:
        """For ``sl.track_memory(worker)``."""
        return WorkerAllocations(self)

    def close(self) -> None:
        """End a spawned worker, or leave a connected one.

        A Split, Relay or placed module on it is closed first, and other tensors that are still in use come home.
        Those that ``keep=True`` left there, and what was computed from them, don't.
        """
        with contextlib.ExitStack() as stack:
            stack.callback(self._close)
            stack.callback(self._empty)
            for tenant in list(self.calls.tenants):
                stack.callback(tenant.close)

    def _empty(self) -> None:
        if self.connection.lost:
            return
        storages: list[Any] = [handle() for handle in list(self.calls.handles.values()) if handle.origin != Origin.KEPT]
        storages = [storage for storage in storages if storage is not None and storage.handle]
        if storages:
            with contextlib.suppress(WorkerLost):  # Nothing that is left is a model's, and each says so when it's used.
                try:
                    self.calls.confirm()
                finally:
                    computed = set(self.calls.ask("stored_ids"))
                    bring_home(storage for storage in storages if storage.handle.id in computed)

    def _as_argument(self, tensor: Tensor) -> Any:
        handle = handle_of(tensor)
        if handle and handle.calls is self.calls:
            handle.writes += 1  # The function may change it through `.data`.
            return layout_of(tensor), handle.id, tensor.storage_offset(), tensor.requires_grad
        return fetch(tensor).requires_grad_(tensor.requires_grad) if isinstance(tensor, RemoteTensor) else tensor

    def _say_hello(self) -> dict[str, Any]:
        try:
            return self.calls.ask("hello")
        except RemoteError as error:
            raise SplitlabError(
                f"{self.connection.name} runs another version of splitlab. Install {versions()['splitlab']} there."
            ) from error

    def _check_versions(self, *names: str) -> None:
        for name in names:
            if (theirs := self._versions.get(name)) != (ours := versions()[name]):
                raise SplitlabError(
                    f"{self.connection.name} runs {name} {theirs} and this process {name} {ours}, so what it would be "
                    f"sent can't be relied on there. Install {name} {ours} on the worker's machine."
                )

    def _sound_clock(self) -> tuple[float, float]:
        """A round trip's time, and how far the worker's clock is ahead of this one."""
        before, theirs, after = time.perf_counter(), self.calls.ask("clock"), time.perf_counter()
        return after - before, theirs - (before + after) / 2

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a Worker belongs to one process, and can't be copied or pickled")

    def __repr__(self) -> str:
        return f"<worker on {self.device}{', closed' if self.closed else ''}>"


class LocalWorker(Worker):
    def emulate(self, bandwidth: float | None = None, latency: float = 0.0) -> None:
        """From now on, hold messages back as a link of ``bandwidth`` bits a second and ``latency`` seconds would."""
        _check_link(bandwidth, latency)
        self.calls.add(("emulate", bandwidth, latency))
        self.calls.flush()
        self.connection.channel.bandwidth, self.connection.channel.latency = bandwidth, latency
        self.calls.latency = latency


def _check_link(bandwidth: float | None, latency: float) -> None:
    if bandwidth is not None and not (isinstance(bandwidth, int | float) and bandwidth >= 1000):
        raise ValueError(f"bandwidth={bandwidth!r} must be bits a second, 1000 or more. 100 Mbit/s is 100e6.")
    if not (isinstance(latency, int | float) and math.isfinite(latency) and 0 <= latency <= 10):
        raise ValueError(f"latency={latency!r} must be seconds, from 0 to 10. 20 ms is 0.02.")


def _close(connection: "Connection", stop: Callable[[], None]) -> None:
    connection.close()
    stop()
