"""Finds graphs that pile up: the variable that holds on to them, and the line that adds to it."""

import itertools
import weakref
from collections import Counter, deque
from typing import Any

from torch import Tensor, nn

from ...core.lines import Author
from ..events import Growth
from ..records import RecordedNode, Site, TrainingStep
from .state import State
from .tracer import LineTracer
from .variables import Found, search


class GrowthFinder:
    """Counts the steps whose graphs are still alive. Only when that number rises are the user's variables searched."""

    def __init__(self, state: State) -> None:
        self.sites, self.lineage = state.sites, state.lineage
        self._growths: dict[Site, Growth] = {}
        self._oldest: dict[Site, weakref.ref[Any]] = {}  # The first step that each holds, or else its first tensor.
        self._steps: weakref.WeakSet[TrainingStep] = weakref.WeakSet()
        self._alive, self._threshold = 0, 2
        self._searched: set[tuple[int, ...]] = set()
        self._tracer = LineTracer(state.sites)

    def step_ended(self) -> None:
        alive = len(self._steps)
        for site, oldest in list(self._oldest.items()):
            if self._growths[site].across_steps and oldest() is None:  # A sliding window, unless all have gone.
                self._growths[site].window = alive >= self._alive
                del self._oldest[site]
        if alive >= self._threshold:
            self._threshold = alive + 1 + alive // 4
            self._search(across_steps=True)
        self._alive = alive
        self._steps.add(self.lineage.step)

    def repeated(self, site: Site, count: int) -> None:
        """A validation loop has no steps, and no backward to free anything."""
        loop = list(itertools.takewhile(lambda frame: frame.f_code.co_name != "forward", self.sites.user_frames()))
        key = (count, *(frame.f_lineno for frame in loop[:8]))
        if key not in self._searched and site.author < Author.SPLITLAB:
            self._searched.add(key)
            self._search(across_steps=False)

    def finish(self) -> list[Growth]:
        self._tracer.stop()
        for site, oldest in self._oldest.items():
            self._growths[site].outlives = oldest() is not None
        return [growth for site, growth in self._growths.items() if growth.spent or not site.reached]

    def _search(self, across_steps: bool) -> None:
        boxes: dict[tuple[int, Site], tuple[Found, list[Tensor]]] = {}
        singles: dict[Site, Found] = {}
        for found in search(self.sites, everywhere=False):
            node = self.lineage.node_of(found.value) if found.holds(Tensor) else None
            if node and node.site and (across_steps or not node.site.reached):
                singles.setdefault(node.site, found)
                # A list of models is not a leak, though each may remember its last output.
                for box in itertools.takewhile(lambda link: not link.holds(nn.Module), found.path()):
                    if box.holds((list, tuple, dict, deque)):
                        boxes.setdefault((id(box.value), node.site), (box, []))[1].append(found.value)
        if [site for site, found in list(singles.items())[:64] if self._total(site, found, across_steps)]:
            return
        settled = {site for site, growth in self._growths.items() if growth.line and growth.across_steps}
        # The innermost container that has several steps' tensors is the one that grows.
        for (_, site), (box, tensors) in sorted(boxes.items(), key=lambda entry: -len(list(entry[1][0].path()))):
            if site not in settled and self._container(site, box, tensors, across_steps):
                settled.add(site)

    def _total(self, site: Site, found: Found, across_steps: bool) -> bool:
        """`total += loss`: the line's result is an operand of its next run."""
        graph = list(self.lineage.graph([found.value.grad_fn]).nodes.values())
        links = [node for node in graph if node.site is site and node.dims >= 0]
        if across_steps:
            crosses = (old and old.site is site and old.step is not node.step for node in graph for old in node.sources)
            size = len({node.step for node in links}) if any(crosses) else 0
        else:
            joins = [link for link in links if link.op == "cat" or (link.dims == 0 and link.op.endswith("add"))]
            size = min(len(joins), _passes(graph)) if joins and links[-1] in joins else 0
        if size > 1 and site not in self._growths:
            growth = self._add(site, found, size, links, graph)
            # A plain variable gets its value from a call in the loop; an attribute, where it is computed.
            growth.line = links[-1].stored or (site if found.parent else site.seen_from(self.sites.here()))
            growth.is_total = True
        return size > 1

    def _container(self, site: Site, box: Found, tensors: list[Tensor], across_steps: bool) -> bool:
        held = list(filter(None, map(self.lineage.node_of, tensors)))
        if len(held) < 2 or getattr(box.value, "maxlen", None):
            return len(held) > 1
        graph = list(self.lineage.graph([tensor.grad_fn for tensor in tensors[-8:]]).nodes.values())
        steps = sorted({node.step for node in held if node.step}, key=lambda step: step.number)
        size = len(steps) if across_steps else len(held) * min(len(held), 8, _passes(graph)) // min(len(held), 8)
        if size > 1 and (all(node.passed for node in held[:-1]) or not site.reached):
            before = self._growths.get(site)
            growth = self._add(site, box, size, held, graph)
            growth.across_steps, self._oldest[site] = (
                across_steps,
                weakref.ref(steps[0] if across_steps else tensors[0]),
            )
            if before:
                growth.window, growth.line = before.window, before.line
            self._tracer.watch(box.value, growth)
        return size > 1

    def _add(self, site: Site, found: Found, size: int, held: list[RecordedNode], graph: list[RecordedNode]) -> Growth:
        retained = next((node.passed for node in reversed(graph) if node.passed and not node.freed), None)
        self._growths[site] = Growth(
            str(found), held[-1].stored or site, size, any(node.passed for node in held), retained
        )
        return self._growths[site]


def _passes(graph: list[RecordedNode]) -> int:
    """How many times the same line has used the same weights."""
    return max(Counter((node.site, node.uses) for node in graph if node.uses).values(), default=0)
