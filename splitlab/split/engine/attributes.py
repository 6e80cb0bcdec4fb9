"""Python state that a forward pass changes on a worker, which the user's own modules have to follow."""

import weakref
from collections import deque
from collections.abc import Collection
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...core.contents import mark
from ...core.errors import SplitlabError
from ...core.internals.modules import BOOKKEEPING, buffer_table, module_hooks, parameter_tables
from ...core.nest import children
from ...core.streams import GENERATORS
from ...link.pickling import pack

Change = tuple[int, str, str, Any]
"""A module's position in ``stage.modules()``, an attribute, how it changed, and its new value or state."""

_ATOMS = (type(None), bool, int, float, str, torch.dtype, torch.device)


def fingerprint(value: Any, held: Collection[int] = (), into_modules: bool = False) -> Any:
    """Equal before and after a call that changed nothing that ``value`` can reach, weights and ``held`` aside."""

    def keep_out(part: Any) -> bool:
        if isinstance(part, nn.Module):
            return part is not value and (id(part) in held or not into_modules)
        return isinstance(part, torch.Generator | weakref.ref)

    def state(part: Any) -> Any:
        if isinstance(part, torch.Generator):
            return part.get_state().numpy().tobytes()
        return mark(part) if type(part) is Tensor and id(part) not in held else None

    code, outside = pack(value, keep_out)
    return code, [(id(part), state(part)) for part in outside]


def baseline(value: Any, held: Collection[int] = (), into_modules: bool = False) -> Any:
    """A fingerprint to compare later ones with. The first pickling of a class leaves a note on it, so it takes two."""
    fingerprint(value, held, into_modules)
    return fingerprint(value, held, into_modules)


class AttributeWatch:
    """Notices a counter that goes up, a hidden state that is kept, a queue that fills or a generator that draws."""

    def __init__(self, stage: nn.Module, held: Collection[int]) -> None:
        self.names, self.modules = zip(*stage.named_modules(), strict=True)
        self.held = held
        self.structure = [(i, t, dict(t)) for i, module in enumerate(self.modules) for t in parameter_tables(module)]
        self._note()

    def _note(self) -> None:
        self.tables = [
            (index, table, dict(table))
            for index, module in enumerate(self.modules)
            for table in (vars(module), buffer_table(module))
            if table
        ]
        self.hook_count = sum(len(module_hooks(module)) for module in self.modules)
        mutable = {
            id(value): (index, key, value)
            for index, _, table in self.tables
            for key, value in table.items()
            if key not in BOOKKEEPING and key.isidentifier() and id(value) not in self.held and can_change(value)
        }
        self.mutable = [(*place, baseline(place[2], self.held)) for place in mutable.values()]

    def changes(self) -> list[Change]:
        for index, table, before in self.structure:
            if not _same(table, before):
                raise SplitlabError(
                    f"forward adds or replaces a parameter or a layer of {self.names[index] or 'the model'!r}, which "
                    "would stay on the worker. Create it in __init__, and change it in place."
                )
        found: list[Change] = [
            (index, key, "set", value)
            for index, table, before in self.tables
            if not _same(table, before)
            for key, value in table.items()
            if key not in BOOKKEEPING and (key not in before or before[key] is not value)
        ]
        replaced = {(index, key) for index, key, *_ in found}
        for index, key, value, before in self.mutable:
            if (index, key) not in replaced and fingerprint(value, self.held) != before:
                found.append((index, key, *self._inside(index, key, value)))
        if found:
            hooks = self.hook_count
            self._note()
            if hooks != self.hook_count:
                # transformers adds hooks on first use, and sets a flag to say so. The user's model has no such hooks.
                found = [change for change in found if change[3] is not True]
        return found

    def _inside(self, index: int, key: str, value: Any) -> tuple[str, Any]:
        if type(value) in GENERATORS:
            return "generator", GENERATORS[type(value)][0](value)
        if isinstance(value, Tensor | np.ndarray):
            return "set", value
        contents = dict(children(value)) if not isinstance(value, list | deque | set | tuple) else list(value)
        if _is_data(contents) and (contents or isinstance(value, list | deque | set | dict)):
            return ("set", value) if isinstance(value, tuple) else ("contents", contents)
        raise SplitlabError(
            f"forward changes the {type(value).__name__} in {f'{self.names[index]}.{key}'.lstrip('.')!r}, which can't "
            "be brought back from a worker. Keep that state as tensors or plain values, or keep that layer here."
        )


def follow(module: nn.Module, key: str, how: str, value: Any) -> None:
    """Make a change that a worker reported. An object that was changed in place stays the same object."""
    if key.startswith("__"):
        return
    if how == "set":
        setattr(module, key, value)
    elif how == "generator":
        GENERATORS[type(target := getattr(module, key))][1](target, value)
    elif isinstance(target := getattr(module, key), list | deque | set | dict):
        target.clear()
        (target.update if isinstance(target, set | dict) else target.extend)(value)
    else:
        for name, item in value.items():
            object.__setattr__(target, name, item)


def can_change(value: Any) -> bool:
    if type(value) is tuple:
        return any(map(can_change, value))
    return not isinstance(value, _ATOMS) and not callable(value)


def _is_data(value: Any) -> bool:
    if type(value) in (list, tuple, set, deque) or isinstance(value, dict):
        return all(map(_is_data, value.items() if isinstance(value, dict) else value))
    return isinstance(value, (*_ATOMS, Tensor, np.ndarray, np.generic))


def _same(now: dict[str, Any], before: dict[str, Any]) -> bool:
    return len(now) == len(before) and all(map(is_, now.values(), before.values()))


class HookWatch:
    """A hook that fills a list in the notebook would fill only the worker's copy of it."""

    def __init__(self, stage: nn.Module, others: Collection[tuple[str, Any]] = ()) -> None:
        hooks = [(name, hook) for name, module in stage.named_modules() for hook in module_hooks(module)]
        self.hooks = [(name, hook, baseline(hook)) for name, hook in [*hooks, *others]]

    def check(self) -> None:
        for name, hook, before in self.hooks:
            if fingerprint(hook) != before:
                raise SplitlabError(
                    f"the hook {getattr(hook, '__name__', type(hook).__name__)!r} on {name or 'this module'!r} changes "
                    "a variable outside its module. On a worker that is a copy, which you would never see. Have it "
                    "set an attribute of the module, keep that layer in this process, or remove the hook."
                )
