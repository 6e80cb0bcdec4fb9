"""Blocks that hand out a value by storing it, as ``self.notes["count"] = n`` does. A replay can't skip those.

Comparing the dict before and after would miss a store of the value that is already there, and one on a branch that
the example doesn't take. So the block's code is read for assignments, which gives the entries that it *may* set.
Then the later stages are tried with those entries made unreadable. If they notice, the block must be entered. If their
code only names such an entry, perhaps on a branch of its own, the block is entered provided that it can be.
"""

import dis
import functools
import itertools
import math
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple, NoReturn, Self

from torch import nn

from ..core.internals.compiling import never_compiled
from ..core.internals.modules import BOOKKEEPING, hook_tables
from ..core.lines import Author, Authors
from ..core.nest import ATOMS
from .reach import Closure, DictSubset, contents_of, library_of, table_of, within_reach, write_contents
from .rollback import PythonState

Entries = list[tuple[Any, Any]]
"""Containers, each with a key."""

_AUTHORS = Authors()
_EDITS = {"add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popleft", "remove", "update"}


class Assignments(NamedTuple):
    """What some functions may assign to. The flags stand for targets that only the running code knows."""

    keys: frozenset[str]
    edited: frozenset[str]  # self.history.append(...)
    any_item: bool  # table[key] = ...
    any_attribute: bool  # setattr(self, key, ...)


@functools.lru_cache(4096)
def assignments_in(*functions: CodeType) -> Assignments:
    """Read the bytecode, since a notebook's or a generated function may have no source.

    >>> sorted(assignments_in(compile("self.last = table['count'] = 0", "", "exec")).keys)
    ['count', 'last']
    """
    keys, edited = set(), set()
    any_item = any_attribute = False
    for code in functions:
        sets_item = not {"update", "clear", "setitem"}.isdisjoint(code.co_names)
        for before, step in itertools.pairwise(dis.get_instructions(code)):
            is_nonlocal = step.opname == "STORE_DEREF" and step.argval in code.co_freevars
            if is_nonlocal or step.opname in ("STORE_ATTR", "STORE_GLOBAL"):
                keys.add(step.argval)
            elif step.opname == "STORE_SUBSCR" and before.opname == "LOAD_CONST" and isinstance(before.argval, str):
                keys.add(before.argval)
            elif before.opname in ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF") and str(step.argval) in _EDITS:
                edited.add(before.argval)
            else:
                sets_item |= step.opname in ("STORE_SUBSCR", "STORE_SLICE")
        any_item |= sets_item
        any_attribute |= "setattr" in code.co_names or (
            sets_item and not {"vars", "__dict__"}.isdisjoint(code.co_names)
        )
    return Assignments(frozenset(keys), frozenset(edited), any_item, any_attribute)


