"""A stage of a model that isn't a plain chain, as a module that holds only what the stage uses."""

import importlib
import threading
import types
from collections import OrderedDict
from collections.abc import Callable, Iterator, MutableMapping
from contextvars import ContextVar
from typing import Any, Self

from torch import Tensor, nn

from ...core.errors import SplitlabError
from ...core.internals.calls import BUFFERS, PARAMETERS, hook_tables, slots_of, unsaved_buffers
from ...core.nest import children
from ...link.pickling import pack, unpack
from .ghost import Unforeseen, ghost
from .plan import Plan, homes
from .run import Run
from .watcher import dotted, tensors_of


class Whole:
    """What the stages of one model share. It is no module, so that the model isn't a part of each stage."""

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        self.model, self.plan = model, plan
        self.lock = threading.RLock()  # A run changes the model's modules for as long as it lasts.
        self.stages: list[Stage] = []
        self.prepare: Callable[[tuple[Any, ...], dict[str, Any]], object] | None = None
        self.forget: Callable[[], None] = lambda: None

    def arrange(self) -> None:
        """Give each stage its modules, after a change of the plan or the model."""
        self.modules = dict(self.model.named_modules())
        self.names = {id(module): name for name, module in self.modules.items()}
        self.visible = {name: module for name, module in self.modules.items() if name in self.plan.visible}
        self.homes = homes(self.plan, self.model)
        for stage in self.stages:
            stage.show(self, self.model, _place(stage)[1])


