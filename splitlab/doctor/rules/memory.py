"""Graphs that pile up from step to step, or through an evaluation that has gradients on."""

from ..events import End
from .base import Rule


class GrowingGraph(Rule):
    """A variable holds on to more and more graphs."""

    def on_end(self, end: End) -> None:
        for growth in end.growths if not self.findings.kinds & {"freed-graph", "overwritten"} else ():
            # Without a backward through it, it may be waiting for the one that another finding prevents.
            if growth.window or (not growth.spent and self.findings.explained):
                continue
            if growth.line or (growth.across_steps and growth.size > 2):
                # A few results that are dropped again after an evaluation cost memory only for a moment.
                for_good = growth.is_total or growth.across_steps or (growth.outlives and not self.history.updates)
                related = {"The value is made at": growth.made, "The graph is retained at": growth.retained}
                note = not for_good and growth.size <= 20
                self.say("growing-graph.growth", growth.line or growth.made, 0, related, note, name=growth.name)
