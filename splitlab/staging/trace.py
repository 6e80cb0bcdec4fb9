"""One whole forward pass, traced: when each module ran, and when each tensor was made and used.

Time is counted in calls of torch functions. A tensor crosses a cut if it is made before it and used after it.
"""

import bisect
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..core.internals.compiling import eager_only, is_transform
from ..core.internals.modules import has_backward_hooks
from ..core.internals.tensors import memory_of, version_of
from ..core.nest import tensors_in
from ..core.streams import python_streams
from .encoding import encode, fingerprint, held_tensors, identity
from .intercept import (
    Interceptor,
    containers,
    dotted,
    input_sites,
    local_tensors,
    model_frames,
    module_of,
    own_tensors,
    tensor_name,
)
from .placeholder import metadata_operand
from .refusals import WRITTEN_ALIAS
from .stores import ModelCode

_SEE_GRADIENTS = frozenset({"register_hook", "retain_grad", "grad", "backward"})


@dataclass(eq=False)
class ModuleCall:
    name: str
    callers: list["ModuleCall"]  # The calls that it is inside of, innermost first.
    start: int
    end: float = math.inf
    containers: int = 0  # How many of its arguments are neither tensors nor plain values.
    returned: list["Activation"] = field(default_factory=list)
    variables: list["Activation"] = field(default_factory=list)  # What its callers hold when it returns.
    has_side_effects: bool = False  # It hands out more than its result, so a replay can't skip it.
    wrapper: str | None = None  # What it runs inside, if that can't be left half way.


@dataclass(eq=False)
class Activation:
    """A tensor that the pass made or was given. The last four fields are times."""

    tensor: "weakref.ref[Tensor]"
    maker: ModuleCall
    nbytes: int
    memory: int
    made: int
    names: list[tuple[str, str, int]] = field(default_factory=list)  # Each with the calling module and the time.
    uses: list[int] = field(default_factory=list)
    shape_read: int = 0
    written: int = 0
    hooked: int = 0


