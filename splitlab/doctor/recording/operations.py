"""Follows one finished torch operation: records its graph node, or that it cut the graph or wrote in place."""

import functools
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.internals.calls import MODULE_CALL
from ...core.internals.engine import in_function_forward
from ...core.internals.nodes import attach
from ...core.internals.tensors import base_of, memory_of, version_of
from ...core.lines import Author, is_applied
from ...core.nest import ATOMS
from ...core.stack import frames
from ..records import UNCUT, Cuts, GraphCut, How, Leaf, RecordedNode, Site, merged, names
from .lineage import Alias
from .sites import Expression
from .state import State
from .weights import overwrite

# These read a tensor's shape or type, and not its values.
SHAPE_ONLY = names(
    "size dim numel len stride is_floating_point is_complex is_contiguous element_size hash repr format "
    "zeros_like ones_like empty_like full_like rand_like randn_like randint_like "
    "new new_zeros new_ones new_empty new_full register_hook retain_grad share_memory"
)
SECOND_IS_SHAPE = names("to type_as view_as expand_as reshape_as")
_ESCAPES = names("item tolist numpy array float int index")  # These give Python or NumPy numbers.
_AUGMENTED = names("__setitem__ __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ipow__ __ifloordiv__ __imod__")
_ALIASES = names("data detach")
# Which layer of an `nn.Sequential` runs is slow to find out, and these are seldom to blame.
_LAYERS = names("linear conv1d conv2d conv3d batch_norm embedding cross_entropy")


@dataclass(eq=False, slots=True)
class Op:
    """A finished operation. ``node`` is ``None`` if its result has no graph."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Tensor]
    result: Tensor
    node: RecordedNode | None


class Write(NamedTuple):
    """An in-place change of a block of memory, and the tensor's version after it."""

    storage: int
    version: int
    time: int
    site: Site


@functools.cache
def parse(name: str) -> tuple[str, bool]:
    """An operation's plain name, and whether it works in place.

    >>> parse("add_"), parse("__rsub__")
    (('add', True), ('rsub', False))
    """
    return name.strip("_"), name in _AUGMENTED or (name.endswith("_") and not name.endswith("__"))


def operands(values: Any, depth: int = 3) -> list[Tensor]:
    """The tensors among arguments. Unlike ``tensors_in``, it runs for every operation, so it opens sequences only."""
    found = []
    for value in values:
        if type(value) in ATOMS:
            continue
        if isinstance(value, (list, tuple)):
            if depth and (len(value) < 64 or isinstance(value[-1], Tensor)):
                found += operands(value, depth - 1)
        elif isinstance(value, Tensor):
            found.append(value)
    return found


