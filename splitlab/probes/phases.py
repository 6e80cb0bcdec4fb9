"""What a training step is doing at each torch call, and where in the source it is.

The profiler knows backward and ``Optimizer.step`` by name. Clipping and an update by hand have no name, but they give
themselves away: they compute with gradients, or they change a weight in place after backward.
"""

import itertools
import re
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..core.internals.allocations import PROFILER_CALL, Operation, note_gradient_read, numbered
from ..core.internals.following import Follower, running_modules
from ..core.internals.nodes import next_sequence_nr
from ..core.internals.storages import no_torch_function
from ..core.lines import Line
from ..core.nest import operands_in

_IN_PLACE = re.compile(r"[^_]_$|^__(i(add|sub|mul|truediv|div|pow)|setitem)__$")
_LAYER_LIKE = re.compile(r"aten::(\w*mm|matmul|mv|(bi)?linear|conv\w+|einsum|embedding\w*)$|Torch-Compiled Region")
_GRAD, _DATA = Tensor.grad.__get__, Tensor.data.__get__  # type: ignore[union-attr, attr-defined]


class CallSite(NamedTuple):
    module: str | None = None
    line: Line | None = None


class CallLog(Follower):
    """Numbers each torch call in the profiler's record, and notes its site and phase. It keeps no tensor alive."""

    def __init__(self) -> None:
        super().__init__()
        self._call_sites: list[CallSite] = []
        self._node_sites: dict[int | None, CallSite] = {}
        self._phases: dict[int | None, str] = {}  # Of the calls that tell.
        self._gradients: set[int] = set()  # The ids of gradients, and of what was computed from them.
        self._backward_has_run = False
        self._names: weakref.WeakKeyDictionary[nn.Module, dict[int, str]] = weakref.WeakKeyDictionary()

    def run(self, func: Callable[..., Any], args: Any, kwargs: Any, caller: FrameType) -> Any:
        name = getattr(func, "__name__", "")
        if name.startswith(("__get__", "__set__", PROFILER_CALL)):  # None of these allocates.
            if isinstance(result := func(*args, **kwargs), Tensor):
                if func == _GRAD:
                    note_gradient_read()
                of_a_weight = func == _DATA and self._is_trained(args[:1])
                self._note(result, func == _GRAD or of_a_weight or self._has_gradient(args))
            return result

        number, first = len(self._call_sites), next_sequence_nr()
        self._call_sites.append(site := self._site(caller))
        if site.module:
            self._phases[number] = "forward"
            self._gradients.clear()
        with numbered(number):
            result = func(*args, **kwargs)
        if not site.module:
            self._backward_has_run |= name in ("backward", "grad")
            writes_a_weight = _IN_PLACE.search(name) and self._is_trained(operands_in(args[:2]))
            updates = writes_a_weight or self._has_gradient(operands_in([*args, *kwargs.values()]))
            if name not in ("backward", "grad") and (updates or next_sequence_nr() != first):
                self._phases[number] = "optimizer" if updates else "forward"
            for tensor in operands_in([result]):
                self._note(tensor, bool(updates) or name == "grad")
        return result

    def made(self, sequence_nrs: range, caller: FrameType, tensors: Any) -> None:
        self._node_sites |= dict.fromkeys(sequence_nrs, self._site(caller))

    def _note(self, tensor: Tensor, is_gradient: bool) -> None:
        (self._gradients.add if is_gradient else self._gradients.discard)(id(tensor))

    def _has_gradient(self, tensors: Sequence[Tensor]) -> bool:
        """One that requires a gradient itself, as in a gradient penalty, is part of a forward pass."""
        with no_torch_function():
            return any(id(tensor) in self._gradients and not tensor.requires_grad for tensor in tensors)

    def _is_trained(self, tensors: Sequence[Tensor]) -> bool:
        """Whether one is a weight, after a backward. Before it, a write to a weight initializes it."""
        with no_torch_function():
            return self._backward_has_run and any(tensor.requires_grad and tensor.is_leaf for tensor in tensors)

    def _site(self, frame: FrameType) -> CallSite:
        """A module is named as the outermost running module knows it, and otherwise by its class."""
        if (running := running_modules(frame)) is None:
            return CallSite(None, self.line_at(frame))
        model, module = running
        if model not in self._names:
            self._names[model] = {id(each): name for name, each in model.named_modules()}
        return CallSite(self._names[model].get(id(module)) or type(module).__name__, self.line_at(frame))

    def site_of(self, node: int | None, call: int | None) -> CallSite:
        """Where forward made this node of backward, or else where this call was made."""
        module, line = self._node_sites.get(node, CallSite() if call is None else self._call_sites[call])
        return CallSite(module, line and line.with_source())

    def phases(self, operations: Sequence[Operation]) -> list[str]:
        """The phase of each operation. One that doesn't tell, such as making the next batch, leads up to the next."""
        known = [self._phase(operation) for operation in operations]
        upcoming: list[Any] = list(
            itertools.accumulate(reversed(known), lambda later, phase: phase or later, initial="other")
        )
        phases = ["forward"]
        for phase, following in zip(known, reversed(upcoming), strict=False):
            stays = phases[-1] == "forward" or following == "backward"
            phases.append(phase or (phases[-1] if stays else following))
        return phases[1:]

    def _phase(self, operation: Operation) -> str | None:
        if operation.inside in ("backward", "update"):
            return "backward" if operation.inside == "backward" else "optimizer"
        # An optimizer's closure runs forward inside the step. Code with no modules and no graph shows by its products.
        own = self._phases.get(operation.call)
        return own or operation.inside or ("forward" if _LAYER_LIKE.match(operation.name) else None)
