"""What one update rests on: a backward pass, or several over micro-batches and ranks."""

import copy
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .shares import dense, norm
from .tally import Tally
from .tasks import Name

# The last update's collectives. If gloo's own thread is the last to hold one, it aborts a process that is exiting.
_latest: list[Any] = []


class Window:
    """Sums of each task's loss and unweighted gradient. The norm of a sum isn't the sum of the norms, so keep these."""

    def __init__(self) -> None:
        self.losses: dict[int, tuple[float, int]] = {}  # By the task's position: their sum and their count.
        self.grads: dict[int, Tensor] = {}  # By position in `shared`, frozen or not: a row for each task.

    def add(
        self, losses: Mapping[Name, float], factors: Mapping[Name, float], tally: Tally, shared: list[Tensor]
    ) -> None:
        """``factors`` has every task, in order."""
        positions = {task: position for position, task in enumerate(factors)}
        for task, loss in losses.items():
            total, count = self.losses.get(positions[task], (0.0, 0))
            self.losses[positions[task]] = total + loss, count + 1
        trainable = [(index, parameter) for index, parameter in enumerate(shared) if parameter.requires_grad]
        for number, (index, parameter) in enumerate(trainable):
            if index not in self.grads:
                dtype = torch.promote_types(parameter.dtype, torch.float32)
                self.grads[index] = parameter.new_zeros(len(factors), *parameter.shape, dtype=dtype)
            rows = self.grads[index] = self.grads[index].to(parameter.device)
            for task, share in tally.grads.pop(number, {}).items():
                rows[positions[task]].add_(dense(share), alpha=1 / factors[task])

    def close(self, tasks: list[Name], group: Any) -> tuple[dict[Name, float], dict[Name, float]]:
        """Each task's mean loss, and the norm of its gradient: summed over passes, and averaged over ``group``."""
        as_tensor = partial(torch.tensor, dtype=torch.float64, device=next(iter(self.grads.values())).device)
        sums = [self.losses.get(position, (0.0, 0)) for position in range(len(tasks))]
        if group is not None:
            _latest.clear()
            sums = _together(dist.all_reduce, as_tensor(sums), group=group).tolist()
            for rows in self.grads.values():
                _together(dist.all_reduce, rows, group=group).div_(dist.get_world_size(group))
        found = [math.hypot(*map(norm, grads)) for grads in zip(*self.grads.values(), strict=True)]
        if group is not None:  # Unlike hardware may round a norm differently.
            found = _together(dist.broadcast, as_tensor(found), group=group, group_src=0).tolist()
        means = {task: total / count for task, (total, count) in zip(tasks, sums, strict=True) if count}
        return means, dict(zip(tasks, found, strict=True))

    def state(self) -> dict[str, Any]:
        return copy.deepcopy(vars(self))

    @classmethod
    def restored(cls, state: dict[str, Any], shared: list[Tensor]) -> "Window":
        theirs = {index: tuple(rows.shape[1:]) for index, rows in state["grads"].items()}
        ours = [tuple(parameter.shape) for parameter in shared]
        if not theirs.items() <= set(enumerate(ours)):
            raise ValueError(
                f"this state holds gradients of shapes {[*theirs.values()]}, and `shared` has {ours}. Use the same one."
            )
        window = cls()
        window.losses, window.grads = copy.deepcopy((state["losses"], state["grads"]))
        return window


def ranks(group: Any) -> Any:
    """The process group to agree with, or None if this process is on its own."""
    if group is False or not (dist.is_available() and dist.is_initialized()) or dist.get_world_size(group) < 2:
        return None
    return group or dist.group.WORLD


def names_on_all_ranks(names: Sequence[Any], group: Any) -> list[Any]:
    """Every rank's task names, in one order."""
    gathered: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, list(names), group=group)
    return list(dict.fromkeys(name for theirs in gathered for name in theirs))


def _together(operation: Any, tensor: Tensor, **options: Any) -> Tensor:
    _latest.append(operation(tensor, async_op=True, **options))
    _latest[-1].wait()
    return tensor
