"""Bringing a plan up to date: survey the model, then check that the stages do what the model did."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...core.errors import SplitlabError
from ...core.internals.calls import has_backward_hooks, has_hooks
from ...core.nest import map_tensors, tensors_in
from . import chance
from .names import offer
from .notes import encode
from .places import possible
from .plan import Plan, homes
from .run import Run
from .sandbox import Sandbox
from .survey import Survey

_DRAWS = 8  # How many passes of a model that branches on chance are surveyed.


class Outcome(NamedTuple):
    """What a forward pass gave and did."""

    output: Any
    streams: Any
    effects: dict[int, Any]


def surveyed(sandbox: Sandbox, cuts: list[str]) -> tuple[Survey, Outcome]:
    """This draws from the random streams."""
    with sandbox.trial():
        survey = Survey(sandbox, cuts)
        outcome = _outcome(sandbox, survey.run())
        if not sandbox.installed_hooks():
            return survey, outcome
        # A model that hooks itself on first use, as transformers does to collect hidden states, stays hooked.
        sandbox.snapshot.undo(
            {key: now for key, now in sandbox.snapshot.changes().items() if not _adds(sandbox, key, now)}
        )
        sandbox.take_snapshot()
    with sandbox.trial():
        survey = Survey(sandbox, cuts)
        return survey, _outcome(sandbox, survey.run())


def _adds(sandbox: Sandbox, key: int, now: Any) -> bool:
    return isinstance(now, dict) and "training" in now and len(now) > len(sandbox.snapshot.contents[key])


def updated(plan: Plan, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], familiar: bool) -> Plan:
    """A plan that also covers this input and the model as it stands. ``familiar``: only the sizes are new."""
    sandbox = Sandbox(model, args, kwargs)
    plan = _covering(plan, sandbox, familiar)
    if plan.slots and not familiar:
        # What one pass leaves in an attribute, such as a cached mask, the next may read.
        with sandbox.streams_kept(), sandbox.trial():
            args, kwargs = sandbox.inputs()
            model(*args, **kwargs)
            plan = _covering(plan, Sandbox(model, *sandbox.arguments), True)
    return plan


def _covering(plan: Plan, sandbox: Sandbox, familiar: bool) -> Plan:
    with sandbox.streams_kept():
        for _ in range(_DRAWS):
            start = chance.python_streams(), chance.torch_streams(sandbox.devices)
            survey, outcome = surveyed(sandbox, [cut.name for cut in plan.cuts])
            with sandbox.streams_kept():
                plan, familiar = _extended(plan, survey, outcome, start, familiar), True
            if not survey.by_chance:
                break
    return plan


def _extended(plan: Plan, survey: Survey, outcome: Outcome, start: Any, familiar: bool) -> Plan:
    """A replay skips as many modules as it can. If the stages then differ from the model, it skips fewer."""
    busy = {name for name, _ in survey.assigned} | {name for name, m in survey.modules.items() if has_hooks(m)}
    custom = {name for name, m in survey.modules.items() if not type(m).__module__.startswith("torch.nn.")}
    problem = None
    for also_open in (set(), busy, busy | custom):
        draft = copy.deepcopy(plan, {id(known): known for known in plan.objects})
        draft.learn(survey, also_open)
        draft.effects |= bool(outcome.effects)
        hooked = [
            name for name in sorted(draft.opened & survey.modules.keys()) if has_backward_hooks(survey.modules[name])
        ]
        if hooked:
            problem = problem or (
                f"{hooked[0]!r} has a backward hook, and does more than return a result (a transformers block fills "
                "the cache unless use_cache=False)"
            )
            break
        failure = None if familiar and draft.size() == plan.size() else _rehearse(draft, survey, outcome, start)
        if failure is None:
            return draft
        problem = problem or failure
    names = [cut.name for cut in plan.cuts]
    others = [name for name in _simpler(survey, plan, outcome, start) if name not in names]
    raise SplitlabError(f"can't cut after {', '.join(map(repr, names))}: {problem}.{offer(others, names[0])}")


def _simpler(survey: Survey, plan: Plan, outcome: Outcome, start: Any, limit: int = 8) -> list[str]:
    """Some outer cuts that pass their rehearsal."""
    working = []
    for name in sorted(possible(survey), key=lambda name: name.count("."))[:limit]:
        draft = Plan([type(plan.cuts[0])(name)], effects=bool(outcome.effects))
        draft.learn(survey)
        if _rehearse(draft, survey, outcome, start) is None:
            working.append(name)
    return working


def _rehearse(plan: Plan, survey: Survey, expected: Outcome, start: Any) -> str | None:
    """How the stages differ from the model, or None. It also finds the notes that go without saying."""
    sandbox = survey.sandbox

    def perform(apart: bool | None) -> Outcome:
        chance.set_python_streams(start[0])
        chance.set_torch_streams(start[1])
        with sandbox.trial():
            args, kwargs = sandbox.inputs()
            output = sandbox.model(*args, **kwargs) if apart is None else _staged(plan, sandbox, args, kwargs, apart)
            return _outcome(sandbox, output)

    try:
        # Apart, a stage sees none of the changes that the others make to Python objects, as in another process.
        for apart in (False, True) if expected.effects else (False,):
            outcome = perform(apart)
            if (difference := _difference(outcome, expected, apart)) and _difference(outcome, perform(None), apart):
                return difference
    except Exception as error:
        return (
            str(error).partition(": ")[2].rstrip(".")
            if "can't cut" in str(error)
            else f"its stages raise {error!r:.300}"
        )
    return None


def _staged(plan: Plan, sandbox: Sandbox, args: tuple[Any, ...], kwargs: dict[str, Any], apart: bool) -> Any:
    modules = {name: sandbox.modules[name] for name in plan.visible if name in sandbox.modules}
    value = Run(sandbox.model, plan, modules, 0).first(args, kwargs)
    for index, cut in enumerate(plan.cuts, 1):
        if cut.usual is None and isinstance(value, tuple):
            cut.usual = value[-1] if len(value) == 2 else ""
        if apart:
            sandbox.snapshot.restore()
        if len(sandbox.devices) > 1:
            owners = homes(plan, sandbox.model)
            device = next((p.device for name, p in sandbox.model.named_parameters() if owners[name] == {index}), None)
            value = map_tensors(lambda tensor, device=device: tensor.to(device), value)  # type: ignore[misc]
        value = Run(sandbox.model, plan, modules, index).later(value)
    return value


def _outcome(sandbox: Sandbox, output: Any) -> Outcome:
    streams = chance.python_streams(), [state.tolist() for state in chance.torch_streams(sandbox.devices).values()]
    effects = {key: _outline(contents) for key, contents in sandbox.snapshot.changes().items()}
    return Outcome((_outline(output), [tensor.detach() for tensor in tensors_in(output)]), streams, effects)


def _outline(nest: Any) -> Any:
    """The structure and the plain values of a nest."""
    return repr(encode(nest, lambda tensor: "tensor", lambda known: 0))


def _difference(actual: Outcome, expected: Outcome, apart: bool) -> str | None:
    (outline, tensors), (wanted_outline, wanted) = actual.output, expected.output
    if outline != wanted_outline or not all(map(_close, tensors, wanted)):
        return (
            "its stages give another result than the whole model. Its forward depends on state that a later stage "
            "can't see, or makes tensors outside of torch's Python functions"
        )
    if actual.streams != expected.streams:
        return "its stages leave the random generators in another state than the whole model does"
    if not apart and actual.effects != expected.effects:
        return (
            "its forward keeps a list, a counter or a generator outside of its local variables, which the stages "
            "leave in another state than the whole model does"
        )
    return None


def _close(actual: Tensor, expected: Tensor) -> bool:
    """Within rounding, since some kernels differ from run to run."""
    if actual.is_meta or actual.is_nested or actual.layout is not torch.strided:
        return True
    if actual.shape != expected.shape or not actual.is_floating_point() or not actual.numel():
        return torch.equal(actual, expected.to(actual.device))
    slack = torch.finfo(actual.dtype).eps ** 0.5 / 8
    scale = float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(actual, expected.to(actual), rtol=slack, atol=slack * scale, equal_nan=True)
