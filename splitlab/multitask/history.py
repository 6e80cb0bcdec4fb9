"""What GradNorm did, in bounded memory."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ..core.palette import CYCLE

if TYPE_CHECKING:
    from ..core.style import Plot

LIMIT = 1000
_NAMED = len(CYCLE)  # With more tasks than colours, a legend misleads.


class Record(NamedTuple):
    """One update: the weights that it started from and what it saw, keyed like the losses, or else NaN."""

    step: int
    weights: Any
    losses: Any
    norms: Any
    rates: Any


class History:
    """Evenly spaced records of the whole run, and the latest. When it is full, every second one is dropped."""

    def __init__(self, records: Sequence[Record] = (), stride: int = 1) -> None:
        self.records = list(records)
        self.stride = stride

    def add(self, record: Record) -> None:
        if self.records and self.records[-1].step % self.stride:
            self.records.pop()
        if len(self.records) == LIMIT:
            self.stride *= 2
            del self.records[1::2]
        self.records.append(record)

    def plot(self, names: Sequence[Any]) -> "Plot":
        from ..core.style import figure, plain

        plot, axes = figure(1, 3, size=(10, 3), sharex=True)
        steps = [record.step for record in self.records]
        panels: dict[str, list[Any]] = {
            "Weight": [record.weights for record in self.records],
            "Weight × gradient norm": [{n: r.weights[n] * r.norms[n] for n in names} for r in self.records],
            "Training rate (higher is slower)": [record.rates for record in self.records],
        }
        for ax, (title, rows) in zip(axes, panels.items(), strict=True):
            for task in names:
                points = [(step, row[task]) for step, row in zip(steps, rows, strict=True) if math.isfinite(row[task])]
                x, y = [step for step, _ in points], [value for _, value in points]
                ax.plot(x, y, linewidth=1.2, marker="o" if len(points) == 1 else "")
            seen = [row[task] for row in rows for task in names if row[task] > 0]
            if seen and max(seen) > 20 * min(seen):
                ax.set_yscale("log")
            ax.set_title(title, fontsize=10)
            ax.set_xlabel("update")
        if 0 < len(names) <= _NAMED:
            plot.legend(axes[0].lines, [plain(name) for name in names], loc="outside right center", frameon=False)
        return plot
