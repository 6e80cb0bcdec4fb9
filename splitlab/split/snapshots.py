"""What a lost worker falls back on: a copy, in this process, of the model and its optimizers at one step."""

import atexit
import contextlib
import copy
import threading
import time
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..core.internals.engine import under_a_transform
from ..core.internals.modules import buffer_table, parameter_table
from ..core.internals.storages import no_torch_function, storage_of
from ..core.internals.tensors import version_of
from ..core.interrupts import Interrupts
from ..core.nest import tensors_in
from ..core.steps import parameters_of
from ..remote.calls import LOCK
from ..remote.layout import layout_of, pack
from ..remote.tensor import handle_of, plain_view
from ..remote.transfer import can_travel, copy_storages, settle

if TYPE_CHECKING:
    from .placement import Placement

FIRST_AFTER = 2.0
"""Seconds of training after which the first snapshot is due, whatever it costs."""
IDLE_AFTER = 1.0
_exiting = threading.Event()


def copy_tensors(tensors: Iterable[Tensor], known: dict[int, Any] | None = None) -> dict[int, Tensor]:
    """By id, a plain copy of each on the CPU. Those that share a storage still do.

    ``known`` has, by id, the storages whose copy exists already.
    """
    tensors, storages = list(tensors), dict(known or {})
    missing = {id(s): s for s in (storage_of(t) for t in tensors if can_travel(t)) if id(s) not in storages}
    storages.update(zip(missing, copy_storages(list(missing.values())), strict=True))
    return {
        id(t): plain_view(t, storages[id(storage_of(t))]) if can_travel(t) else t.detach().to("cpu", copy=True)
        for t in tensors
    }


def copy_nest(nest: Any) -> Any:
    """A copy on the CPU that shares nothing with ``nest``."""
    with torch.inference_mode(False):
        return copy.deepcopy(nest, copy_tensors(tensors_in(nest)))


@dataclass
class Snapshot:
    steps: int
    names: list[tuple[dict[str, Any], str, Tensor]]
    """The tensor that each of a module's names stood for. A layer may put a new buffer in an old one's place."""
    values: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """By id, each tensor and its copy."""
    optimizers: weakref.WeakKeyDictionary[Optimizer, Any] = field(default_factory=weakref.WeakKeyDictionary)
    """For each, its state by parameter and its groups' settings."""
    scheduler: Any = None


