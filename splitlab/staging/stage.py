"""A stage as an ``nn.Module``. It runs the model's own code, and shows only the weights that it uses."""

import copy
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..core.devices import device_of
from ..core.internals.modules import BUFFERS, PARAMETERS, hook_tables, slots_of, unsaved_buffers
from ..core.interrupts import Interrupts
from ..link.pickling import pack, unpack
from .intercept import dotted, own_tensors
from .placeholder import Placeholder
from .planning import StagePlan
from .reach import DictSubset
from .refusals import NewPathError
from .stage_pass import StagePass


class SharedModel:
    """What the stages of one model have in common. It is no module, so that the model isn't a part of each stage."""

    def __init__(self, model: nn.Module, plan: StagePlan, apart: bool) -> None:
        self.model, self.plan = model, plan
        self.apart = apart  # Whether a stage must keep off the others' weights, which may be stale here.
        self.lock = threading.RLock()  # A pass changes the model's modules for as long as it lasts.
        self.stages: list[Stage] = []
        self.before_pass: Callable[[Any, Any], object] = lambda args, kwargs: None
        self.on_new_path: Callable[[], None] = lambda: None

    def follow(self, plan: StagePlan) -> None:
        """Give each stage its modules, after a change of the plan or the model."""
        self.plan, self.modules, self.owners = plan, dict(self.model.named_modules()), plan.owners(self.model)
        self.names = {id(module): name for name, module in self.modules.items()}
        for stage in self.stages:
            stage.take_from(self, self.model, stage.stage_index)

    def modules_of(self, index: int, alone: bool) -> list[nn.Module]:
        """The modules that run in stage ``index`` alone, or those that it shares."""
        owned = ((module, self.owners[name]) for name, module in self.modules.items())
        return [module for module, owners in owned if index in owners and (len(owners) == 1) == alone]

    def others_weights(self, index: int) -> list[tuple[dict[str, Any], str, str]]:
        """The parameters and buffers that stage ``index`` doesn't use, each as its table, its key and its full name."""
        entries = [
            (table, key, dotted(name, key))
            for name, module in self.modules.items()
            for table in (getattr(module, PARAMETERS), getattr(module, BUFFERS))
            if isinstance(table, dict)
            for key, tensor in table.items()
            if tensor is not None
        ]
        own = {table[key] for table, key, path in entries if index in self.owners.get(path, [index])}
        return [(table, key, path) for table, key, path in entries if table[key] not in own]

    def left_out_of_copy(self, index: int) -> dict[int, Any]:
        """By id, what a copy of stage ``index`` goes without: a placeholder's arguments, or an empty table of hooks."""
        left: dict[int, Any] = {}
        tensors = list(own_tensors(self.modules))
        own = {tensor for name, path, tensor in tensors if index in self.owners.get(path, self.owners[name])}
        for _, path, tensor in tensors:
            if isinstance(tensor, Placeholder):
                left[id(tensor)] = tensor.label, tensor.metadata
            elif tensor.grad_fn is not None:
                left[id(tensor)] = f"what an earlier pass left in {path!r}", None
            elif tensor not in own:
                left[id(tensor)] = repr(path), (tensor.shape, tensor.dtype, torch.device("cpu"))
        for name, module in self.modules.items():
            if index not in self.owners[name] and (name not in self.plan.entered or index < min(self.owners[name])):
                left |= {id(table): OrderedDict() for table in hook_tables(module) if table}
        return left


class PartialModule(nn.Module):
    """The weights and submodules that one stage has of a module that several use."""

    def take_from(self, shared: SharedModel, module: nn.Module, index: int) -> bool:
        """Take what belongs to stage ``index``, and say whether that is all of ``module``."""
        name = shared.names[id(module)]
        is_all = shared.owners[name] == {index}
        for table in (PARAMETERS, BUFFERS):
            present = [key for key, tensor in getattr(module, table).items() if tensor is not None]
            keys = [key for key in present if index in shared.owners[dotted(name, key)]]
            # No copy of the table, so that `stage.to()` moves the model's own buffers.
            vars(self)[table] = DictSubset(getattr(module, table), keys)
            is_all &= keys == present
        unsaved_buffers(self).update(unsaved_buffers(module))
        slots_of(self).clear()
        for key, child in slots_of(module).items():
            if child is not None:
                part = PartialModule()
                if part.take_from(shared, child, index):
                    slots_of(self)[key] = child
                    continue
                is_all = False
                if slots_of(part) or vars(part)[PARAMETERS] or vars(part)[BUFFERS]:
                    slots_of(self)[key] = part
        return is_all

    def __getitem__(self, position: int) -> nn.Module:
        return slots_of(self)[str(position)]

    __iter__ = None


