"""What a node saved for backward, read without unpacking it.

Reading ``node._saved_*`` raises once the tensor is freed, calls the user's unpack hook, and makes a checkpoint
recompute. The raw slots do none of that.
"""

import functools
from typing import Any, Literal, NamedTuple

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from .nodes import function_of, is_readable
from .tensors import version_of

_RAW = "_raw_saved_"


class Slot(NamedTuple):
    """``data`` is the tensor if live, what the pack hook returned if packed, and ``None`` if freed."""

    name: str
    state: Literal["live", "freed", "packed"]
    data: Any = None
    unpack_hook: Any = None


def saved_slots(node: Node) -> list[Slot]:
    """The slots that ``node`` filled during forward. A list such as ``indices`` has a slot an item, until freed.

    >>> import torch
    >>> y = torch.ones((), requires_grad=True).exp()
    >>> saved_slots(y.grad_fn)[0][:3]
    ('result', 'live', tensor(2.7183))
    >>> y.backward()
    >>> saved_slots(y.grad_fn)[0][:3]
    ('result', 'freed', None)
    """
    slots = []
    for name in _slot_names(type(node)):  # type: ignore[arg-type]
        try:
            raw = getattr(node, _RAW + name)
        except RuntimeError:  # A list raises once freed, even raw.
            slots.append(Slot(name, "freed"))
            continue
        single = not isinstance(raw, tuple)
        for index, item in enumerate([raw] if single else raw):
            data, hook = item.data, item.unpack_hook
            if data is not None or hook is not None:
                state: Literal["live", "packed"] = "live" if hook is None else "packed"
                slots.append(Slot(name if single else f"{name}[{index}]", state, data, hook))
            elif single and _unpacking_fails(node, name):  # An empty slot was either freed or never filled.
                slots.append(Slot(name, "freed"))
    return slots


def is_packed(node: Node) -> bool:
    """Whether a saved-tensor hook may have packed something of an unfreed node. Far quicker than its slots."""
    names = _slot_names(type(node))  # type: ignore[arg-type]
    return any(getattr(getattr(node, _RAW + name), "unpack_hook", True) is not None for name in names)


def overwritten(node: Node, slot: Slot) -> bool:
    """Whether a live slot's tensor has changed in place since it was saved. For an item of a list, torch can't say."""
    return slot.state == "live" and version_of(slot.data) > 0 and _unpacking_fails(node, slot.name)


def overwritten_slots(node: Any, slots: list[Slot]) -> set[str]:
    """The names of the ``slots`` at which backward will raise, because their tensors have changed in place.

    A list is unpacked as a whole. If that fails, each of its items that has ever changed in place is named.
    """
    changed = [slot for slot in slots if slot.state == "live" and version_of(slot.data) > 0]
    # Unpacking a Function's tensors must neither run a hook nor use them up.
    used_up = getattr(function_of(node), "clear_saved_tensors_on_access", False)
    if not changed or used_up or any(slot.state == "packed" for slot in slots):
        return {slot.name for slot in changed if overwritten(node, slot)}
    fails = functools.cache(lambda name: _unpacking_fails(node, name))
    return {slot.name for slot in changed if fails(slot.name.partition("[")[0])}


def hides_slots(node: Node) -> bool:
    """An in-place change of a view wraps the real node. Most ``_foreach`` nodes, and any from C++, show no fields."""
    return node.name() == "torch::autograd::CopySlices" or not is_readable(node)


def checkpoint_inputs(slot: Slot) -> list[Tensor] | None:
    """The inputs from which a non-reentrant checkpoint will recompute ``slot``; ``None`` for any other slot."""
    hook = slot.unpack_hook
    if getattr(hook, "__module__", None) != "torch.utils.checkpoint":
        return None
    frame = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True)).get("frame")
    if frame is None:
        return []
    if hasattr(frame.cell_contents, "input_saver"):  # Older releases keep them in a node outside the graph.
        kept = saved_slots(frame.cell_contents.input_saver.grad_fn)
    else:
        kept = [arg for arg in frame.cell_contents.saved_args if type(arg).__name__ == "SavedTensor"]
    return [item.data for item in kept if isinstance(item.data, Tensor)]


@functools.lru_cache(maxsize=1024)
def _slot_names(kind: type) -> tuple[str, ...]:
    """The first argument first and results last, as in the operation's signature."""
    names = (name.removeprefix(_RAW) for name in dir(kind) if name.startswith(_RAW))
    return tuple(sorted(names, key=lambda name: (name not in ("self", "input"), name.startswith("result"))))


def _unpacking_fails(node: Node, name: str) -> bool:
    """Only for a slot with no hooks, where unpacking runs none of the user's code."""
    try:
        getattr(node, f"saved_{name}" if isinstance(node, BackwardCFunction) else f"_saved_{name}", None)
    except RuntimeError:
        return True
    return False