class _Some(MutableMapping[str, Any]):
    """Some entries of a module's table. Writes go through, so moving a stage moves the model's own buffers."""

    def __init__(self, table: dict[str, Any], keys: list[str]) -> None:
        self.table, self.shown = table, keys

    def __getitem__(self, key: str) -> Any:
        if key not in self.shown:
            raise KeyError(key)
        return self.table[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self.table[key] = value

    def __delitem__(self, key: str) -> None:
        self.shown.remove(key)

    def __iter__(self) -> Iterator[str]:
        return (key for key in self.shown if key in self.table)

    def __len__(self) -> int:
        return len(list(iter(self)))


class Part(nn.Module):
    """The share of one stage in a module that several have."""

    def show(self, whole: Whole, module: nn.Module, index: int) -> bool:
        """Take on what belongs to stage ``index``. The result says whether that is all of ``module``."""
        name = whole.names[id(module)]
        complete = whole.homes[name] == {index}
        for table in (PARAMETERS, BUFFERS):
            present = [key for key, tensor in vars(module)[table].items() if tensor is not None]
            keys = [key for key in present if index in whole.homes[dotted(name, key)]]
            vars(self)[table] = _Some(vars(module)[table], keys)
            complete &= keys == present
        unsaved_buffers(self).update(unsaved_buffers(module))
        slots_of(self).clear()
        for key, child in slots_of(module).items():
            if child is not None:
                share = Part()
                entire = share.show(whole, child, index)
                complete &= entire
                if entire or not share.empty():
                    slots_of(self)[key] = child if entire else share
        return complete

    def empty(self) -> bool:
        return not (slots_of(self) or vars(self)[PARAMETERS] or vars(self)[BUFFERS])

    def __getitem__(self, position: int) -> nn.Module:
        return slots_of(self)[str(position)]

    __iter__ = None


class Stage(Part):
    """The work of a model between two cuts. Its parameters and buffers are the model's, under the same names."""

    def __init__(self, whole: Whole, index: int) -> None:
        super().__init__()
        # Names of this kind can't hide one of the model's submodules.
        vars(self).update({"the whole": whole, "the index": index, "the mode": None})
        whole.stages.append(self)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        whole, index = _place(self)
        if index and (kwargs or len(args) != 1):
            raise TypeError("a later stage takes one argument: all that the stage before it returned.")
        with whole.lock:
            if index == 0 and whole.prepare is not None:
                whole.prepare(args, kwargs)
            flipped = [] if self.training == whole.model.training else _modules(self, alone=False)
            flags = [module.training for module in flipped]
            _set_modes(flipped, [self.training] * len(flipped))
            try:
                run = Run(whole.model, whole.plan, whole.visible, index)
                return run.later(args[0]) if index else run.first(args, kwargs)
            except Unforeseen:
                whole.forget()
                raise
            finally:
                _set_modes(flipped, flags)

    @property
    def training(self) -> bool:  # type: ignore[override]
        """The mode that this stage was put in, for as long as its own modules are in it; or else the model's."""
        model, mode = _place(self)[0].model, vars(self)["the mode"]
        if mode is None or mode == model.training:
            return model.training
        own = _modules(self, alone=True)
        return mode if own and all(module.training == mode for module in own) else model.training

    @training.setter
    def training(self, mode: bool) -> None:
        vars(self)["the mode"] = mode

    def train(self, mode: bool = True) -> Self:
        for stage in _place(self)[0].stages:
            stage.training = stage.training
        super().train(mode)
        shared = _modules(self, alone=False)
        _set_modes(shared, [mode] * len(shared))
        return self

    def extra_repr(self) -> str:
        whole, index = _place(self)
        ends = ["the input", *(repr(cut.name) for cut in whole.plan.cuts), "the output"]
        return f"{type(whole.model).__name__}, from {ends[index]} to {ends[index + 1]}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """The whole model's code goes along, with ghosts for the other stages' tensors and without their hooks."""
        whole, index = _place(self)
        if whole.plan.tied_down:
            raise SplitlabError(
                f"these stages can't be copied or sent to another process: {whole.plan.tied_down}. The copies would "
                "drift apart. Cut elsewhere, or keep that state in a submodule on one side of the cut."
            )
        mine, foreign, unused = set(), {}, set()
        for name, module in whole.modules.items():
            for key, tensor in tensors_of(module):
                assigned = whole.plan.slots.get((name, key), index) != index
                if index in whole.homes.get(dotted(name, key), whole.homes[name]) and not assigned:
                    mine.add(id(tensor))
                foreign[id(tensor)] = dotted(name, key)
            if index not in whole.homes[name] and (name not in whole.plan.opened or index < min(whole.homes[name])):
                unused.update(id(table) for table in hook_tables(module) if table)
        code, outside = pack((whole.model, whole.plan), lambda value: id(value) in unused or _has_context(value))

        def carried(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return OrderedDict() if id(value) in unused else _Closure(value)
            if value.grad_fn is None and (id(value) in mine or id(value) not in foreign):
                return value
            form = (tuple(value.shape), value.dtype) if value.grad_fn is None else None
            return repr(foreign.get(id(value), "a result of an earlier pass")), form

        return _load, (code, [carried(value) for value in outside], index, self.training)


def _has_context(value: Any) -> bool:
    """Whether this is an inner function that reads a context variable, as the hooks that transformers adds do."""
    if type(value) is not types.FunctionType or "<locals>" not in value.__qualname__:
        return False
    named = (value.__globals__.get(name) for name in value.__code__.co_names)
    return any(isinstance(item, ContextVar) for thing in named for item in (thing, *children(thing).values()))


class _Closure:
    """Pickles an inner function with the globals of its own module, where cloudpickle would copy them."""

    def __init__(self, function: types.FunctionType) -> None:
        self.function = function

    def __reduce__(self) -> Any:
        function = self.function
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        return _function, (function.__code__, function.__module__, function.__defaults__, cells)


def _function(code: types.CodeType, home: str, defaults: Any, cells: list[Any]) -> types.FunctionType:
    variables = vars(importlib.import_module(home))
    return types.FunctionType(code, variables, None, defaults, tuple(map(types.CellType, cells)))


def _load(code: bytes, outside: list[Any], index: int, training: bool) -> Stage:
    whole = Whole(*unpack(code, [ghost(*value) if isinstance(value, tuple) else value for value in outside]))
    stage = Stage(whole, index)
    whole.arrange()
    stage.training = training
    return stage


def _place(stage: Stage) -> tuple[Whole, int]:
    return vars(stage)["the whole"], vars(stage)["the index"]


def _modules(stage: Stage, alone: bool) -> list[nn.Module]:
    """The modules that run in ``stage`` alone, or those that it shares."""
    whole, index = _place(stage)
    present = ((module, whole.homes[name]) for name, module in whole.modules.items())
    return [module for module, stages in present if index in stages and (len(stages) == 1) == alone]


def _set_modes(modules: list[nn.Module], modes: list[bool]) -> None:
    for module, mode in zip(modules, modes, strict=True):
        module.training = mode
