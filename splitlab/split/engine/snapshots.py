"""The state of a training run at one step: what ``state_dict`` returns, and what a lost worker falls back on.

Format version 1: ``steps``, the count of updates; ``model``, the model's own ``state_dict``; ``stages``, one
``Optimizing.state`` for each stage that has an optimizer.
"""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ...core.nest import map_tensors
from ...core.state import check_stamp, stamp
from ...core.text import listing

VERSION = 1


def detached(nest: Any) -> Any:
    """A copy on the CPU that shares nothing with ``nest``. A tied weight stays one tensor."""
    copies: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor.detach().to("cpu", copy=True)
        return tensor

    map_tensors(note, nest)
    return copy.deepcopy(nest, copies)


def capture(kind: str, model: nn.Module, steps: int, stages: list[dict[str, Any]]) -> dict[str, Any]:
    return stamp(kind, VERSION) | {
        "steps": steps,
        "model": detached(model.state_dict(keep_vars=True)),
        "stages": stages,
    }


def check_fits(state: Any, kind: str, model: nn.Module) -> None:
    """Refuse before anything is overwritten: ``load_state_dict`` raises only after loading the parts that fit."""
    check_stamp(state, kind, VERSION)
    if missing := [key for key in ("steps", "model", "stages") if key not in state]:
        raise ValueError(f"this state lacks {listing(map(repr, missing))}. Pass all that state_dict() returned.")

    def shapes(entries: Mapping[str, Any]) -> dict[str, Any]:
        return {name: getattr(value, "shape", ()) for name, value in entries.items()}

    saved, ours = shapes(state["model"]), shapes(model.state_dict())
    if differing := sorted(name for name in saved.keys() | ours.keys() if saved.get(name) != ours.get(name)):
        raise ValueError(
            f"this state is of another model: {listing(differing, 4)} are missing or have another shape. "
            "Build the model as it was when the state was saved."
        )
