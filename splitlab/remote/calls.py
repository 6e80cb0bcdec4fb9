"""The queue of calls to one worker. Calls go out in batches, and nothing waits until a value is read."""

import contextlib
import itertools
import os
import pickle
import threading
import time
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import torch
from torch import Tensor

from ..core.errors import SplitlabError
from ..core.interrupts import Interrupts
from ..link.errors import RemoteError, WorkerLost, rebuild

if TYPE_CHECKING:
    from ..link.connection import Connection, Reply
    from .plans import Plan
    from .tensor import Handle

T = TypeVar("T")
LOCK = threading.RLock()
"""Held from looking up where a storage is until the call that uses it is queued, and while a storage moves."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=LOCK._at_fork_reinit)  # type: ignore[attr-defined]


def is_inside_a_call() -> bool:
    """For a finalizer, which the garbage collector may run while this thread has a lock."""
    locks: list[Any] = [LOCK, *(calls.connection.lock for calls in _open.values())]
    return any(lock._is_owned() for lock in locks)


RESULTS_PER_CALL = 1 << 20
"""The results of a call are numbered upwards from its id, so ids are this far apart."""
CHUNK = 1 << 23
"""Bytes of tensors that travel in one message, where they can be divided."""
_open: "weakref.WeakValueDictionary[int, Calls]" = weakref.WeakValueDictionary()
_WORTH_A_MESSAGE, _FULL_BATCH = 8, 192
"""Amounts of work, in small operators. A message costs about as much as a few of them."""
_MOST_UNCONFIRMED = 8 * CHUNK


class Tenant(Protocol):
    """Something that keeps a model's weights on a worker."""

    def close(self) -> None: ...

    def recover(self, error: Exception) -> None:
        """The worker has been lost, or a call there has failed."""


