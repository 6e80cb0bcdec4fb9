"""A worker, as its client sees it."""

import contextlib
import itertools
import re
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, Self

import torch

from ..core.errors import SplitlabError
from .channel import CANCELLABLE, versions
from .traffic import Traffic

if TYPE_CHECKING:
    from .connection import Connection, Reply


def connect(address: str, *, key: str) -> "Worker":
    """Connect to a worker that ``splitlab worker`` started, with the ``host:port`` and the key that it printed."""
    from .connection import Connection
    from .network import Line

    check_address(address)
    return Worker(Connection(Line(address, key), f"the worker at {address}"))


def check_address(address: str) -> None:
    match = re.fullmatch(r"(\w[\w.-]*|\[[0-9a-fA-F:.]+\]):(\d{1,5})", address) if isinstance(address, str) else None
    if not match or int(match[2]) > 65535:
        raise ValueError(f"{address!r} is not an address. Write host:port, such as 'localhost:7733'.")


class Tenant(Protocol):
    def close(self) -> None: ...


class Worker:
    """Another process that runs parts of a model. ``sl.spawn`` and ``sl.connect`` make one.

    It is a context manager, and also closes when nothing refers to it any more.
    """

    def __init__(self, connection: "Connection", stop: Callable[[], None] = lambda: None) -> None:
        self.connection = connection
        self.tenants: weakref.WeakSet[Tenant] = weakref.WeakSet()
        """What holds trained state on this worker. Each is closed first, so that it can fetch that state."""
        self._numbers = itertools.count(1)
        self._close = weakref.finalize(self, _close, connection, stop)
        try:
            hello = self._ask("hello")
            for name, ours in versions().items():
                if (theirs := hello["versions"].get(name)) != ours:
                    raise SplitlabError(
                        f"{connection.name} runs {name} {theirs} and this process {name} {ours}, so the code that it "
                        f"would be sent can't be relied on there. Install {name} {ours} on the worker's machine."
                    )
            self.pid: int = hello["pid"]
            self.device = torch.device(hello["device"])
            connection.channel.limit = hello["limit"]
            self.clock_offset = min(self._sound_clock() for _ in range(3))[1]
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

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """``function(*args)``, run on the worker. The result must be data: it is not unpickled."""
        try:
            return Remote(self, 0).post("run", function, *args, cancellable=True).result()
        except KeyboardInterrupt:
            self.connection.cancel()
            raise

    def create(self, factory: Callable[..., Any], *args: Any) -> "Remote":
        """Keep ``factory(*args)`` on the worker for as long as the result lives here."""
        remote = Remote(self, next(self._numbers))
        weakref.finalize(remote, self.connection.mention, [0, "free", [remote.number]]).atexit = False
        self._ask("create", remote.number, factory, *args)
        return remote

    def close(self) -> None:
        """End a spawned worker, or leave a connected one. A Split, Relay or placed module on it is closed first."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._close)
            for tenant in list(self.tenants):
                stack.callback(tenant.close)

    def _ask(self, method: str, *args: Any) -> Any:
        return Remote(self, 0).post(method, *args).result()

    def _sound_clock(self) -> tuple[float, float]:
        """A round trip's time, and how far the worker's clock is ahead of this one."""
        before, theirs, after = time.perf_counter(), self._ask("clock"), time.perf_counter()
        return after - before, theirs - (before + after) / 2

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a Worker belongs to one process, and can't be copied or pickled")

    def __repr__(self) -> str:
        return f"<worker on {self.device}{', closed' if self.closed else ''}>"


class Remote:
    """An object on a worker."""

    def __init__(self, worker: Worker, number: int) -> None:
        self.worker, self.number = worker, number

    def post(self, method: str, *args: Any, cancellable: bool = False, account: str | None = None) -> "Reply":
        """Call a method there, without waiting. A worker runs requests in the order that they were posted."""
        return self.worker.connection.post([self.number, method, list(args)], CANCELLABLE * cancellable, account)

    def mention(self, method: str, *args: Any) -> None:
        """Call a method there, from a finalizer if need be, and never hear back."""
        self.worker.connection.mention([self.number, method, list(args)])


def _close(connection: "Connection", stop: Callable[[], None]) -> None:
    connection.close()
    stop()
