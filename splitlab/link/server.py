"""The worker's side: keep objects for each client, and run their methods one request at a time."""

import contextlib
import gc
import io
import mmap
import os
import signal
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from .channel import CANCEL, CANCELLABLE, FAILED, MAX_MESSAGE, QUIET, Channel, Message, Refused, versions
from .errors import describe

if TYPE_CHECKING:
    from .network import Listener
    from .pipe import OwnerPort

_TICK = 0.1


class Cancelled(BaseException):
    """The client no longer wants this result."""


class Session:
    """One client's objects. The session itself is object 0, and its public methods are the protocol's own."""

    def __init__(self, identity: bytes, channel: Channel, device: torch.device) -> None:
        self.identity, self.channel, self.device = identity, channel, device
        self.objects: dict[int, Any] = {0: self}
        self.cancelled_up_to: float = 0

    def hello(self) -> dict[str, Any]:
        return {"versions": versions(), "pid": os.getpid(), "device": str(self.device), "limit": self.channel.limit}

    def clock(self) -> float:
        return time.perf_counter()

    def emulate(self, bandwidth: float | None, latency: float) -> None:
        self.channel.bandwidth, self.channel.latency = bandwidth, latency

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)

    def create(self, number: int, factory: Callable[..., Any], *args: Any) -> None:
        self.objects[number] = factory(*args)

    def free(self, number: int) -> None:
        self.objects.pop(number, None)


class Server:
    """Serves the clients that ``port`` hears from."""

    def __init__(
        self,
        port: "Listener | OwnerPort",
        device: torch.device,
        shared: mmap.mmap | None = None,
        limit: int = MAX_MESSAGE,
    ) -> None:
        self.port, self.device, self.shared, self.limit = port, device, shared, limit
        self.sessions: dict[bytes, Session] = {}
        self.queue: deque[tuple[Session, Message]] = deque()
        self.printed = io.StringIO()  # One for all requests, since a logging handler keeps the stream that it finds.
        self.running: tuple[Session, Message] | None = None

    def serve(self) -> None:
        if hasattr(signal, "SIGALRM"):
            signal.signal(signal.SIGALRM, self._look_up)
        while True:
            self._collect(0 if self.queue else None)
            if self.queue:
                early = self.queue[0][1].due - time.perf_counter() if self.port.same_clock else 0
                if early > 0:
                    time.sleep(min(early, _TICK))
                else:
                    self._answer(*self.queue.popleft())

    def _collect(self, timeout: float | None) -> bool:
        """Take in what has arrived, and say whether anything had."""
        news = self.port.poll(timeout)
        for identity, piece in news:
            if piece is None:
                self._forget(self.sessions.pop(identity))
            else:
                self._take(identity, piece)
        return bool(news)

    def _take(self, identity: bytes, piece: bytes) -> None:
        if identity not in self.sessions:
            channel = Channel(is_worker=True, shared=self.shared, limit=self.limit)
            self.sessions[identity] = Session(identity, channel, self.device)
        session = self.sessions[identity]
        if piece[:1] == CANCEL:
            session.cancelled_up_to = int.from_bytes(piece[1:9])
            return
        try:
            if message := session.channel.feed(piece):
                self.queue.append((session, message))
        except Refused as refusal:
            self._reply(session, refusal.id, FAILED, describe(refusal), "")

    def _answer(self, session: Session, message: Message) -> None:
        printed = self.printed
        printed.truncate(printed.seek(0))
        try:
            with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
                number, method, args = session.channel.read(message)
                result = self._run(session, message, getattr(session.objects[number], method), args)
            if not message.flags & QUIET:
                self._reply(session, message.id, 0, result, printed.getvalue())
        except BaseException as error:  # Even sys.exit() in the user's code leaves the worker usable.
            self._reply(session, message.id, FAILED, describe(error), printed.getvalue())
            if isinstance(error, KeyboardInterrupt):
                raise

    def _run(self, session: Session, message: Message, method: Callable[..., Any], args: list[Any]) -> Any:
        if not message.flags & CANCELLABLE or not hasattr(signal, "SIGALRM"):
            return method(*args)
        if message.id <= session.cancelled_up_to:
            raise Cancelled
        try:
            self.running = session, message
            signal.setitimer(signal.ITIMER_REAL, _TICK)
            return method(*args)
        finally:
            self.running = None
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _look_up(self, *_: object) -> None:
        """During a long computation, check whether it is still wanted. A timer costs a quick request no thread hop."""
        if self.running:
            session, message = self.running
            while self._collect(0):
                pass
            if message.id <= session.cancelled_up_to:
                raise Cancelled
            signal.setitimer(signal.ITIMER_REAL, _TICK)

    def _reply(self, session: Session, id: int, flags: int, value: Any, printed: str) -> None:
        for piece in session.channel.write(id, flags, session.channel.encode([value, printed]))[1]:
            if not self.port.send(session.identity, piece):
                return

    def _forget(self, session: Session) -> None:
        """Free the state of a client that has gone."""
        session.cancelled_up_to = float("inf")
        session.objects.clear()
        self.queue = deque(entry for entry in self.queue if entry[0] is not session)
        gc.collect()
        torch.cuda.empty_cache()
