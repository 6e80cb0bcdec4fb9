"""Graphs that pile up from step to step, and the line that holds on to them."""

import itertools
import weakref
from collections import Counter, deque
from dataclasses import dataclass

from torch import Tensor, nn

from ..facts import Stamp, Step, sources_of
from ..scope import Found, search
from ..sites import Origin, Site
from ..tripwire import Tripwire
from .base import Rule


@dataclass
class Pile:
    """A container of graph tensors from one line, or one tensor whose graph runs through all the steps."""

    name: str
    made: Site
    certain: bool  # Whether it is large enough to report without having been seen to grow.
    spent: bool  # Whether its graphs had been backpropagated. If not, a later backward may yet want them.
    oldest: "weakref.ref[Step] | None"
    retained: Site | None
    line: Site | None = None
    window: bool = False


class GrowingGraph(Rule):
    def start(self) -> None:
        self.steps: weakref.WeakSet[Step] = weakref.WeakSet()
        self.alive, self.threshold = 0, 2
        self.piles: dict[Site, Pile] = {}
        self.searched: set[tuple[int, ...]] = set()
        self.tripwire = Tripwire(self.recorder.sites)

    def step_ended(self) -> None:
        alive, before = len(self.steps), self.alive
        for pile in self.piles.values():
            if pile.oldest and pile.oldest() is None:  # The oldest has gone: a sliding window, unless all have.
                pile.oldest, pile.window = None, alive >= before
        if alive >= self.threshold:
            self.threshold = alive + 1 + alive // 4
            self._search(across_steps=True)
        self.alive = alive
        self.steps.add(self.lineage.step)

    def repeated(self, site: Site, count: int) -> None:
        """A validation loop has no steps, and no backward to free anything."""
        frames = self.recorder.sites.user_frames()
        loop = list(itertools.takewhile(lambda frame: frame.f_code.co_name != "forward", frames))
        key = (count, *(frame.f_lineno for frame in loop[:8]))
        if key not in self.searched and site.origin < Origin.SPLITLAB:
            self.searched.add(key)
            self._search(across_steps=False)

    def _search(self, across_steps: bool) -> None:
        boxes: dict[tuple[int, Site], tuple[Found, list[Found]]] = {}
        singles: dict[Site, Found] = {}
        for found in search(self.recorder.sites, everywhere=False):
            stamp = self.lineage.stamp_of(found.value) if found.holds(Tensor) else None
            if stamp and stamp.site and (across_steps or not stamp.site.reached):
                singles.setdefault(stamp.site, found)
                # A list of models is not a leak, though each may remember its last output.
                for box in itertools.takewhile(lambda link: not link.holds(nn.Module), found.path()):
                    if box.holds((list, tuple, dict, deque)):
                        boxes.setdefault((id(box.value), stamp.site), (box, []))[1].append(found)
        if [site for site, found in list(singles.items())[:64] if self._chain(site, found, across_steps)]:
            return
        settled = {site for site, pile in self.piles.items() if pile.line}
        # The innermost container that has several steps' tensors is the one that grows.
        for (_, site), (box, items) in sorted(boxes.items(), key=lambda entry: -len(list(entry[1][0].path()))):
            if site not in settled and self._box(site, box, [item.value for item in items], across_steps):
                settled.add(site)

    def _chain(self, site: Site, found: Found, across_steps: bool) -> bool:
        """`total += loss`: the line's result is an operand of its next run."""
        graph = self.lineage.graph([found.value.grad_fn])
        links = [stamp for stamp in graph.stamps.values() if stamp.site is site and stamp.dims >= 0]
        if not links:
            return False
        if across_steps:
            crosses = (
                graph.stamps[source].site is site and graph.stamps[source].step is not stamp.step
                for node, stamp in graph.stamps.items()
                for source in filter(None, sources_of(node))
            )
            size = len({stamp.step for stamp in links}) if any(crosses) else 0
        else:
            joins = [link for link in links if link.op == "cat" or (link.dims == 0 and link.op.endswith("add"))]
            size = min(len(joins), _passes(list(graph.stamps.values()))) if links[-1] in joins else 0
        if size > 1 and site not in self.piles:
            pile = self.piles[site] = _pile(str(found), site, True, links, list(graph.stamps.values()))
            # A plain variable gets its value from a call in the loop; an attribute, where it is computed.
            line = site if found.parent else site.seen_from(self.recorder.sites.here())
            pile.line, pile.oldest = links[-1].stored or line, None
        return size > 1

    def _box(self, site: Site, box: Found, tensors: list[Tensor], across_steps: bool) -> bool:
        held = list(filter(None, map(self.lineage.stamp_of, tensors)))
        if len(held) < 2 or getattr(box.value, "maxlen", None):
            return len(held) > 1
        stamps = list(self.lineage.graph(tensor.grad_fn for tensor in tensors[-8:]).stamps.values())
        size = len({stamp.step for stamp in held}) if across_steps else min(len(held), _passes(stamps))
        if size > 1 and (all(stamp.passed for stamp in held[:-1]) or not site.reached):
            window = site in self.piles and self.piles[site].window
            pile = self.piles[site] = _pile(str(box), site, across_steps and size > 2, held, stamps)
            pile.window, pile.oldest = window, pile.oldest if across_steps else None
            self.tripwire.watch(box.value, lambda line: setattr(pile, "line", line))
        return size > 1

    def finish(self, error: BaseException | None) -> None:
        self.tripwire.disarm()
        faults = {finding.kind for finding in self.findings.written_out(self.leaves)}
        for site, pile in self.piles.items() if not faults & {"freed-graph", "overwritten"} else ():
            if pile.window or (not pile.spent and site.reached) or (pile.line is None and not pile.certain):
                continue
            if not pile.spent and self.findings.explained:  # It has no backward because of the other finding.
                continue
            held = "Their nodes stay in memory" if pile.spent and not pile.retained else "All that they saved stays too"
            message = f"`{pile.name}` holds on to one more graph at each step. {held}."
            fix = "Keep `.item()` or `.detach()` of the value. Where nothing is trained, use `torch.no_grad()`."
            related = {"The value is made at": pile.made, "The graph is retained at": pile.retained}
            self.say("growing-graph", pile.line or pile.made, message, fix, related=related)


def _pile(name: str, site: Site, certain: bool, held: list[Stamp], graph: list[Stamp]) -> Pile:
    oldest = min(filter(None, (stamp.step for stamp in held)), key=lambda step: step.number)
    retained = next((stamp.passed for stamp in reversed(graph) if stamp.passed and not stamp.freed), None)
    return Pile(
        name, held[-1].stored or site, certain, any(stamp.passed for stamp in held), weakref.ref(oldest), retained
    )


def _passes(stamps: list[Stamp]) -> int:
    """How many times the same line has used the same weights."""
    return max(Counter((stamp.site, stamp.uses) for stamp in stamps if stamp.uses).values(), default=0)
