"""The engine's placement, for two devices that both hold the whole model."""

import itertools
from collections import deque
from collections.abc import Iterable
from typing import Any, cast

from torch import Tensor, nn

from ...core.nest import distinct_tensors
from ...link.channel import SHARED
from ...link.client import Worker
from ...link.pickling import Packed, pack
from ..engine.handles import Handle, RemoteHandle
from ..engine.ledger import Ledger
from ..engine.placement import Placement
from ..engine.staging import Place
from .changes import Copies
from .front import Front, HostedFront
from .loopback import Loopback, pack_for_here
from .parcels import in_messages, size_of
from .twin import Twin


class TwinHandle(RemoteHandle):
    """The twin gets code only when it has to run forward, and then the code as it was before the first device did."""

    def __init__(self, index: int, place: Place, codecs: tuple[Any, Any]) -> None:
        remote = isinstance(place, Worker)
        super().__init__(index, cast(Worker, place if isinstance(place, Worker) else Loopback(place)), codecs, Twin)
        self.known: list[str] = []
        """The keys of the graphs that it has."""
        self._pickle = pack if remote else pack_for_here
        self._strangers: Copies[int] = Copies()
        self._hooks: tuple[bytes, list[Tensor]] | None = None

    def remember(self, module: nn.Module, call: Any, ledger: Ledger) -> None:
        """Before a pass, note all that the twin would need to repeat it."""
        hooked = self.hooked()
        code, outside = self._pickle((module, hooked))
        self._strangers.refresh({id(tensor): tensor for tensor in outside if id(tensor) not in ledger.names})
        copies = self._strangers.held
        self._packed = Packed(code, [copies.get(id(tensor), tensor) for tensor in outside])
        positions = {id(tensor): index for index, tensor in enumerate(distinct_tensors(call))}
        code, outside = self._pickle(call)
        self.inputs = code, [positions.get(id(tensor), tensor) for tensor in outside]

        # A graph doesn't show the hooks on its weights, which arrive with the code, nor the buffers that they read.
        code, outside = self._pickle(hooked) if hooked else (b"", [])
        before, self._hooks = self._hooks, (code, [copies.get(id(tensor), tensor) for tensor in outside])
        same = before and before[0] == code and list(map(id, before[1])) == list(map(id, self._hooks[1]))
        if not same or any(id(t) in ledger.names and ledger.names[id(t)] not in ledger.parameters for t in outside):
            self.known = []
            self.ahead.append(("forget",))

    def pack(self, module: nn.Module) -> Packed:
        return self._packed

    def stock(self, pieces: list[Tensor]) -> None:
        """Send saved tensors. The twin takes in one message while the next is written. The last joins a call."""
        *parts, (last, _) = list(in_messages(pieces, size_of)) or [([], 0)]
        under_way, unread = [], 0
        for number, (part, size) in enumerate(parts, 1):
            under_way.append(self.post(("stock", part), computes=True))
            unread += size
            # Shared memory is reused only once all that is in it has been read.
            if unread > SHARED // 2 or number == len(parts):
                for outcome in under_way:
                    outcome.results()
                under_way, unread = [], 0
        self.ahead.append(("stock", last))

    def abandon(self) -> None:
        super().abandon()
        self.known, self._hooks = [], None


class PairLedger(Ledger):
    """The twin owns the parameters, and the first device has a copy of them. It alone has the buffers."""

    def distribute(self, needs: list[Iterable[Tensor]]) -> None:
        for handle in reversed(self.handles):
            self.provide(handle, self.tensors.values())

    def provide(self, handle: Handle, tensors: Iterable[Tensor]) -> None:
        if isinstance(handle, TwinHandle):
            tensors = [tensor for tensor in tensors if self.names.get(id(tensor)) in self.parameters]
        super().provide(handle, tensors)

    def sum_tied_grads(self) -> None:
        """Only the twin has any."""

    def spread_tied_weights(self) -> None:
        front, twin = self.handles
        parts = (names for names, _ in in_messages(self.parameters, lambda name: size_of(self.parameters[name])))
        asked = deque(twin.post(("updated", names)) for names in itertools.islice(parts, 2))
        while asked:  # The twin writes the next part while this one is taken in.
            weights = asked.popleft().result()
            asked.extend(twin.post(("updated", names)) for names in itertools.islice(parts, 1))
            front.order(("write", weights))
            self.mark_current(weights.keys() - self.away.keys())


class Pair(Placement):
    ledger_type = PairLedger

    def _make_handle(self, index: int, place: Place, codecs: tuple[Any, Any]) -> Handle:
        if index:
            return TwinHandle(index, place, codecs)
        if isinstance(place, Worker):
            return RemoteHandle(index, place, codecs, HostedFront)
        handle = Handle(index, place)
        handle.stage = Front(place)
        return handle

    def update(self, schedule: bool) -> None:
        super().update(schedule)
        self.confirm()  # The new weights have been waited for, so an error needn't wait for the next pass.
        self.timeline.spans[:] = [span for span in self.timeline.spans if span.stage or span.kind != "update"]
