"""What the parts of the recorder share."""

import inspect
import threading
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from ...core.internals.compiling import never_compiled
from ...core.internals.engine import in_transform
from ...core.internals.storages import no_torch_function
from ...core.internals.tensors import version_of
from ..events import GradAccess, History, Sighting, Update
from ..records import UNCUT, How, Leaf, Optimizer, Site, TrainingStep, mask_of
from .identity import IdTable
from .lineage import Lineage
from .sites import Sites


class State:
    """The records, the history of the run, and the way to the rules."""

    def __init__(self, top: FrameType, history: History, listeners: Mapping[type, list[Callable[[Any], None]]]) -> None:
        self.thread: int | None = threading.get_ident()  # None once the block has ended.
        self.history, self.sites = history, Sites(top)
        self.lineage = Lineage(self.sites)
        self.leaves = self.lineage.leaves
        self.optimizers: IdTable[Optimizer] = IdTable()
        self.attributes: IdTable[dict[str, Site]] = IdTable()  # Where each of a module's attributes was set.
        self.constants: IdTable[Site] = IdTable()  # Single numbers that never had a graph, and where each began.
        self.grad_off: tuple[Site, How] | None = None  # The outermost line that has gradients switched off.
        self.trains_without_grad: Site | None = None  # The call of train() since then.
        self.step_is_open = False  # Whether a backward has run since the last update.
        self.arrived = 0  # As in an Update.
        self.non_finite = 0  # The leaves that the last backward left with such a gradient.
        self.unseen: dict[Site, str] = {}
        self.step_ended: Callable[[], None] = lambda: None  # Called at the first update after a backward.
        self._listeners = listeners

    def is_watching(self) -> bool:
        """Patches and hooks are global, so they also run on other threads, and while the compiler is tracing."""
        return not torch.compiler.is_compiling() and threading.get_ident() == self.thread

    @never_compiled
    def guard(self, observe: Callable[..., Any], *args: Any) -> Any:
        """Run a piece of the watching. Whatever goes wrong in it, the user's loop goes on, and the report says so."""
        if in_transform():
            return None
        try:
            with no_torch_function():
                return observe(*args)
        except Exception as error:
            return self._lost(error)

    def emit(self, event: Any) -> None:
        for listen in self._listeners[type(event)]:
            try:
                listen(event)
            except Exception as error:  # A rule that fails doesn't silence the others.
                self._lost(error)

    def saw(self, *sighting: Any) -> None:
        """Keep a :class:`Sighting` until the block ends."""
        if len(self.history.sightings) < 10_000:
            self.history.sightings[Sighting(*sighting)] = None

    def _lost(self, error: Exception) -> None:
        reason = f"diagnose could not follow this line ({type(error).__name__}: {str(error)[:200]})."
        self.unseen.setdefault(self.sites.here(), reason)

    def blind(self, site: Site) -> None:
        self.unseen.setdefault(site, "This runs compiled code. To see the lines inside, run it uncompiled.")

    def constant_at(self, tensor: Tensor) -> Site | None:
        """Where it was made, if it is a constant and nothing has been added to it in place."""
        return None if version_of(tensor) else self.constants.get(tensor)

    def accessed(self, action: Any, mask: int = -1, site: Site | None = None, limit: float = 0) -> None:
        """Emit a :class:`GradAccess`, and note what it does to the gradients of the latest backward passes."""
        history, event = self.history, GradAccess(action, site or self.sites.here(), mask, self.lineage.time, limit)
        if action == "replaced":
            self.arrived, history.fresh = self.arrived | mask, history.fresh | mask
        elif action == "cleared":
            history.fresh &= ~mask
        for backward in history.recent:
            if backward.kept & mask:
                backward.used |= action in ("read", "replaced")
                if action in ("cleared", "replaced"):
                    backward.kept, backward.wiped = backward.kept & ~mask, event
        self.emit(event)

    def update(self, update: Update) -> None:
        """Emit an :class:`Update`, and note which gradients it applies. The first after a backward ends the step."""
        self.emit(update)
        history = self.history
        history.steps.appendleft(update)
        history.updates += update.optimizer is not None or self.step_is_open
        self.arrived, history.fresh = self.arrived & ~update.mask, history.fresh & ~update.mask
        for backward in history.recent:
            if backward.due & update.mask:
                backward.due &= ~update.mask
                if backward.kept & update.fed:
                    backward.used = backward.site.served = True
        if self.step_is_open:
            self.step_ended()
            self.lineage.step, self.step_is_open = TrainingStep(self.lineage.step.number + 1), False
        self.lineage.escaped = UNCUT

    def optimizer_of(self, optimizer: Any, site: Site | None = None) -> tuple[Optimizer, dict[Leaf, Tensor]]:
        """An optimizer's record, and the leaves that it holds now."""
        if not (record := self.optimizers.get(optimizer)):
            is_custom = self.sites.is_users(getattr(inspect.unwrap(type(optimizer).step), "__code__", None))
            record = self.optimizers.set(
                optimizer, Optimizer(site, self.lineage.time, type(optimizer).__name__, is_custom)
            )
        tensors = [tensor for group in getattr(optimizer, "param_groups", ()) for tensor in group["params"]]
        if list(map(self.leaves.values.get, map(id, tensors))) != record.leaves:
            record.leaves = list(map(self.leaves.of, tensors))
            record.mask = mask_of(record.leaves)
            for leaf in record.leaves:
                leaf.optimizer = leaf.optimizer if leaf.stepped else record
        return record, dict(zip(record.leaves, tensors, strict=True))

    def close(self) -> None:
        self.sites.top = None
        for table in (self.optimizers, self.attributes, self.constants, self.sites.layers, self.leaves):
            table.clear()
        self.lineage.crossed.clear()
        self.lineage.aliases.clear()