class Snapshots:
    """One is taken before a pass that follows an update, when it is due, and when the model has been left alone.

    The next is due when the last one's cost is ``share`` of the time since.
    """

    def __init__(self, placement: "Placement", share: float, wanted: bool) -> None:
        self.placement, self.share, self.wanted = placement, share, wanted
        self.latest: Snapshot | None = None
        self.scheduler: Any = None
        self.restored = 0
        """How many times the model has gone back."""
        self._due = self._cost = self._last_use = self._pass_began = self._step_time = 0.0
        self._writes: list[Any] = []
        self._tensors = 0
        self._outdated = self._fresh = False
        self._between_steps = True
        self._unchanged: dict[tuple[int, int], tuple[int, Any]] = {}
        """For each storage on a worker, its copy and its count of writes then. A frozen weight needn't travel again."""
        self._closed = threading.Event()
        if share and placement.workers:
            threading.Thread(target=_when_idle, args=(weakref.ref(self), self._closed), daemon=True).start()

    def before_pass(self, tensors: int) -> None:
        """``tensors`` is how many the model has, or 0 if nobody has counted. Pruning makes new ones on a worker."""
        if not self.wanted:
            return
        with LOCK:
            now = time.perf_counter()
            self._fresh = self.latest is None or (self._between_steps and self._outdated and now > self._due)
            self._fresh |= bool(tensors and self._tensors and self.share) and tensors != self._tensors
            self._tensors = tensors or self._tensors
            self._fresh = self._fresh and self._has_its_own_weights()
            if self._fresh:
                first = self.latest is None
                self.take()
                if first and self.share:  # It had no optimizer state, and fetched nothing, so its cost says little.
                    self._due = min(self._due, time.perf_counter() + FIRST_AFTER)
            self._last_use = self._pass_began = now
            if torch.is_grad_enabled():
                # With no optimizer in sight the user updates by hand, and any pass may follow an update.
                self._between_steps = not (self.placement.has_optimizer or self.placement.updates.optimizers)
                self._outdated |= self._between_steps

    def before_first_change(self) -> None:
        if self.latest is None:
            self.take()

    def before_update(self) -> None:
        with LOCK:
            self._between_steps = self._fresh = False

    def after_update(self) -> None:
        self._last_use, self._outdated, self._between_steps = time.perf_counter(), True, True
        self._step_time = self._last_use - self._pass_began

    def take(self) -> None:
        placement, start = self.placement, time.perf_counter()
        with LOCK, no_torch_function(), torch.inference_mode(False):
            placement.confirm()
            snapshot = Snapshot(placement.steps, _names_in(placement))
            self._copy_into(snapshot, [tensor for *_, tensor in snapshot.names], list(placement.updates.optimizers))
            snapshot.scheduler = self.scheduler and copy.deepcopy(self.scheduler.state_dict())
            self.latest, self._outdated = snapshot, False
            self._writes = self._count_writes()
        self._cost = time.perf_counter() - start
        self._due = time.perf_counter() + (self._cost / self.share if self.share else float("inf"))

    def add_optimizer(self, optimizer: Optimizer) -> None:
        """Before its first step here, it is as it was at the latest snapshot. So are its weights outside the model."""
        if self.latest:
            with LOCK, no_torch_function():
                self._copy_into(self.latest, [], [optimizer])

    def include(self, weight: Tensor) -> bool:
        """A weight may leave only if it can be restored. One that is newer than the snapshot joins it as it is now."""
        if self.latest and id(weight) not in self.latest.values:
            with LOCK, no_torch_function():
                self._copy_into(self.latest, [weight], [])
        return self.latest is not None

    def _has_its_own_weights(self) -> bool:
        """Inside ``functional_call``, other tensors stand in for them."""
        return not under_a_transform() and all(isinstance(p, nn.Parameter) for p in self.placement.model.parameters())

    def _count_writes(self) -> list[Any]:
        tensors = [tensor for tensor, _ in self.latest.values.values()] if self.latest else []
        return [handle.writes if (handle := handle_of(tensor)) else version_of(tensor) for tensor in tensors]

    def _copy_into(self, snapshot: Snapshot, tensors: list[Tensor], optimizers: list[Optimizer]) -> None:
        weights = [*tensors, *(parameter for optimizer in optimizers for parameter in parameters_of(optimizer))]
        weights = list(
            {id(w): w for w in weights if id(w) not in snapshot.values and not nn.parameter.is_lazy(w)}.values()
        )
        states = [(list(each.state.values()), _settings(each)) for each in optimizers]
        handles = {id(storage_of(weight)): handle for weight in weights if (handle := handle_of(weight))}
        earlier = {key: self._unchanged.get((id(h.calls), h.id), (None, None)) for key, h in handles.items()}
        known = {key: saved for key, (writes, saved) in earlier.items() if writes == handles[key].writes}
        copies = copy_tensors([*weights, *tensors_in(states)], known)
        if snapshot is not self.latest:
            self._unchanged.clear()
        for weight in weights:
            snapshot.values[id(weight)] = weight, copies[id(weight)]
            self.keep_using(copies[id(weight)], [weight])
        for optimizer, (state, settings) in zip(optimizers, copy.deepcopy(states, dict(copies)), strict=True):
            snapshot.optimizers[optimizer] = dict(zip(optimizer.state, state, strict=True)), settings

    def fresh_copy_of(self, weight: Tensor) -> Tensor | None:
        """Its copy, if the snapshot is from the start of this very pass."""
        return self.latest.values.get(id(weight), (None, None))[1] if self._fresh and self.latest else None

    def keep_using(self, saved: Tensor | None, weights: list[Tensor]) -> None:
        """``saved`` is a copy of the storage of ``weights``, as it is on a worker now."""
        handle = handle_of(weights[0]) if weights else None
        if saved is not None and handle and storage_of(saved).nbytes() == storage_of(weights[0]).nbytes():
            self._unchanged[id(handle.calls), handle.id] = handle.writes, storage_of(saved)

    def restore(self) -> bool:
        """Go back to the latest snapshot, if there is one. That needs no worker: all its tensors come home."""
        if (snapshot := self.latest) is None:
            return False
        with Interrupts(allowed=False), LOCK, no_torch_function(), torch.inference_mode(False), torch.no_grad():
            copies = copy_tensors(saved for _, saved in snapshot.values.values())
            settled: set[int] = set()
            for tensor, saved in snapshot.values.values():
                tensor.grad = None
                _overwrite(tensor, saved, copies[id(saved)], settled)
            for table, name, tensor in snapshot.names:
                if name in table:
                    table[name] = tensor
            for optimizer, (state, settings) in snapshot.optimizers.items():
                optimizer.state.clear()
                optimizer.state.update(zip(state, copy_nest(list(state.values())), strict=True))
                for group, earlier in zip(optimizer.param_groups, copy_nest(settings), strict=False):
                    group.update(earlier)
            if self.scheduler and snapshot.scheduler:
                self.scheduler.load_state_dict(copy.deepcopy(snapshot.scheduler))
            self.placement.steps, self._outdated, self._between_steps = snapshot.steps, False, True
            self.restored += 1
        return True

    def take_if_idle(self) -> None:
        placement = self.placement
        # An error is for the user's own thread to meet. So is a model that it changes at this very moment.
        with LOCK, contextlib.suppress(RuntimeError, OSError), contextlib.ExitStack() as stack:
            if _exiting.is_set() or placement.ended or placement.running or placement.step or not self.latest:
                return
            if (writes := self._count_writes()) != self._writes:
                self._writes, self._outdated, self._last_use = writes, True, time.perf_counter()
            # After a pass, the quiet may be a long backward in this process.
            patience = max(IDLE_AFTER, 2 * self._cost, 0 if self._between_steps else 3 * self._step_time)
            idle = time.perf_counter() - self._last_use > patience and placement.updates.stepping is None
            if idle and self._outdated and self._has_its_own_weights():
                for worker in placement.workers:
                    stack.enter_context(worker.errors_waiting())
                self._last_use = time.perf_counter()
                self.take()

    def close(self) -> None:
        with LOCK:  # So that none is half taken.
            self._closed.set()
            self.latest, self._unchanged = None, {}