class Operations:
    """A result with a graph gets a record on its node. One without remembers the cuts that it has come through."""

    def __init__(self, state: State, repeated: Callable[[Site, int], None]) -> None:
        """``repeated`` hears when a line has used the same weights 3, 24 or 192 times with no backward through it."""
        self.state, self.lineage, self.sites, self.repeated = state, state.lineage, state.sites, repeated
        self.watchers: dict[str, list[Callable[[Op], None]]] = {}
        self.exits: dict[GraphCut, set[Expression]] = {}  # Where each cut's values have become Python or NumPy numbers.
        self.numbers: dict[GraphCut, float] = {}  # The last of those, if it was a single float.
        self.escaped = UNCUT  # All that ever has.
        self.writes: deque[Write] = deque(maxlen=1024)
        self.untracked: dict[int, Write] = {}  # Those through .data since the last backward, by storage.

    def watch(self, ops: Iterable[str], watcher: Callable[[Op], None]) -> None:
        for name in ops:
            self.watchers.setdefault(name, []).append(watcher)

    def follow(self, called: str, args: Any, kwargs: dict[str, Any], result: Any, caller: Any = None) -> None:
        name, in_place = parse(called)
        self.lineage.time += 1
        inputs = operands(args[:1] if name in SECOND_IS_SHAPE else (*args, *kwargs.values()) if kwargs else args)
        if name == "new_tensor":
            del inputs[0]
        if in_place or (kwargs and kwargs.get("inplace")):
            in_place, outputs = True, operands(args[:1]) or inputs[:1]
        else:
            in_place = kwargs.get("out") is not None
            outputs = [result] if isinstance(result, Tensor) else operands((result,))

        recording = torch.is_grad_enabled()
        live, entered, crossed = [], UNCUT, self.lineage.crossed.values
        for tensor in inputs:
            if tensor.requires_grad:
                live.append(tensor)
                if id(tensor) in crossed:
                    self.lineage.adopt(tensor)
            if id(tensor) in crossed and (not tensor.requires_grad or (in_place and recording and tensor is inputs[0])):
                entered = merged(entered, crossed[id(tensor)])

        if name in _ESCAPES and (live or entered) and not outputs:
            self._escape(name, live, entered, result)
        node = call = None
        for output in outputs:
            if recording and output.requires_grad and not output.is_leaf:
                call = call or self.sites.call(name not in _LAYERS, caller)
                node = self._record(name, output, live, entered, call.site) or node
            elif (live or entered or name in _ALIASES) and (in_place or id(output) not in map(id, inputs)):
                self._carry(name, output, inputs, live, entered, in_place)
            if in_place:
                self._write(name, output, inputs[len(outputs) :])
        if not outputs:
            return
        if caller and inputs and not in_place:
            if call is None and self.sites.is_users(caller.f_code):
                call = self.sites.call(False, caller)
            if call and call.discards and id(result) not in map(id, inputs):
                self._dropped(name, call.site, caller, len(inputs))
        for watcher in self.watchers.get(name, ()):
            watcher(Op(name, args, kwargs, inputs, outputs[0], node))

    def detaching(self, tensor: Tensor) -> None:
        if tensor.grad_fn is not None:
            cut = self.lineage.cut(self.sites.here(), "detach", "detach_")
            self.lineage.crossed.set(tensor, self.lineage.sever(cut, [tensor]))

    def _escape(self, name: str, live: list[Tensor], cuts: Cuts, result: Any) -> None:
        lineage, call = self.lineage, self.sites.call()
        cuts = lineage.sever(lineage.cut(call.site, "number", name), live) if live else cuts
        lineage.escaped, self.escaped = merged(lineage.escaped, cuts), merged(self.escaped, cuts)
        for cut in cuts:
            self.exits.setdefault(cut, set()).add(call)
            self.numbers[cut] = result if isinstance(result, float) else 0

    def _record(self, name: str, output: Tensor, live: list[Tensor], entered: Cuts, site: Site) -> RecordedNode | None:
        lineage = self.lineage
        grad_fn: Any = output.grad_fn
        if lineage.key in grad_fn.metadata:
            return None
        if site.author is Author.COMPILED:
            self.state.blind(site)
        node = RecordedNode(site, name, lineage.step, lineage.time, entered, entered, output.dim())
        attach(grad_fn, lineage.key, node)
        for tensor in live:
            if tensor.is_leaf:
                leaf = lineage.leaves.values.get(id(tensor)) or lineage.leaves.of(tensor)
                node.uses |= leaf.bit
                if not (site.reached and site in leaf.uses):
                    self._first_uses(leaf, site, output)
        return node

    def _first_uses(self, leaf: Leaf, site: Site, output: Tensor) -> None:
        count = leaf.uses[site] = leaf.uses.get(site, 0) + 1
        if count == 1:
            leaf.upstream |= self.lineage.history(output)[0]
        elif count in (3, 24, 192):
            self.repeated(site, count)

    def _carry(
        self, name: str, output: Tensor, inputs: list[Tensor], live: list[Tensor], cuts: Cuts, write: bool
    ) -> None:
        """``output`` has no graph, so it carries its cuts instead."""
        lineage = self.lineage
        if write and (output.requires_grad or isinstance(output, torch.nn.Parameter)):
            return
        if live:
            cuts = merged(cuts, lineage.sever(self._cut(name, output), live))
        if cuts:
            lineage.crossed.set(output, cuts)
        if name in _ALIASES:
            alias = lineage.aliases.get(inputs[0]) or Alias(lineage.leaves.get(inputs[0]))
            lineage.aliases.set(output, alias._replace(untracked=True) if name == "data" else alias)

    def _cut(self, name: str, output: Tensor) -> GraphCut:
        if not torch.is_grad_enabled():
            if in_function_forward():
                forwards = (frame for frame in frames() if frame.f_code.co_name == "forward")
                applying = next((frame.f_back for frame in forwards if is_applied(frame.f_code)), None)
                return self.lineage.cut(self.sites.here(frame=applying), "function", name)
            if name in _LAYERS:
                self.state.history.evaluated = self.lineage.time
            return self.lineage.cut(*self.state.grad_off or (self.sites.here(), "no_grad"), name)
        how: How = "detach" if name in _ALIASES else "copy" if output.is_floating_point() else "discrete"
        return self.lineage.cut(self.sites.here(), how, name)

    def _write(self, name: str, target: Tensor, sources: list[Tensor]) -> None:
        lineage, base = self.lineage, base_of(target)
        alias = lineage.aliases.get(target) or lineage.aliases.get(base) or Alias(lineage.leaves.get(base))
        leaf = alias.leaf
        if leaf and alias.is_grad:
            if name in ("zero", "foreach_zero", "fill", "copy") and target.numel() == base.numel():
                self.state.accessed("replaced" if name == "copy" else "cleared", leaf.bit)
            elif name in ("clamp", "clip"):
                self.state.accessed("clipped", leaf.bit)
            return
        site = self.sites.here(True)
        if base is not target and not base.requires_grad and (cuts := lineage.crossed.get(target)):
            lineage.crossed.set(base, merged(lineage.crossed.get(base) or UNCUT, cuts))
        if leaf:
            overwrite(self.state, leaf, site, sources, name)
        write = Write(memory_of(target), version_of(target), lineage.time, site)
        if not alias.untracked:
            self.writes.append(write)
        elif len(self.untracked) < 1024 and site.author is Author.USER and not leaf:
            self.untracked[write.storage] = write

    def _dropped(self, name: str, site: Site, frame: FrameType, inputs: int) -> None:
        """The statement's value is this result if it calls the operation, or a layer that is nothing but that."""
        between = []
        while frame.f_back and not self.sites.is_users(frame.f_code):
            if frame.f_code.co_name not in (name, "handle_torch_function", "__torch_function__"):
                between.append(frame.f_code.co_name)
            frame = frame.f_back
        if not between or (between == MODULE_CALL and inputs == 1 and site.author is Author.USER):
            self.state.saw("dropped", site, name, 0, not between and hasattr(Tensor, f"{name}_"))
