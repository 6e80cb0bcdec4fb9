"""What the stages of one model need to know. Each survey only adds to it, so a path once seen stays possible."""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ...core.internals.calls import has_hooks, slots_of
from .names import CannotCut, check_order, nothing_after, offer
from .places import crossing, enclosing, final_call, obstacle, possible
from .survey import Call, Survey, Value
from .watcher import dotted, part, tensors_of


@dataclass
class Cut:
    """What crosses one cut. Tensors go by the names that a :class:`Watcher` gives them."""

    name: str
    module: str = ""
    """The module whose return is the cut."""
    needed: set[str] = field(default_factory=set)
    """The tensors that cross."""
    variables: set[str] = field(default_factory=set)
    """The local variables that hold them."""
    views: set[str] = field(default_factory=set)
    """Those that share their memory with one of the model's own tensors."""
    described: set[str] = field(default_factory=set)
    """The tensors of which only shape and dtype cross."""
    usual: str | None = None
    """The notes that go without saying when one bare tensor crosses."""


@dataclass
class Plan:
    cuts: list[Cut]
    opened: dict[str, int] = field(default_factory=dict)
    """The modules whose Python a replay runs, if they are given at least this many containers. It skips the others.

    So a block that had to be opened for filling a cache is closed again in a pass without one.
    """
    visible: set[str] = field(default_factory=set)
    """The modules that an opened one may call."""
    known: set[str] = field(default_factory=set, compare=False)
    """The tensors that a survey has seen before the last cut."""
    objects: list[Any] = field(default_factory=list)
    """The classes and functions that notes refer to by number."""
    assigned: set[tuple[str, str]] = field(default_factory=set)
    """The attributes that forward sets, by module and name."""
    slots: dict[tuple[str, str], int] = field(default_factory=dict)
    """Those of opened modules, each with the first stage that sets it."""
    runs: dict[str, set[int]] = field(default_factory=dict)
    """The stages in which each module runs."""
    uses: dict[str, set[int]] = field(default_factory=dict)
    """The stages that use each of the model's own tensors."""
    shared_state: set[str] = field(default_factory=set)
    """The attributes that one stage sets, and another may read in the next pass."""
    effects: bool = False
    """Whether a replay may change Python objects, and so has to be undone."""

    def opens(self, module: str, containers: int) -> bool:
        return module in self.opened and containers >= self.opened[module]

    def locate(self, survey: Survey) -> list[Call]:
        """The calls that the cuts follow."""
        calls = []
        for cut in self.cuts:
            call = final_call(survey, cut.name)
            reason = obstacle(survey, call, crossing(survey.values, call.end) if call else [])
            if call is None or reason:
                raise CannotCut([cut.name], str(reason), offer(possible(survey), cut.name))
            if call.end == survey.end:
                raise nothing_after(cut.name, possible(survey))
            calls.append(call)
        check_order([cut.name for cut in self.cuts], [call.end for call in calls])
        return calls

    def learn(self, survey: Survey, also_open: Iterable[str] = ()) -> None:
        stops = self.locate(survey)
        self._learn_replay(survey, stops, set(also_open))
        self._learn_crossings(survey, stops)
        self._learn_owners(survey, [call.end for call in stops])

    def _learn_replay(self, survey: Survey, stops: list[Call], wanted: set[str]) -> None:
        """Open the modules around the cuts, those before them that leak, and those that are ``wanted``."""
        early = [*stops, *(call for calls in survey.calls.values() for call in calls if call.start < stops[-1].end)]
        self.opened |= {outer.name: 0 for call in stops for outer in enclosing(call)}
        for call in early:
            if call.leaks or call.name in wanted or self.opens(call.name, call.containers):
                for each in (call, *enclosing(call)):
                    self.opened[each.name] = min(each.containers, self.opened.get(each.name, each.containers))
        self.visible |= {call.name for call in early if call.parent and call.parent.name in self.opened}
        self.visible |= {name for name in self._uncalled(survey) if name not in self.runs}
        self.objects += [new for new in survey.objects.values() if all(new is not old for old in self.objects)]
        self.effects |= survey.has_effects
        self.effects |= any(has_hooks(survey.modules[name]) for name in self.opened if name in survey.modules)

    def _learn_crossings(self, survey: Survey, stops: list[Call]) -> None:
        def names(values: Iterable[Value], time: float) -> set[str]:
            named = (entry for value in values for entry in value.names)
            return {name for name, scope, when in named if when <= time and scope.name in self.opened}

        for cut, call in zip(self.cuts, stops, strict=True):
            cut.module, values = call.name, set(crossing(survey.values, call.end))
            cut.needed |= names(values, call.end)
            cut.variables |= {name for name, value in call.variables.items() if value in values}
            cut.views |= names((value for value in values if value.memory in survey.own_memory), call.end)
            cut.described |= names({value for value in survey.values if value.asked > call.end} - values, call.end)
        self.known |= names(survey.values, stops[-1].end)

    def _learn_owners(self, survey: Survey, times: list[float]) -> None:
        """Which stages run each module, use each tensor and set each attribute. The cuts fall at ``times``."""

        def stage(time: float) -> int:
            return bisect.bisect_left(times, time)

        for name, calls in survey.calls.items():
            for call in calls:
                spanned = range(stage(min(call.start + 1, call.end)), stage(call.end) + 1)
                self.runs.setdefault(name, set()).update(spanned)
        for name, moments in survey.uses.items():
            self.uses.setdefault(name, set()).update(map(stage, moments))
        self.assigned |= survey.assigned.keys()
        for (name, key), assigned in survey.assigned.items():
            if name in self.opened:
                stages = {stage(time) for time in assigned}
                self.slots[name, key] = min(self.slots.get((name, key), len(times)), *stages)
                if max(stages) > min(self.runs[name]):
                    self.shared_state.add(dotted(name, key))
        for (name, key), first in self.slots.items():
            # Such an attribute is one more input, of the first stage that assigns it.
            reader = max(map(stage, survey.uses.get(dotted(name, key), ())), default=0)
            for cut in self.cuts[first:reader]:
                cut.needed |= {part(slot_site(name, key), index) for index in range(survey.held[dotted(name, key)])}

    def _uncalled(self, survey: Survey) -> Iterable[str]:
        """Modules beside those that were called, which a branch may call another time."""
        waiting = [survey.modules[name] for name in self.opened if name in survey.modules]
        while waiting:
            for child in waiting.pop().children():
                if (name := survey.names[id(child)]) not in survey.calls and name not in self.visible:
                    waiting.append(child)
                    yield name


def slot_site(module: str, key: str) -> str:
    return f"attribute {dotted(module, key)}"


def homes(plan: Plan, model: nn.Module) -> dict[str, set[int]]:
    """The stages that each module and each of its tensors belong to, by name.

    What no survey has seen in use goes with its neighbour, so that a layer which runs only now and then is there.
    """
    names = {id(module): name for name, module in model.named_modules()}
    found: dict[str, set[int]] = {}

    def visit(name: str, module: nn.Module, nearby: int) -> int:
        own = {dotted(name, key) for key, _ in tensors_of(module)}
        seen = plan.runs.get(name) or set().union(*(plan.uses.get(tensor, ()) for tensor in own))
        stages = found[name] = set(seen)
        nearby = min(seen, default=nearby)
        for child in slots_of(module).values():
            if child is not None:
                if names[id(child)] not in found:
                    nearby = visit(names[id(child)], child, nearby)
                if not seen:
                    stages |= found[names[id(child)]]
        if not stages:
            stages.add(nearby)
        for tensor in own:
            found[tensor] = plan.uses.get(tensor) or {min(stages)}
        return max(stages)

    visit("", model, 0)
    return found