class Stage(PartialModule):
    """The work of a model between two cuts. Its parameters and buffers are the model's, under the same names."""

    def __init__(self, shared: SharedModel, index: int) -> None:
        super().__init__()
        # Long names, so that none hides one of the model's submodules.
        self.stages_model, self.stage_index = shared, index
        self.stage_mode: bool | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        shared, index = self.stages_model, self.stage_index
        if index and (kwargs or len(args) != 1):
            raise TypeError("a later stage takes one argument: all that the stage before it returned.")
        with shared.lock:
            if index == 0:
                shared.before_pass(args, kwargs)
            try:
                with self._as_its_model((args, kwargs)):
                    stage_pass = StagePass(shared.modules, shared.plan, index)
                    return stage_pass.later(args[0]) if index else stage_pass.first(args, kwargs)
            except NewPathError:
                shared.on_new_path()
                raise

    @contextmanager
    def _as_its_model(self, inputs: Any) -> Iterator[None]:
        """While the stage runs, shared modules are in its mode, and weights that may be stale are placeholders."""
        shared, mode = self.stages_model, self.training
        with Interrupts(allowed=False), ExitStack() as undo:
            for module in shared.modules_of(self.stage_index, alone=False) if mode != shared.model.training else ():
                undo.callback(setattr, module, "training", module.training)
                module.training = mode
            device = device_of(inputs)
            for table, key, path in shared.others_weights(self.stage_index) if shared.apart else ():
                undo.callback(table.__setitem__, key, table[key])
                table[key] = Placeholder.of(repr(path), (table[key].shape, table[key].dtype, device))
            with Interrupts(allowed=True):
                yield

    @property
    def training(self) -> bool:  # type: ignore[override]
        """The mode that this stage was put in, for as long as its own modules are in it; or else the model's."""
        shared, mode = self.stages_model, self.stage_mode
        if mode is None or mode == shared.model.training:
            return shared.model.training
        own = shared.modules_of(self.stage_index, alone=True)
        return mode if own and all(module.training == mode for module in own) else shared.model.training

    @training.setter
    def training(self, mode: bool) -> None:
        self.stage_mode = mode

    def train(self, mode: bool = True) -> Self:
        for stage in self.stages_model.stages:  # The others keep their modes, although the model's is about to change.
            stage.stage_mode = stage.training
        for module in self.stages_model.modules_of(self.stage_index, alone=False):
            module.training = mode
        return super().train(mode)

    def extra_repr(self) -> str:
        shared, index = self.stages_model, self.stage_index
        ends = ["the input", *(repr(cut.name) for cut in shared.plan.cuts), "the output"]
        return f"{type(shared.model).__name__}, from {ends[index]} to {ends[index + 1]}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """The tensors stay outside of the pickled code, for whoever pickles the stage to store as they see fit."""
        shared, left = self.stages_model, self.stages_model.left_out_of_copy(self.stage_index)
        code, outside = pack((shared.model, shared.plan), lambda value: id(value) in left)
        return _unpickled, (code, [left.get(id(value), value) for value in outside], self.stage_index, self.training)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Stage":
        """Stages that are copied together share the copies of their tied weights, and nothing else."""
        shared, left = self.stages_model, self.stages_model.left_out_of_copy(self.stage_index)
        own_memo = memo | {key: _stand_in(value) for key, value in left.items()}
        model, plan = copy.deepcopy((shared.model, shared.plan), own_memo)
        memo |= {key: value for key, value in own_memo.items() if isinstance(value, Tensor) and key not in left}
        return _alone(model, plan, self.stage_index, self.training)


def _stand_in(value: Any) -> Any:
    return Placeholder.of(*value) if isinstance(value, tuple) else value


def _unpickled(code: bytes, outside: list[Any], index: int, training: bool) -> Stage:
    model, plan = unpack(code, list(map(_stand_in, outside)))
    return _alone(model, plan, index, training)


def _alone(model: nn.Module, plan: StagePlan, index: int, training: bool) -> Stage:
    shared = SharedModel(model, plan, apart=True)
    shared.stages = [Stage(shared, index)]
    shared.follow(plan)
    shared.stages[0].stage_mode = training
    return shared.stages[0]
