"""The worker's side of the queue: run one client's calls in order, and stop at an error."""

import os
import time
from typing import Any

import torch
from torch import Tensor

from ..core.errors import SplitlabError
from ..core.internals.settings import all_settings
from ..core.internals.storages import storage_of
from ..core.internals.tensors import version_of
from ..link.channel import versions
from ..link.errors import describe
from ..link.pickling import unpack
from ..link.server import Session
from .calls import unpack_calls
from .memory import AllocatorRecord
from .runner import OperatorRunner
from .store import StorageTable

_PASS = ("forward", "loss", "backward")
_MOST_SPANS = 10_000


class Executor:
    """A client can queue or request any public method of this class and of its three parts.

    After a call has failed no operator runs, as none would after an exception, until the client has heard of it.
    """

    def __init__(self, session: Session, device: torch.device) -> None:
        self.session, self.device = session, device
        self.storages = StorageTable(device)
        self.operators = OperatorRunner(self.storages)
        parts = self.storages, self.operators, AllocatorRecord(device)
        self._of_parts = {name: getattr(part, name) for part in parts for name in vars(type(part)) if name[0] != "_"}
        self.failure: dict[str, Any] | None = None
        self.failures = self._calls_so_far = 0
        self.spans: dict[int, list[float]] = {}
        self._span: list[float] = []
        self._kind = ""
        self._tenant: int | None = None

    def __call__(self, queue: bytes, uploads: list[Tensor], request: list[Any] | None) -> tuple[Any, Any]:
        """One message: some calls, the values that they bring, and perhaps a request. Returns a failure or a result."""
        uploads.reverse()
        self.storages.uploads = uploads
        try:
            for name, *args in unpack_calls(queue):
                try:
                    self._do(name, args)
                except Exception as error:
                    self._fail(error, name, args)
        finally:
            self.operators.restore_settings()
        if self.failure or request is None:
            return self.failure, None
        return None, self._do(request[0], request[1:])

    def _do(self, name: str, args: list[Any]) -> Any:
        return (self._of_parts.get(name) or getattr(self, name))(*args)

    def run(self, *call: Any) -> None:
        """An operator, as part of the current span of the timeline."""
        if self.failure:
            return
        if self._kind in _PASS and self.session.is_cancelled():
            raise SplitlabError("the pass was abandoned.")
        start = self._span[0] if self._span else time.perf_counter()
        self.operators.run_operator(*call)
        self._span[:] = start, time.perf_counter()

    # Errors

    def count(self, before: int, after: int) -> None:
        """Each message says which calls it has. One that couldn't be read, for lack of memory, has no other trace."""
        expected, self._calls_so_far = self._calls_so_far, after
        if before != expected:
            raise SplitlabError("an earlier message couldn't be read.")

    def _fail(self, error: Exception, name: str, args: list[Any]) -> None:
        spoils_weights = self._kind == "update" or name in ("allocate", "write", "count")
        if self.failure:
            self.failure["spoils_weights"] |= spoils_weights
            return
        definition = self.operators.definitions.get(args[0]) if name == "run" else None
        self.failures += 1
        self.failure = describe(error) | {
            "frames": [],
            "operation": definition.signature[0] if definition else "receiving a tensor",
            "number": self.failures,
            "in_a_pass": self._kind in _PASS,
            "spoils_weights": spoils_weights,
            "tenant": None if name == "count" else self._tenant,
        }

    def work_for(self, tenant: int) -> None:
        self._tenant = tenant

    def resume(self, number: int) -> None:
        if self.failure and self.failure["number"] == number:
            self.failure = None

    def end_pass(self) -> None:
        self.mark(None, "")
        if self.failure and self.failure["in_a_pass"] and not self.failure["spoils_weights"]:
            self.failure = None

    # The timeline

    def mark(self, number: int | None, kind: str) -> None:
        """The operators from here on are span ``number``. Those of a pass may be dropped, and an update's may not."""
        self._span, self._kind = [], kind
        if number is not None:
            if len(self.spans) >= _MOST_SPANS:
                del self.spans[next(iter(self.spans))]
            self.spans[number] = self._span

    def times(self, numbers: list[int]) -> list[list[float]]:
        """When the first operator of each span began, and its last one ended."""
        return [self.spans.get(number, []) for number in numbers]

    # The worker itself

    def hello(self) -> dict[str, Any]:
        limit = self.session.channel.limit
        return {"versions": versions(), "pid": os.getpid(), "device": str(self.device), "limit": limit}

    def clock(self) -> float:
        return time.perf_counter()

    def emulate(self, bandwidth: float | None, latency: float) -> None:
        self.session.channel.bandwidth, self.session.channel.latency = bandwidth, latency

    def call(self, code: bytes, tensors: list[Any], keep_as: int | None) -> Any:
        """``Worker.run``. Each of ``tensors`` is one that was sent, or describes one that is here already."""
        arguments = [
            tensor if isinstance(tensor, Tensor) else self.storages.view(*tensor[:3]).detach().requires_grad_(tensor[3])
            for tensor in tensors
        ]
        before = [version_of(argument) for argument in arguments]
        function, args = unpack(code, arguments)
        with self.session.cancellable():
            result = function(*args)
        self.operators.usual_settings = all_settings()
        changed = [index for index, argument in enumerate(arguments) if version_of(argument) != before[index]]
        if keep_as is None:
            return result, changed, None
        # A result that views an argument has to be known as a view.
        ids = {id(storage_of(a)): t[1] for a, t in zip(arguments, tensors, strict=True) if not isinstance(t, Tensor)}
        numbered, kept = self.storages.keep(result, keep_as, ids)
        return numbered, changed, kept
