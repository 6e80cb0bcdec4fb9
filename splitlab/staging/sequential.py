"""Slicing an ``nn.Sequential`` between its layers, which needs no look at a forward pass."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from ..core.boundary import overlapping
from ..core.errors import SplitlabError
from ..core.internals.modules import has_hooks, slots_of
from ..core.internals.tensors import version_of
from ..core.nest import map_tensors, tensors_in
from .intercept import dotted
from .refusals import WRITTEN_ALIAS, cannot_cut, check_order, nothing_after

Layers = list[tuple[str, nn.Module]]
_ALIASES = "tensors that share memory"
_ONLY_READ = frozenset({nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.LayerNorm, nn.GELU, nn.Tanh, nn.Sigmoid})


def layers_of(module: nn.Module, cuts: list[str], name: str = "") -> Layers | None:
    """The layers in running order, by full name. None unless only plain ``nn.Sequential`` modules hold the cuts."""
    if name and not any(cut.startswith(f"{name}.") for cut in cuts):
        return [(name, module)]
    methods = "forward", "__call__", "__iter__"
    overridden = any(getattr(type(module), method, None) is not getattr(nn.Sequential, method) for method in methods)
    if overridden or "forward" in vars(module) or has_hooks(module):
        return None
    parts = [layers_of(child, cuts, dotted(name, key)) for key, child in slots_of(module).items()]
    return None if None in parts else [layer for part in parts for layer in part or ()]


def slices_of(layers: Layers, cuts: list[str], training: bool) -> list["SequentialStage"]:
    ends = [max(i for i, (name, _) in enumerate(layers, 1) if f"{name}.".startswith(f"{cut}.")) for cut in cuts]
    check_order(cuts, ends)
    if ends[-1] == len(layers):
        raise nothing_after(cuts[-1], [name for name, _ in layers[:-1]])
    stages = []
    for (start, end), after in zip(pairwise([0, *ends, len(layers)]), [None, *cuts], strict=True):
        stage = SequentialStage()
        stage.after, stage.is_last, stage.training = after, end == len(layers), training
        for name, layer in layers[start:end]:  # Nested containers give each layer its old name again.
            *path, key = name.split(".")
            holder: nn.Module = stage
            for part in path:
                holder = slots_of(holder).setdefault(part, nn.Sequential())
            slots_of(holder)[key] = layer
        stages.append(stage)
    return stages


class SequentialStage(nn.Sequential):
    """Consecutive layers of an ``nn.Sequential``, under their own names."""

    after: str | None = None  # The cut before this stage.
    is_last = True
    model_changed: Callable[[], bool] | None = None

    def forward(self, input: Any) -> Any:
        if self.model_changed is not None and self.model_changed():
            raise SplitlabError("the model's layers or its own hooks changed after it was cut. Call sl.stages again.")
        aliases: list[Tensor] = []
        if type(input) is dict and _ALIASES in input:
            input, positions = map_tensors(Tensor.clone, input["value"]), input[_ALIASES]
            aliases = [tensors_in(input)[position] for position in positions]
        elif self.after is not None and (type(first := next(iter(self))) not in _ONLY_READ or has_hooks(first)):
            # The first layer may work in place, which autograd forbids on a leaf.
            input = map_tensors(lambda t: t.clone() if t.requires_grad and t.is_leaf else t, input)
        output = super().forward(input)
        if any(map(version_of, aliases)):
            raise cannot_cut([str(self.after)], WRITTEN_ALIAS)
        if self.is_last or isinstance(output, Tensor):
            return output
        # Tensors that share memory here may not on the other side, so the next stage must know which they are.
        shared = {*overlapping(tensors_in(output)), *aliases}
        positions = [position for position, tensor in enumerate(tensors_in(output)) if tensor in shared]
        return {"value": output, _ALIASES: positions} if positions else output

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "model_changed": None}
