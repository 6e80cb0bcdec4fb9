"""Noticing each call of a model's modules: a pass begins with the outermost, and a cut makes the next stage current."""

import functools
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from ..core.internals.calls import own_call, set_own_call
from ..core.internals.compiling import break_graph, forget_compiled_code, never_compiled
from ..core.internals.storages import no_torch_function
from ..remote.calls import Calls
from .routing import Route, current

if TYPE_CHECKING:
    from .placement import Placement


class CallWrapper:
    """Stands in for one module's ``__call__``, hooks included. Copies and pickles of the module leave it out."""

    def __init__(self, placement: "Placement", module: nn.Module, cuts_before: int) -> None:
        self.placement, self.module, self.cuts_before = placement, module, cuts_before
        self.earlier, self.call = own_call(module)
        self.cuts: dict[int, int] = {}
        """For a module that a cut follows: after which of its calls in a pass, and the stage that begins there."""
        self.stage: int | None = None
        """The stage in which a pass through the whole model first called it."""
        self.guess: int | None = None
        self.listed_with: set[int] = set()
        """The stages whose cut follows a member of the same ModuleList or Sequential."""
        self.has_weights = next(itertools.chain(module.parameters(), module.buffers()), None) is not None
        set_own_call(module, self, also_when_compiled=True)

    @never_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            break_graph()
        route = current.route
        if route is None or route.placement is not self.placement:
            return self.placement.run(self, args, kwargs)
        stage = route.stage
        self._go_to_own_stage(route)
        output = self.call(*args, **kwargs)
        if route.stage < stage:
            _enter(route, stage)
        return self._cut(route, output) if self.cuts else output

    def _go_to_own_stage(self, route: Route) -> None:
        """Usually that is the current one already."""
        route.lists_entered |= self.listed_with
        if self.stage is None:
            self._learn_stage(route)
        elif self.stage > route.stage:  # This pass has skipped a cut, as those of `generate` skip an encoder.
            _enter(route, self.stage)
        elif self.stage < route.stage and self.has_weights and not isinstance(self.placement.places[self.stage], Calls):
            _enter(route, self.stage)  # A front that is called again, for a second view, keeps that input here too.

    def _learn_stage(self, route: Route) -> None:
        if not route.is_whole_model:
            self.guess = route.stage if self.guess is None else self.guess
            return
        # LayerDrop may skip the block that a worker's stage ends with. What follows its list mustn't go to the worker.
        following = route.stage + 1
        has_been_skipped = self.has_weights and self.cuts_before >= following and following in route.lists_entered
        if (
            has_been_skipped
            and isinstance(route.place, Calls)
            and not isinstance(self.placement.places[following], Calls)
        ):
            _enter(route, following)
        self.stage = route.stage

    def _cut(self, route: Route, output: Any) -> Any:
        count = route.calls_so_far[self.module] = route.calls_so_far.get(self.module, 0) + 1
        if (stage := self.cuts.get(count)) is None:
            return output
        if stage < route.last_cut and route.is_whole_model:
            names = self.placement.cuts
            raise ValueError(
                f"at lists {names[route.last_cut - 1]!r} after {names[stage - 1]!r}, but it doesn't end later. "
                "List the cuts in the order in which they run."
            )
        route.last_cut = self.placement.reached = stage
        if stage > route.stage:
            with no_torch_function():
                route.enter_stage(stage, output)
                return route.hand_over(output)
        return output

    @functools.cached_property
    def modules(self) -> list[nn.Module]:
        return list(self.module.modules())

    def first_stage(self) -> int:
        """Where a call from outside begins. A checkpoint makes one, and so does a loop that calls the model's parts."""
        if self.stage is None and self.guess is None:
            self.guess = min(self.cuts_before, self.placement.reached)
        return self.stage if self.stage is not None else self.guess or 0

    def remove(self) -> None:
        call = own_call(self.module)[0]  # Another one, if the user has called `module.compile()` since.
        set_own_call(self.module, self.earlier if call is self else call)

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return type(None), ()


def _enter(route: Route, stage: int) -> None:
    with no_torch_function():
        route.enter_stage(stage)


def wrap_calls(placement: "Placement") -> list[CallWrapper]:
    named = list(placement.model.named_modules(remove_duplicate=False))
    cuts = [_last_to_run(placement.model, cut) for cut in placement.cuts]
    wrappers: dict[nn.Module, CallWrapper] = {}
    names_so_far: dict[nn.Module, int] = {}
    passed: list[str] = []
    for name, module in named:
        if module not in wrappers and (name in ("", *cuts) or not isinstance(module, torch.jit.ScriptModule)):
            wrappers[module] = CallWrapper(placement, module, sum(not name.startswith(f"{cut}.") for cut in passed))
        names_so_far[module] = names_so_far.get(module, 0) + 1
        if name in cuts:  # A module that is listed several times is taken to run once for each.
            wrappers[module].cuts[names_so_far[module]] = cuts.index(name) + 1
            passed.append(name)
    for stage, cut in enumerate(cuts, 1):
        if isinstance(parent := placement.model.get_submodule(cut.rpartition(".")[0]), nn.ModuleList | nn.Sequential):
            for member in filter(wrappers.__contains__, parent):
                wrappers[member].listed_with.add(stage)
    forget_compiled_code()  # It would go past the wrappers.
    return list(wrappers.values())


def _last_to_run(model: nn.Module, name: str) -> str:
    """A container may never be called itself, so the cut follows the last thing in it."""
    module = model.get_submodule(name)
    if (isinstance(module, nn.ModuleList | nn.ModuleDict) or type(module) is nn.Sequential) and len(module):
        children = [child for child, _ in module.named_modules(remove_duplicate=False) if child and "." not in child]
        return _last_to_run(model, f"{name}.{children[-1]}")
    return name
