"""Bringing a plan up to date: survey the model, then check that the stages do what the model does."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...core.internals.calls import has_backward_hooks, has_hooks
from ...core.nest import map_tensors, tensors_in
from ...core.rounding import nearly_equal
from ...core.streams import Streams, read_streams, streams_kept, write_streams
from .names import CannotCut, nearest_first, offer
from .notes import encode
from .places import possible
from .plan import Cut, Plan, homes
from .run import Run
from .sandbox import Sandbox
from .survey import Survey

_DRAWS = 8  # How many passes of a model that branches on chance are surveyed.
_TRIED = 12  # How many other cuts are rehearsed for an error message.
_OTHER_RESULT = (
    "its stages give another result than the whole model. Its forward depends on state that a later stage can't see, "
    "or makes tensors out of torch's sight"
)


def surveyed(sandbox: Sandbox, cuts: list[str]) -> Survey:
    """This draws from the random streams."""
    start = read_streams(sandbox.devices)
    for _ in range(2):
        write_streams(start)
        with sandbox.trial():
            survey = Survey(sandbox, cuts)
            survey.run()
            if not sandbox.keep_new_hooks():
                break
    return survey


def updated(plan: Plan, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], familiar: bool) -> Plan:
    """A plan that also covers this input and the model as it stands. ``familiar``: only the sizes are new."""
    sandbox = Sandbox(model, args, kwargs)
    plan = _covering(plan, sandbox, familiar)
    if plan.slots and not familiar:
        # What one pass leaves in an attribute, such as a cached mask, the next may read.
        with streams_kept(sandbox.devices), sandbox.trial():
            Survey(sandbox).run()
            plan = _covering(plan, Sandbox(model, args, kwargs), familiar=True)
    return plan


def _covering(plan: Plan, sandbox: Sandbox, familiar: bool) -> Plan:
    with streams_kept(sandbox.devices):
        for _ in range(_DRAWS):
            start = read_streams(sandbox.devices)
            survey = surveyed(sandbox, [cut.name for cut in plan.cuts])
            with streams_kept(sandbox.devices):
                plan, familiar = Rehearsal(survey, start).extend(plan, familiar), True
            if not survey.by_chance:
                break
    return plan


class Outcome(NamedTuple):
    """What a forward pass gave and did."""

    outline: str
    tensors: list[Tensor]
    streams: Streams
    effects: dict[int, str]


class Rehearsal:
    """Passes from the same ``start`` as the survey's."""

    def __init__(self, survey: Survey, start: Streams) -> None:
        self.survey, self.sandbox, self.start = survey, survey.sandbox, start
        self.expected: Outcome | None = None

    def extend(self, plan: Plan, familiar: bool) -> Plan:
        """A replay skips as many modules as it can. If the stages then differ from the model, it skips fewer."""
        modules = self.sandbox.modules
        busy = {name for name, _ in self.survey.assigned} | {name for name in modules if has_hooks(modules[name])}
        custom = {name for name in modules if not type(modules[name]).__module__.startswith("torch.nn.")}
        problem = None
        for also_open in (set(), busy, busy | custom):
            draft = copy.deepcopy(plan, {id(known): known for known in plan.objects})
            draft.learn(self.survey, also_open)
            failure = None if familiar and draft == plan else self.failure(draft)
            if failure is None:
                return draft
            problem = problem or failure
        names = [cut.name for cut in plan.cuts]
        others = [name for name in nearest_first(possible(self.survey), "") if name not in names][:_TRIED]
        raise CannotCut(names, str(problem), offer(filter(self._works, others)))

    def _works(self, name: str) -> bool:
        plan = Plan([Cut(name)])
        plan.learn(self.survey)
        return self.failure(plan) is None

    def failure(self, plan: Plan) -> str | None:
        """How the stages differ from the model, if they do. It also finds the notes that go without saying."""
        for name, module in self.sandbox.modules.items():
            if name in plan.opened and has_backward_hooks(module):
                return (
                    f"{name!r} has a backward hook, and does more than return a result (a transformers block fills "
                    "the cache unless use_cache=False)"
                )
        # The survey itself is no measure, since some of torch's modules take another path while they are watched.
        whole = self.expected = self.expected or self._perform(self._whole)
        # Apart, a stage sees none of the changes that the others make to Python objects, as in another process.
        for apart in (False, True) if plan.effects else (False,):
            try:
                staged = self._perform(functools.partial(self._staged, plan, apart))
            except Exception as error:
                return error.reason if isinstance(error, CannotCut) else f"its stages raise {error!r:.200}"
            if staged.outline != whole.outline or not all(map(_agree, staged.tensors, whole.tensors)):
                return _OTHER_RESULT
            if staged.streams != whole.streams:
                return "its stages leave the random generators in another state than the whole model does"
            if not apart and staged.effects != whole.effects:
                return (
                    "its forward keeps a list, a counter or a generator outside of its local variables, which the "
                    "stages leave in another state than the whole model does"
                )
        return None

    def _perform(self, run: Callable[..., Any]) -> Outcome:
        sandbox = self.sandbox
        write_streams(self.start)
        with sandbox.trial():
            output = run(*sandbox.inputs())
            effects = {key: _outline(contents) for key, contents in sandbox.snapshot.changes().items()}
            tensors = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors_in(output)]
            return Outcome(_outline(output), tensors, read_streams(sandbox.devices), effects)

    def _whole(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # On several devices the model runs only with a survey's help.
        return Survey(self.sandbox).run() if len(self.sandbox.devices) > 1 else self.sandbox.model(*args, **kwargs)

    def _staged(self, plan: Plan, apart: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        model = self.sandbox.model
        modules = {name: module for name, module in self.sandbox.modules.items() if name in plan.visible}
        value = Run(model, plan, modules, 0).first(*self._moved(plan, 0, (args, kwargs)))
        for index, cut in enumerate(plan.cuts, 1):
            if cut.usual is None and isinstance(value, tuple):
                cut.usual = value[-1] if len(value) == 2 else ""
            if apart:
                self.sandbox.snapshot.restore()
            value = Run(model, plan, modules, index).later(self._moved(plan, index, value))
        return value

    def _moved(self, plan: Plan, index: int, nest: Any) -> Any:
        if len(self.sandbox.devices) == 1:
            return nest
        owners = homes(plan, self.sandbox.model)
        device = next((p.device for name, p in self.sandbox.model.named_parameters() if owners[name] == {index}), None)
        return map_tensors(lambda tensor: tensor.to(device), nest)


def _outline(nest: Any) -> str:
    """The structure and the plain values of a nest."""
    return repr(encode(nest, lambda tensor: "tensor", lambda known: 0))


def _agree(actual: Tensor, expected: Tensor) -> bool:
    if (actual.dtype, actual.requires_grad) != (expected.dtype, expected.requires_grad):
        return False
    unreadable = actual.is_meta or actual.is_nested or actual.layout is not torch.strided
    return unreadable or nearly_equal(actual, expected, slack=1 / 8)
