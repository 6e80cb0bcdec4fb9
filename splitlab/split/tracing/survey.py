"""One whole forward pass, watched: when each module ran, and when each tensor was made and last needed."""

import dataclasses
import math
import operator
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from ...core.internals.anatomy import memory_of
from ...core.internals.calls import BOOKKEEPING, is_transform, uncompiled
from ...core.internals.tensors import version_of
from ...core.nest import map_tensors, tensors_in
from ...core.streams import python_streams
from .effects import changed_keys
from .ghost import form_only
from .notes import encode
from .sandbox import Sandbox
from .watcher import (
    Watcher,
    containers,
    dotted,
    fingerprint,
    home,
    named_inputs,
    part,
    tensors_of,
    variables,
    watched_frames,
)

_WATCH_GRADIENT = frozenset({"register_hook", "retain_grad", "grad", "backward"})


@dataclasses.dataclass(eq=False)
class Call:
    """Times count operations: a call holds those from ``start + 1`` to ``end``."""

    name: str
    parent: "Call | None"
    start: int
    end: float = math.inf
    containers: int = 0  # How many of its arguments are neither tensors nor plain values.
    returned: set["Value"] = dataclasses.field(default_factory=set)
    leaks: bool = False  # It does more than return its result, so a replay can't skip it.
    wrapper: str | None = None  # What it runs inside, if that can't be left half way.
    variables: dict[str, "Value"] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(eq=False)
class Value:
    """A tensor that the pass made or was given. ``written`` and ``hooked`` are the last times that it was so."""

    tensor: "weakref.ref[Tensor]"
    call: Call
    born: int
    nbytes: int
    memory: int
    names: list[tuple[str, Call, int]] = dataclasses.field(default_factory=list)  # Each with its scope and time.
    uses: list[float] = dataclasses.field(default_factory=list)
    asked: float = 0  # When its shape, dtype or device was last read.
    written: int = 0
    hooked: int = 0


