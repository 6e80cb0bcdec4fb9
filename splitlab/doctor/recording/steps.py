"""Describes an optimizer's step: the gradients that it is given, and what it does to each weight."""

import math
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from ...core.internals.compiling import break_graph, never_compiled
from ...core.internals.norms import numbers, readable, sizes_of
from ...core.stack import frames
from ..events import Change, Stepped, Update
from ..records import Leaf, Optimizer, Site, mask_of
from .recorder import Recorder
from .state import State

_SAMPLE = 1024  # Elements of a weight, evenly spread.


class StepHooks:
    """``before`` and ``after`` run around every optimizer's step. It is described once its gradients are complete."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.state = recorder, recorder.state
        self._frame: FrameType | None = None  # Of the step that is running.
        self._step: _RunningStep | None = None

    @never_compiled
    def before(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The step's own operations run unwatched. Its closure, if it has one, is the user's code again."""
        if torch.compiler.is_compiling() and "differentiable" in getattr(optimizer, "defaults", ()):
            break_graph()  # Or this hook is compiled away. Such an optimizer's step breaks the graph anyway.
        if not self.state.is_watching():
            return None
        if self._frame is not None and self._frame in frames():  # One optimizer inside another.
            self.state.guard(_count_step, self.state, optimizer, self.state.sites.here(frame=self._frame))
            return None
        self._frame = sys._getframe(1)
        self.recorder.pause()
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._watched(kwargs["closure"], optimizer)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._watched(args[1], optimizer), *args[2:]), kwargs
        self._announce(optimizer)
        return None

    def _watched(self, closure: Callable[..., Any], optimizer: Any) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            if self.state.thread is None:  # The optimizer has kept it beyond the block.
                return closure(*args, **kwargs)
            self.recorder.resume()
            result = closure(*args, **kwargs)
            self.recorder.pause()
            self._announce(optimizer)
            return result

        return watched

    def _announce(self, optimizer: Any) -> None:
        self._step = self.state.guard(_RunningStep, self.state, optimizer, self.state.sites.here(frame=self._frame))

    @never_compiled
    def after(self, *_: Any) -> None:
        if self.state.is_watching() and self._frame is sys._getframe(1):
            if self._step and self._step.before:
                self.state.guard(self._step.end)
            self.forget()
            self.recorder.resume()

    @never_compiled
    def block_left(self, leave: Callable[..., Any], *args: Any) -> Any:
        """If a step raises, ``after`` doesn't run. The step does leave its block of the profiler, which calls this."""
        result = leave(*args)
        if self._frame is sys._getframe(2):
            self.forget()
            self.recorder.resume()
        return result

    def forget(self) -> None:
        """Let go of the step's frame and tensors."""
        self._frame = self._step = None


class _RunningStep:
    """Emits an ``Update`` before the step. If it has sampled any weights, ``end`` compares them afterwards."""

    def __init__(self, state: State, optimizer: Any, site: Site) -> None:
        record, leaves = _count_step(state, optimizer, site)
        grads = {leaf: grad for leaf, tensor in leaves.items() if (grad := tensor.grad) is not None}
        fed, history = mask_of(grads), state.history
        update = Update(site, state.lineage.time, record, record.leaves, record.mask, fed)
        update.arrived, update.fresh, update.nonzero = state.arrived & record.mask, history.fresh & fed, fed
        # Gradients can be changed in ways that no event shows, so look at any that a backward hasn't just left sound.
        if doubtful := fed & (~history.fresh | state.non_finite):
            for leaf, size in sizes_of({leaf: grads[leaf] for leaf in grads if leaf.bit & doubtful}).items():
                leaf.given |= size != 0 and not leaf.backwards
                update.nonzero &= ~leaf.bit if size == 0 else -1
                update.non_finite |= 0 if math.isfinite(size) else leaf.bit
        rates = [group.get("lr") for group in optimizer.param_groups]
        update.rate = None if None in rates else float(max(rates, default=0))
        idle_steps, _ = history.idle.pop(record, (0, None))
        if not fed & update.arrived and len(history.idle) < 100:
            history.idle[record] = idle_steps + 1, next(iter(history.recent), None)
        state.update(update)

        # Measuring takes time, so after the first steps it is for 16-bit weights now and then, and for old gradients.
        self.state, self.update = state, update
        self.before: dict[Leaf, tuple[Tensor, Tensor, Tensor]] = {}
        early = record.steps <= 3 or record.steps.bit_count() == 1
        skips = update.non_finite or hasattr(optimizer, "found_inf")  # A fused step under a GradScaler may.
        for leaf, grad in grads.items() if (early or fed != update.fresh) and not skips else ():
            tensor, first = leaves[leaf], record.steps <= 3 and (record.is_custom or not self.before)
            wanted = first or (early and tensor.itemsize < 4) or not leaf.bit & update.fresh
            if wanted and readable(tensor) and grad.layout is torch.strided:
                self.before[leaf] = tensor, _sample(tensor).clone(), _sample(grad).count_nonzero()

    def end(self) -> None:
        counts = []
        for tensor, before, pushed in self.before.values():
            after = _sample(tensor)
            counts += [pushed, (after != before).sum(), (before.isfinite() & ~after.isfinite()).sum()]
        values = iter(numbers(counts))
        changes = {leaf: Change(next(values), next(values), next(values)) for leaf in self.before}
        self.state.emit(Stepped(self.update, changes))


def _count_step(state: State, optimizer: Any, site: Site) -> tuple[Optimizer, dict[Leaf, Tensor]]:
    """Note that ``optimizer`` steps at ``site``. Gives its record and its leaves."""
    record, leaves = state.optimizer_of(optimizer)
    record.steps, record.last, record.last_time = record.steps + 1, site, state.lineage.time
    for leaf in leaves if record.steps == 1 else ():
        leaf.optimizer = record
    return record, leaves


def _sample(tensor: Tensor) -> Tensor:
    return tensor.detach().flatten()[:: tensor.numel() // _SAMPLE + 1]
