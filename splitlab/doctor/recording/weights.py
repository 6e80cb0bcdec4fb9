"""Follows what is read from and set on leaves and modules: gradients, values, flags, layers and modes."""

import math
from types import FrameType
from typing import Any

from torch import Tensor, nn, optim

from ...core.internals.compiling import compiles
from ...core.internals.modules import has_modes
from ...core.internals.tensors import version_of
from ...core.lines import Author
from ...core.stack import frames, locals_of
from ..events import Flag, Freeze, Switch, Update
from ..records import Leaf, Site, mask_of, names, union
from .lineage import Alias
from .state import State

FLAGS = names(
    "requires_grad require_grad required_grad requires_grads requires_grad_ requiresGrad requires_gard trainable"
)


def leaves_of(state: State, owner: nn.Module | Tensor) -> list[Leaf]:
    return list(map(state.leaves.of, owner.parameters() if isinstance(owner, nn.Module) else [owner]))


def grad_read(state: State, tensor: Tensor, grad: Tensor | None, reader: FrameType) -> None:
    """``tensor.grad`` has been read, by the code at ``reader``."""
    lineage, leaf = state.lineage, state.leaves.get(tensor)
    if leaf and grad is not None:
        lineage.aliases.set(grad, Alias(leaf, is_grad=True))
    while reader.f_code.co_name == "__torch_function__" and reader.f_back:
        reader = reader.f_back
    if state.sites.authors[reader.f_code.co_filename] is Author.TORCH:
        early = leaf and leaf.optimizer and leaf.optimizer.steps < 8  # Where a clip stands shows in the first steps.
        if leaf and early and reader.f_code.co_filename.endswith("clip_grad.py"):
            _clipped(state, leaf, reader)
    elif grad is not None or leaf:
        site = state.sites.here()
        if leaf:
            leaf.inspected |= site.author is not Author.SPLITLAB
        if leaf and grad is not None:
            lineage.crossed.set(grad, {lineage.cut(site, "gradient", ".grad"): leaf.bit})
        if grad is not None:
            state.accessed("read", leaf.bit if leaf else -1, site)


def _clipped(state: State, leaf: Leaf, reader: FrameType) -> None:
    """``clip_grad_norm_`` and the like look at each ``.grad``, whether or not there is one to clip."""
    variables = locals_of(next(frame for frame in frames(reader) if "clip" in frame.f_code.co_name))
    limit = variables.get("max_norm", variables.get("clip_value"))
    limit = limit if isinstance(limit, int | float) else 0
    if limit != math.inf:  # That only measures the norm.
        state.accessed("clipped", leaf.bit, limit=limit)


def cleared(state: State, owner: optim.Optimizer | nn.Module, caller: FrameType) -> None:
    """``owner.zero_grad()`` has run."""
    if isinstance(owner, nn.Module):
        mask = mask_of(leaves_of(state, owner))
    else:
        mask = (state.optimizers.get(owner) or state.optimizer_of(owner)[0]).mask
    state.accessed("cleared", mask, state.sites.here(frame=caller))


def property_set(state: State, name: str, tensor: Tensor, value: Any) -> None:
    """``tensor.grad``, ``.data`` or ``.requires_grad`` has been set."""
    leaf = state.leaves.get(tensor)
    if leaf is None:
        alias = state.lineage.aliases.get(tensor)
        if name == "requires_grad" and value is False and alias and alias.leaf and not alias.is_grad:
            state.emit(Flag(name, state.sites.here(), False, [alias.leaf], on_alias=True))
    elif name == "grad":
        leaf.given |= value is not None
        state.accessed("cleared" if value is None else "replaced", leaf.bit)
    elif name == "data":
        overwrite(state, leaf, site := state.sites.here(), [value], "data")
        if leaf.half != (tensor.itemsize < 4):
            leaf.half, leaf.halved = not leaf.half, site
    elif name == "requires_grad":
        site = state.sites.here()
        if leaf.frozen and tensor.requires_grad and site.author is Author.USER:
            leaf.assigned = site, state.lineage.time + 1
        leaf.requires_grad, leaf.frozen = tensor.requires_grad, None if tensor.requires_grad else site
        if site.author is Author.USER:
            state.emit(Freeze(site, leaf, not tensor.requires_grad))


