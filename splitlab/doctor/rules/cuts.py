"""A weight's values reach the loss, and no gradient comes back to it."""

import functools
import re

from ...core.lines import Author
from ..events import Backward, End, Raised, Update
from ..findings import Related
from ..records import UNCUT, Cuts, Earlier, GraphCut, Leaf, Site, mask_of, merged, union
from ..source import line_of
from .base import Rule, Trained


class CutGraph(Rule):
    """An optimizer holds a weight that never gets a gradient, and a cut lies between that weight and the loss."""

    def start(self) -> None:
        self.hidden_by: dict[Leaf, GraphCut] = {}  # The cut between a weight and the loss before its step.
        self.escapes: dict[Leaf, list[GraphCut]] = {}  # What has turned its values into numbers before every step.
        self.in_graphs = 0  # The leaves behind any loss.

    def on_backward(self, backward: Backward) -> None:
        self.in_graphs |= union(root.mask for root in backward.roots)

    def on_update(self, update: Update) -> None:
        if update.fresh != update.mask:
            self._find_cuts([leaf for leaf in update.leaves if leaf.requires_grad])

    def on_end(self, end: End) -> None:
        if end.raised and end.raised.backward and "does not require grad and" in end.raised.message:
            self._no_graph(end.raised, end.raised.backward, end.leaves)
        if not any(leaf.optimizer for leaf in end.leaves):  # An update by hand looks at each .grad.
            self._find_cuts([leaf for leaf in end.leaves if leaf.inspected])

        # Blame the cut of each weight that never got a gradient, unless the weight looks like a target network's.
        learning = [leaf for leaf in end.leaves if leaf.signal and (leaf.optimizer or leaf.is_parameter)]
        trained = Trained(learning)
        for leaf in self.unexplained(end.leaves):
            returning = [cut for cut in self.escapes.get(leaf, []) if cut.returns]  # The other numbers are only logged.
            cuts = [self.hidden_by[leaf]] if leaf in self.hidden_by else returning
            if cuts and not (leaf.backwards or leaf.given or (learning and trained.has_target(leaf))):
                self._cut_off(cuts[0], [leaf])
            elif leaf.stepped and self.history.recent and not (cuts or leaf.bit & self.in_graphs or leaf.backwards):
                for site in [site for site in leaf.uses if site.author is Author.USER][:1]:
                    self.say("cut-graph.unused", site, leaf.bit, note=True)

        # A weight can also have had gradients, and get none from the loss that its optimizer now steps after.
        for optimizer, (steps, backward) in self.history.idle.items():
            leaves = [leaf for leaf in self.unexplained(optimizer.leaves) if leaf.requires_grad and not leaf.given]
            if steps > 1 and backward and not backward.used and not any(leaf.follows for leaf in leaves):
                for cut in widest(backward.cuts, mask_of(leaves) & ~backward.mask)[:1]:
                    self._cut_off(cut, [leaf for leaf in leaves if leaf.bit & backward.cuts[cut]])
        if (self.history.backwards or end.raised) and not self.findings.kinds:
            self._nothing_to_apply(end)

    def _find_cuts(self, leaves: list[Leaf]) -> None:
        """For those that have never had a gradient, look for what hides them from the latest losses."""
        starved = [leaf for leaf in leaves if not leaf.backwards and leaf not in self.hidden_by]
        mask, recent = mask_of(starved), list(self.history.recent)[:8]
        if not (mask and recent):
            return
        for backward in recent:
            for cut in widest(backward.cuts, mask):
                self.hidden_by = {leaf: cut for leaf in starved if leaf.bit & backward.cuts[cut]} | self.hidden_by
        escaped = functools.reduce(merged, [backward.escaped for backward in recent], UNCUT)
        cuts = widest(escaped, mask)
        for leaf in starved:
            if self.escapes.get(leaf) != []:
                self.escapes[leaf] = [cut for cut in cuts if escaped[cut] & leaf.bit]

    def _nothing_to_apply(self, end: End) -> None:
        """No cut is to blame, and yet the loop uses a gradient that isn't there, or steps with every weight frozen."""
        weights = [leaf for leaf in end.leaves if leaf.is_parameter or leaf.optimizer or leaf.changed]
        trains = any(leaf.requires_grad or leaf.backwards or leaf.given or leaf.changed for leaf in weights)
        if (raised := end.raised) and raised.missing and "NoneType" in raised.message:
            site, node = raised.missing
            for leaf in weights if (site.file, site.line) == (raised.site.file, raised.site.line) else ():
                if leaf.node is node and not leaf.backwards:
                    self.say("cut-graph.none", site, leaf.bit, name=leaf)
        elif self.history.updates > 1 and weights and not trains:
            self._all_frozen("cut-graph.nothing-trains", weights, end.site, {})

    def _all_frozen(self, key: str, leaves: list[Leaf], backward: Site, related: Related) -> None:
        """Blame the line that froze the newest weights, which are most likely the ones meant to train."""
        frozen = [leaf for leaf in leaves if leaf.is_parameter and not leaf.requires_grad]
        where = (frozen[-1].frozen or Earlier("requires_grad", backward)) if frozen else backward
        self.say(key, where, mask_of(frozen), related, fix="cut-graph.frozen")

    def _cut_off(self, cut: GraphCut, leaves: list[Leaf]) -> None:
        if mask := mask_of(leaf for leaf in leaves if not self._rebinds(cut, leaf)):
            self.blame("cut-graph.line", cut, mask)

    def _rebinds(self, cut: GraphCut, leaf: Leaf) -> bool:
        """`z = z.clamp(...)` is meant to change an optimized tensor, so giving it a graph would be no cure."""
        if leaf.is_parameter or not leaf.optimizer or cut.how not in ("detach", "copy", "no_grad"):
            return False
        lines = range(cut.site.line, cut.site.line + (4 if cut.how == "no_grad" else 1))  # A `with`, and its body.
        text = "\n".join(line_of(Site(cut.site.file, line)) for line in lines)
        if leaf.backwards:
            rebinds = f"{leaf.name.rpartition('.')[2]} = " in text
        else:  # If its name is still its own at the first backward, it hasn't been replaced.
            rebinds = not leaf.name.isidentifier() and bool(re.search(r"([\w.]+) = .*(?<![\w.])\1\b", text))
        if rebinds:
            self.say("never-updated.rebound", cut.site, leaf.bit)
        return rebinds

    def _no_graph(self, raised: Raised, backward: Backward, leaves: list[Leaf]) -> None:
        hidden = backward.cuts if widest(backward.cuts, -1) else backward.escaped | backward.cuts
        cuts = widest(hidden, mask_of(leaf for leaf in leaves if leaf.optimizer)) or widest(hidden, -1)
        cuts.sort(key=lambda cut: cut not in backward.cuts and not cut.returns)
        # For a second derivative, it is the first one that has no graph.
        cuts = cuts or [cut for cut in backward.cuts if cut.how == "gradient"]
        related = {"Backward fails at": raised.site}
        if not cuts and backward.constant:
            self.say("cut-graph.constant", backward.constant, 0, related)
        elif not cuts:
            self._all_frozen("cut-graph.frozen", leaves, raised.site, related)
        elif not any(self._rebinds(cuts[0], leaf) for leaf in leaves if leaf.bit & hidden[cuts[0]]):
            self.blame("cut-graph.no-graph", cuts[0], hidden[cuts[0]], related)


def widest(cuts: Cuts, mask: int) -> list[GraphCut]:
    """The cuts that hide some of ``mask``: first the one that hides most, then the latest."""
    found = [cut for cut in cuts if cuts[cut] & mask and cut.how != "gradient" and cut.site.author < Author.SPLITLAB]
    return sorted(found, key=lambda cut: ((cuts[cut] & mask).bit_count(), cut.time), reverse=True)
