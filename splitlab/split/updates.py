"""Following the optimizers that step a split model, whoever owns them.

They need no help to be right. But an error on a worker arrives late, so each has to wait until its pass has succeeded.
"""

import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..core.errors import SplitlabError
from ..core.internals.compiling import never_compiled
from ..core.nest import tensors_in
from ..core.steps import parameters_of
from ..remote.calls import LOCK
from ..remote.crossing import copy_to, place_of
from ..remote.transfer import can_travel

if TYPE_CHECKING:
    from .placement import Placement


_open: "weakref.WeakSet[Updates]" = weakref.WeakSet()


@functools.cache
def _register_hooks() -> None:
    """One pair for all, which stays: torch would keep a model's own alive, and another thread may be running them."""

    def all_open() -> list[Updates]:
        with LOCK:
            return list(_open)

    def before(optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        for updates in all_open() if _open else ():
            args, kwargs = updates._before(optimizer, args, kwargs) or (args, kwargs)
        return args, kwargs

    def after(optimizer: Optimizer, *_: Any) -> None:
        for updates in all_open() if _open else ():
            updates._after(optimizer)

    register_optimizer_step_pre_hook(never_compiled(before))
    register_optimizer_step_post_hook(never_compiled(after))


class Updates:
    def __init__(self, placement: "Placement") -> None:
        self.placement = placement
        self.optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()
        self.stepping: Optimizer | None = None
        self._counted = False
        _register_hooks()
        with LOCK:
            _open.add(self)

    def follow(self, optimizer: Optimizer) -> None:
        self.optimizers[optimizer] = None
        self.placement.snapshots.add_optimizer(optimizer)

    def before_pass(self) -> None:
        self._counted = False
        if self.stepping is not None:  # A closure's pass, or the first after a step that raised.
            for worker in self.placement.workers:
                worker.mark(None)

    def state_tensors(self) -> list[tuple[Tensor, Tensor]]:
        """Each tensor of the optimizers' state, after the parameter that it belongs to."""
        return [
            (parameter, tensor)
            for optimizer in self.optimizers
            for parameter, state in optimizer.state.items()
            for tensor in tensors_in(state)
        ]

    def close(self) -> None:
        with LOCK:
            _open.discard(self)
        self.optimizers.clear()

    def _before(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        placement = self.placement
        if placement.ended:
            return None
        if optimizer not in self.optimizers:
            if set(map(id, placement.model.parameters())).isdisjoint(map(id, parameters_of(optimizer))):
                return None
            if placement.kind == "place" and placement.has_optimizer:
                raise SplitlabError(
                    f"this {type(optimizer).__name__} holds the parameters of a placed module that has an optimizer of "
                    "its own, so they would have two. Leave them out of it, or drop optimizer= from sl.place."
                )
            self.follow(optimizer)
        self.stepping = optimizer
        # Lightning and LBFGS run the pass inside the step, in a closure.
        if kwargs.get("closure") is not None:
            return args, kwargs | {"closure": self._around(optimizer, kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._around(optimizer, args[1]), *args[2:]), kwargs
        self._begin_update(optimizer)
        return None

    def _around(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Callable[[], Any]:
        def checked() -> Any:
            self.before_pass()
            loss = closure()
            self._begin_update(optimizer)
            return loss

        return checked

    def _begin_update(self, optimizer: Optimizer) -> None:
        placement = self.placement
        placement.snapshots.before_update()
        placement.confirm()
        for worker in placement.workers:
            worker.work_for(placement)
        _gather_state(optimizer)
        if placement.step:
            placement.step.begin_update()
        else:
            for worker in placement.workers:
                worker.mark(None, "update")

    def _after(self, optimizer: Optimizer) -> None:
        # A subclass's step may call its parent's, and the hooks with it. A driver ends its update after its scheduler.
        if optimizer is self.stepping and not self.placement.has_optimizer:
            self.end_update()

    def end_update(self) -> None:
        for worker in self.placement.workers:
            worker.mark(None)
            worker.flush()
        # Two optimizers that share the work of one update take one step.
        self.placement.steps += self.placement.has_optimizer or not self._counted
        self.stepping, self._counted = None, True
        self.placement.snapshots.after_update()


def _gather_state(optimizer: Optimizer) -> None:
    """State that was loaded, or made before a weight moved, goes to where the weight is."""
    for group in optimizer.param_groups:
        counts_on_the_device = group.get("fused") or group.get("capturable")
        for parameter in group["params"]:
            if (grad := parameter.grad) is None:
                continue
            place = place_of(parameter)
            if place_of(grad) != place and can_travel(grad) and not grad.requires_grad:
                parameter.grad = copy_to(grad, place)
            state = optimizer.state.get(parameter) or {}
            for name, value in state.items():
                follows = isinstance(value, Tensor) and (name != "step" or counts_on_the_device)
                if follows and place_of(value) != place and value.shape in (parameter.shape, ()) and can_travel(value):
                    state[name] = copy_to(value, place)
