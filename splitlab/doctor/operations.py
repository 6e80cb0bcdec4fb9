"""Follows one finished torch operation: stamps its graph node, or notes that it cut the graph or wrote in place."""

import functools
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..core.internals.anatomy import base_of
from ..core.internals.observing import attach, in_function_forward
from ..core.nest import ATOMS
from .attributes import overwrite
from .facts import CLEAN, Cut, How, Leaf, Op, Stamp, Taint, Write, merged
from .lineage import Alias
from .sites import Origin, Site

if TYPE_CHECKING:
    from .recorder import Recorder


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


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
_SEQUENCES = (list, tuple)
# Which layer of an `nn.Sequential` runs is slow to find out, and these are seldom to blame.
_LAYERS = names("linear conv1d conv2d conv3d batch_norm embedding cross_entropy")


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
        if isinstance(value, _SEQUENCES):
            if depth and (len(value) < 64 or isinstance(value[-1], Tensor)):
                found += operands(value, depth - 1)
        elif isinstance(value, Tensor):
            found.append(value)
    return found


def follow(
    recorder: "Recorder",
    called: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    result: Any,
    caller: FrameType | None = None,
) -> None:
    name, in_place = parse(called)
    lineage = recorder.lineage
    lineage.time += 1
    inputs = operands(args[:1] if name in SECOND_IS_SHAPE else (*args, *kwargs.values()) if kwargs else args)
    if name == "new_tensor":
        del inputs[0]
    if in_place or (kwargs and kwargs.get("inplace")):
        in_place, outputs = True, operands(args[:1]) or inputs[:1]
    else:
        in_place = kwargs.get("out") is not None
        outputs = [result] if isinstance(result, Tensor) else operands((result,))

    recording = torch.is_grad_enabled()
    live, entered, taints = [], CLEAN, lineage.taints.values
    for tensor in inputs:
        if tensor.requires_grad:
            live.append(tensor)
        if id(tensor) in taints and (not tensor.requires_grad or (in_place and recording and tensor is inputs[0])):
            entered = merged(entered, taints[id(tensor)])

    if name in _ESCAPES and (live or entered):
        call = recorder.sites.call()
        entered = lineage.sever(lineage.cut(call.site, "number", name), live) if live else entered
        lineage.escaped = merged(lineage.escaped, entered)
        for cut in entered:
            cut.exits.add(call)
            cut.number = result if isinstance(result, float) else 0
    stamp = None
    for output in outputs:
        if recording and output.requires_grad and not output.is_leaf:
            stamp = _stamp(recorder, name, output, live, entered, caller) or stamp
        elif (live or entered or name in _ALIASES) and (in_place or id(output) not in map(id, inputs)):
            _carry(recorder, name, output, inputs, live, entered, in_place)
        if in_place:
            _write(recorder, name, output, inputs[len(outputs) :])
    if outputs and name in recorder.subscribers:
        op = Op(name, args, inputs, outputs[0], stamp)
        for rule in recorder.subscribers[name]:
            rule.op(op)


def _stamp(
    recorder: "Recorder", name: str, output: Tensor, live: list[Tensor], entered: Taint, caller: FrameType | None
) -> Stamp | None:
    lineage = recorder.lineage
    node: Any = output.grad_fn
    if lineage.key in node.metadata:
        return None
    site = recorder.sites.call(name not in _LAYERS, caller).site
    if site.origin is Origin.COMPILED:
        recorder.blind(site)
    stamp = Stamp(site, name, lineage.step, lineage.time, entered, entered, output.dim())
    attach(node, lineage.key, stamp)
    for tensor in live:
        if tensor.is_leaf:
            leaf = lineage.leaves.values.get(id(tensor)) or lineage.leaves.of(tensor)
            stamp.uses |= leaf.bit
            if not (site.reached and site in leaf.uses):
                _first_uses(recorder, leaf, site, output)
    return stamp


def _first_uses(recorder: "Recorder", leaf: Leaf, site: Site, output: Tensor) -> None:
    count = leaf.uses[site] = leaf.uses.get(site, 0) + 1
    if count == 1:
        leaf.upstream |= recorder.lineage.history(output)[0]
    elif count in (3, 24, 192):
        recorder.emit("repeated", site, count)


def _carry(
    recorder: "Recorder", name: str, output: Tensor, inputs: list[Tensor], live: list[Tensor], taint: Taint, write: bool
) -> None:
    """``output`` has no graph, so it carries a taint instead."""
    lineage = recorder.lineage
    if write and (output.requires_grad or isinstance(output, torch.nn.Parameter)):
        return
    if live:
        taint = merged(taint, lineage.sever(_cut(recorder, name, output), live))
    if taint:
        lineage.taints.set(output, taint)
    if name in _ALIASES:
        source = inputs[0]
        alias = lineage.aliases.get(source) or Alias(lineage.leaves.get(source))
        lineage.aliases.set(output, alias._replace(untracked=True) if name == "data" else alias)


def _cut(recorder: "Recorder", name: str, output: Tensor) -> Cut:
    lineage, sites = recorder.lineage, recorder.sites
    if not torch.is_grad_enabled():
        if in_function_forward():
            return lineage.cut(sites.of_function_call(), "function", name)
        return lineage.cut(*recorder.grad_off or (sites.here(), "no_grad"), name)
    how: How = "detach" if name in _ALIASES else "copy" if output.is_floating_point() else "discrete"
    return lineage.cut(sites.here(), how, name)


def _write(recorder: "Recorder", name: str, target: Tensor, sources: list[Tensor]) -> None:
    lineage, base = recorder.lineage, base_of(target)
    alias = lineage.aliases.get(target) or lineage.aliases.get(base) or Alias(lineage.leaves.get(base))
    leaf = alias.leaf
    if leaf and alias.is_grad:
        if name in ("zero", "foreach_zero", "fill", "copy") and target.numel() == base.numel():
            recorder.emit("cleared", leaf.bit, recorder.sites.here(), name == "copy")
        return
    site = recorder.sites.here(True)
    if base is not target and not base.requires_grad and (taint := lineage.taints.get(target)):
        lineage.taints.set(base, merged(lineage.taints.get(base) or {}, taint))
    if leaf:
        overwrite(recorder, leaf, site, sources, copied=name == "copy")
    recorder.emit("write", Write(target, site, leaf, alias.untracked))