class Calls:
    """A call is a tuple: the name of one of the `Executor`'s methods, and its arguments."""

    def __init__(self, connection: "Connection") -> None:
        self.connection, self.device = connection, torch.device("cpu")
        self.number = next(
            number for number in itertools.count(1) if number not in _open or _open[number].connection.lost
        )
        _open[self.number] = self
        self.before_each: Callable[[], tuple[Any, ...]] | None = None
        """While memory is tracked: gives a call that goes before each other one."""
        self.ids = itertools.count(RESULTS_PER_CALL, RESULTS_PER_CALL)
        self.handles: dict[int, Handle] = {}
        self.unused: list[Handle] = []
        """The handles of storages that have died here, and that the worker hasn't been told to free."""
        self.plans: dict[Any, Plan] = {}
        self.uploaded: weakref.WeakValueDictionary[Any, Tensor] = weakref.WeakValueDictionary()
        """Operands that were sent for one call, and that something still holds."""
        self.tenants: weakref.WeakSet[Tenant] = weakref.WeakSet()
        self.latency = 0.0
        """Seconds, one way."""
        self.overlaps = False
        """Whether it is to compute one micro-batch while this process begins the next."""
        self.round_trips = 0
        self.waits: deque[tuple[float, float]] = deque(maxlen=256)
        """When the latest waits for a reply began and ended."""
        self._queue: list[tuple[Any, ...]] = []
        self._uploads: list[Any] = []
        self._work = 0
        self._unconfirmed_bytes = 0
        self.added = self._sent = self._confirmed = self._failures = 0
        self._account: str | None = None
        self._errors_wait = False
        self._tenant: int | None = None

    def __str__(self) -> str:
        return f"worker {self.number} ({self.device})"

    @property
    def chunk(self) -> int:
        return min(CHUNK, self.connection.channel.limit // 2)

    def add(self, call: tuple[Any, ...], work: int = 0) -> None:
        """Queue a call. ``work`` is a rough measure of its time on the worker, in small operators."""
        if self.before_each:
            self._queue.append(self.before_each())
        if self.unused:
            self._queue_frees()
        self._queue.append(call)
        self.added += 1
        self._work += work
        if self._work >= _FULL_BATCH:
            self.flush()

    def add_with_values(self, call: tuple[Any, ...], values: Any, size: int) -> None:
        """Queue a call that brings ``size`` bytes of values. Large ones go at once, so that they needn't be copied."""
        with Interrupts(allowed=False):
            small = isinstance(values, Tensor) and size <= 1 << 13
            self._uploads.append(values.clone() if small else values)
            self.add(call)
            if not small:
                try:
                    self.flush()
                except SplitlabError:
                    if call in self._queue[-2:]:
                        self._queue.remove(call)
                        self._uploads.pop()
                    raise
        self._unconfirmed_bytes += size
        if self._unconfirmed_bytes > _MOST_UNCONFIRMED:  # Don't let them pile up in front of a slow worker or link.
            self.confirm()

    def flush(self) -> None:
        """Send what is queued."""
        if self._queue or self.unused:
            self._send(None)

    def start_working(self) -> None:
        """This process is turning to another stage. A few small calls can wait for the next message."""
        if self.overlaps or self._work >= _WORTH_A_MESSAGE:
            self.flush()

    def request(self, method: str, *args: Any) -> "Reply":
        """Send what is queued, then ask for the result of one of the executor's methods. `wait` gives it."""
        return self._send([method, *args])

    def wait(self, reply: "Reply") -> Any:
        with self._watching():
            if reply.outcome is None:
                self.connection.collect()
            if reply.outcome is None:
                start = time.perf_counter()
                reply.result()
                self.round_trips += 1
                self.waits.append((start, time.perf_counter()))
            failure, value = reply.result()
            if failure:
                raise self._error_for(failure)
        if reply.calls_before > self._confirmed:
            self._confirmed, self._unconfirmed_bytes = reply.calls_before, 0
        return value

    def ask(self, method: str, *args: Any) -> Any:
        return self.wait(self.request(method, *args))

    def confirm(self) -> None:
        """Make sure that every call so far has succeeded. That costs nothing if a value has been read since."""
        if self._confirmed < self.added:
            self.ask("clock")

    def has_confirmed(self, added: int) -> bool:
        """Whether the first ``added`` calls are known to have succeeded."""
        return self._confirmed >= added

    def work_for(self, tenant: Tenant) -> None:
        """If the calls from here on spoil any weights, they are this tenant's."""
        if self._tenant != id(tenant):
            self._tenant = id(tenant)
            self._queue.append(("work_for", self._tenant))

    def mark(self, number: int | None, kind: str = "") -> None:
        """The calls from here on belong to a span of the timeline. `Executor.mark` says what else ``kind`` decides."""
        self._queue.append(("mark", number, kind))

    def abandon_pass(self) -> None:
        """Have the worker drop what is left of a pass, and forget any error in it. This doesn't wait."""
        if not self.connection.lost:
            with Interrupts(allowed=False), LOCK, contextlib.suppress(WorkerLost), self.errors_waiting():
                self.flush()
                self.connection.cancel()
                self.add(("end_pass",))

    @contextlib.contextmanager
    def counted_as_snapshots(self) -> Iterator[None]:
        """The traffic of this block counts as whole copies of weights."""
        with LOCK:
            self.flush()
            outer, self._account = self._account, "snapshots"
            try:
                yield
                self.flush()
            finally:
                self._account = outer

    @contextlib.contextmanager
    def errors_waiting(self) -> Iterator[None]:
        """An error in this block is raised, and also left as it is, for the user's next call to meet."""
        with LOCK:
            outer, self._errors_wait = self._errors_wait, True
            try:
                yield
            finally:
                self._errors_wait = outer

    def _queue_frees(self) -> None:
        count = len(self.unused)
        ids = [handle.id for handle in self.unused[:count]]
        self._queue.append(("free", ids))
        del self.unused[:count]
        for id in ids:
            self.handles.pop(id, None)

    def _send(self, request: list[Any] | None) -> Any:
        with self._watching(), Interrupts(allowed=False), LOCK:
            if self.unused:
                self._queue_frees()
            queue, uploads, self._queue, self._uploads = self._queue, self._uploads, [], []
            self._work = 0
            message = [pack_calls([("count", self._sent, self.added), *queue]), uploads, request]
            try:
                reply = self.connection.post(message, answered=request is not None, account=self._account)
            except BaseException:
                # Only the last call's values can be too large, since large ones are sent at once. The rest stay queued.
                self._queue, self._uploads = queue, uploads
                raise
            reply.calls_before = self._sent = self.added
            return reply

    def _error_for(self, failure: dict[str, Any]) -> RemoteError:
        error = rebuild(failure, self.connection.name)
        if not self._errors_wait and failure["number"] > self._failures:  # Several replies may bring the same one.
            self._failures = failure["number"]
            error.spoiled = [
                id(t) for t in self.tenants if failure["spoils_weights"] and failure["tenant"] in (id(t), None)
            ]
            # Until it hears this the worker runs no operator, so no error is lost with a reply that nobody waits for.
            self._queue.append(("resume", failure["number"]))
        return error

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except (WorkerLost, RemoteError) as error:
            if not self._errors_wait and (isinstance(error, WorkerLost) or error.spoiled is not None):
                for tenant in list(self.tenants):
                    tenant.recover(error)
            raise


def pack_calls(calls: list[tuple[Any, ...]]) -> bytes:
    """Calls are only numbers, text and dtypes, so any Python can read this pickle. Their ids repeat, and compress."""
    pickled = pickle.dumps(calls, 5)
    return zlib.compress(pickled, 1, wbits=11) if len(pickled) > 600 else pickled


def unpack_calls(packed: bytes) -> list[tuple[Any, ...]]:
    return pickle.loads(packed if packed.startswith(pickle.PROTO) else zlib.decompress(packed))


def in_batches(items: Iterable[T], size_of: Callable[[T], int], most: int) -> Iterator[list[T]]:
    """``items`` in order, in lists whose sizes add up to ``most`` at most, or that hold one item."""
    batch: list[T] = []
    room = most
    for item in items:
        if batch and size_of(item) > room:
            yield batch
            batch, room = [], most
        batch.append(item)
        room -= size_of(item)
    if batch:
        yield batch
