"""What Split, Relay and a placed module share: they look after a model, and its optimizer if they were given one."""

import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..core.autocast import without_autocast
from ..core.errors import SplitlabError
from ..core.internals.scalers import forget_unscaling, was_unscaled
from ..core.steps import parameters_of
from ..link.errors import WorkerLost
from ..link.traffic import Traffic
from ..remote.calls import is_inside_a_call
from ..remote.transfer import fetch
from . import state
from .placement import Placement

MakeOptimizer = Callable[[list[tuple[str, Any]]], Optimizer]
MakeScheduler = Callable[[Optimizer], Any]


def check_training(optimizer: object, scheduler: object, scaler: object) -> None:
    if not callable(optimizer):
        raise TypeError(
            f"optimizer is {'None' if optimizer is None else f'an instance of {type(optimizer).__name__}'}. Pass a "
            "function of the parameters, such as functools.partial(torch.optim.SGD, lr=0.1)."
        )
    if scheduler is not None and not callable(scheduler):
        raise TypeError(
            f"scheduler is a {type(scheduler).__name__}. Pass a function of the optimizer, such as "
            "functools.partial(torch.optim.lr_scheduler.StepLR, step_size=100)."
        )
    if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
        raise TypeError(f"scaler is a {type(scaler).__name__}. Pass a torch.amp.GradScaler.")