def _names_in(placement: "Placement") -> list[tuple[dict[str, Any], str, Tensor]]:
    names, attributes = [], placement.buffer_ids()
    for module in placement.model.modules():
        for table in (parameter_table(module), buffer_table(module)):
            names += [(table, name, tensor) for name, tensor in table.items() if tensor is not None]
        for name, value in list(vars(module).items()):
            if isinstance(value, Tensor) and value.is_leaf and (handle_of(value) or id(value) in attributes):
                names.append((vars(module), name, value))
    return names


def _settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [{name: value for name, value in group.items() if name != "params"} for group in optimizer.param_groups]


def _overwrite(tensor: Tensor, saved: Tensor, spare: Tensor, settled: set[int]) -> None:
    """Give ``tensor`` the ``saved`` values, in the storage that it has if possible, so that its views follow."""
    if not can_travel(tensor) or layout_of(tensor) != layout_of(saved):
        tensor.data = spare.to(tensor.device)
    elif handle_of(tensor) and storage_of(tensor).nbytes() == storage_of(spare).nbytes():
        settled.add(id(storage_of(tensor)))
        settle(storage_of(tensor), storage_of(spare))
    elif handle_of(tensor):
        tensor.data = spare
    elif id(storage_of(tensor)) not in settled:
        pack(plain_view(tensor)).copy_(pack(saved))


def _when_idle(reference: "weakref.ref[Snapshots]", closed: threading.Event) -> None:
    while not closed.wait(IDLE_AFTER / 4) and (snapshots := reference()):
        snapshots.take_if_idle()
        del snapshots


@atexit.register
def _take_no_more() -> None:
    with LOCK:  # Python aborts if it ends while another thread is in a kernel.
        _exiting.set()
