"""When each stage worked during a step."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from ...core import palette

if TYPE_CHECKING:
    from ...core.style import Plot

# Each kind differs in its letter as well as its colour.
KINDS = {
    "forward": (palette.FORWARD, "F"),
    "loss": (palette.PURPLE, "L"),
    "backward": (palette.BACKWARD, "B"),
    "weights": (palette.RED, "W"),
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
        from ...core.style import figure

        if ax is None:
            _, ax = figure(size=(8, 1.1 + 0.5 * len(self.devices)))
        origin = min((span.start for span in self.spans), default=0.0)
        for kind, (colour, letter) in KINDS.items():
            spans = [span for span in self.spans if span.kind == kind]
            for stage in sorted({span.stage for span in spans}):
                bars = [((s.start - origin) * 1e3, (s.end - s.start) * 1e3) for s in spans if s.stage == stage]
                label = f"{letter} {kind}" if stage == spans[0].stage else None
                ax.broken_barh(bars, (stage - 0.35, 0.7), facecolors=colour, edgecolors="white", lw=0.6, label=label)
            for span in (span for span in spans if span.end - span.start > 0.035 * self.duration):
                text = letter if span.microbatch is None else f"{letter}{span.microbatch + 1}"
                ink = "white" if kind in ("forward", "weights", "update") else palette.INK
                middle = ((span.start + span.end) / 2 - origin) * 1e3
                ax.text(middle, span.stage, text, ha="center", va="center", fontsize=8, color=ink, clip_on=True)
        ax.set_yticks(range(len(self.devices)), self.devices)
        ax.set(ylim=(len(self.devices) - 0.5, -0.5), xlabel="milliseconds")
        ax.set_xlim(left=0)
        ax.grid(False, axis="y")
        ax.set_title(f"{self.duration * 1e3:.0f} ms, idle {self.idle:.0%}", loc="left", fontsize=10)
        if self.spans:
            style = {"fontsize": 8, "frameon": False, "handlelength": 1, "columnspacing": 1, "borderaxespad": 0}
            ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=5, **style)
        return ax.figure

    def _repr_png_(self) -> bytes:
        return self.plot().png()

    def __repr__(self) -> str:
        return f"<timeline of {len(self.devices)} stages: {self.duration * 1e3:.3g} ms>"
