"""A stage that runs apart from the others has the whole model's code, with ghosts for their tensors."""

import copy
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from ...core.errors import SplitlabError
from ...core.internals.calls import BOOKKEEPING, BUFFERS, PARAMETERS, hook_tables
from ...core.interrupts import Interrupts
from ...core.nest import ATOMS
from ...link.pickling import pack, unpack
from ...link.wire import is_plain
from .effects import Snapshot, changed_keys
from .ghost import Ghost, ghost
from .plan import Plan
from .watcher import dotted, tensors_of

MIRROR = "attribute "


class Share:
    """What a copy of stage ``index`` takes along of the model, and what it leaves."""

    def __init__(self, modules: dict[str, nn.Module], homes: dict[str, set[int]], plan: Plan, index: int) -> None:
        self.contents = modules[""], plan
        self.left: dict[int, Any] = {}
        taken = set()
        for name, module in modules.items():
            for key, tensor in tensors_of(module):
                path = dotted(name, key)
                if isinstance(tensor, Ghost):
                    self.left[id(tensor)] = tensor.label, tensor.form
                elif tensor.grad_fn is not None or plan.slots.get((name, key), index) < index:
                    self.left[id(tensor)] = f"what an earlier pass left in {path!r}", None
                elif index in homes.get(path, homes[name]):
                    taken.add(id(tensor))
                else:
                    self.left[id(tensor)] = repr(path), (tuple(tensor.shape), tensor.dtype)
            if index not in homes[name] and (name not in plan.opened or index < min(homes[name])):
                self.left |= {id(table): OrderedDict() for table in hook_tables(module) if table}
        for identity in taken:
            self.left.pop(identity, None)

    def pickled(self) -> tuple[bytes, list[Any]]:
        """The tensors stay outside, for whoever pickles the stage to send as they see fit."""
        code, outside = pack(self.contents, lambda value: id(value) in self.left)
        return code, [self.left.get(id(value), value) for value in outside]

    def copied(self, memo: dict[int, Any]) -> tuple[nn.Module, Plan]:
        """Stages that are copied together share the copies of their tied weights, and nothing else."""
        own = memo | {key: _arrived(value) for key, value in self.left.items()}
        contents = copy.deepcopy(self.contents, own)
        memo |= {key: value for key, value in own.items() if isinstance(value, Tensor) and key not in self.left}
        return contents


class Veil:
    """Hides the other stages' weights and buffers from stage ``index`` in the model itself, where they may be stale."""

    def __init__(self, modules: dict[str, nn.Module], homes: dict[str, set[int]], index: int) -> None:
        entries = [
            (table, key, dotted(name, key))
            for name, module in modules.items()
            for table in (vars(module)[PARAMETERS], vars(module)[BUFFERS])
            if isinstance(table, dict)
            for key, tensor in table.items()
            if tensor is not None
        ]
        own = {id(table[key]) for table, key, path in entries if index in homes[path]}
        self.entries = [(table, key, repr(path)) for table, key, path in entries if id(table[key]) not in own]

    @contextmanager
    def drawn(self) -> Iterator[None]:
        swaps = [
            (table, key, real, ghost(label, (real.shape, real.dtype)))
            for table, key, label in self.entries
            if (real := table.get(key)) is not None
        ]
        with Interrupts(allowed=False):
            try:
                for table, key, _, stand_in in swaps:
                    table[key] = stand_in
                with Interrupts(allowed=True):
                    yield
            finally:
                for table, key, real, stand_in in swaps:
                    if table.get(key) is stand_in:
                        table[key] = real


def unpickled(code: bytes, outside: list[Any]) -> tuple[nn.Module, Plan]:
    return unpack(code, list(map(_arrived, outside)))


def _arrived(value: Any) -> Any:
    return ghost(*value) if isinstance(value, tuple) else value


class Mirror:
    """What a run changes in the modules that several stages share, as attributes of the stage.

    A worker reports the attributes of its stage. Setting one on the original stage sets it on the model.
    """

    def __init__(self, shared: dict[str, nn.Module]) -> None:
        self.shared, self.snapshot = shared, Snapshot(shared.values())

    def changes(self) -> dict[str, Any]:
        changed = self.snapshot.changes()
        found: dict[str, Any] = {}
        for name, module in self.shared.items():
            attributes = vars(module)
            changed.pop(id(attributes[BUFFERS]), None)
            before = self.snapshot.contents[id(attributes)]
            keys = changed_keys(before, changed.pop(id(attributes), before)) & attributes.keys()
            keys |= {key for key, value in attributes.items() if changed.pop(id(value), None) is not None}
            found |= {f"{MIRROR}{name}.{key}": attributes[key] for key in keys - BOOKKEEPING}
        lost = [key for key, now in changed.items() if not _only_filled_in(self.snapshot.contents[key], now)]
        if lost or not is_plain(found):
            raise SplitlabError(
                "the model's forward, or a hook on a module that holds a cut, changes a Python object. In another "
                "process that is a copy, which you would never see. Keep that state as tensors or plain values in an "
                "attribute of the module, or keep this stage in this process."
            )
        return found


def _only_filled_in(before: Any, now: Any) -> bool:
    """Whether None has become a plain value, as when transformers works out a config's ``problem_type``."""
    keys = changed_keys(before, now) if isinstance(now, dict) else None
    return keys is not None and all(before.get(key, key) is None and type(now.get(key)) in ATOMS for key in keys)
