"""The ``TorchFunctionMode`` that sees every torch call on its thread, and hands each to the part that follows it."""

import re
import sys
from typing import Any

import torch
from torch import Tensor

from ...core.internals.compiling import never_compiled
from ...core.internals.engine import in_transform
from ...core.internals.modes import PROFILER_OPS, SET_GRAD_ENABLED, UnseenMode, keep_fused_kernels, leave
from ...core.internals.scalers import UNSCALE
from ..events import End
from ..records import mask_of
from .backward import Backwards
from .failures import Failures
from .growth import GrowthFinder
from .operations import SHAPE_ONLY, Operations
from .state import State
from .watchers import Watchers
from .weights import grad_read, property_set

_IGNORED = SHAPE_ONLY | {f"__{name}__" for name in SHAPE_ONLY} | {"share_memory_", "__setstate__", *PROFILER_OPS}
_SPECIAL = _IGNORED | {"__get__", "__set__", "requires_grad_", "detach_", SET_GRAD_ENABLED, UNSCALE}
_BACKWARDS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_VALUES = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})


class Recorder(UnseenMode):
    """Runs each call unchanged, and looks at it afterwards."""

    def __init__(self, state: State) -> None:
        super().__init__()
        self.state, self.growths = state, GrowthFinder(state)
        self.operations = Operations(state, self.growths.repeated)
        self.failures = Failures(self.operations)
        self.backwards = Backwards(self, self.operations, self.failures)
        self.watchers = Watchers(self.operations)
        self.paused = self._lifted = False
        state.step_ended = self.growths.step_ended

    @never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or self.paused:
            return func(*args, **kwargs)
        state, name, caller = self.state, getattr(func, "__name__", ""), sys._getframe(1)
        if name in ("backward", "grad") and func in _BACKWARDS and not in_transform():
            return self.backwards.run(func, args, kwargs)
        if name == "detach_":
            state.guard(self.operations.detaching, *args)
        keep_fused_kernels(caller)
        result = func(*args, **kwargs)
        if name not in _SPECIAL:
            state.guard(self.operations.follow, name, args, kwargs, result, caller)
        elif name == "__get__":
            name = getattr(func.__self__, "__name__", "")
            if name == "grad":
                state.guard(grad_read, state, args[0], result, caller)
                if result is None:
                    state.guard(self.failures.grad_is_missing, args[0])
            elif name in _VALUES:
                state.guard(self.operations.follow, name, args, kwargs, result)
        elif name == "__set__":
            state.guard(property_set, state, getattr(func.__self__, "__name__", ""), *args)
        elif name == "requires_grad_":
            state.guard(property_set, state, "requires_grad", result, None)
        elif name == SET_GRAD_ENABLED:
            state.guard(self.grad_switched, args[0])
        elif name == UNSCALE:
            state.accessed("unscaled")
        return result

    def pause(self) -> None:
        """Stop watching, for operations that aren't the user's, such as those of an optimizer's step.

        Off the stack of modes the recorder costs nothing. Under another mode it has to stay there, and look away.
        """
        self._lifted, self.paused = leave(self) or self._lifted, True

    def resume(self) -> None:
        if self._lifted:
            self.__enter__()
        self._lifted = self.paused = False

    def grad_switched(self, enabled: bool) -> None:
        state = self.state
        if enabled:
            state.grad_off = state.trains_without_grad = None
        elif state.grad_off is None:
            state.grad_off = state.sites.of_grad_switch(), "sample" if state.sites.could_rsample() else "no_grad"

    def finish(self, error: BaseException | None) -> End:
        state, raised = self.state, self.failures.at_end(error)
        if raised and re.search(r"\bnan\b|between 0 and 1", raised.message):  # From a check of values, or anomaly mode.
            in_backward = raised.backward and raised.backward.non_finite
            raised.non_finite = in_backward or self.backwards.results.sums.first_bad()
        leaves, growths = list(state.leaves), self.growths.finish()
        self.backwards.numbers.settle(-1 if raised else mask_of(leaf for leaf in leaves if not leaf.backwards))
        end = End(state.sites.start, leaves, raised, growths)
        state.emit(end)
        return end
