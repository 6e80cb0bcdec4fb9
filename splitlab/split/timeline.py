"""When each stage worked during a step."""

import contextlib
import itertools
import time
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ..core import palette
from ..core.errors import SplitlabError
from ..core.internals.engine import in_backward
from ..core.nest import tensors_in
from ..remote.worker import Worker

if TYPE_CHECKING:
    from ..core.style import Plot

# Each kind differs in its letter as well as its colour.
KINDS = {
    "forward": (palette.FORWARD, "F"),
    "loss": (palette.PURPLE, "L"),
    "backward": (palette.BACKWARD, "B"),
    "update": (palette.GREEN, "U"),
}


class Span(NamedTuple):
    stage: int
    kind: str
    microbatch: int | None
    start: float
    end: float


@dataclass
class Timeline:
    """``spans`` of one step, in seconds of this process's ``time.perf_counter``. ``devices`` labels the stages."""

    devices: list[str]
    spans: list[Span] = field(default_factory=list)

    @property
    def duration(self) -> float:
        return max(s.end for s in self.spans) - min(s.start for s in self.spans) if self.spans else 0.0

    @property
    def idle(self) -> float:
        """The share of the step that a stage spent waiting, averaged over the stages."""
        busy = sum(span.end - span.start for span in self.spans)
        return max(0.0, 1 - busy / (self.duration * len(self.devices))) if self.duration else 0.0

    def plot(self, ax: Any = None) -> "Plot":
        """A row for each stage. The gaps are idle time."""
        from ..core.style import panel

        ax = panel(ax, self._size)
        origin = min((span.start for span in self.spans), default=0.0)
        for kind, (colour, letter) in KINDS.items():
            spans = [span for span in self.spans if span.kind == kind]
            for stage in sorted({span.stage for span in spans}):
                bars = [((s.start - origin) * 1e3, (s.end - s.start) * 1e3) for s in spans if s.stage == stage]
                label = f"{letter} {kind}" if stage == spans[0].stage else None
                edges = ["white" if width > 10 * self.duration else colour for _, width in bars]  # Thin ones must show.
                ax.broken_barh(bars, (stage - 0.3, 0.6), facecolors=colour, edgecolors=edges, lw=0.6, label=label)
            for span in spans:
                text = letter if span.microbatch is None else f"{letter}{span.microbatch + 1}"
                middle = ((span.start + span.end) / 2 - origin) * 1e3
                if span.end - span.start > 0.035 * self.duration:
                    ink = "white" if kind in ("forward", "update") else palette.INK
                    ax.text(middle, span.stage, text, ha="center", va="center", fontsize=8, color=ink, clip_on=True)
                elif span.microbatch is None:
                    ax.text(middle, span.stage - 0.31, text, ha="center", va="bottom", fontsize=7, color=palette.INK)
        ax.set_yticks(range(len(self.devices)), self.devices)
        ax.set(ylim=(len(self.devices) - 0.5, -0.65), xlabel="milliseconds")
        ax.set_xlim(left=0)
        ax.grid(False, axis="y")
        ax.set_title(f"{self.duration * 1e3:.0f} ms, idle {self.idle:.0%}", loc="left", fontsize=10)
        if self.spans:
            style = {"fontsize": 8, "frameon": False, "handlelength": 1, "columnspacing": 1, "borderaxespad": 0}
            ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=4, **style)
        return ax.figure

    def _repr_png_(self) -> bytes:
        from ..core.style import figure

        return self.plot(figure(size=self._size)[1]).png()

    @property
    def _size(self) -> tuple[float, float]:
        return 8, 1.1 + 0.5 * len(self.devices)

    def __repr__(self) -> str:
        return f"<timeline of {len(self.devices)} stages: {self.duration * 1e3:.3g} ms>"


