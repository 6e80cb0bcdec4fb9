"""Follows what is read from and set on leaves and modules: gradients, values, flags and layers."""

from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from ..core.internals.observing import compiles
from ..core.internals.tensors import version_of
from ..core.stack import frames
from .facts import ON_AN_ALIAS, Leaf, Update
from .lineage import Alias, union
from .sites import Origin, Site

if TYPE_CHECKING:
    from .recorder import Recorder


def detaching(recorder: "Recorder", tensor: Tensor) -> None:
    if tensor.grad_fn is not None:
        cut = recorder.lineage.cut(recorder.sites.here(), "detach", "detach_")
        recorder.lineage.taints.set(tensor, recorder.lineage.sever(cut, [tensor]))


def grad_read(recorder: "Recorder", tensor: Tensor, grad: Tensor | None, reader: str) -> None:
    lineage = recorder.lineage
    leaf = lineage.leaves.get(tensor)
    if leaf and grad is not None:
        lineage.aliases.set(grad, Alias(leaf, is_grad=True))
    if recorder.sites.origins[reader] is not Origin.TORCH:
        if leaf and grad is not None:
            leaf.inspected = True
            lineage.taints.set(grad, {lineage.cut(recorder.sites.here(), "gradient", ".grad"): leaf.bit})
        recorder.emit("read", tensor, leaf, grad is not None)


def property_set(recorder: "Recorder", name: str, tensor: Tensor, value: Any) -> None:
    leaf = recorder.lineage.leaves.get(tensor)
    if leaf is None:
        alias = recorder.lineage.aliases.get(tensor)
        if name == "requires_grad" and value is False and alias and alias.leaf and not alias.is_grad:
            recorder.emit("assigned", alias.leaf.tensor(), ON_AN_ALIAS, value)
    elif name == "grad":
        leaf.given |= value is not None
        recorder.emit("cleared", leaf.bit, recorder.sites.here(), value is not None)
    elif name == "data":
        overwrite(recorder, leaf, recorder.sites.here(), [value], copied=False)
    elif name == "requires_grad":
        site = recorder.sites.here()
        if leaf.frozen and tensor.requires_grad and site.origin is Origin.USER:
            leaf.assigned = site, recorder.lineage.time + 1
        leaf.frozen = None if tensor.requires_grad else site


def overwrite(recorder: "Recorder", leaf: Leaf, site: Site, sources: list[Tensor], copied: bool) -> None:
    """A leaf has new values. If they come from its gradient, that is an update written by hand."""
    tensor, lineage = leaf.tensor(), recorder.lineage
    if tensor is None:
        return
    if computed := [source for source in sources if lineage.stamp_of(source)]:
        lineage.taints.set(tensor, lineage.sever(lineage.cut(site, "assign", "copy"), computed))
    values = gradients = 0
    for mask, taint in map(lineage.history, sources):
        values |= mask | union(hidden for cut, hidden in taint.items() if cut.how != "gradient")
        gradients |= union(hidden for cut, hidden in taint.items() if cut.how == "gradient")
    leaf.written, leaf.version = site, version_of(tensor)
    leaf.copied |= copied and not leaf.backwards
    leaf.follows |= bool(recorder.backwards and values & ~leaf.bit)
    # A compiled step can lose its hooks and still run as plain Python.
    if site.origin is Origin.COMPILED or (leaf.holder and not leaf.holder.steps and any(map(compiles, frames()))):
        recorder.blind(site)
        leaf.changed = True
    if leaf.backwards and (leaf.follows or gradients or leaf.inspected or site.origin is not Origin.USER):
        leaf.changed = True
    if gradients & leaf.bit and leaf.holder is None:
        recorder.update(Update(site, None, None, {leaf: tensor}, leaf.bit, 0 if tensor.grad is None else leaf.bit))


def assigned(recorder: "Recorder", owner: nn.Module | nn.Parameter, name: str, value: Any) -> None:
    """An attribute of a module or of a parameter has been set."""
    if isinstance(owner, nn.Module):
        if recorder.sites.layers.get(owner) is None:
            recorder.sites.layers.set(owner, recorder.sites.here())
        if value.requires_grad if isinstance(value, Tensor) else not isinstance(value, int | float | str | None):
            site = recorder.sites.here()
            (recorder.attributes.get(owner) or recorder.attributes.set(owner, {}))[name] = site
            _adopt(recorder, value, site)
    recorder.emit("assigned", owner, name, value)


def _adopt(recorder: "Recorder", value: Any, site: Site) -> None:
    recorder.lineage.time += 1
    if isinstance(value, nn.Module | nn.Parameter):
        for parameter in value.parameters() if isinstance(value, nn.Module) else [value]:
            recorder.lineage.leaves.of(parameter).assigned = (site, recorder.lineage.time)
    elif isinstance(value, Tensor | tuple):
        for tensor in value if isinstance(value, tuple) else [value]:
            if isinstance(tensor, Tensor) and (stamp := recorder.lineage.stamp_of(tensor)):
                stamp.stored = site
