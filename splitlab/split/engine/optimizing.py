"""One stage's optimizer and scheduler, and their state by parameter name."""

import copy
import inspect
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ...core.errors import SplitlabError
from ...core.internals.modules import count_as_stepped, step_hooks

MakeOptimizer = Callable[[list[tuple[str, Any]]], torch.optim.Optimizer]
MakeScheduler = Callable[[torch.optim.Optimizer], Any]
_MEMBERS = ("params", "param_names")


_ELSEWHERE = (
    "this optimizer's parameters are on a worker, and only its settings, such as lr, go there. Give it its groups and "
    "hooks in the optimizer function, and reach its state through the state_dict() of the Split or Relay."
)


class _Elsewhere:
    """The state of an optimizer that only holds settings."""

    def _refuse(self, *_: Any) -> Any:
        raise SplitlabError(_ELSEWHERE)

    __getitem__ = __setitem__ = __delitem__ = __iter__ = clear = get = items = keys = pop = values = _refuse


def check_factories(optimizer: object, scheduler: object) -> None:
    if not callable(optimizer):
        raise TypeError(
            f"optimizer is an instance of {type(optimizer).__name__}, but each stage makes its own. Pass a function "
            "of the parameters, such as functools.partial(torch.optim.SGD, lr=0.1)."
        )
    if scheduler is not None and not callable(scheduler):
        raise TypeError(
            f"scheduler is a {type(scheduler).__name__}, but each stage makes its own. Pass a function of the "
            "optimizer, such as functools.partial(torch.optim.lr_scheduler.StepLR, step_size=100)."
        )


def _make(optimizer: MakeOptimizer, named: dict[str, Tensor]) -> torch.optim.Optimizer:
    try:
        return optimizer(list(named.items()))
    except ValueError as error:
        if "with/without names" not in str(error):
            raise
    # A group is empty on this stage. torch takes that for a group without names, and refuses it beside the others.
    usual = torch.optim.Optimizer.add_param_group
    with mock.patch.object(
        torch.optim.Optimizer, "add_param_group", lambda self, group: usual(self, {"param_names": [], **group})
    ):
        return optimizer(list(named.items()))