def overwrite(state: State, leaf: Leaf, site: Site, sources: list[Tensor], op: str) -> None:
    """A leaf has new values. If they come from its gradient, that is an update written by hand."""
    tensor, lineage = state.leaves.tensors.get(leaf), state.lineage
    if tensor is None:
        return
    if computed := [source for source in sources if lineage.node_of(source)]:
        lineage.crossed.set(tensor, lineage.sever(lineage.cut(site, "assign", "copy"), computed))
    values = gradients = 0
    for mask, cuts in map(lineage.history, sources):
        values |= mask | union(hidden for cut, hidden in cuts.items() if cut.how != "gradient")
        gradients |= union(hidden for cut, hidden in cuts.items() if cut.how == "gradient")
    leaf.version = version_of(tensor)
    if op == "data" and values == leaf.bit and not gradients and site.author is not Author.USER:
        return  # A move to another device, as at the end of a trainer's run.
    leaf.written, leaf.origin = site, values
    leaf.copied |= op == "copy" and not leaf.backwards
    leaf.follows |= bool(state.history.backwards and values & ~leaf.bit)
    # A compiled step can lose its hooks and still run as plain Python.
    if site.author is Author.COMPILED or (leaf.optimizer and not leaf.stepped and any(map(compiles, frames()))):
        state.blind(site)
        leaf.changed = True
    by_a_library = site.author is not Author.USER and op != "copy"  # A copy is a checkpoint being loaded.
    leaf.changed |= bool(leaf.backwards and (leaf.follows or gradients or leaf.inspected or by_a_library))
    if gradients & leaf.bit and leaf.optimizer is None:
        bit, fed = leaf.bit, 0 if tensor.grad is None else leaf.bit
        spoilt = 0 if tensor.grad is None or not state.non_finite & bit or tensor.grad.isfinite().all() else bit
        state.update(Update(site, lineage.time, None, [leaf], bit, fed, fed, fed, fed, spoilt))


def assigned(state: State, owner: nn.Module | nn.Parameter, name: str, value: Any) -> None:
    """An attribute of a module or of a parameter has been set."""
    matters = value.requires_grad if isinstance(value, Tensor) else not isinstance(value, int | float | str | None)
    if matters and isinstance(owner, nn.Module):
        site = state.sites.here()
        (state.attributes.get(owner) or state.attributes.set(owner, {}))[name] = site
        state.lineage.time += 1
        for leaf in leaves_of(state, value) if isinstance(value, nn.Module | nn.Parameter) else ():
            leaf.assigned = site, state.lineage.time
        for tensor in value if isinstance(value, tuple) else [value]:
            if isinstance(tensor, Tensor) and (node := state.lineage.node_of(tensor)):
                node.stored = site
    if name == "training" and value and isinstance(owner, nn.Module) and has_modes(owner):
        switched(state, owner, None)  # Lightning sets each layer's mode back like this, without `train()`.
    if name in FLAGS and name in vars(owner) and isinstance(value, bool):
        state.emit(Flag(name, state.sites.here(), value, leaves_of(state, owner)))


def switched(state: State, module: nn.Module, site: Site | None) -> None:
    """``module`` has been put into training or eval mode."""
    state.trains_without_grad = site if state.grad_off and module.training else None
    if layers := frozenset(id(layer) for layer in module.modules() if has_modes(layer)):
        mask = mask_of(leaves_of(state, module))
        state.emit(Switch(site, module.training, layers, mask, state.lineage.time, has_modes(module)))