class Step:
    """One pass of a driver and its update, while they run: which micro-batch is on its way, and who is working."""

    _numbers = itertools.count()

    def __init__(self, devices: Sequence[torch.device | Worker]) -> None:
        self.devices = devices
        self.workers = list({device: None for device in devices if isinstance(device, Worker)})
        self.microbatch: int | None = 0
        self.updated_stages: Sequence[int] = range(len(devices))
        self._spans: list[Span] = []
        self._open: list[tuple[int, str, int | None]] = []
        self._opened_at = 0.0
        self._marks: dict[Worker, list[tuple[int, int, str, int | None]]] = {}
        self._turns: Iterator[int] | None = None
        self._crossed: dict[int, dict[Any, Any]] = {}
        self._current: tuple[int, str, int | None] | None = None

    def overlap(self) -> None:
        """With several micro-batches, backward waits for a gradient last, and a worker draws by itself."""
        self._turns = itertools.count()
        for worker in self.workers:
            worker.calls.overlaps = True

    def next_turn(self) -> int | None:
        return next(self._turns) if self._turns else None

    def crossed_weights(self, stage: int) -> dict[Any, Any]:
        """A weight that two stages use crosses once for all micro-batches."""
        return self._crossed.setdefault(stage, {})

    def enter_stage(self, stage: int, output: Any) -> None:
        """Forward has reached ``stage``. ``output`` is from the stage before it."""
        if self.microbatch is not None and not in_backward():
            self.backward_begins_at(output, stage - 1)
            self.start_span(stage, "forward", self.microbatch)

    def backward_begins_at(self, output: Any, stage: int) -> None:
        reference, microbatch = weakref.ref(self), self.microbatch

        def begin(_grads: Any) -> None:
            if (step := reference()) and step._current:
                step.start_span(stage, "backward", microbatch)

        for node in {tensor.grad_fn for tensor in tensors_in(output)} - {None}:
            node.register_prehook(begin)  # type: ignore[union-attr]

    def start_span(self, stage: int, kind: str, microbatch: int | None = None) -> None:
        if self._current != (stage, kind, microbatch):
            self._close_spans()
            previous = self.devices[self._current[0]] if self._current else None
            if isinstance(previous, Worker) and previous is not self.devices[stage]:
                previous.calls.start_working()
            self._begin(stage, kind, microbatch)

    def begin_update(self) -> None:
        self._close_spans()
        for stage in self.updated_stages:
            # One optimizer steps all the weights, so each place has one span, in the row of its first stage.
            if all(self.devices[earlier] != self.devices[stage] for earlier in self.updated_stages if earlier < stage):
                self._begin(stage, "update", None)

    def end_spans(self) -> None:
        """The pass or its update is over."""
        self._close_spans()
        self._crossed, self._current = {}, None
        for worker in self.workers:
            worker.calls.mark(None)
            worker.calls.overlaps = False

    def timeline(self) -> Timeline:
        for worker, marks in list(self._marks.items()):
            with contextlib.suppress(SplitlabError), worker.calls.errors_waiting():
                times = worker.calls.ask("times", [number for number, *_ in marks])
                for (_, *what), span in zip(marks, times, strict=True):
                    if span:
                        self._spans.append(Span(*what, *(moment - worker.clock_offset for moment in span)))  # type: ignore[arg-type]
            del self._marks[worker]
        labels = [f"worker ({d.device})" if isinstance(d, Worker) else f"here ({d})" for d in self.devices]
        return Timeline(labels, sorted(self._spans, key=lambda span: span.start))

    def _begin(self, stage: int, kind: str, microbatch: int | None) -> None:
        self._current = stage, kind, microbatch
        if isinstance(device := self.devices[stage], Worker):
            number = next(self._numbers)
            device.calls.mark(number, kind)
            self._marks.setdefault(device, []).append((number, stage, kind, microbatch))
        else:
            self._open.append((stage, kind, microbatch))
            self._opened_at = time.perf_counter()

    def _close_spans(self) -> None:
        """A stage of this process isn't working while it waits for a worker."""
        if not self._open:
            return
        start, now, pieces = self._opened_at, time.perf_counter(), []
        for began, ended in sorted(wait for worker in self.workers for wait in _since(start, worker.calls.waits)):
            pieces.append((start, began))
            start = ended
        pieces.append((start, now))
        longest = max(end - start for start, end in pieces)
        # The others are the moments that it takes to ask for the next thing to wait for.
        pieces = [(start, end) for start, end in pieces if end - start >= longest / 4]
        self._spans += [Span(*what, *piece) for what in self._open for piece in pieces]
        self._open = []


def _since(moment: float, waits: Sequence[tuple[float, float]]) -> Iterator[tuple[float, float]]:
    return itertools.takewhile(lambda wait: wait[0] >= moment, reversed(tuple(waits)))  # Other threads add to it.
