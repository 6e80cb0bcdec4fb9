"""What a ``TorchFunctionMode`` can't see: optimizers, attribute assignments and a few constructors.

Each tap calls the original unchanged, and is removed when the block ends.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..core.internals.observing import break_graph, lift, never_compiled, remove, scripted_as
from ..core.stack import frames
from .attributes import assigned
from .census import take_census
from .facts import Update
from .lineage import mask_of
from .operations import follow, operands
from .recorder import Recorder
from .sites import Origin


class Taps(ExitStack):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder
        self.open = False
        self._step: FrameType | None = None  # The optimizer's step that is running.
        self._lifted = False  # Whether that step has taken the recorder off the stack of modes.
        self._update: Update | None = None

    def install(self) -> None:
        recorder = self.recorder
        self._after(nn.Module, "__setattr__", lambda _, *args: assigned(recorder, *args))
        self._swap(nn.Parameter, "__setattr__", self._parameter_setter())
        self._after(nn.Parameter, "__new__", self._parameter_made)
        self._after(
            type(torch.autograd.Variable),
            "__call__",
            lambda made, _, *args: follow(recorder, "Variable", args, {}, made),
        )
        for name in ("__enter__", "__exit__"):
            self._after(torch.inference_mode, name, lambda *_: recorder.grad_switched(torch.is_grad_enabled()))
        self._around(Optimizer, "__init__", self._optimizer_made)
        self._around(Optimizer, "add_param_group", self._add_param_group)
        self._around(Optimizer, "zero_grad", self._zero_grad)
        # Attention layers leave their fused kernels, and so round differently, when they notice any mode.
        builtin = torch.overrides.has_torch_function
        self._around(torch.overrides, "has_torch_function", self._unwatched)
        self.enter_context(scripted_as(torch.overrides.has_torch_function, builtin))
        self.enter_context(register_optimizer_step_pre_hook(self._before_step))
        self.enter_context(register_optimizer_step_post_hook(self._after_step))
        recorder.__enter__()
        self.callback(remove, recorder)
        self.open = True
        self.callback(self._stop)

    def _stop(self) -> None:
        self.open, self._step, self._update = False, None, None

    def _watching(self) -> bool:
        return not torch.compiler.is_compiling() and self.open and threading.get_ident() == self.recorder.thread

    def _around(self, owner: Any, name: str, tap: Callable[..., Any]) -> None:
        """Until the block ends, ``owner.name(...)`` is ``tap(original, ...)``."""
        original = getattr(owner, name) if name in vars(owner) else getattr(owner.__base__, name)

        @never_compiled
        def tapped(*args: Any, **kwargs: Any) -> Any:
            return tap(original, *args, **kwargs) if self._watching() else original(*args, **kwargs)

        if inspect.isfunction(original):
            functools.update_wrapper(tapped, original)
        self._swap(owner, name, tapped)

    def _swap(self, owner: Any, name: str, function: Callable[..., Any]) -> None:
        own = vars(owner).get(name)
        setattr(owner, name, staticmethod(function) if isinstance(own, staticmethod) else function)
        if own:
            self.callback(setattr, owner, name, own)
        else:
            self.callback(delattr, owner, name)

    def _after(self, owner: Any, name: str, observe: Callable[..., None]) -> None:
        def tap(original: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            self.recorder.guard(observe, result, *args, *kwargs.values())
            return result

        self._around(owner, name, tap)

    def _parameter_setter(self) -> Callable[..., None]:
        """Written out, since it also runs for every `p.grad = None`."""
        original = nn.Parameter.__setattr__

        @never_compiled
        def setter(parameter: nn.Parameter, name: str, value: Any) -> None:
            original(parameter, name, value)
            if value is not None and self._watching():
                self.recorder.guard(assigned, self.recorder, parameter, name, value)

        return setter

    def _unwatched(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        lifted = lift(self.recorder)
        try:
            return original(*args, **kwargs)
        finally:
            if lifted:
                self.recorder.__enter__()

    def _parameter_made(self, parameter: Tensor, _: type, *args: Any) -> None:
        leaf = self.recorder.lineage.leaves.of(parameter)
        leaf.born = self.recorder.sites.here()
        leaf.copied = any(frame.f_code.co_name in ("__deepcopy__", "_rebuild_parameter") for frame in frames())
        if not leaf.copied:
            follow(self.recorder, "nn.Parameter", args, {}, parameter)

    def _optimizer_made(self, original: Any, *args: Any, **kwargs: Any) -> None:
        try:
            original(*args, **kwargs)
        except ValueError as error:
            if "empty parameter list" in str(error):
                self.recorder.guard(take_census, self.recorder)
                self.recorder.guard(self.recorder.emit, "refused", [])
            raise

    def _add_param_group(self, original: Any, optimizer: Optimizer, param_group: Any) -> None:
        recorder = self.recorder
        try:
            original(optimizer, param_group)
        except ValueError:
            recorder.guard(recorder.emit, "refused", operands([param_group.get("params")]))
            raise
        recorder.guard(recorder.holder_of, optimizer, recorder.sites.here())

    def _zero_grad(self, original: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        self._unwatched(original, optimizer, *args, **kwargs)
        self.recorder.guard(self._cleared, optimizer, sys._getframe(2))

    def _cleared(self, optimizer: Optimizer, caller: FrameType) -> None:
        holder = self.recorder.holders.get(optimizer) or self.recorder.holder_of(optimizer)[0]
        holder.clears += 1
        self.recorder.emit("cleared", holder.mask, self.recorder.sites.here(frame=caller), False)

    @never_compiled
    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The step's own operations run unwatched. Its closure, if it has one, is the user's code again."""
        if torch.compiler.is_compiling() and "differentiable" in getattr(optimizer, "defaults", ()):
            break_graph()  # Or this hook is compiled away. Such an optimizer's step breaks the graph anyway.
        if not self._watching():
            return None
        if self._step is not None and self._step in frames():  # One optimizer inside another.
            self.recorder.guard(self._count_step, optimizer)
            return None
        self._step, self._lifted = sys._getframe(1), lift(self.recorder) or self._lifted
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._watched(kwargs["closure"], optimizer)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._watched(args[1], optimizer), *args[2:]), kwargs
        self.recorder.guard(self._announce, optimizer)
        return None

    def _watched(self, closure: Callable[..., Any], optimizer: Optimizer) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            if not self.open:
                return closure(*args, **kwargs)
            self._resume()
            result = closure(*args, **kwargs)
            self._lifted = lift(self.recorder)
            self.recorder.guard(self._announce, optimizer)
            return result

        return watched

    def _count_step(self, optimizer: Optimizer) -> Update:
        holder, leaves = self.recorder.holder_of(optimizer)
        holder.steps += 1
        site = holder.last = self.recorder.sites.here(frame=self._step)
        fed = mask_of([leaf for leaf, tensor in leaves.items() if tensor.grad is not None])
        for leaf in leaves if holder.steps == 1 else ():
            leaf.holder = holder
            leaf.managed |= site.origin is Origin.SPLITLAB
        return Update(site, holder, optimizer, leaves, holder.mask, fed)

    def _announce(self, optimizer: Optimizer) -> None:
        self._update = self._count_step(optimizer)
        self.recorder.update(self._update)

    @never_compiled
    def _after_step(self, *_: Any) -> None:
        if self._watching() and self._step is sys._getframe(1):
            if self._update:
                self.recorder.guard(self.recorder.emit, "after_update", self._update)
            self._step = self._update = None
            self._resume()

    def _resume(self) -> None:
        if self._lifted:
            self.recorder.__enter__()
        self._lifted = False
