"""Cutting an ``nn.Sequential`` between its children, which needs no look at a forward pass."""

from collections import OrderedDict
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from ...core.errors import SplitlabError
from ...core.internals.calls import has_hooks, slots_of
from ...core.nest import map_tensors, tensors_in
from .aliases import aliased, check_unwritten
from .names import check_order, nothing_after

_ALIASED = "tensors that share memory"
_ONLY_READ = frozenset({nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.LayerNorm, nn.GELU, nn.Tanh, nn.Sigmoid})


def is_chain(module: nn.Module) -> bool:
    """Whether calling ``module`` does nothing but call its children in turn."""
    kind = type(module)
    plain = kind is nn.Sequential or all(
        getattr(kind, name, None) is getattr(nn.Sequential, name) for name in ("forward", "__call__", "__iter__")
    )
    return plain and "forward" not in vars(module) and not has_hooks(module)


class Segment(nn.Sequential):
    """Consecutive children of an ``nn.Sequential``, under their own names."""

    after: str | None = None  # The cut before this stage.
    last = True
    current: Callable[[], bool] | None = None

    def forward(self, input: Any) -> Any:
        if self.current is not None and not self.current():
            raise SplitlabError("the model's layers or its own hooks changed after it was cut. Call sl.stages again.")
        shared: list[Tensor] = []
        if self.after is not None:
            input, shared = self._receive(input)
        for module in slots_of(self).values():
            input = module(input)
        if shared:
            check_unwritten(shared, self.after)
        if self.last or isinstance(input, Tensor):
            return input
        sharing = aliased(tensors_in(input), shared)
        return {"value": input, _ALIASED: sharing} if sharing else input

    def _receive(self, value: Any) -> tuple[Any, list[Tensor]]:
        """What crossed, ready for a layer that works in place, and those of its tensors that were aliases."""
        if type(value) is dict and _ALIASED in value:
            copies = map_tensors(Tensor.clone, value["value"])
            return copies, [tensors_in(copies)[index] for index in value[_ALIASED]]
        first = next(iter(self))
        if type(first) in _ONLY_READ and not has_hooks(first):
            return value, []
        # Autograd forbids a write to a leaf that requires a gradient.
        return map_tensors(lambda t: t.clone() if t.requires_grad and t.is_leaf else t, value), []

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "current": None}


class Chain:
    """The stages of a model in which only plain ``nn.Sequential`` containers lead to the cuts."""

    def __init__(self, model: nn.Module, cuts: list[str], containers: dict[str, nn.Module]) -> None:
        self._seen = [(module, list(slots_of(module).items())) for module in containers.values()]

        def flatten(prefix: str) -> list[tuple[str, nn.Module]]:
            named = [(f"{prefix}.{key}".lstrip("."), child) for key, child in slots_of(containers[prefix]).items()]
            return [
                pair for name, child in named for pair in (flatten(name) if name in containers else [(name, child)])
            ]

        layers = flatten("")
        ends = [max(i for i, (name, _) in enumerate(layers, 1) if f"{name}.".startswith(f"{cut}.")) for cut in cuts]
        check_order(cuts, ends)
        if ends[-1] == len(layers):
            raise nothing_after(cuts[-1], [name for name, _ in layers[:-1]])
        self.stages = [Segment(_nested(layers[start:end])) for start, end in pairwise([0, *ends, len(layers)])]
        for stage, after in zip(self.stages, [None, *cuts], strict=True):
            stage.after, stage.last, stage.training = after, stage is self.stages[-1], model.training

    @classmethod
    def of(cls, model: nn.Module, cuts: list[str]) -> "Chain | None":
        """``None`` if some other kind of module holds a cut."""
        paths = {".".join(cut.split(".")[:depth]) for cut in cuts for depth in range(cut.count(".") + 1)}
        containers = {path: model.get_submodule(path) for path in paths}
        return cls(model, cuts, containers) if all(map(is_chain, containers.values())) else None

    def current(self) -> bool:
        """Whether the containers are still as they were."""
        return all(is_chain(module) and list(slots_of(module).items()) == seen for module, seen in self._seen)


def _nested(layers: list[tuple[str, nn.Module]]) -> OrderedDict[str, nn.Module]:
    """Layers with dotted names, in containers that give them those names again."""
    root = nn.Sequential()
    for name, layer in layers:
        *path, key = name.split(".")
        holder = root
        for part in path:
            holder = slots_of(holder).setdefault(part, nn.Sequential())
        slots_of(holder)[key] = layer
    return OrderedDict(slots_of(root))
