"""The one recorder: it sees every torch call on its thread, and tells the rules what happened."""

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..core.internals.anatomy import without_overrides
from ..core.internals.observing import PROFILER_OPS, SET_GRAD_ENABLED, UNSCALE, in_transform, never_compiled
from .attributes import detaching, grad_read, property_set
from .backward import run_backward
from .census import take_census
from .facts import CLEAN, Holder, How, Leaf, Step, Update
from .findings import Findings
from .flow import Flow
from .identity import IdTable
from .lineage import Lineage, mask_of
from .operations import SHAPE_ONLY, follow
from .rules import RULES
from .rules.base import Rule
from .sites import Site, Sites

_IGNORED = (
    SHAPE_ONLY | {f"__{name}__" for name in SHAPE_ONLY} | {"share_memory_", "detach_", "__setstate__", *PROFILER_OPS}
)
_SPECIAL = _IGNORED | {"__get__", "__set__", "requires_grad_", SET_GRAD_ENABLED, UNSCALE}
_BACKWARDS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_VALUES = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})


class Recorder(TorchFunctionMode):
    def __init__(self, top: FrameType) -> None:
        super().__init__()
        self.thread = threading.get_ident()
        self.sites = Sites(top)
        self.lineage = Lineage()
        self.flow = Flow(self.sites)
        self.findings = Findings()
        self.holders: IdTable[Holder] = IdTable()
        self.attributes: IdTable[dict[str, Site]] = IdTable()
        self.grad_off: tuple[Site, How] | None = None
        self.backwards: dict[Site, tuple[int, int]] = {}  # For each line: how many, and the time of the last.
        self.updates = 0
        self.step_is_open = False  # Whether a backward has run since the last update.
        self.scales = False  # Whether a GradScaler is at work, which skips the steps that overflow.
        self._strangers = 0  # How many backward passes have brought new parameters.
        self._met = 0  # The leaves of the last one.
        rules = [rule(self) for rule in RULES]
        self.subscribers: dict[str, list[Rule]] = {}
        for rule in rules:
            for name in rule.ops:
                self.subscribers.setdefault(name, []).append(rule)
        self._listeners = {
            event: [getattr(rule, event) for rule in rules if event in vars(type(rule))] for event in vars(Rule)
        }

    @never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name in ("backward", "grad") and func in _BACKWARDS and not in_transform():
            return run_backward(self, func, args, kwargs)
        if name == "detach_":
            self.guard(detaching, self, *args)
        result = func(*args, **kwargs)
        if name not in _SPECIAL:
            self.guard(follow, self, name, args, kwargs, result, sys._getframe(1))
        elif name == "__get__":
            name = getattr(func.__self__, "__name__", "")
            if name == "grad":
                self.guard(grad_read, self, args[0], result, sys._getframe(1).f_code.co_filename)
            elif name in _VALUES:
                self.guard(follow, self, name, args, kwargs, result)
        elif name == "__set__":
            self.guard(property_set, self, getattr(func.__self__, "__name__", ""), *args)
        elif name == "requires_grad_":
            self.guard(property_set, self, "requires_grad", result, None)
        elif name == SET_GRAD_ENABLED:
            self.guard(self.grad_switched, args[0])
        elif name == UNSCALE:
            self.scales = True
        return result

    @never_compiled
    def guard(self, observe: Callable[..., Any], *args: Any) -> Any:
        """Run a piece of the watching. Whatever goes wrong in it, the user's loop goes on, and the report says so."""
        if in_transform():
            return None
        try:
            with without_overrides():
                return observe(*args)
        except Exception as error:
            self._lost(error)
            return None

    def emit(self, event: str, *args: Any) -> None:
        """Tell the rules, from inside :meth:`guard`. One that fails doesn't silence the others."""
        for listener in self._listeners[event]:
            try:
                listener(*args)
            except Exception as error:
                self._lost(error)

    def _lost(self, error: Exception) -> None:
        reason = f"diagnose could not follow this line ({type(error).__name__}: {str(error)[:200]})."
        self.findings.cannot_see(self.sites.here(), reason)

    def blind(self, site: Site) -> None:
        self.findings.cannot_see(site, "This runs compiled code. To see the lines inside, run it uncompiled.")

    def grad_switched(self, enabled: bool) -> None:
        """Keep the outermost line that has gradients switched off."""
        if enabled:
            self.grad_off = None
        elif self.grad_off is None:
            self.grad_off = self.sites.of_grad_switch(), "sample" if self.sites.could_rsample() else "no_grad"

    def update(self, update: Update) -> None:
        self.emit("before_update", update)
        self.updates += update.holder is not None or self.step_is_open
        if self.step_is_open:
            self.emit("step_ended")
            self.lineage.step, self.step_is_open = Step(self.lineage.step.number + 1), False
        self.lineage.escaped = CLEAN

    def holder_of(self, optimizer: Any, site: Site | None = None) -> tuple[Holder, dict[Leaf, Tensor]]:
        """An optimizer's record, and the leaves that it holds now."""
        holder = self.holders.get(optimizer) or self.holders.set(optimizer, Holder(site, self.lineage.time))
        tensors = [tensor for group in getattr(optimizer, "param_groups", ()) for tensor in group["params"]]
        leaves = list(map(self.lineage.leaves.values.get, map(id, tensors)))
        if leaves != holder.leaves:
            holder.leaves = list(map(self.lineage.leaves.of, tensors))
            holder.mask = mask_of(holder.leaves)
            for leaf in holder.leaves:
                leaf.holder = leaf.holder if leaf.holder and leaf.holder.steps else holder
        return holder, dict(zip(holder.leaves, tensors, strict=True))

    def meet(self, leaves: dict[Leaf, Tensor], mask: int) -> None:
        """Take a census when new parameters turn up: less and less often if they do so at every step."""
        met, self._met = self._met, mask
        if self._strangers and (met == mask or not any(leaf.is_parameter and not leaf.backwards for leaf in leaves)):
            return
        self._strangers += 1
        if self._strangers <= 8 or self._strangers.bit_count() == 1:
            take_census(self)

    def close(self) -> None:
        self.sites.top = None
        for table in (self.holders, self.attributes, self.sites.layers):
            table.clear()
        self.lineage.close()
