"""The client's side of a link: requests go out, replies come back in order, and a lost worker ends every wait."""

import mmap
import os
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import zmq

from ..core.interrupts import Interrupts
from .channel import CANCEL, FAILED, QUIET, Channel, Message
from .errors import SILENCE, WorkerLost, rebuild
from .wire import Encoded

if TYPE_CHECKING:
    from .network import Line
    from .pipe import Pipe

_TICK = 0.05


class Reply:
    """The answer to one request, which may still be on its way."""

    def __init__(self, connection: "Connection") -> None:
        self.connection = connection
        self.outcome: tuple[bool, Any] | None = None

    def done(self) -> bool:
        """As of the connection's last ``collect``."""
        return self.outcome is not None

    def result(self) -> Any:
        while self.outcome is None:
            self.connection.wait()
        failed, value = self.outcome
        if failed:
            raise rebuild(value, self.connection.name)
        return value


class Connection:
    def __init__(self, line: "Line | Pipe", name: str, shared: mmap.mmap | None = None) -> None:
        self.line, self.name = line, name
        self.why_lost: Callable[[], str] = lambda: f"it ended, or it or the link has been silent for {SILENCE} s"
        self.lost: str | None = None
        self.channel = Channel(is_worker=False, shared=shared)
        self.bytes: Counter[str] = Counter()
        self.inbox: deque[Message] = deque()
        self.lock = threading.Lock()
        self._pid = os.getpid()
        self._last_id = 0
        self._replies: weakref.WeakValueDictionary[int, Reply] = weakref.WeakValueDictionary()
        self._accounts: dict[int, str] = {}
        self._later: deque[list[Any]] = deque()

    def post(self, request: list[Any], flags: int = 0, account: str | None = None) -> Reply:
        """Send ``[object, method, arguments]``. Its bytes, both ways, count under ``account`` if there is one."""
        self.check()
        reply, encoded = Reply(self), self.channel.encode(request)  # Reading a tensor may send a request of its own.
        with Interrupts(allowed=False), self.lock:
            self._flush()
            self._write(encoded, flags, account)
            self._replies[self._last_id] = reply
        return reply

    def mention(self, request: list[Any]) -> None:
        """Send a request that needs no answer. Safe in a finalizer, which can run in the middle of another send."""
        if self.lost is None and os.getpid() == self._pid:
            self._later.append(request)
            with Interrupts(allowed=False):
                if self.lock.acquire(blocking=False):
                    try:
                        self._flush()
                    finally:
                        self.lock.release()

    def cancel(self) -> None:
        """Have the worker drop the cancellable requests so far, the one that is running included."""
        if self.lost is None:
            with self.lock:
                self._send(CANCEL + self._last_id.to_bytes(8))

    def wait(self, *others: "Connection") -> None:
        """Sleep until this or one of ``others`` may have news, for a moment at most, and take it in."""
        connections = self, *others
        for connection in connections:
            connection.check()
        timeout = min([_TICK, *(c.inbox[0].due - time.perf_counter() for c in connections if c.inbox)])
        if timeout < 0.001:  # ZeroMQ waits whole milliseconds.
            time.sleep(max(timeout, 0))
        else:
            with self.lock:
                zmq.zmq_poll([entry for c in connections for entry in c.line.interests()], int(timeout * 1000))
        for connection in connections:
            connection.collect()

    @property
    def idle(self) -> bool:
        """Whether this process can use the socket at once."""
        return os.getpid() == self._pid and not self.lock.locked()

    def collect(self) -> None:
        """Take in whatever has arrived, without waiting."""
        self.check()
        with Interrupts(allowed=False), self.lock:
            try:
                self.inbox += filter(None, map(self.channel.feed, self.line.receive()))
                while self.inbox and self.inbox[0].due <= time.perf_counter():
                    self._deliver(self.inbox.popleft())
            except ConnectionError:
                self._lose()
            except Exception as error:
                self.lost = f"{self.name} sent a message that can't be read ({error!r}), so it is no longer used."
        self.check()

    def check(self) -> None:
        if self.lost is not None:
            raise WorkerLost(self.lost)
        if os.getpid() != self._pid:
            raise WorkerLost(f"{self.name} belongs to the process that opened it. Open another one in this process.")

    def close(self) -> None:
        self.lost = self.lost or f"{self.name} has been closed. Start another with sl.spawn() or sl.connect()."
        if os.getpid() == self._pid:
            self.line.close()
        self.channel = Channel(is_worker=False)  # Lets go of the shared memory.

    def _deliver(self, message: Message) -> None:
        value, printed = self.channel.read(message)
        self.bytes[self._accounts.pop(message.id, "received")] += message.size
        if printed:
            print(printed, end="")
        if reply := self._replies.pop(message.id, None):
            reply.outcome = bool(message.flags & FAILED), value

    def _flush(self) -> None:
        while self._later:
            self._write(self.channel.encode(self._later.popleft()), QUIET, None)

    def _write(self, request: Encoded, flags: int, account: str | None) -> None:
        size, pieces = self.channel.write(self._last_id + 1, flags, request)
        self._last_id += 1
        self.bytes[account or "sent"] += size
        if account:
            self._accounts[self._last_id] = account
        for piece in pieces:
            self._send(piece)

    def _send(self, piece: bytes) -> None:
        try:
            self.line.send(piece)
        except ConnectionError:
            self._lose()

    def _lose(self) -> None:
        self.lost = self.lost or f"{self.name} is gone: {self.why_lost()}."
