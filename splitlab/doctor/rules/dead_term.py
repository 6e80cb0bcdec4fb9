"""One term of the loss's sum has lost its graph, so the weights train as if it weren't there."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from ..facts import Backward, Cut, Graph, Leaf, Taint, Update, kind_of, sources_of
from ..operations import names
from ..sites import Origin, Site
from .base import Rule
from .cuts import explain

_SUMS = names("Add Sub Rsub Stack Cat")
_PASSES = names("Neg Sum Mean View Squeeze Unsqueeze ToCopy Clone Alias")


class Term(NamedTuple):
    slope: int  # The leaves that it sends a gradient to.
    taint: Taint


class DeadTerm(Rule):
    def start(self) -> None:
        self.waiting: dict[Site, tuple[int, list[Term]]] = {}
        self.updated = self.consumed = 0
        self.dead: dict[Cut, tuple[Site, int]] = {}
        self.alive: set[tuple[Site, Cut]] = set()

    def before_backward(self, backward: Backward) -> None:
        if self.updated:
            self._judge()
        if backward.is_loss:
            terms = list(_terms(backward.graph, backward.outputs))
            if backward.accumulates and backward.taint and len(terms) > 1:
                self.waiting[backward.site] = backward.mask, terms

    def read(self, tensor: Tensor, leaf: Leaf | None, present: bool) -> None:
        if leaf and not leaf.is_parameter:
            self.consumed |= leaf.bit

    def before_update(self, update: Update) -> None:
        self.updated |= update.fed

    def _judge(self) -> None:
        for site, (mask, terms) in self.waiting.items():
            for term in terms:
                for cut, hidden in term.taint.items():
                    if term.slope & (self.updated | self.consumed):
                        self.alive.add((site, cut))
                    elif hidden & mask & self.updated:
                        self.dead[cut] = site, hidden & self.updated
        self.waiting, self.updated, self.consumed = {}, 0, 0

    def finish(self, error: BaseException | None) -> None:
        self._judge()
        for cut, (site, mask) in self.dead.items():
            if not cut.rejoined and (site, cut) not in self.alive and cut.site.origin is Origin.USER:
                cause, fix = explain(cut)
                message = f"A term of the loss adds to its value but not to its gradient: {cause}."
                self.say("dead-term", cut.site, message, fix, self.leaves.within(mask), {"The loss is used at": site})


def _terms(graph: Graph, outputs: list[Tensor]) -> Iterator[Term]:
    """Take the loss apart at its sums and constant factors."""
    stack, seen = [(output.grad_fn, True) for output in outputs], set()
    while stack:
        node, unweighted = stack.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        stamp, sources = graph.stamps[node], sources_of(node)
        stamp.is_term = True
        for cut in stamp.cuts:
            cut.rejoined = True
        kind = kind_of(node)
        scales = (kind == "Mul" and (None in sources or len(sources) == 1)) or (kind == "Div" and not any(sources[1:]))
        if kind not in _SUMS and kind not in _PASSES and not scales:
            yield Term(stamp.slope, stamp.taint)
            continue
        if stamp.entered:
            # A baseline inside a weighted sum, or the constant of a straight-through form, is meant to be there.
            added = kind in _SUMS and (stamp.dims == 0 or (stamp.dims == 1 and unweighted))
            yield Term(0 if added else stamp.slope, stamp.entered)
        stack += [(source, unweighted and not (scales and stamp.entered)) for source in sources]
