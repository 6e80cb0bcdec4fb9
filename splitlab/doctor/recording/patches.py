"""What a ``TorchFunctionMode`` can't see: optimizers, schedulers, attribute assignments, modes and constructors.

Each patch calls the original unchanged, and is removed when the block ends.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ...core.internals.compiling import mode_clearer, never_compiled
from ...core.internals.engine import autocast_depth
from ...core.internals.modes import keep_fused_kernels, remove_mode
from ...core.internals.modules import PARAMETER_COPIERS
from ...core.stack import frames, locals_of
from ..events import Scheduled
from .recorder import Recorder
from .steps import StepHooks
from .weights import assigned, cleared, switched

_TRAIN = nn.Module.train.__code__


class Patches(ExitStack):
    """Installs the recorder and the patches, and takes all of them away on exit."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder, self.state = recorder, recorder.state
        self._sees_compiled = False

    def install(self) -> None:
        recorder, state, follow = self.recorder, self.state, self.recorder.operations.follow
        for owner in (nn.Module, nn.Parameter):
            self._after(owner, "__setattr__", lambda _, *args: assigned(state, *args))
        self._after(nn.Module, "__init__", self._module_made)
        self._after(nn.Module, "train", self._mode_set)
        self._after(nn.Parameter, "__new__", self._parameter_made)
        self._after(
            type(torch.autograd.Variable), "__call__", lambda made, _, *args: follow("Variable", args, {}, made)
        )
        for name in ("__enter__", "__exit__"):
            self._after(torch.inference_mode, name, lambda *_: recorder.grad_switched(torch.is_grad_enabled()))
        self._after(torch.autocast, "__enter__", self._autocast_entered)
        self._after(torch.amp.GradScaler, "scale", self._scaled)
        self._after(Optimizer, "add_param_group", lambda _, owner, *__: state.optimizer_of(owner, state.sites.here()))
        self._around(Optimizer, "zero_grad", self._zero_grad)
        self._around(nn.Module, "zero_grad", self._zero_grad)
        for scheduler in (LRScheduler, ReduceLROnPlateau):
            self._after(scheduler, "step", self._scheduled)
        self._after(torch, "compile", self._watch_compiled)  # Its first call imports the compiler.
        self._watch_compiled()
        steps = StepHooks(recorder)
        self.enter_context(register_optimizer_step_pre_hook(steps.before))
        self.enter_context(register_optimizer_step_post_hook(steps.after))
        self._around(torch.profiler.record_function, "__exit__", steps.block_left, even_paused=True)
        self.callback(steps.forget)
        recorder.__enter__()
        self.callback(remove_mode, recorder)
        self.callback(keep_fused_kernels, None)
        self.callback(setattr, state, "thread", None)

    def _around(self, owner: Any, name: str, patch: Callable[..., Any], even_paused: bool = False) -> None:
        """Until the block ends, ``owner.name(...)`` is ``patch(original, ...)``."""
        own = vars(owner).get(name)
        original = getattr(owner if own else owner.__base__, name)

        @never_compiled
        def patched(*args: Any, **kwargs: Any) -> Any:
            if (self.recorder.paused and not even_paused) or not self.state.is_watching():
                return original(*args, **kwargs)
            return patch(original, *args, **kwargs)

        if inspect.isfunction(original):
            functools.update_wrapper(patched, original)
        setattr(owner, name, staticmethod(patched) if isinstance(own, staticmethod) else patched)
        if own:
            self.callback(setattr, owner, name, own)
        else:
            self.callback(delattr, owner, name)

    def _after(self, owner: Any, name: str, observe: Callable[..., object]) -> None:
        """Call ``observe(result, *arguments)`` after each call of ``owner.name``."""

        def patch(original: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            self.state.guard(observe, result, *args, *kwargs.values())
            return result

        self._around(owner, name, patch)

    def _watch_compiled(self, *_: Any) -> None:
        """A compiled graph may make no call that the recorder sees."""
        if not self._sees_compiled and (clearer := mode_clearer()):
            self._sees_compiled = True
            self._after(*clearer, lambda *_: self.state.blind(self.state.sites.here()))

    def _mode_set(self, _: Any, module: nn.Module, *args: Any) -> None:
        """``train`` calls itself for each child, and only the outermost call is an event."""
        if not any(frame.f_code is _TRAIN for frame in frames()):
            switched(self.state, module, self.state.sites.here())

    def _module_made(self, _: None, module: nn.Module, *args: Any) -> None:
        inside = [f for f in frames() if f.f_code.co_name == "__init__" and locals_of(f).get("self") is module]
        self.state.sites.layers.set(module, self.state.sites.here(frame=inside[-1].f_back if inside else None))

    def _parameter_made(self, parameter: Tensor, _: type, *args: Any) -> None:
        leaf = self.state.leaves.of(parameter)
        leaf.born = self.state.sites.here()
        leaf.copied = any(frame.f_code.co_name in PARAMETER_COPIERS for frame in frames())
        if not leaf.copied:
            self.recorder.operations.follow("nn.Parameter", args, {}, parameter)

    def _autocast_entered(self, *_: Any) -> None:
        if autocast_depth() == 1:
            self.state.history.autocast = self.state.sites.here()

    def _scaled(self, _: Any, scaler: torch.amp.GradScaler, *args: Any) -> None:
        if scaler.is_enabled():
            self.state.history.scales = True
            self.state.accessed("scaled")

    def _scheduled(self, result: None, scheduler: LRScheduler, *args: Any) -> None:
        # A wrapper, such as accelerate's or a sharpness-aware one, has the optimizer that steps inside it.
        inside = (one for one in vars(scheduler.optimizer).values() if isinstance(one, Optimizer))
        optimizer, _ = self.state.optimizer_of(next(inside, scheduler.optimizer))
        built = not scheduler.last_epoch
        self.state.emit(Scheduled(self.state.sites.here(), optimizer, type(scheduler).__name__, built))

    def _zero_grad(self, original: Any, owner: Optimizer | nn.Module, *args: Any, **kwargs: Any) -> None:
        """One event for the whole optimizer or module is much cheaper than one for each `p.grad = None`."""
        self.recorder.pause()
        try:
            original(owner, *args, **kwargs)
        finally:
            self.recorder.resume()
        self.state.guard(cleared, self.state, owner, sys._getframe(2))