class Survey(Watcher):
    """After :meth:`run`, ``calls`` and ``values`` hold the findings. Local variables are noted at the ``cuts``."""

    def __init__(self, sandbox: Sandbox, cuts: Collection[str] = ()) -> None:
        super().__init__()
        self.sandbox, self.modules, self.cuts = sandbox, sandbox.modules, cuts
        self.names = {id(module): name for name, module in self.modules.items()}
        self.time = 0
        self.root = self.current = Call("", None, 0)
        self.calls: dict[str, list[Call]] = defaultdict(list, {"": [self.root]})
        self.values: list[Value] = []
        self.objects: dict[int, Any] = {}  # The classes and functions that notes would refer to.
        self.by_chance = False
        self.uses: dict[str, list[int]] = defaultdict(list)  # Of parameters, buffers and tensor attributes.
        self.assigned: dict[tuple[str, str], set[int]] = defaultdict(set)  # When each attribute was set.
        self.held: Counter[str] = Counter()  # How many tensors each attribute held at the start.
        self._living: dict[int, Value] = {}
        self._views: dict[int, list[Value]] = defaultdict(list)
        self._own: dict[int, tuple[Tensor, list[str]]] = {}
        for name, module in self.modules.items():
            for key, tensor in tensors_of(module):
                self._own.setdefault(id(tensor), (tensor, []))[1].append(dotted(name, key))
                self.held[dotted(name, key)] += 1
        self.own_memory = {memory_of(tensor) for tensor, _ in self._own.values()}
        self._attributes = {name: dict(vars(module)) for name, module in self.modules.items()}
        self._device: torch.device | None = None
        self._filling: set[tuple[Any, ...]] = set()

    def run(self) -> Any:
        args, kwargs = self.sandbox.inputs()
        for site, value in named_inputs(args, kwargs).items():
            self._name(site, value)
        before, streams = self._describe((args, kwargs)), python_streams()
        with uncompiled():
            output = self.watch(self.sandbox.model, {name: m for name, m in self.modules.items() if name}, args, kwargs)
        self.changes_input = self._describe((args, kwargs)) != before
        self.by_chance |= python_streams() != streams
        self._note_attributes(self.modules)
        self.has_effects = bool(self.sandbox.snapshot.changes())
        self.end = self.time
        self.time += 1
        for tensor in tensors_in(output):
            self._use(tensor)
        return output

    def operation(self, site: str, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.time += 1
        asked, inputs = form_only(name, args), tensors_in((args, kwargs))
        for tensor in inputs:
            self._use(tensor, only_form=tensor is asked and sum(other is asked for other in inputs) == 1)
            if name in _WATCH_GRADIENT and (value := self._value(tensor)):
                value.hooked = self.time
        for tensor in _written(name, args, kwargs):
            if (value := self._value(tensor)) is None or value.memory in self.own_memory:
                self.sandbox.protect(tensor)
        if len(self.sandbox.devices) > 1:
            args, kwargs = self._gather(inputs, (args, kwargs))
        versions = [version_of(tensor) for tensor in inputs]
        result = func(*args, **kwargs)
        for tensor, version in zip(inputs, versions, strict=True):
            if version_of(tensor) != version:
                views = self._views[memory_of(tensor)]
                views[:] = [view for view in views if view.tensor() is not None]
                for view in views:
                    view.written, view.uses = self.time, view.uses[-1:]
        self.by_chance |= name.startswith("rand") and isinstance(result, Tensor) and result.numel() == 1
        if not any(result is tensor and id(tensor) in self._own for tensor in inputs):
            self._name(site, result)
        return result

    def call(self, site: str, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._note_attributes(self.scope)
        given, streams = containers(args, kwargs), python_streams()
        call = self.current = Call(name, self.current, self.time, containers=len(given), wrapper=_wrapper())
        self.calls[name].append(call)
        # Every block fills a cache if one does. To read it for each would take time with the square of the depth.
        kind = type(self.modules[name]), *map(id, given)
        before = None if kind in self._filling else fingerprint(given)
        try:
            result = func(*args, **kwargs)
            if isinstance(self.modules[name], torch.jit.ScriptModule):  # Its operations are out of sight.
                self.time += 1
                for tensor in tensors_in((args, kwargs)):
                    self._use(tensor)
        finally:
            call.end, self.current = self.time, call.parent or call
        self._note_attributes(self.scope)
        call.returned = set(self.unwatched(self._name, site, result))
        if before is not None and fingerprint(given) != before:
            self._filling.add(kind)
        call.leaks |= kind in self._filling or python_streams() != streams or "'opaque'" in repr(self._describe(result))
        if any(f"{name}.".startswith(f"{cut}.") for cut in self.cuts):
            call.variables = {key: value for key, tensor in variables().items() if (value := self._value(tensor))}
        return result

    def _value(self, tensor: Tensor) -> Value | None:
        value = self._living.get(id(tensor))
        return value if value is not None and value.tensor() is tensor else None

    def _name(self, site: str, result: Any) -> list[Value]:
        values = []
        for index, tensor in enumerate(tensors_in(result)):
            if (value := self._value(tensor)) is None:
                nbytes = tensor.numel() * tensor.element_size()
                value = Value(weakref.ref(tensor), self.current, self.time, nbytes, memory_of(tensor))
                self._living[id(tensor)] = value
                self._views[value.memory].append(value)
                self.values.append(value)
            value.names.append((part(site, index), self.current, self.time))
            values.append(value)
        return values

    def _use(self, tensor: Tensor, only_form: bool = False) -> None:
        if not only_form:
            for name in self._own.get(id(tensor), (None, []))[1]:
                self.uses[name].append(self.time)
        if (value := self._value(tensor)) is None:
            return
        if only_form:
            value.asked = self.time
        else:
            value.uses.append(self.time)
        call: Call | None = value.call
        while call is not None and call.end < self.time:
            call.leaks |= value not in call.returned
            call = call.parent

    def _describe(self, nest: Any) -> Any:
        def place(known: Any) -> int:
            self.objects[id(known)] = known
            return id(known)

        return encode(nest, id, place)

    def _note_attributes(self, names: Collection[str]) -> None:
        for name in names:
            before, now = self._attributes[name], vars(self.modules[name])
            if len(before) != len(now) or any(map(operator.is_not, before.values(), now.values())):
                for key in changed_keys(before, now) - BOOKKEEPING:
                    self.assigned[name, key].add(self.time)
                    self._describe(now.get(key))
                self._attributes[name] = dict(now)

    def _gather(self, inputs: list[Tensor], arguments: Any) -> Any:
        """Where the stages have moved to several devices, activations follow the weights."""
        self._device = next((t.device for t in inputs if isinstance(t, nn.Parameter)), self._device)
        if self._device is None or len({tensor.device for tensor in inputs}) < 2:
            return arguments
        return map_tensors(lambda tensor: tensor.to(self._device), arguments)


def _written(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments that an operation is about to change, as far as its name tells."""
    if name in ("embedding", "embedding_bag") and kwargs.get("max_norm") is not None:
        return tensors_in(args[1:2])
    in_place = (name.endswith("_") and not name.endswith("__")) or name.startswith(("__set", "__i"))
    return tensors_in(args[:1] if in_place or kwargs.get("inplace") else kwargs.get("out"))


def _wrapper() -> str | None:
    """What the running call is inside of, if that can't be left half way."""
    inside_users_code = False
    for frame in watched_frames():
        module = str(frame.f_globals.get("__name__"))
        if module == "torch.autograd.function":
            return "a custom autograd Function or a reentrant checkpoint"
        if is_transform(frame):
            return "a torch.func transform or a compiled function"
        if module == "torch.utils.checkpoint" and inside_users_code:
            return "a checkpoint, which runs it again during backward"
        inside_users_code |= home(frame) != "torch"
    return None
