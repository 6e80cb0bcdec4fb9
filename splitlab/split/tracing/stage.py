"""A stage of a model that isn't a plain chain, as a module that holds only what the stage uses."""

import threading
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager, nullcontext
from typing import Any, Self

from torch import nn

from ...core.internals.calls import BUFFERS, PARAMETERS, slots_of, unsaved_buffers
from .copies import MIRROR, Mirror, Share, Veil, unpickled
from .ghost import Unforeseen
from .plan import Plan, homes
from .run import Run
from .watcher import dotted


class Whole:
    """What the stages of one model share. It is no module, so that the model isn't a part of each stage."""

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        self.model, self.plan = model, plan
        self.lock = threading.RLock()  # A run changes the model's modules for as long as it lasts.
        self.stages: list[Stage] = []
        self.abroad = False  # Whether this is a copy that came by pickle.
        self.apart = False  # Whether other processes may be training some of the stages.
        self.prepare: Callable[[tuple[Any, ...], dict[str, Any]], object] | None = None
        self.forget: Callable[[], None] = lambda: None

    def arrange(self) -> None:
        """Give each stage its modules, after a change of the plan or the model."""
        self.modules = dict(self.model.named_modules())
        self.names = {id(module): name for name, module in self.modules.items()}
        self.visible = {name: module for name, module in self.modules.items() if name in self.plan.visible}
        self.homes = homes(self.plan, self.model)
        self.veils = [Veil(self.modules, self.homes, index) for index in range(len(self.stages)) if self.apart]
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

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        whole, index = _place(self)
        if index and (kwargs or len(args) != 1):
            raise TypeError("a later stage takes one argument: all that the stage before it returned.")
        with whole.lock:
            if index == 0 and whole.prepare is not None:
                whole.prepare(args, kwargs)
            mirror = Mirror(_modules(self, alone=False)) if whole.abroad and whole.plan.effects else None
            try:
                with _own_mode(self), whole.veils[index].drawn() if whole.apart else nullcontext():
                    run = Run(whole.model, whole.plan, whole.visible, index)
                    output = run.later(args[0]) if index else run.first(args, kwargs)
            except Unforeseen:
                whole.forget()
                raise
            if mirror is not None:
                vars(self).update(mirror.changes())
            return output

    @property
    def training(self) -> bool:  # type: ignore[override]
        """The mode that this stage was put in, for as long as its own modules are in it; or else the model's."""
        model, mode = _place(self)[0].model, vars(self)["the mode"]
        if mode is None or mode == model.training:
            return model.training
        own = _modules(self, alone=True).values()
        return mode if own and all(module.training == mode for module in own) else model.training

    @training.setter
    def training(self, mode: bool) -> None:
        vars(self)["the mode"] = mode

    def train(self, mode: bool = True) -> Self:
        for stage in _place(self)[0].stages:
            stage.training = stage.training
        super().train(mode)
        for module in _modules(self, alone=False).values():
            module.training = mode
        return self

    def extra_repr(self) -> str:
        whole, index = _place(self)
        ends = ["the input", *(repr(cut.name) for cut in whole.plan.cuts), "the output"]
        return f"{type(whole.model).__name__}, from {ends[index]} to {ends[index + 1]}"

    def __setattr__(self, key: str, value: Any) -> None:
        if key.startswith(MIRROR):
            module, _, name = key.removeprefix(MIRROR).rpartition(".")
            setattr(_place(self)[0].modules[module], name, value)
        else:
            super().__setattr__(key, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        whole, index = _place(self)
        return _load, (*Share(whole.modules, whole.homes, whole.plan, index).pickled(), index, self.training)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Stage":
        whole, index = _place(self)
        return _alone(Whole(*Share(whole.modules, whole.homes, whole.plan, index).copied(memo)), index, self.training)


def _load(code: bytes, outside: list[Any], index: int, training: bool) -> Stage:
    whole = Whole(*unpickled(code, outside))
    whole.abroad = True
    return _alone(whole, index, training)


def _alone(whole: Whole, index: int, training: bool) -> Stage:
    stage = Stage(whole, index)
    whole.stages = [stage]
    whole.arrange()
    stage.training = training
    return stage


def _place(stage: Stage) -> tuple[Whole, int]:
    return vars(stage)["the whole"], vars(stage)["the index"]


def _modules(stage: Stage, alone: bool) -> dict[str, nn.Module]:
    """The modules that run in ``stage`` alone, or those that it shares."""
    whole, index = _place(stage)
    present = {name: module for name, module in whole.modules.items() if index in whole.homes[name]}
    return {name: module for name, module in present.items() if (len(whole.homes[name]) == 1) == alone}


@contextmanager
def _own_mode(stage: Stage) -> Iterator[None]:
    """The modules that a stage shares are in its mode for as long as it runs."""
    mode = stage.training
    flipped = [] if mode == _place(stage)[0].model.training else _modules(stage, alone=False).values()
    flags = [(module, module.training) for module in flipped]
    for module in flipped:
        module.training = mode
    try:
        yield
    finally:
        for module, flag in flags:
            module.training = flag
