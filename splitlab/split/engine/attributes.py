"""Python state that a forward pass changes on a worker, which the user's own modules have to follow."""

import copy
from collections.abc import Collection
from operator import is_
from typing import Any

from torch import Tensor, nn

from ...core.errors import SplitlabError
from ...core.internals.modules import BOOKKEEPING, buffer_table, module_hooks
from ...core.internals.tensors import version_of
from ...link.pickling import pack
from ...link.wire import is_plain

Change = tuple[int, str, Any]
"""A module's position in ``stage.modules()``, an attribute and its new value."""


def fingerprint(value: Any) -> Any:
    """Equal before and after a call that changed nothing that ``value`` can reach, modules aside."""
    code, outside = pack(value, keep_out=lambda part: isinstance(part, nn.Module) and part is not value)
    kept = [part for part in outside if isinstance(part, Tensor) and not isinstance(part, nn.Parameter)]
    return code, [id(part) for part in outside], list(map(version_of, kept))


class AttributeWatch:
    """Notices a counter that goes up, a hidden state that is kept, or a buffer that is assigned anew."""

    def __init__(self, stage: nn.Module, held: Collection[int]) -> None:
        self.modules = list(stage.modules())
        self.held = held
        self._note()

    def _note(self) -> None:
        self.tables = [
            (index, table, dict(table))
            for index, module in enumerate(self.modules)
            for table in (vars(module), buffer_table(module))
            if table
        ]
        own = [(i, key, value) for i, _, table in self.tables for key, value in table.items() if key not in BOOKKEEPING]
        self.containers = [(i, key, value, copy.copy(value)) for i, key, value in own if type(value) in (list, dict)]
        self.tensors = [
            (index, key, value, version_of(value))
            for index, key, value in own
            if isinstance(value, Tensor) and id(value) not in self.held
        ]

    def changes(self) -> list[Change]:
        found = [
            (index, key, value)
            for index, table, before in self.tables
            if not _same(table, before)
            for key, value in table.items()
            if key not in BOOKKEEPING and (key not in before or before[key] is not value)
        ]
        found += [(index, key, value) for index, key, value, before in self.containers if not _same(value, before)]
        found += [(index, key, value) for index, key, value, version in self.tensors if version_of(value) != version]
        if found:
            self._note()
        return [change for change in found if is_plain(change[2])]


def _same(now: Any, before: Any) -> bool:
    if isinstance(now, dict):
        now, before = now.values(), before.values()
    return len(now) == len(before) and all(map(is_, now, before))


class HookWatch:
    """A hook that fills a list in the notebook would fill only the worker's copy of it."""

    def __init__(self, stage: nn.Module) -> None:
        hooks = [(name, hook) for name, module in stage.named_modules() for hook in module_hooks(module)]
        fingerprint(hooks)  # The first pickling of a class leaves a note on it.
        self.hooks = [(name, hook, fingerprint(hook)) for name, hook in hooks]

    def check(self) -> None:
        for name, hook, before in self.hooks:
            if fingerprint(hook) != before:
                raise SplitlabError(
                    f"the hook {getattr(hook, '__name__', type(hook).__name__)!r} on {name or 'this module'!r} changes "
                    "a variable outside its module. On a worker that is a copy, which you would never see. Have it "
                    "set an attribute of the module, keep that layer in this process, or remove the hook."
                )
