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
from typing import Any

import torch
import zmq
from zmq.auth.thread import ThreadAuthenticator

from .channel import CANCEL, CANCELLABLE, FAILED, MAX_MESSAGE, QUIET, Channel, Message, Refused
from .errors import describe
from .sockets import keypair, open_socket, versions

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
    """Listens on ``address`` for clients that hold ``key``.

    An ``owned`` worker has one client, on the same machine. They have the same clock and may have ``shared`` memory,
    and a client that is suspended for a while is not taken for gone.
    """

    def __init__(
        self,
        address: str,
        key: str,
        device: torch.device,
        *,
        shared: mmap.mmap | None = None,
        owned: bool = False,
        limit: int = MAX_MESSAGE,
    ) -> None:
        self.device, self.shared, self.owned, self.limit = device, shared, owned, limit
        self.client_key = keypair(key, "client")[0]
        context = zmq.Context()
        self.socket = open_socket(context, zmq.ROUTER, heartbeats=not owned)
        self.socket.curve_publickey, self.socket.curve_secretkey = keypair(key, "worker")
        self.socket.curve_server = self.socket.router_mandatory = True
        self.socket.ipv6 = address.startswith("[")
        self.guard = ThreadAuthenticator(context)
        self.guard.configure_curve_callback(credentials_provider=self)
        self.guard.start()
        try:
            self.socket.bind(f"tcp://{address}")
        except zmq.ZMQError:
            self.close()
            raise
        self.address = self.socket.getsockopt_string(zmq.LAST_ENDPOINT).removeprefix("tcp://")
        self.departures = self.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self.poller = zmq.Poller()
        for socket in (self.socket, self.departures):
            self.poller.register(socket, zmq.POLLIN)
        self.sessions: dict[bytes, Session] = {}
        self.queue: deque[tuple[Session, Message]] = deque()
        self.running: tuple[Session, Message] | None = None
        self.sweep_until = 0.0

    def close(self) -> None:
        self.guard.stop()
        self.socket.context.destroy(linger=0)

    def callback(self, _domain: str, key: bytes) -> bool:
        """Whether a client may come in: pyzmq's authenticator asks this."""
        return key == self.client_key

    def serve(self) -> None:
        if hasattr(signal, "SIGALRM"):
            signal.signal(signal.SIGALRM, self._look_up)
        while True:
            self._collect(0 if self.queue else _TICK if self.sweep_until else None)
            if self.queue:
                early = self.queue[0][1].due - time.perf_counter() if self.owned else 0
                if early > 0:
                    time.sleep(min(early, _TICK))
                else:
                    self._answer(*self.queue.popleft())

    def _collect(self, timeout: float | None) -> None:
        for socket, _ in self.poller.poll(None if timeout is None else int(timeout * 1000)):
            if socket is self.departures:
                socket.recv_multipart()
                self.sweep_until = time.perf_counter() + 1
            else:
                identity, *pieces = socket.recv_multipart()
                self._take(identity, pieces[0] if len(pieces) == 1 else b"")
        if self.sweep_until:
            self._sweep()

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
        printed = io.StringIO()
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
            self._collect(0)
            while self.socket.poll(0):
                self._collect(0)
            if message.id <= session.cancelled_up_to:
                raise Cancelled
            signal.setitimer(signal.ITIMER_REAL, _TICK)

    def _reply(self, session: Session, id: int, flags: int, value: Any, printed: str) -> None:
        for piece in session.channel.write(id, flags, [value, printed])[1]:
            if not self._send(session, piece):
                return

    def _send(self, session: Session, piece: bytes) -> bool:
        try:
            self.socket.send(session.identity, zmq.SNDMORE)
            self.socket.send(piece)
        except zmq.ZMQError:
            return False
        return True

    def _sweep(self) -> None:
        """Free the state of clients that have gone. ZeroMQ doesn't say who left, but a send to them fails."""
        if time.perf_counter() > self.sweep_until:
            self.sweep_until = 0.0
        for session in [session for session in self.sessions.values() if not self._send(session, b"")]:
            del self.sessions[session.identity]
            session.cancelled_up_to = float("inf")
            session.objects.clear()
            self.queue = deque(entry for entry in self.queue if entry[0] is not session)
            gc.collect()
            torch.cuda.empty_cache()
