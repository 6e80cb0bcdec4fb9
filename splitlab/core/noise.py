"""Random draws that give each row the same numbers, whatever group of rows it is in.

Dropout makes two runs differ, which would hide a real difference between them. So for ``rows.py``, each draw is
replaced by a fixed pattern of the same distribution that varies only along the last dimension.
"""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .internals.compiling import eager_only
from .internals.modes import OperatorMode
from .internals.operators import named_arguments

# Each turns `u`, which is uniform between 0 and 1, into a draw. `a` holds the operator's arguments by name.
_DRAWS: dict[str, Callable[[Tensor, dict[str, Any]], Tensor]] = {
    "rand": lambda u, a: u,
    "uniform": lambda u, a: a.get("from", 0) + u * (a.get("to", 1) - a.get("from", 0)),
    "randint": lambda u, a: (a.get("low", 0) + u * (a["high"] - a.get("low", 0))).floor(),
    "bernoulli": lambda u, a: u < a.get("p", 0.5),
    "randn": lambda u, a: torch.special.ndtri(u),
    "normal": lambda u, a: a.get("mean", 0) + a.get("std", 1) * torch.special.ndtri(u),
    "exponential": lambda u, a: -u.log() / a.get("lambd", 1),
    # These get a typical value instead.
    "cauchy": lambda u, a: torch.full_like(u, a.get("median", 0)),
    "log_normal": lambda u, a: torch.full_like(u, a.get("mean", 1)).exp(),
    "geometric": lambda u, a: torch.ones_like(u),
    "random": lambda u, a: torch.full_like(u, a.get("from", 0)),
    "binomial": lambda u, a: (a["count"] * a["prob"]).round(),
    "multinomial": lambda u, a: a["self"].argmax(-1, keepdim=True),
    "poisson": lambda u, a: a["self"].round(),
    "standard_gamma": lambda u, a: a["self"],
    "sample_dirichlet": lambda u, a: a["self"] / a["self"].sum(-1, keepdim=True),
    "randperm": lambda u, a: torch.arange(a["n"]).roll(1),
}
# Attention, RNNs and RReLU draw inside their kernels, so they are told not to. A user's own generator isn't drawn from.
_SWITCHED_OFF = {"train": False, "lower": 0.25, "upper": 0.25, "dropout": 0.0, "dropout_p": 0.0, "generator": None}


@contextlib.contextmanager
def fixed_noise() -> Iterator[None]:
    """Inside this block, torch's random operators give the fixed pattern. Compiled code runs eagerly, to meet it."""
    with eager_only(), OperatorMode(_run):
        yield


def _run(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = re.sub(r"^\w+::_?|(_like|_)?(\..*)?$", "", operator.name())  # From aten::rand_like or aten::normal_.
    if torch.Tag.nondeterministic_seeded not in operator.tags and "attention" not in name:
        return operator(*args, **kwargs)
    given = named_arguments(operator, args, kwargs)
    result = operator(**{key: _SWITCHED_OFF.get(key, value) for key, value in given.items()})
    if operator is torch.ops.aten.bernoulli.default:
        given["p"] = given["self"]
    return result.copy_(_DRAWS[name](_pattern(result), given)) if name in _DRAWS else result


def _pattern(like: Tensor) -> Tensor:
    """Steps of the golden ratio spread evenly. A vector may have an entry for each row, so it gets one value."""
    steps = torch.arange(like.shape[-1]) if like.dim() > 1 else torch.zeros(())
    return (0.3 + 0.618034 * steps).frac().clamp(0.001, 0.999).to(like.device)