class Optimizing:
    def __init__(self, optimizer: torch.optim.Optimizer, names: dict[int, str], scheduler: MakeScheduler | None):
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"the optimizer function returned a {type(optimizer).__name__}, not a torch optimizer.")
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            raise SplitlabError(
                f"{type(optimizer).__name__} looks at all parameters at once, so one for each stage would train "
                "differently. Use an optimizer that treats each parameter by itself, such as SGD or Adam."
            )
        if any(id(parameter) not in names for group in optimizer.param_groups for parameter in group["params"]):
            raise ValueError(
                "the optimizer function used parameters other than those it was given. Build it from its argument, "
                "a list of (name, parameter) pairs: lambda named: torch.optim.SGD(named, lr=0.1)."
            )
        self.optimizer = optimizer
        self._settings: dict[tuple[int, str], Any] = {}
        self.groups = [[names[id(parameter)] for parameter in group["params"]] for group in optimizer.param_groups]
        for group in optimizer.param_groups if scheduler else ():  # It writes in place to a rate that stages share.
            group |= {key: value.clone() for key, value in group.items() if isinstance(value, Tensor)}
        self.scheduler = scheduler(optimizer) if scheduler else None

    @classmethod
    def of(
        cls,
        named: dict[str, Tensor],
        optimizer: MakeOptimizer,
        scheduler: MakeScheduler | None,
        saved: list[dict[str, Any]],
    ) -> "Optimizing | None":
        """None for a stage with nothing to train."""
        if not named:
            return None
        try:
            made = _make(optimizer, named)
        except ValueError as error:
            if "empty parameter list" in str(error):  # The function left out all of this stage's parameters.
                return None
            raise
        optimizing = cls(made, {id(tensor): name for name, tensor in named.items()}, scheduler)
        if saved:
            optimizing.load(saved)
        return optimizing

    def schedule_after_update(self) -> None:
        if self.scheduler and not isinstance(self.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            self.scheduler.step()

    def rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def keep_only_settings(self) -> None:
        """From now on this stands for an optimizer on a worker, which is sent the :meth:`news`."""
        self.optimizer.state = _Elsewhere()  # type: ignore[assignment]
        self._shape = self._read_shape()
        count_as_stepped(self.optimizer)

    def _read_shape(self) -> Any:
        sizes = [len(group["params"]) for group in self.optimizer.param_groups]
        return sizes, type(self.optimizer.state), step_hooks(self.optimizer)

    def check_only_settings_changed(self) -> None:
        if self._read_shape() != self._shape:
            raise SplitlabError(_ELSEWHERE)

    def _read_settings(self) -> dict[tuple[int, str], Any]:
        return {
            (index, key): value.tolist() if isinstance(value, Tensor) else copy.copy(value)
            for index, group in enumerate(self.optimizer.param_groups[: len(self.groups)])
            for key, value in group.items()
            if key not in _MEMBERS
        }

    def news(self) -> dict[tuple[int, str], Any]:
        """By group and name, the settings that have changed since the last call."""
        earlier, self._settings = self._settings, self._read_settings()
        changed = [at for at, value in self._settings.items() if at not in earlier or value != earlier[at]]
        return {(index, key): self.optimizer.param_groups[index][key] for index, key in changed}

    def tune(self, news: dict[tuple[int, str], Any]) -> None:
        """On the worker, take the news."""
        before = self._read_settings()
        for (index, key), value in news.items():
            group = self.optimizer.param_groups[index]
            group[key] = value.to(group[key].device) if isinstance(group.get(key), Tensor) else value
        given = {at: value for at, value in self._read_settings().items() if at in news}
        for at, value in given.items():
            if at in self._settings and before[at] not in (self._settings[at], value):
                raise SplitlabError(
                    f"{type(self.optimizer).__name__} changes its own {at[1]!r} on the worker, and so does a scheduler "
                    "or your code here, which can't see that. Leave it to one of them."
                )
        self._settings |= given

    def state(self) -> dict[str, Any]:
        """Not a copy: it points at the live tensors."""
        saved = self.optimizer.state_dict()
        names = [name for group in self.groups for name in group]
        return {
            "kind": type(self.optimizer).__name__,
            "groups": self.groups,
            "settings": [{k: v for k, v in group.items() if k not in _MEMBERS} for group in saved["param_groups"]],
            "state": {names[index]: state for index, state in saved["state"].items()},
        }

    def scheduler_state(self) -> dict[str, Any]:
        """The rest of the state. A function can't be stored, and the new scheduler has its own."""
        state = self.scheduler and self.scheduler.state_dict()
        return {"scheduler": state and {key: value for key, value in state.items() if not callable(value)}}

    def load(self, stages: list[dict[str, Any]]) -> None:
        """Take this stage's share of the saved ``stages``, which may have been cut elsewhere."""
        stages = copy.deepcopy(stages)
        names = [name for group in self.groups for name in group]
        settings = {
            n: s for saved in stages for g, s in zip(saved["groups"], saved["settings"], strict=True) for n in g
        }
        kind = type(self.optimizer).__name__

        def fits(saved: dict[str, Any]) -> bool:
            pairs = zip(self.groups, saved["settings"], strict=False)
            same = saved["kind"] == kind and len(saved["groups"]) == len(self.groups)
            return same and all(settings.get(name) == wanted for group, wanted in pairs for name in group)

        if (saved := next(filter(fits, stages), None)) is None:
            raise ValueError(
                f"the saved state, of {' and '.join({stage['kind'] for stage in stages})}, doesn't fit this {kind} "
                "and its parameter groups. Resume with the optimizer and the cut that it was saved with."
            )
        states = {name: state for stage in stages for name, state in stage["state"].items()}
        groups = self.optimizer.state_dict()["param_groups"]
        self.optimizer.load_state_dict(
            {
                "param_groups": [group | wanted for group, wanted in zip(groups, saved["settings"], strict=True)],
                "state": {index: states[name] for index, name in enumerate(names) if name in states},
            }
        )
        if self.scheduler and saved["scheduler"] is not None:
            self.scheduler.load_state_dict(saved["scheduler"])


def share_of(stages: list[dict[str, Any]], names: list[str]) -> list[dict[str, Any]]:
    """The saved ``stages`` with only the tensors that belong to ``names``, which is all that needs to travel."""
    return [stage | {"state": {n: stage["state"][n] for n in names if n in stage["state"]}} for stage in stages]
