"""Bringing a plan up to date: trace the model, then check that its stages do what it does.

The check runs the model and the stages from the same state. They must give the same output, and leave the same
buffers, random streams and Python objects. Whatever the plan has missed shows there, and the cut is refused.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..core.errors import SplitlabError
from ..core.internals.modules import has_backward_hooks, has_hooks, hook_tables
from ..core.nest import map_operands, map_tensors, operands_in, tensors_in
from ..core.rounding import nearly_equal
from ..core.streams import Streams, read_streams
from ..split.names import nearest_first, offer
from .encoding import encode
from .intercept import own_tensors
from .placeholder import Placeholder
from .planning import CutPlan, StagePlan
from .reach import table_of
from .refusals import cannot_cut
from .rollback import PythonState, Rollback, has_plain_values
from .stage_pass import StagePass
from .stores import Entries, let_hooks_fail, make_unreadable
from .trace import Trace

_DRAWS = 8  # How many passes of a model that branches on chance are traced.
_OFFERED = 12  # How many other cuts are checked for an error message.


def updated(plan: StagePlan, model: nn.Module, args: Any, kwargs: Any, familiar: bool) -> StagePlan:
    """A plan that also covers this input and the model as it stands. ``familiar`` says that only the sizes are new."""
    with ExitStack() as undo:
        for count in range(_DRAWS):
            dry_run = DryRun(model, args, kwargs)
            trace = dry_run.trace([cut.name for cut in plan.cuts])
            plan = dry_run.extend(plan, trace, familiar or count > 0)
            # The next pass may draw another branch, or read what this one leaves in an attribute, such as a mask.
            if not (trace.by_chance or (trace.assigned and count == 0 and not familiar)):
                break
            next_args, next_kwargs = undo.enter_context(dry_run.undone())
            model(*next_args, **next_kwargs)
    return plan


class PassOutcome(NamedTuple):
    """What a forward pass gave and did."""

    structure: str
    tensors: list[Tensor]
    buffers: list[Tensor]
    streams: Streams
    python: dict[int, str]


class DryRun:
    """Forward passes of a model on one input. They all start from the present state, and leave nothing behind."""

    def __init__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.model, self.inputs, self.modules = model, (args, kwargs), dict(model.named_modules())
        for name, _, tensor in own_tensors(self.modules):
            if nn.parameter.is_lazy(tensor):
                raise SplitlabError(f"{name!r} is a lazy module with no weights yet. Call the model once, then cut it.")
        devices = {tensor.device for tensor in (*model.parameters(), *model.buffers(), *tensors_in(self.inputs))}
        self.start = Rollback(PythonState(self.modules.values(), self.inputs), model.buffers(), devices)

    @contextmanager
    def undone(self) -> Iterator[Any]:
        """The block gets copies of the inputs. It leaves inference mode, in which tensors don't count their writes."""
        grad_mode, devices = torch.is_grad_enabled(), _FollowWeights() if len(self.start.devices) > 1 else nullcontext()
        with torch.inference_mode(False), torch.set_grad_enabled(grad_mode):
            try:
                with devices:
                    yield map_tensors(lambda t: t.detach().clone().requires_grad_(t.requires_grad).clone(), self.inputs)
            finally:
                self.start.restore()

    def trace(self, cuts: list[str]) -> Trace:
        for _ in range(2):
            hooks = self._count_hooks()
            with self.undone() as (args, kwargs):
                trace = Trace(self.model, args, kwargs, cuts, self.start.save)
                self.changes_python = bool(self.start.python.changes())
                if self._count_hooks() <= hooks:
                    break
                # The model hooks itself on first use, as transformers does for hidden states. The hooks stay, so the
                # flag that says so must stay too. Then trace the pass that every later one will be like.
                for name, key in trace.assigned:
                    if (attributes := vars(self.modules[name])).get(key) is True:
                        self.start.python.saved[id(attributes)][key] = True
        return trace

    def extend(self, plan: StagePlan, trace: Trace, verified: bool) -> StagePlan:
        """A replay skips as many modules as it can. If the stages then differ from the model, it skips fewer."""
        hooked = {name for name, module in self.modules.items() if has_hooks(module)}
        custom = {name for name, module in self.modules.items() if not type(module).__module__.startswith("torch.nn.")}
        least = self._draft(plan, trace)
        if verified and least == plan:
            return least
        stores = self._stores(least, trace)
        storing = set(stores) if self._are_read(stores, least) else set()
        later = {name: self.modules[name] for name in trace.code.ran if max(least.runs[name]) > 0}
        perhaps = trace.code.may_be_read(stores, later, self.start.python) if stores else set()
        differences: dict[frozenset[str], str] = {}
        attempts = storing | perhaps, storing, storing | hooked, storing | hooked | custom
        for also_enter in dict.fromkeys(map(frozenset, attempts)):  # Each once: they are often the same.
            draft = self._draft(plan, trace, also_enter)
            draft.changes_python |= not also_enter.isdisjoint(stores)
            if (difference := self.difference(draft)) is None:
                return draft
            differences[also_enter] = difference
        reason = differences[frozenset(storing)]
        if storing:
            reason += f". {min(storing)!r} may store a value that is read after the cut: have it return that"
        cuts = [cut.name for cut in plan.cuts]
        others = [name for name in nearest_first(trace.possible_cuts(), "") if name not in cuts][:_OFFERED]
        drafts = {name: self._draft(StagePlan([CutPlan(name)]), trace) for name in others}
        exact = {name: draft for name, draft in drafts.items() if not self.difference(draft)}
        working = [name for name, draft in exact.items() if not self._are_read(self._stores(draft, trace), draft)]
        raise cannot_cut(cuts, reason, offer(working))

    def difference(self, plan: StagePlan) -> str | None:
        """How the stages differ from the model, if they do."""
        for name, module in self.modules.items():
            if name in plan.entered and has_backward_hooks(module):
                return (
                    f"{name!r} has a backward hook, and does more than return a result (a transformers block fills "
                    "the cache unless use_cache=False)"
                )
        whole = self._whole
        # Apart, a stage sees none of the changes that the others make to Python objects, as in another process.
        for apart in (False, True) if plan.changes_python else (False,):
            try:
                staged = self._staged(plan, (lambda stage: self.start.python.restore()) if apart else None)
            except Exception as error:
                return f"its stages raise {type(error).__name__} ({error!s:.300})"
            if not self._same_output(staged) or not (apart or all(map(_agree, staged.buffers, whole.buffers))):
                return (
                    "its stages give another result than the whole model. Its forward depends on state that a later "
                    "stage can't see, or makes tensors out of torch's sight"
                )
            if staged.streams != whole.streams:
                return "its stages leave the random generators in another state than the whole model does"
            if not apart and staged.python != whole.python:
                return (
                    "its forward keeps a list, a counter or a generator outside of its local variables, which the "
                    "stages leave in another state than the whole model does"
                )
        return None

    def _stores(self, plan: StagePlan, trace: Trace) -> dict[str, Entries]:
        """The blocks that ``plan`` skips, with the entries that each may set and that don't cross anyway."""
        carried = {(id(vars(self.modules[name])), key) for name, key in plan.assigned if name in self.modules}
        carried |= {(id(vars(module)), "training") for module in self.modules.values()}
        stores = {}
        for name in trace.code.ran:
            if name not in plan.entered and min(plan.runs[name]) < len(plan.cuts):
                found = trace.code.stores(name, self.modules[name], self.start.python)
                if entries := [(holder, key) for holder, key in found if (id(table_of(holder)), key) not in carried]:
                    stores[name] = entries
        return stores

    def _are_read(self, stores: dict[str, Entries], plan: StagePlan) -> bool:
        if not stores:
            return False

        def hide_stores(stage: int) -> None:
            for name, entries in stores.items():
                if min(plan.runs[name]) < stage:
                    make_unreadable(entries, undo)

        try:
            with ExitStack() as undo:
                undo.callback(self.start.restore)
                let_hooks_fail(self.model, undo)
                return not self._same_output(self._staged(plan, hide_stores))
        except Exception:
            return True

    def _same_output(self, staged: PassOutcome) -> bool:
        return staged.structure == self._whole.structure and all(map(_agree, staged.tensors, self._whole.tensors))

    def _draft(self, plan: StagePlan, trace: Trace, also_enter: Any = ()) -> StagePlan:
        draft = copy.deepcopy(plan, {id(known): known for known in plan.known})
        draft.learn(trace, also_enter)
        draft.changes_python |= self.changes_python
        return draft

    @cached_property
    def _whole(self) -> PassOutcome:
        """The trace itself is no measure, since some of torch's modules take another path while a mode is active."""
        return self._outcome(lambda args, kwargs: self.model(*args, **kwargs))

    def _outcome(self, run: Callable[[Any, Any], Any]) -> PassOutcome:
        with self.undone() as (args, kwargs):
            output = run(args, kwargs)
            tensors = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors_in(output)]
            buffers = [tensor.detach().clone() for tensor in self.start.tensors]
            python = {key: _structure(contents) for key, contents in self.start.python.changes().items()}
            return PassOutcome(_structure(output), tensors, buffers, read_streams(self.start.devices), python)

    def _staged(self, plan: StagePlan, before_stage: Callable[[int], None] | None) -> PassOutcome:
        def run_stages(args: Any, kwargs: Any) -> Any:
            value = StagePass(self.modules, plan, 0).first(args, kwargs)
            for index, cut in enumerate(plan.cuts, 1):
                if cut.usual_notes is None:
                    cut.usual_notes = value[-1] if len(value) == 2 else ""
                if before_stage:
                    before_stage(index)
                value = StagePass(self.modules, plan, index).later(value)
            return value

        return self._outcome(run_stages)

    def _count_hooks(self) -> int:
        return sum(len(table) for module in self.modules.values() for table in hook_tables(module))


class _FollowWeights(TorchFunctionMode):
    """Lets the whole model run when its stages have moved to several devices: operands go to the latest weight's."""

    device: torch.device | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = [each for each in operands_in((*args, *kwargs.values())) if not isinstance(each, Placeholder)]
        if len(operands) > 1:
            self.device = next((each.device for each in operands if isinstance(each, nn.Parameter)), self.device)
            if len({each.device for each in operands}) > 1:
                args, kwargs = map_operands(lambda each: each.to(self.device), args, kwargs)
        return func(*args, **kwargs)


def _structure(value: Any) -> str:
    """Everything about ``value`` but its tensors."""
    return repr(encode(value, lambda tensor: "tensor", lambda known: 0))


def _agree(actual: Tensor, expected: Tensor) -> bool:
    if (actual.dtype, actual.requires_grad) != (expected.dtype, expected.requires_grad):
        return False
    return not has_plain_values(actual) or nearly_equal(actual, expected, slack=1 / 8)
