"""What the stages of one model need to know. Each trace only adds to it, so a path once seen stays possible."""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..core.internals.modules import has_hooks, slots_of
from ..split.names import offer
from .encoding import held_tensors, identity
from .intercept import dotted, own_tensors, tensor_name
from .refusals import cannot_cut, check_order, nothing_after
from .trace import Activation, ModuleCall, Trace, crossing_at

_NOT_CALLED = "it isn't called in this pass, for this input and mode or by chance (calling its forward doesn't count)"


@dataclass
class CutPlan:
    """The sets hold names of tensors, as an ``Interceptor`` gives them."""

    name: str
    module: str = ""  # The module whose return is the cut.
    needed: set[str] = field(default_factory=set)  # These cross.
    in_variables: set[str] = field(default_factory=set)  # Any other tensor in a variable is new, and crosses too.
    shape_only: set[str] = field(default_factory=set)  # Of these, the shape, dtype and device cross.
    views: set[str] = field(default_factory=set)  # These share memory with one of the model's own tensors.
    usual_notes: str | None = None  # The example's, if one tensor crossed with them. A bare tensor implies them.


@dataclass
class StagePlan:
    cuts: list[CutPlan]
    entered: dict[str, int] = field(default_factory=dict)
    """The modules whose Python a replay runs, if they are given at least this many containers.

    So a block that is entered because it fills a cache is skipped again in a pass without one.
    """
    intercepted: set[str] = field(default_factory=set)  # The modules that the entered ones call.
    known: list[Any] = field(default_factory=list)  # The classes and functions that notes refer to.
    runs: dict[str, set[int]] = field(default_factory=dict)  # The stages in which each module runs.
    uses: dict[str, set[int]] = field(default_factory=dict)  # The stages that use each of the model's own tensors.
    assigned: dict[tuple[str, str], set[int]] = field(default_factory=dict)  # The stages that set each attribute.
    changes_python: bool = False  # Whether a replay may change Python objects, and so has to be undone.
    is_eager: bool = False  # Whether a replay enters compiled code, which must then run as it was written.

    def enters(self, module: str, containers: int) -> bool:
        return module in self.entered and containers >= self.entered[module]

    def learn(self, trace: Trace, also_enter: Iterable[str] = ()) -> None:
        stops = [_call_before(cut.name, trace) for cut in self.cuts]
        check_order([cut.name for cut in self.cuts], [call.end for call in stops])
        self._learn_replay(trace, stops, set(also_enter))
        for cut, call in zip(self.cuts, stops, strict=True):
            self._learn_crossing(trace, cut, call)
        self._learn_stages(trace, [call.end for call in stops])

    def _learn_replay(self, trace: Trace, stops: list[ModuleCall], also_enter: set[str]) -> None:
        early = [*stops, *(call for calls in trace.calls.values() for call in calls if call.start < stops[-1].end)]
        self.entered |= {caller.name: 0 for call in stops for caller in call.callers}
        for call in early:
            if call.has_side_effects or call.name in also_enter or self.enters(call.name, call.containers):
                for each in (call, *call.callers):
                    self.entered[each.name] = min(each.containers, self.entered.get(each.name, each.containers))
        self.intercepted |= {call.name for call in early if call.callers and call.callers[0].name in self.entered}
        self.is_eager |= any(call.wrapper and call.name in self.entered for call in early)
        present = set(map(identity, self.known))
        self.known += [known for key, known in trace.known.items() if key not in present]
        hooked = any(has_hooks(module) for name, module in trace.modules.items() if name in self.entered)
        self.changes_python |= hooked or bool(trace.assigned)

    def _learn_crossing(self, trace: Trace, cut: CutPlan, call: ModuleCall) -> None:
        def names(activations: Iterable[Activation]) -> set[str]:
            named = (entry for each in activations for entry in each.names)
            return {name for name, caller, time in named if time <= call.end and caller in self.entered}

        crossing = crossing_at(call.end, trace.activations)
        cut.module = call.name
        cut.needed |= names(crossing)
        cut.in_variables |= names(call.variables)
        cut.shape_only |= names(each for each in trace.activations if each.shape_read > call.end)
        cut.views |= names(each for each in crossing if each.memory in trace.own_memory)

    def _learn_stages(self, trace: Trace, ends: list[float]) -> None:
        def stage(time: float) -> int:
            return bisect.bisect_left(ends, time)

        for name, calls in trace.calls.items():
            for call in calls:
                spanned = range(stage(min(call.start + 1, call.end)), stage(call.end) + 1)
                self.runs.setdefault(name, set()).update(spanned)
        for path, times in trace.uses.items():
            self.uses.setdefault(path, set()).update(map(stage, times))
        for attribute, times in trace.assigned.items():
            if attribute in trace.changed or attribute[0] not in self.entered:  # An entered module sets it again.
                self.assigned.setdefault(attribute, set()).update(map(stage, times))
        # What the last pass left in such an attribute is one more input, of the first stage that sets it.
        for (name, key), setters in self.assigned.items():
            last_reader = max(map(stage, trace.uses.get(dotted(name, key), ())), default=0)
            for cut in self.cuts[min(setters) : last_reader]:
                count = len(held_tensors(vars(trace.modules[name]).get(key)))
                cut.needed |= {tensor_name(f"attribute {dotted(name, key)}", position) for position in range(count)}

    def owners(self, model: nn.Module) -> dict[str, set[int]]:
        """The stages that each module and each of its tensors belong to, by name.

        What no trace has seen in use goes with its neighbour, so that a layer which runs only now and then is there.
        """
        names = {id(module): name for name, module in model.named_modules()}
        found: dict[str, set[int]] = {}

        def visit(name: str, module: nn.Module, neighbour: int) -> int:
            paths = {path for _, path, _ in own_tensors({name: module})}
            seen = self.runs.get(name) or set().union(*(self.uses.get(path, ()) for path in paths))
            stages = found[name] = set(seen)
            neighbour = min(seen, default=neighbour)
            for child in (child for child in slots_of(module).values() if child is not None):
                if names[id(child)] not in found:
                    neighbour = visit(names[id(child)], child, neighbour)
                if not seen:
                    stages |= found[names[id(child)]]
            if not stages:
                stages.add(neighbour)
            found.update({path: self.uses.get(path) or {min(stages)} for path in paths})
            return max(stages)

        visit("", model, 0)
        return found


def _call_before(cut: str, trace: Trace) -> ModuleCall:
    call = trace.last_call(cut)
    reason = _NOT_CALLED if call is None else trace.obstacle(call, crossing_at(call.end, trace.activations))
    if call is None or reason:
        raise cannot_cut([cut], str(reason), offer(trace.possible_cuts(), cut))
    if call.end == trace.end:
        raise nothing_after(cut, trace.possible_cuts())
    return call
