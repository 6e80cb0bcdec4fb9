"""One term of the loss adds to its value, and a cut keeps it out of its gradient."""

from ...core.lines import Author
from ..events import Backward, End, Update
from ..records import Cuts, GraphCut, Site, mask_of
from .base import Rule


class DeadTerm(Rule):
    """A cut takes one term out of the loss's gradient. The other terms still train the weights, which hides it."""

    def start(self) -> None:
        # Each line's last backward, with the slope and the cuts of each term. It is judged once the step is over.
        self.waiting: dict[Site, tuple[Backward, list[tuple[int, Cuts]]]] = {}
        self.updated = 0  # The leaves that have been updated since.
        self.dead: dict[tuple[Site, frozenset[GraphCut]], Cuts] = {}  # For each term, what each of its cuts hides.
        self.alive: set[tuple[Site, GraphCut]] = set()
        self.draws: dict[GraphCut, tuple[int, int]] = {}  # The leaves behind each, and those that its backward reaches.
        self.scored: set[GraphCut] = set()  # Draws that meet their distribution again, as in `log_prob`.

    def on_backward(self, backward: Backward) -> None:
        if self.updated:
            self._judge(self.updated)
        if backward.accumulates and backward.cuts and len(backward.terms) > 1:
            self.waiting[backward.site] = backward, [(term.slope, term.cuts) for term in backward.terms]
        for cut, hidden in backward.cuts.items() if backward.count <= 4 else ():
            if cut.how == "sample" and cut.site.author is Author.USER:
                after = [node for node in backward.nodes if cut in node.cuts]
                if any(node.slope & hidden and not node.is_term for node in after):
                    self.scored.add(cut)
                elif any(node.uses for node in after):
                    self.draws[cut] = hidden, backward.mask

    def on_update(self, update: Update) -> None:
        self.updated |= update.fed

    def _judge(self, updated: int) -> None:
        """A term is alive if it sends a gradient to an updated weight, or to an input whose gradient is read."""
        for site, (backward, terms) in self.waiting.items():
            read = mask_of(leaf for leaf in backward.leaves if leaf.inspected and not leaf.is_parameter)
            for slope, cuts in terms:
                if slope & (updated | read):
                    self.alive.update((site, cut) for cut in cuts)
                elif hiding := {cut: cuts[cut] & updated for cut in cuts if cuts[cut] & backward.mask & updated}:
                    self.dead[site, frozenset(cuts)] = hiding
        self.waiting, self.updated = {}, 0

    def on_end(self, end: End) -> None:
        self._judge(self.updated)
        for (site, _), hiding in self.dead.items():
            cuts = [cut for cut in hiding if not cut.rejoined and (site, cut) not in self.alive]
            cuts = [cut for cut in cuts if cut.site.author is Author.USER]
            # One cut is enough to kill a term, and those beside it, such as a detached baseline, are deliberate.
            if cuts and self.findings.blamed.isdisjoint(hiding):
                cut = min(cuts, key=lambda cut: (cut.how in ("sample", "no_grad"), cut.how == "detach", -cut.time))
                self.blame("dead-term.cut", cut, hiding[cut], {"The loss is used at": site})
        for cut, (hidden, reached) in self.draws.items():
            mask = mask_of(leaf for leaf in self.unexplained(end.leaves) if leaf.bit & hidden and leaf.optimizer)
            if mask and cut not in self.scored and not mask & ~reached:
                self.blame("dead-term.draw", cut, mask)
