"""Live tensor bytes over time, from the allocator's own events."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ..core.devices import resolve_device
from ..core.errors import SplitlabError
from ..core.internals.allocations import Allocation, Span, recorded_allocations, stamp
from ..core.text import format_bytes

if TYPE_CHECKING:
    from ..core.style import Plot


class Sample(NamedTuple):
    """The bytes that are live just after one allocation or release."""

    seconds: float
    bytes: int
    phase: str  # "forward", "backward" or "optimizer"
    op: str


class Memory:
    """What :func:`track_memory` measured. Read it after the block has ended."""

    def __init__(self) -> None:
        self.device = torch.device("cpu")
        self._open = True
        self._samples: list[Sample] = []
        self._marks: list[Sample] = []

    def mark(self, label: object) -> None:
        """Inside the block: name this moment, for :attr:`marks` and the plot."""
        if not self._open:
            raise SplitlabError(f"can't mark {label!r}: the track_memory block has ended. Call mark inside it.")
        stamp(str(label))

    @property
    def samples(self) -> list[Sample]:
        """The whole curve, from zero at the start of the block to its end."""
        self._require_ended()
        return self._samples

    @property
    def marks(self) -> list[Sample]:
        """One sample for each call of :meth:`mark`, with the label as its ``op``."""
        self._require_ended()
        return self._marks

    @property
    def at_peak(self) -> Sample:
        """When, and in which operation, the peak was first reached."""
        return max(self.samples, key=lambda sample: sample.bytes)

    @property
    def peak(self) -> int:
        """The most bytes that were live at once."""
        return self.at_peak.bytes

    @property
    def peaks(self) -> dict[str, int]:
        """The peak of each phase that ran."""
        peaks: dict[str, int] = {}
        for sample in self.samples:
            peaks[sample.phase] = max(peaks.get(sample.phase, 0), sample.bytes)
        return peaks

    @property
    def after_forward(self) -> int:
        """The bytes that were live when the first backward began; with no backward, at the end."""
        return next((sample.bytes for sample in self.samples if sample.phase == "backward"), self.end)

    @property
    def end(self) -> int:
        """The bytes that the block left behind."""
        return self.samples[-1].bytes

    def plot(self, ax: Any = None, *, by_time: bool = True) -> "Plot":
        """The curve, coloured by phase, with the peak and the marks. It goes on ``ax`` if you pass one.

        ``by_time=False`` spaces the samples evenly, which gives the same picture on every run.
        """
        from .plots import plot_memory

        return plot_memory(self, ax, by_time)

    def __repr__(self) -> str:
        if self._open:
            return "<memory: still tracking>"
        return (
            f"peak {format_bytes(self.peak)} on {self.device}, in {self.at_peak.phase}; "
            f"{format_bytes(self.end)} left at the end"
        )

    def _require_ended(self) -> None:
        if self._open:
            raise SplitlabError(
                "the track_memory block is still open. Read the result after it; "
                "to get the bytes at this moment, call memory.mark('name') here and read memory.marks."
            )

    def _finish(self, allocations: list[Allocation], spans: list[Span], device: torch.device | None) -> None:
        self._open = False
        self.device = device or _busiest(allocations)
        events: list[Allocation | Span] = [*spans, *(block for block in allocations if block.device == self.device)]
        events.sort(key=lambda event: event.time)
        live: dict[int, int] = {}
        total, phase = 0, "forward"
        for event in events:
            seconds = (event.time - events[0].time) / 1e9
            if isinstance(event, Allocation):
                # A release is matched by address, since a block from before the start was never counted.
                total -= live.pop(event.address, 0)
                if event.size > 0:
                    live[event.address] = event.size
                    total += event.size
                self._samples.append(Sample(seconds, total, phase, event.op))
            elif event.phase is None:
                self._marks.append(Sample(seconds, total, phase, event.name))
            elif event.phase != phase:
                phase = event.phase
                self._samples.append(Sample(seconds, total, phase, event.name))
        start, *self._marks, end = self._marks  # The block's own two stamps.
        self._samples = [start, *self._samples, end]


@contextlib.contextmanager
def track_memory(device: str | torch.device | None = None) -> Iterator[Memory]:
    """Measure the tensor memory that a block of code allocates, kernels' workspace included.

    The count starts from zero: tensors made before the block are left out, also if the block frees them.
    ``device`` defaults to the accelerator that the block used most, and to the CPU if it used none.

    >>> w = torch.ones(250_000, requires_grad=True)
    >>> with track_memory() as memory:
    ...     w.exp().sum().backward()
    >>> memory
    peak 2 MB on cpu, in backward; 1 MB left at the end
    """
    chosen = None if device is None else resolve_device(device)
    memory = Memory()
    with recorded_allocations(lambda allocations, spans: memory._finish(allocations, spans, chosen)):
        stamp("")
        try:
            yield memory
        finally:
            stamp("")


def _busiest(allocations: list[Allocation]) -> torch.device:
    used: Counter[torch.device] = Counter()
    for block in allocations:
        used[block.device] += max(block.size, 0)
    return max(used, key=lambda device: (device.type != "cpu", used[device]), default=torch.device("cpu"))