class Driver:
    """It opens and closes a `Placement`, and steps, saves and loads the optimizer."""

    def _open(
        self,
        placement: Placement,
        optimizer: MakeOptimizer | None,
        scheduler: MakeScheduler | None,
        scaler: torch.amp.GradScaler | None,
        auto_schedule: bool,
    ) -> None:
        self._placement, self._factories, self.auto_schedule = placement, (optimizer, scheduler), auto_schedule
        self._scaler = scaler if scaler and scaler.is_enabled() else None
        self._was_given_a_scaler = scaler is not None
        self._optimizer: Optimizer | None = None
        self._scheduler: Any = None
        self._trained: list[nn.Parameter] = []
        self._traffic_before = self._all_traffic()
        if optimizer is not None:
            placement.model.zero_grad()

    @property
    def steps(self) -> int:
        """How many updates the weights have had."""
        return self._placement.steps

    @property
    def traffic(self) -> Traffic:
        """The bytes to and from its workers since it was opened."""
        return self._all_traffic() - self._traffic_before

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """``torch.nn.utils.clip_grad_norm_`` on all its parameters, after unscaling their gradients."""
        with self._placement.in_use():
            self.unscale_()
            return fetch(nn.utils.clip_grad_norm_(self._placement.model.parameters(), max_norm, norm_type))

    def unscale_(self) -> None:
        """With a ``scaler``, unscale the gradients now, to look at them or to edit them before the update."""
        with self._placement.in_use():
            if self._scaler and self._has_gradients() and not was_unscaled(self._scaler, self._get_optimizer()):
                self._scaler.unscale_(self._get_optimizer())

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Throw away the gradients so far, to skip an update."""
        with self._placement.in_use():
            self._clear_gradients()
            if self._scaler and self._optimizer:
                forget_unscaling(self._scaler, self._optimizer)

    def step_scheduler(self, *args: Any) -> None:
        """Step the scheduler by hand: with ``auto_schedule=False``, or to give ReduceLROnPlateau its metric."""
        if self._factories[1] is None:
            raise SplitlabError("there is no scheduler to step. Pass scheduler= when you open this.")
        with self._placement.in_use():
            self._get_optimizer()
            self._scheduler.step(*args)

    def learning_rates(self) -> list[list[float]]:
        """For each stage, the rate of each parameter group. Empty before the first step."""
        if self._optimizer is None:
            return []
        return [[float(group["lr"]) for group in self._optimizer.param_groups] for _ in self._placement.places]

    def sync(self) -> None:
        """Wait for the workers, and take a snapshot: a lost worker then costs none of the steps so far."""
        with self._placement.in_use():
            self._placement.snapshots.take()

    def close(self) -> None:
        """Bring the weights and buffers back to this process, as ordinary tensors. Workers stay up."""
        self._placement.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        # With no optimizer, the model is of use without this object.
        placement = vars(self).get("_placement")
        # The collector may run in the middle of a call, or in a thread that a call is waiting for.
        is_safe = not (sys.is_finalizing() or is_inside_a_call() or threading.current_thread().daemon)
        if placement and placement.has_optimizer and is_safe:
            try:
                self.close()
            except SplitlabError as error:
                warnings.warn(f"a {placement.kind} was dropped without being closed, and {error}", stacklevel=1)

    def _all_traffic(self) -> Traffic:
        return sum((Traffic(**worker.connection.bytes) for worker in self._placement.workers), Traffic())

    def _all_parameters(self) -> list[Tensor]:
        """The model's, and any others that the optimizer holds, such as those of the loss."""
        others = parameters_of(self._optimizer) if self._optimizer else []
        return list({id(parameter): parameter for parameter in (*self._placement.model.parameters(), *others)}.values())

    def _clear_gradients(self) -> None:
        for parameter in self._all_parameters():
            parameter.grad = None

    def _has_gradients(self) -> bool:
        return any(parameter.grad is not None for parameter in self._placement.model.parameters())

    def _get_optimizer(self) -> Optimizer:
        """It is made at its first use, so that layers can be frozen until then."""
        if self._optimizer is not None:
            return self._optimizer
        placement, (make_optimizer, make_scheduler) = self._placement, self._factories
        if make_optimizer is None:
            raise SplitlabError(
                f"this {placement.kind} has no optimizer. Pass optimizer= when you open it, or use one of your own."
            )
        named = list(placement.model.named_parameters())
        if any(nn.parameter.is_lazy(parameter) for _, parameter in named):
            raise ValueError("this model has lazy layers whose sizes aren't known yet. Run one batch through it first.")
        optimizer = make_optimizer(named)
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"the optimizer function returned a {type(optimizer).__name__}, not a torch optimizer.")
        self._scheduler = placement.snapshots.scheduler = make_scheduler and make_scheduler(optimizer)
        self._optimizer, self._trained = optimizer, [parameter for _, parameter in named]
        placement.updates.follow(optimizer)
        return optimizer

    def _update(self, *closure: Callable[[], Any]) -> None:
        """Step the optimizer and the scheduler, and clear the gradients. Either all weights have it, or none."""
        placement, optimizer = self._placement, self._get_optimizer()
        placement.snapshots.before_first_change()
        placement.confirm()
        try:
            with without_autocast():
                if self._scaler and self._has_gradients():
                    self._scaler.step(optimizer)
                else:
                    optimizer.step(*closure)
            by_hand = isinstance(self._scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau) or not self.auto_schedule
            if self._scheduler and not by_hand:
                self._scheduler.step()
        except Exception as error:
            if not isinstance(error, WorkerLost) and id(placement) not in (getattr(error, "spoiled", None) or ()):
                placement.updates.before_pass()
                placement.updates.stepping = None
                placement.go_back(error)
            raise
        self._clear_gradients()
        placement.updates.end_update()

    def _capture_state(self) -> dict[str, Any]:
        placement = self._placement
        return state.capture(placement.kind, placement.model, placement.steps, self._optimizer, self._scheduler)

    def _load_state(self, saved: dict[str, Any]) -> None:
        placement = self._placement
        state.check_fits(saved, placement.kind, placement.model)
        with placement.in_use():
            if saved["stages"]:
                optimizer = self._get_optimizer()
                optimizer_state, scheduler_state = state.merge_stages(saved["stages"], placement.model, optimizer)
                optimizer.load_state_dict(optimizer_state)
                state.load_other_parameters(saved["stages"], placement.model, optimizer)
                if self._scheduler and scheduler_state is not None:
                    self._scheduler.load_state_dict(scheduler_state)
            elif self._optimizer is not None:  # It was saved before its first step.
                del placement.updates.optimizers[self._optimizer]
                self._optimizer = self._scheduler = placement.snapshots.scheduler = None
            placement.model.load_state_dict(saved["model"])
            self._clear_gradients()
            placement.steps = saved["steps"]
            placement.snapshots.take()
