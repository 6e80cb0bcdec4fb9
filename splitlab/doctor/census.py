"""Finds the models and optimizers among the user's variables, and gives the leaves their names."""

import re
from collections import defaultdict
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn, optim

from ..core.internals.observing import readable
from .facts import Hidden, Leaf
from .lineage import mask_of
from .scope import Found, search

if TYPE_CHECKING:
    from .recorder import Recorder


def take_census(recorder: "Recorder") -> None:
    everything = list(search(recorder.sites))
    modules = [found for found in everything if found.holds(nn.Module) and "_modules" in vars(found.value)]
    inner = {id(child) for found in modules for child in found.value.children()}
    named: set[Leaf] = set()
    for found in modules:
        if id(found.value) not in inner:
            _name_model(recorder, found, named)
    if not recorder.backwards:
        _find_twins(named)
    for found in everything:
        if found.holds(optim.Optimizer):
            recorder.holder_of(found.value)
        elif found.holds(Tensor) and found.value.requires_grad:
            _name_tensor(recorder, found, named)


def _find_twins(leaves: set[Leaf]) -> None:
    """A copy made before the block shows as a matrix with the same values under another name."""
    alike: dict[tuple[object, ...], list[Leaf]] = defaultdict(list)
    for leaf in leaves:
        tensor = leaf.tensor()
        if tensor is not None and leaf.born is None and len(leaf.shape) > 1 and readable(tensor):
            sample = tensor.detach().flatten()[:4].tolist() if tensor.layout is torch.strided else []
            if len(set(sample)) > 1:
                alike[leaf.shape, *sample].append(leaf)
    layers: dict[str, int] = defaultdict(int)
    for group in alike.values():
        named_alike: dict[str, int] = defaultdict(int)  # The clones in a stack of layers differ only in a number.
        for leaf in group:
            named_alike[re.sub(r"\d", "", leaf.name)] |= mask_of([leaf])
        everyone = mask_of(group)
        for leaf in group:
            layers[leaf.name.rpartition(".")[0]] |= everyone & ~named_alike[re.sub(r"\d", "", leaf.name)]
    for leaf in leaves:
        leaf.twins = layers[leaf.name.rpartition(".")[0]]


def _name_model(recorder: "Recorder", model: Found, named: set[Leaf]) -> None:
    for path, module in model.value.named_modules(prefix=str(model)):
        recorder.emit("met", module, path)
        for name, parameter in module.named_parameters(prefix=path, recurse=False):
            leaf = recorder.lineage.leaves.of(parameter)
            if leaf not in named:
                recorder.emit("met", parameter, name)
                _name(recorder, leaf, name, model, named)
                leaf.model, leaf.layer, leaf.training = str(model), type(module).__name__, module.training


def _name_tensor(recorder: "Recorder", found: Found, named: set[Leaf]) -> None:
    lineage, tensor = recorder.lineage, found.value
    if tensor.is_leaf:
        leaves = [lineage.leaves.of(tensor)]
    elif found.parent and found.parent.holds(nn.Module):
        # After `self.w = nn.Parameter(...).double()`, only the graph still holds the parameter.
        leaves = [leaf for leaf in lineage.leaves.within(lineage.history(tensor)[0]) if leaf.is_parameter]
    else:
        return
    for leaf in leaves:
        if leaf not in named:
            _name(recorder, leaf, str(found), found, named)


def _name(recorder: "Recorder", leaf: Leaf, name: str, found: Found, named: set[Leaf]) -> None:
    named.add(leaf)
    leaf.name, leaf.hidden = name, None
    for link in found.path():
        if link.parent and link.parent.holds(nn.Module):
            owner = link.parent.value
            site = (recorder.attributes.get(owner) or {}).get(link.key)
            leaf.hidden = Hidden(str(link), site, mask_of(map(recorder.lineage.leaves.of, owner.parameters())))
            return
