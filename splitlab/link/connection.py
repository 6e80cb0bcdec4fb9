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

from ..core.internals.storages import no_dispatch, no_torch_function
from ..core.interrupts import Interrupts
from .channel import CANCEL, FAILED, QUIET, Channel, Message
from .errors import SILENCE, WorkerLost, rebuild
from .wire import encode

if TYPE_CHECKING:
    from .network import Dealer
    from .pipe import Pipe

_TICK = 0.05


class Reply:
    """The answer to one request, which may still be on its way."""

    def __init__(self, connection: "Connection") -> None:
        self.connection = connection
        self.outcome: tuple[bool, Any] | None = None
        """Whether the request failed, and its value. None until the connection has collected them."""
        self.calls_before = 0
        """For the sender's own use."""

    def result(self) -> Any:
        while self.outcome is None:
            self.connection.wait()
        failed, value = self.outcome
        if failed:
            raise rebuild(value, self.connection.name)
        return value


class Connection:
    def __init__(self, line: "Dealer | Pipe", name: str, shared: mmap.mmap | None = None) -> None:
        self.line, self.name = line, name
        self.why_lost: Callable[[], str] = lambda: f"it ended, or it or the link has been silent for {SILENCE} s"
        self.lost: str | None = None
        self.channel = Channel(is_worker=False, shared=shared)
        self.bytes: Counter[str] = Counter()
        self.inbox: deque[Message] = deque()
        self.lock = threading.RLock()
        """Held only while bytes are written or read. Whoever has it must not wait for anything else."""
        self._pid = os.getpid()
        self._last_id = 0
        self._replies: weakref.WeakValueDictionary[int, Reply] = weakref.WeakValueDictionary()
        self._accounts: dict[int, str] = {}

    def post(self, request: Any, answered: bool = True, account: str | None = None) -> Reply:
        """Send a request without waiting. Its bytes, both ways, count under ``account`` if there is one."""
        self.check()
        reply, encoded = Reply(self), encode(request)
        with Interrupts(allowed=False), self.lock:
            size, pieces = self.channel.write(self._last_id + 1, 0 if answered else QUIET, encoded)
            self._last_id += 1
            self.bytes[account or "sent"] += size
            if answered:
                self._replies[self._last_id] = reply
                if account:
                    self._accounts[self._last_id] = account
            for piece in pieces:
                self._send(piece)
        return reply

    def cancel(self) -> None:
        """Have the worker drop what it may of the requests so far, the one that is running included."""
        if self.lost is None:
            with self.lock:
                self._send(CANCEL + self._last_id.to_bytes(8))

    def wait(self) -> None:
        """Sleep until there may be news, for a moment at most, and take it in."""
        self.check()
        timeout = min(_TICK, self.inbox[0].due - time.perf_counter()) if self.inbox else _TICK
        if timeout < 0.001:  # ZeroMQ waits whole milliseconds.
            time.sleep(max(timeout, 0))
        else:
            zmq.zmq_poll(self.line.interests(), int(timeout * 1000))
        self.collect()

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
        with no_dispatch(), no_torch_function():  # A mode might call a worker.
            value, printed = self.channel.read(message)
        self.bytes[self._accounts.pop(message.id, "received")] += message.size
        if printed:
            print(printed, end="")
        if reply := self._replies.pop(message.id, None):
            reply.outcome = bool(message.flags & FAILED), value

    def _send(self, piece: bytes) -> None:
        try:
            self.line.send(piece)
        except ConnectionError:
            self._lose()

    def _lose(self) -> None:
        self.lost = self.lost or f"{self.name} is gone: {self.why_lost()}."