class Trace(Interceptor):
    """Runs the model. ``before_write`` is shown each tensor that outlives the pass and is about to be changed."""

    def __init__(
        self, model: nn.Module, args: Any, kwargs: Any, cuts: Collection[str], before_write: Callable[[Tensor], None]
    ) -> None:
        super().__init__()
        self.model, self.cuts, self.before_write = model, cuts, before_write
        self.modules = dict(model.named_modules())
        self.names = {id(module): name for name, module in self.modules.items()}
        self.time = 0
        self.current = ModuleCall("", [], 0)
        self.calls: dict[str, list[ModuleCall]] = defaultdict(list, {"": [self.current]})
        self.activations: list[Activation] = []
        self.uses: dict[str, list[int]] = defaultdict(list)  # When each of the model's own tensors was used.
        self.assigned: dict[tuple[str, str], list[int]] = defaultdict(list)  # When each attribute was set.
        self.changed: set[tuple[str, str]] = set()  # Those of them that got another value.
        self.known: dict[int, Any] = {}  # The classes and functions that notes would refer to.
        self.code = ModelCode(model)
        self.by_chance = False
        self._by_id: dict[int, Activation] = {}
        self._by_memory: dict[int, list[Activation]] = defaultdict(list)
        self._filling: set[tuple[Any, ...]] = set()
        self._own: dict[Tensor, list[str]] = defaultdict(list)
        for _, path, tensor in own_tensors(self.modules):
            self._own[tensor].append(path)
        self.own_memory = set(map(memory_of, self._own))

        for site, value in input_sites(args, kwargs).items():
            self._name(site, value)
        inputs, streams = self._encoded((args, kwargs)), python_streams()
        # A table of cuts plans no replay, so it has no use for the functions.
        functions = self.code.noting(lambda: self.current.name) if cuts else nullcontext()
        with eager_only(self._use_all), self._noting_assignments(), functions:
            output = self.call_model(model, {name: m for name, m in self.modules.items() if name}, args, kwargs)
        self.changes_input = self._encoded((args, kwargs)) != inputs
        self.by_chance |= python_streams() != streams
        self.end = self.time
        self._use_all(output)

    def on_function(self, site: str, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.time += 1
        operands, like = held_tensors((args, kwargs)), metadata_operand(name, args)
        for tensor in operands:
            self._use(tensor, name, only_shape=tensor is like and sum(other is like for other in operands) == 1)
        for tensor in _about_to_change(name, args, kwargs):
            if self._find(tensor) is None or memory_of(tensor) in self.own_memory:
                self.before_write(tensor)
        versions = list(map(version_of, operands))
        result = func(*args, **kwargs)
        for tensor, version in zip(operands, versions, strict=True):
            if version_of(tensor) != version:
                views = self._by_memory[memory_of(tensor)]
                views[:] = [view for view in views if view.tensor() is not None]
                for view in views:
                    view.written = self.time
        self.by_chance |= name.startswith("rand") and isinstance(result, Tensor) and result.numel() == 1
        if not any(result is tensor and tensor in self._own for tensor in operands):
            self._name(site, result)
        return result

    def on_module(self, site: str, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        caller, given, streams = self.current, containers(args, kwargs), python_streams()
        call = ModuleCall(name, [caller, *caller.callers], self.time, containers=len(given), wrapper=_wrapper())
        self.calls[name].append(call)
        # Every block fills a cache if one does. To read it for each would take time with the square of the depth.
        kind = type(self.modules[name]), *map(id, given)
        before = None if kind in self._filling else fingerprint(given)
        self.current = call
        try:
            result = func(*args, **kwargs)
            if isinstance(self.modules[name], torch.jit.ScriptModule):  # Its operations are out of sight.
                self.call_plainly(self._use_all, (args, kwargs))
        finally:
            call.end, self.current = self.time, caller
        call.returned = self.call_plainly(self._name, site, result)
        if before is not None and fingerprint(given) != before:
            self._filling.add(kind)
        cannot_cross = "'unavailable'" in repr(self._encoded(result))
        call.has_side_effects |= kind in self._filling or python_streams() != streams or cannot_cross
        if any(f"{name}.".startswith(f"{cut}.") for cut in self.cuts):
            call.variables = list(filter(None, map(self._find, local_tensors())))
        return result

    def last_call(self, cut: str) -> ModuleCall | None:
        """The call that a cut follows. For a container that is never called, it is the last call of anything in it."""
        try:
            module = self.model.get_submodule(cut)
        except AttributeError:  # It has been taken out of the model.
            return None
        if calls := self.calls.get(self.names[id(module)]):
            return calls[-1]
        inside = [call for child in module.modules() for call in self.calls.get(self.names[id(child)], ())]
        return max(inside, key=lambda call: (call.end, -len(call.callers)), default=None)

    def obstacle(self, call: ModuleCall, crossing: list[Activation]) -> str | None:
        """Why no cut can follow ``call``, or None if one can."""
        if (count := len(self.calls[call.name])) > 1:
            return f"{call.name!r} is called {count} times in one forward pass, so that is more than one place"
        if call.wrapper:
            return f"it runs inside {call.wrapper}"
        if self.changes_input:
            return "the model changes an object that it is given, such as a cache, and a later stage has only a copy"
        for caller in call.callers:
            if has_backward_hooks(self.modules[caller.name]):
                return f"{caller.name or 'the model'!r} has a backward hook, which needs both its input and its output"
        written = {each.memory for each in crossing if each.written > call.end}
        if written & self.own_memory or sum(each.memory in written for each in crossing) > len(written):
            return WRITTEN_ALIAS
        hooked = [each for each in crossing if each.hooked > call.end]
        if any(each.written < use <= call.end for each in hooked for use in each.uses):
            return (
                "after the cut the model hooks or takes the gradient of a tensor that is also used before it, and "
                "would see only a part of that gradient"
            )
        return None

    def possible_cuts(self) -> dict[str, tuple[ModuleCall, list[Activation]]]:
        """Each name that a cut can follow, in running order, with its call and what crosses."""
        names = [name for name, _ in self.model.named_modules(remove_duplicate=False) if name]
        calls = [(name, call) for name in names if (call := self.last_call(name)) and call.end < self.end]
        found, made = {}, 0
        crossing: list[Activation] = []
        for name, call in sorted(calls, key=lambda item: (item[1].end, -item[0].count("."))):
            # What crosses a cut either crossed the one before it, or was made since.
            earlier, made = made, bisect.bisect_right(self.activations, call.end, key=lambda each: each.made)
            crossing = crossing_at(call.end, crossing + self.activations[earlier:made])
            if self.obstacle(call, crossing) is None:
                found[name] = call, crossing
        return found

    def _find(self, tensor: Tensor) -> Activation | None:
        found = self._by_id.get(id(tensor))
        return found if found is not None and found.tensor() is tensor else None

    def _name(self, site: str, result: Any) -> list[Activation]:
        named = []
        for position, tensor in enumerate(held_tensors(result)):
            if (found := self._find(tensor)) is None:
                nbytes = tensor.numel() * tensor.element_size()
                found = Activation(weakref.ref(tensor), self.current, nbytes, memory_of(tensor), self.time)
                self._by_id[id(tensor)] = found
                self._by_memory[found.memory].append(found)
                self.activations.append(found)
            found.names.append((tensor_name(site, position), self.current.name, self.time))
            named.append(found)
        return named

    def _use_all(self, value: Any) -> None:
        self.time += 1
        for tensor in tensors_in(value):
            self._use(tensor)

    def _use(self, tensor: Tensor, function: str = "", only_shape: bool = False) -> None:
        for path in () if only_shape else self._own.get(tensor, ()):
            self.uses[path].append(self.time)
        if (found := self._find(tensor)) is None:
            return
        if only_shape:
            found.shape_read = self.time
        else:
            found.uses.append(self.time)
        if function in _SEE_GRADIENTS:
            found.hooked = self.time
        # If a call that made it is over and didn't return it, then it left that call in some other way.
        for call in (found.maker, *found.maker.callers):
            call.has_side_effects |= call.end < self.time and found not in call.returned

    def _encoded(self, value: Any) -> Any:
        def number(known: Any) -> int:
            self.known.setdefault(identity(known), known)
            return identity(known)

        return encode(value, id, number)

    @contextmanager
    def _noting_assignments(self) -> Iterator[None]:
        """Comparing attributes before and after would miss one that is set to the value that it already has."""
        assign = nn.Module.__setattr__

        def noting(module: nn.Module, key: str, value: Any) -> None:
            name, is_same = self.names.get(id(module)), key in vars(module) and vars(module)[key] is value
            assign(module, key, value)
            if name is None or (is_same and isinstance(value, Tensor)):  # Such as `self.total += 1`, which is in place.
                return
            if key in vars(module):
                self.assigned[name, key].append(self.time)
                self.changed |= set() if is_same else {(name, key)}
                self._encoded(value)
            elif isinstance(value, Tensor):  # A buffer is replaced.
                self.uses[dotted(name, key)].append(self.time)

        nn.Module.__setattr__ = noting  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            nn.Module.__setattr__ = assign  # type: ignore[method-assign]


def crossing_at(time: float, activations: list[Activation]) -> list[Activation]:
    return [each for each in activations if each.made <= time and each.uses and each.uses[-1] > time]


def _about_to_change(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments that a torch function writes to, as far as its name tells."""
    if name in ("embedding", "embedding_bag") and kwargs.get("max_norm") is not None:
        return tensors_in(args[1:2])
    in_place = (name.endswith("_") and not name.endswith("__")) or name.startswith(("__set", "__i"))
    return tensors_in(args[:1] if in_place or kwargs.get("inplace") else kwargs.get("out"))


def _wrapper() -> str | None:
    """What the running call is inside of, if that can't be left half way."""
    inside_users_code = False
    for frame in model_frames():
        if module_of(frame) == "torch.autograd.function":
            return "a custom autograd Function or a reentrant checkpoint"
        if is_transform(frame):
            return "a torch.func transform or a compiled function"
        if module_of(frame) == "torch.utils.checkpoint" and inside_users_code:
            return "a checkpoint, which runs it again during backward"
        inside_users_code |= not module_of(frame).startswith("torch.")
    return None
