"""Finds the models and optimizers among the user's variables, and gives the leaves their names."""

import re
from collections import Counter, defaultdict
from types import FrameType, FunctionType

import torch
from torch import Tensor, nn, optim

from ...core.internals.modules import is_initialized, members_of
from ...core.internals.norms import readable
from ..events import Flag
from ..records import Leaf, Unregistered, mask_of
from .state import State
from .variables import Found, search
from .weights import FLAGS, leaves_of, switched


def find_models(state: State, frame: FrameType | None = None) -> None:
    """Search from the running frame outwards, or from ``frame``."""
    everything = list(search(state.sites, frame=frame))
    modules = [found for found in everything if found.holds(nn.Module) and is_initialized(found.value)]
    inner = {id(child) for found in modules for child in found.value.children()}
    named: set[Leaf] = set()
    for found in modules:
        if id(found.value) not in inner:
            _name_model(state, found, named)
    if not state.history.backwards:
        _find_twins(state, named)
    for found in everything:
        if found.holds(optim.Optimizer):
            state.optimizer_of(found.value)[0].name = str(found)
        elif found.holds(Tensor) and found.value.requires_grad:
            _name_tensor(state, found, named)


def _find_twins(state: State, leaves: set[Leaf]) -> None:
    """A copy made before the block shows as a matrix with the same values under another name."""
    shapes = Counter(leaf.shape for leaf in leaves)
    alike: dict[tuple[object, ...], list[tuple[Leaf, str]]] = defaultdict(list)
    for leaf in leaves:
        tensor = state.leaves.tensors[leaf]
        is_candidate = leaf.born is None and len(leaf.shape) > 1 and shapes[leaf.shape] > 1 and readable(tensor)
        values = tensor.detach().flatten()[:4].tolist() if is_candidate and tensor.layout is torch.strided else []
        if len(set(values)) > 1:
            # The clones in a stack of layers are no twins. Their names differ only in a number.
            alike[leaf.shape, *values].append((leaf, re.sub(r"\d", "", leaf.name)))
    by_layer = {
        leaf.name.rpartition(".")[0]: mask_of(other for other, other_name in group if other_name != name)
        for group in alike.values()
        for leaf, name in group
    }
    for leaf in leaves:
        leaf.twins = by_layer.get(leaf.name.rpartition(".")[0], 0)


def _name_model(state: State, model: Found, named: set[Leaf]) -> None:
    unregistered = _unregistered(state, model)
    if not state.history.backwards and not model.value.training:
        switched(state, model.value, None)
    for path, module in model.value.named_modules(prefix=str(model)):
        _look_at(state, module, path)
        for name, parameter in module.named_parameters(prefix=path, recurse=False):
            leaf = state.leaves.of(parameter)
            if leaf not in named:
                named.add(leaf)
                _find_flags(state, parameter, name)
                leaf.name, leaf.unregistered, leaf.requires_grad = name, unregistered, parameter.requires_grad
                leaf.model, leaf.layer, leaf.training = str(model), type(module).__name__, module.training


def _look_at(state: State, module: nn.Module, path: str) -> None:
    _find_flags(state, module, path)
    if isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict):
        children = Counter(child for child in members_of(module).values() if isinstance(child, nn.Module))
        for child, count in children.items():
            if count > 1 and (mask := mask_of(leaves_of(state, child))):
                state.saw("repeated layer", state.sites.layers.get(child), path, mask, count)
    kind = type(module)
    forward = vars(kind).get("forward")
    if isinstance(forward, FunctionType) and state.sites.is_users(forward.__code__):
        newest = forward.__globals__.get(kind.__qualname__, kind)
        if isinstance(newest, type) and newest.__name__ == kind.__name__ and _code_of(newest) != _code_of(kind):
            state.saw("old class", None, path, mask_of(leaves_of(state, module)), kind.__name__)


def _code_of(kind: type) -> list[tuple[object, ...]]:
    """What a class's methods do, wherever they stand in their file."""
    codes = [method.__code__ for method in vars(kind).values() if isinstance(method, FunctionType)]
    return [(code.co_code, code.co_names, code.co_consts) for code in codes]


def _find_flags(state: State, owner: nn.Module | Tensor, name: str) -> None:
    for flag in FLAGS & vars(owner).keys():
        if vars(owner)[flag] is False:
            state.emit(Flag(f"{name}.{flag}", None, False, leaves_of(state, owner)))


def _name_tensor(state: State, found: Found, named: set[Leaf]) -> None:
    if found.value.is_leaf:
        leaves = [state.leaves.of(found.value)]
    elif found.parent and found.parent.holds(nn.Module):
        # After `self.w = nn.Parameter(...).double()`, only the graph still holds the parameter.
        behind = state.lineage.history(found.value)[0]
        leaves = [leaf for leaf in state.leaves if leaf.is_parameter and leaf.bit & behind]
    else:
        return
    for leaf in leaves:
        if leaf not in named:
            named.add(leaf)
            leaf.name, leaf.unregistered = str(found), _unregistered(state, found)


def _unregistered(state: State, found: Found) -> Unregistered | None:
    """If a module holds ``found`` all the same, the attribute through which it does."""
    held = [(link, link.parent.value) for link in found.path() if link.parent and link.parent.holds(nn.Module)]
    if not held:
        return None
    (link, owner), (_, model) = held[0], held[-1]
    methods = [method for kind in type(owner).__mro__ for method in vars(kind).values() if type(method) is FunctionType]
    site = (state.attributes.get(owner) or {}).get(link.key) or state.sites.last_line(methods, "STORE_ATTR", link.key)
    return Unregistered(str(link), site, mask_of(leaves_of(state, model)))
