"""Random operators on a worker. They follow this process's stream, so seeds and checkpoints work as they always do."""

from typing import Any

import torch
from torch import Tensor

from ..core.internals.operators import Operator, aten, tree_map_only
from .calls import Calls

_IGNORE_VALUES = {
    aten.bernoulli_.float,
    aten.native_dropout.default,
    aten.normal_.default,
    aten.uniform_.default,
    aten.rand_like.default,
    aten.randn_like.default,
}
"""How many numbers these draw follows from their operands' shapes."""


def can_draw_on(calls: Calls, operator: Operator, args: Any, kwargs: Any) -> bool:
    if any(isinstance(arg, torch.Generator) for arg in args):
        return False
    return _draws_by_seed(calls) or operator.function in _IGNORE_VALUES or _draws_nothing(operator)


def share_draw(calls: Calls, operator: Operator, args: Any, kwargs: Any) -> bytes | int | None:
    """The generator's state, or a seed, for the worker to draw from. The stream here moves on as well."""
    if _draws_nothing(operator):
        return None
    if _draws_by_seed(calls):
        return int(torch.randint(1 << 62, (), device="cpu"))
    state = torch.get_rng_state().numpy().tobytes()
    # A generator can't skip ahead, so draw the same numbers here and throw them away.
    args, kwargs = tree_map_only(Tensor, _scratch, (args, kwargs))
    operator.function(*args, **kwargs)
    return state


def _draws_by_seed(calls: Calls) -> bool:
    """Whether the worker draws other random numbers than this process would, from a seed that this one draws."""
    return calls.overlaps or calls.device.type != "cpu"


def _draws_nothing(operator: Operator) -> bool:
    """The CPU's fused attention is tagged as random, but is only chosen where there is no dropout."""
    return "attention_for_cpu" in operator.name


def _scratch(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
