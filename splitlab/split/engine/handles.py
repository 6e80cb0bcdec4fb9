"""A stage as the client drives it: post it a list of calls, and get the results now or later."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ...core.contents import mark
from ...core.internals.modules import gradient_hooks
from ...core.nest import tensors_in
from ...core.streams import Streams, differing, read_streams, write_streams
from ...link.client import Worker
from ...link.pickling import Packed, pack
from ...link.wire import is_plain
from .attributes import Change, follow
from .hosted import HostedStage
from .modes import read_modes
from .optimizing import Optimizing
from .stage import Call, Stage
from .timeline import KINDS, Span, Timeline

if TYPE_CHECKING:
    from ...link.connection import Reply


class Outcome:
    """The results of a list of calls. From a worker, they arrive with ``reply``."""

    def __init__(self, results: Callable[[], list[Any]], reply: "Reply | None" = None) -> None:
        self._fetch: Callable[[], list[Any]] | None = results
        self.reply = reply

    @classmethod
    def of(cls, value: Any) -> "Outcome":
        return cls(lambda: [value])

    def done(self) -> bool:
        return self.reply is None or self.reply.done()

    def results(self) -> list[Any]:
        if self._fetch is not None:
            self._results, self._fetch = self._fetch(), None
        return self._results

    def result(self) -> Any:
        """That of the last call."""
        return self.results()[-1]


class Handle:
    """A stage in this process, which works on the user's own modules and tensors."""

    def __init__(self, index: int, device: torch.device) -> None:
        self.index, self.device = index, device
        self.stage = Stage(device)
        self.timeline = Timeline([])
        self.held: dict[str, Tensor] = {}
        """The user's tensors that this stage looks after, or has a copy of."""
        self.module: nn.Module | None = None
        self.optimizing: Optimizing | None = None
        self.orders: list[Outcome] = []

    def post(
        self, *calls: Call, computes: bool = False, share_streams: bool = False, account: str | None = None
    ) -> Outcome:
        """The options concern a link, and here there is none."""
        results, times = self.stage.run(list(calls))
        self._record(self.timeline, calls, times)
        return Outcome(lambda: results)

    def order(self, *calls: Call, account: str | None = None) -> None:
        """Post calls that have no result to wait for. :meth:`confirm` raises if one has failed."""
        self.orders.append(self.post(*calls, account=account))

    def confirm(self) -> None:
        while self.orders:
            self.orders[0].results()
            del self.orders[0]

    def begin(self, attempt: int) -> None:
        self.stage.begin(attempt)

    def abandon(self) -> None:
        """Forget whatever is under way, after an error or an interrupt."""

    def _record(self, timeline: Timeline, calls: tuple[Call, ...], times: list[float]) -> None:
        for call, start, end in zip(calls, times, times[1:], strict=False):
            microbatch = call[1] if call[0] in ("forward", "backward") else None
            if call[0] in KINDS and (call[0] != "forward" or microbatch is not None) and timeline.devices:
                timeline.spans.append(Span(self.index, call[0], microbatch, start, end))


class RemoteHandle(Handle):
    """A stage on a worker, which has a copy of its modules and tensors."""

    def __init__(self, index: int, worker: Worker, codecs: tuple[Any, Any], kind: type[HostedStage]) -> None:
        super().__init__(index, worker.device)
        self.worker = worker
        self.remote = worker.create(kind, worker.device, codecs)
        self.ahead: list[Call] = []
        """Calls that go out with the next message, which saves them one of their own."""
        self.strangers: list[Tensor] = []
        """Attributes that came back from the worker, cut off from their graph."""
        self._tags = "{}"
        self._streams: Streams = {}
        self._sent: dict[str, tuple[Any, Packed]] = {}

    def post(
        self, *calls: Call, computes: bool = False, share_streams: bool = False, account: str | None = None
    ) -> Outcome:
        """A message that ``computes`` can be cancelled. With ``share_streams`` it draws our random numbers."""
        streams = differing(read_streams(), self._streams) if share_streams else None
        self._streams |= streams or {}
        ahead, self.ahead = (self.ahead, []) if computes else ([], self.ahead)
        reply = self.remote.post(
            "serve", [*ahead, *calls], read_modes(), streams, cancellable=computes, account=account
        )
        timeline, module, kinds, skip = self.timeline, self.module, tuple(call[:2] for call in calls), len(ahead)

        def fetch() -> list[Any]:
            results, times, drawn, changes = reply.result()
            self._record(timeline, kinds, [time - self.worker.clock_offset for time in times[skip:]])
            write_streams(drawn)
            self._streams |= drawn
            if changes and module is not None:
                self._follow(list(module.modules()), changes)
            return results[skip:]

        return Outcome(fetch, reply)

    def begin(self, attempt: int) -> None:
        self.ahead.append(("begin", attempt))
        self.strangers = []

    def abandon(self) -> None:
        self.ahead, self._streams, self._sent, self._tags = [], {}, {}, ""
        self.worker.connection.cancel()

    def tuning(self) -> list[Call]:
        """The call, if any, that gives the worker's optimizer the settings of the one here."""
        return [("tune", news)] if self.optimizing and (news := self.optimizing.news()) else []

    def tagging(self) -> list[Call]:
        """The call, if any, that gives the worker's parameters the classes and plain attributes of the user's own."""
        tags = {
            name: (type(tensor), {key: value for key, value in vars(tensor).items() if is_plain(value)})
            for name, tensor in self.held.items()
            if isinstance(tensor, nn.Parameter) and (vars(tensor) or type(tensor) is not nn.Parameter)
        }
        earlier, self._tags = self._tags, repr(tags)
        return [("tag", tags)] if earlier != self._tags else []

    def hooked(self) -> list[tuple[Tensor, Any]]:
        """The weights that have gradient hooks, each with its hooks."""
        return [(tensor, hooks) for tensor in self.held.values() if (hooks := gradient_hooks(tensor))]

    def pack(self, module: nn.Module) -> Packed:
        """The module as it stands. This happens on every pass, so a Python value that the user changes takes effect."""
        return pack((module, self.hooked()))

    def is_news(self, slot: str, packed: Packed, names: dict[int, str]) -> bool:
        """Whether ``packed`` differs from what the worker has in ``slot``. It is then taken as sent."""
        tensors = [(id(t), t.requires_grad, id(t) in names or mark(t, thorough=True)) for t in packed.outside]
        if slot in self._sent and self._sent[slot][0] == (packed.code, tensors):
            return False
        self._sent[slot] = (packed.code, tensors), packed  # Holding the tensors keeps their ids from being reused.
        return True

    def _follow(self, modules: list[nn.Module], changes: list[Change]) -> None:
        self._sent.pop("module", None)  # The user may set an attribute back to the value that was last sent.
        for index, key, how, value in changes:
            follow(modules[index], key, how, value)
            self.strangers += [tensor for tensor in tensors_in(value) if tensor.requires_grad]