class ModelCode:
    """The functions that each block of ``model`` runs, if they are the user's or from one of the model's libraries."""

    def __init__(self, model: nn.Module) -> None:
        self.libraries = {library_of(kind) for module in model.modules() for kind in type(module).__mro__}
        self.ran: dict[str, dict[CodeType, dict[str, Any]]] = defaultdict(dict)  # Each with its globals.

    def includes(self, code: CodeType, variables: dict[str, Any]) -> bool:
        author, library = _AUTHORS[code.co_filename], str(variables.get("__name__")).partition(".")[0]
        is_models = author is Author.USER or (author is Author.LIBRARY and library in self.libraries)
        return is_models and code.co_name != "__init__"  # That one fills a new object.

    @contextmanager
    def noting(self, running_block: Callable[[], str]) -> Iterator[None]:
        @never_compiled
        def on_call(frame: FrameType, _event: str, _value: Any) -> None:
            if self.includes(frame.f_code, frame.f_globals):
                self.ran[running_block()][frame.f_code] = frame.f_globals

        debugger = sys.gettrace()
        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(debugger)

    def stores(self, name: str, block: nn.Module, whole_model: PythonState) -> Entries:
        """The entries that ``block`` may set, and those that hold an object which it may change in place."""
        functions, keys, reached = self._within_reach({name: block})
        users = list(filter(_is_users, functions))
        found, by_user = assignments_in(*functions), assignments_in(*users)
        any_key = {DictSubset: found.any_attribute, Closure: False}
        entries: Entries = []
        for container in reached:
            if isinstance(container, dict | list | deque | Closure | DictSubset):
                is_any = any_key.get(type(container), found.any_item)
                plain = [key for key, value in contents_of(container).items() if _is_plain(value)]
                entries += [(container, key) for key in plain if is_any or key in keys]
            # The user's code may also add an entry, or set an attribute whose name it doesn't spell out.
            if isinstance(table := table_of(container), dict) and "__builtins__" not in table:
                entries += [(table, key) for key in by_user.keys - table.keys()]
                if by_user.any_attribute and table is not container:
                    entries += [(table, key) for key in table.keys() - BOOKKEEPING if _is_plain(table[key])]

        for each in reached:
            holders = whole_model.holders[id(each)]
            is_named = any(key in found.edited for _, key in holders)
            if _is_opaque(each) or (isinstance(each, list | deque | set) and is_named):
                entries += holders
        return entries

    def may_be_read(self, stores: dict[str, Entries], later: dict[str, nn.Module], state: PythonState) -> set[str]:
        """The blocks in ``stores`` whose entries the user's code in the ``later`` blocks may read, on any branch.

        It may if it names an entry, or the list or dict that holds it. A function that does the storing names those
        too, as a hook that keeps a log on every layer does. So there, only a key that it doesn't assign to counts.
        """
        storing = {code for name in stores for code in self.ran[name]}
        functions, _, _ = self._within_reach(later, but=storing)
        named, keys = set[str](), set[str]()
        for code in filter(_is_users, functions):
            its = assignments_in(code)
            if code in storing:
                keys |= _names_in(code) - its.keys - its.edited
            else:
                named |= _names_in(code)

        def is_named(container: Any, key: Any) -> bool:
            return key in keys or key in named or any(name in named for _, name in state.holders[id(container)])

        return {name for name, entries in stores.items() if any(itertools.starmap(is_named, entries))}

    def _within_reach(
        self, blocks: dict[str, nn.Module], but: Collection[CodeType] = ()
    ) -> tuple[Collection[CodeType], set[str], list[Any]]:
        """The functions that ``blocks`` may run, the keys that they assign to, and the objects that they can get at.

        A function that is named counts even if it didn't run, since another branch may call it. Of a library's, only
        the keys count: its other names would lead through the whole library.
        """
        functions, keys = {code: table for name in blocks for code, table in self.ran[name].items()}, set[str]()
        while True:
            names = {each for code in functions for each in _names_in(code)}
            variables = [DictSubset(table, code.co_names) for code, table in functions.items()]
            reached = within_reach([*blocks.values(), *variables], math.inf, names | keys, self.libraries)
            named = {each.__code__: each.__globals__ for each in reached if isinstance(each, FunctionType)}
            named = {code: table for code, table in named.items() if self.includes(code, table) and code not in but}
            users = {code: table for code, table in named.items() if _is_users(code)}
            assigned = {*assignments_in(*functions, *named).keys}
            if users.keys() <= functions.keys() and assigned <= names | keys:
                return functions, assigned, reached
            functions, keys = functions | users, keys | assigned


class Unreadable:
    """Python already refuses to compute with an unknown object. This one can't be tested or compared either."""

    def __bool__(self, *_: object) -> NoReturn:
        raise TypeError("a skipped block may have stored another value here")

    __eq__ = __ne__ = __iter__ = __bool__

    def __call__(self, *_: object, **__: object) -> Self:
        """A log may go on counting and collecting. That alone reads nothing."""
        return self

    def __getattr__(self, name: str) -> Self:
        if name.startswith("_"):  # Python and its libraries probe for these.
            raise AttributeError(name)
        return self

    __add__ = __getitem__ = __setitem__ = __call__


def make_unreadable(entries: Entries, undo: ExitStack) -> None:
    containers, keys = {id(container): container for container, _ in entries}, defaultdict(list)
    for container, key in entries:
        keys[id(container)].append(key)
    for identity, container in containers.items():
        undo.callback(write_contents, container, contents := contents_of(container))
        write_contents(container, contents | dict.fromkeys(keys[identity], Unreadable()))


def let_hooks_fail(model: nn.Module, undo: ExitStack) -> None:
    """A hook that keeps a log may read what it stored earlier. That matters only if the output then differs."""

    def tolerate(hook: Callable[..., Any], *args: Any) -> Any:
        with suppress(Exception):
            return hook(*args)

    for table in (table for module in model.modules() for table in hook_tables(module) if table):
        undo.callback(table.update, dict(table))
        table.update({key: functools.partial(tolerate, hook) for key, hook in table.items()})


def _names_in(code: CodeType) -> set[str]:
    return {each for each in (*code.co_names, *code.co_consts, *code.co_freevars) if isinstance(each, str)}


def _is_users(code: CodeType) -> bool:
    return _AUTHORS[code.co_filename] is Author.USER


def _is_plain(value: Any) -> bool:
    return type(value) in ATOMS or isinstance(value, tuple)


def _is_opaque(value: Any) -> bool:
    """Whether any call may change ``value`` unseen, as it may a NumPy array or an object with ``__slots__``."""
    is_mutable = type(value).__hash__ in (None, object.__hash__) and value is not None
    is_seen = hasattr(value, "__dict__") or hasattr(value, "__get__") or isinstance(value, dict | list | deque | set)
    return is_mutable and not is_seen and not callable(value) and library_of(value) != "torch"
