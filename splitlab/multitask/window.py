"""What one update rests on: a backward pass, or several over micro-batches and ranks."""

import copy
import math
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..core.gradients import add
from .products import TaskGrad, as_tensor, norm, own_copy
from .ranks import together
from .routes import Edge, edge_of
from .tasks import Name, trainable


class Measurement:
    """One backward pass: the gradient of ``scale * factors[task] * losses[task]`` at ``shared``, for each task.

    ``factors`` has every task, in order. Unless ``keep``, a gradient is dropped as soon as its norm is known.
    """

    def __init__(self, factors: Mapping[Name, float], shared: list[Tensor], keep: bool, scale: float = 1.0) -> None:
        self.factors, self.keep, self.scale = factors, keep, scale
        self.parameters = trainable(shared)  # By position in `shared`, as are `grads`.
        self.losses: dict[Name, float] = {}
        self.grads: dict[int, dict[Name, Any]] = defaultdict(dict)
        self.reached: dict[Name, float] = {}  # Each task that sent a gradient, and the norm of those not kept.

    def receivers(self) -> dict[Edge, Any]:
        """For a Tracker: where each parameter's gradient arrives, and the function to hand it to."""
        return {edge_of(parameter): partial(self._receive, index) for index, parameter in self.parameters.items()}

    def _receive(self, index: int, parts: dict[Name, TaskGrad]) -> None:
        for task in list(parts):
            grad = parts.pop(task)  # Its memory then serves for the next task's copy.
            self.reached[task] = math.hypot(self.reached.get(task, 0.0), 0.0 if self.keep else norm(grad))
            if self.keep:
                grads = self.grads[index]
                grads[task] = add(as_tensor(grads[task]), as_tensor(grad)) if task in grads else own_copy(grad)

    def norms(self) -> dict[Name, float]:
        """Each task's unweighted norm over all the parameters."""
        sizes = dict(self.reached)
        for grads in self.grads.values():
            sizes |= {task: math.hypot(sizes[task], norm(grad)) for task, grad in grads.items()}
        return {task: size / abs(self.scale * self.factors[task]) for task, size in sizes.items() if self.scale}


class Window:
    """Sums of each task's loss and unweighted gradient. The norm of a sum isn't the sum of the norms, so keep these.

    Each pass counts in proportion to its scale. What the scales have in common, such as a loss scale, is divided out.
    """

    def __init__(self) -> None:
        self.losses: dict[int, tuple[float, float]] = {}  # By the task's position: their sum, and that of the scales.
        self.grads: dict[int, Tensor] = {}  # By position in `shared`, frozen or not: a row for each task.
        self.scales = (0.0, 0)  # Their sum and their count.
        self.awaits_step = False  # Whether an optimizer's step is to end it.
        self.scaled = False  # Whether we were handed a GradScaler.
        self._only: Measurement | None = None  # Most windows have one pass, which is quicker left as it came.

    def add(self, measurement: Measurement) -> None:
        losses, scale = measurement.losses, abs(measurement.scale)
        for position, task in enumerate(measurement.factors):
            if losses.get(task) and scale:  # A mask with no labels gives exactly zero, which mustn't lower the mean.
                total, count = self.losses.get(position, (0.0, 0))
                self.losses[position] = total + scale * losses[task], count + scale
        self.scales = self.scales[0] + scale, self.scales[1] + (scale != 0)
        if self._only is None and not self.grads:
            self._only = measurement
        else:
            self._sum_up(measurement)

    def close(self, tasks: list[Name], group: Any) -> tuple[dict[Name, float], dict[Name, float]]:
        """Each task's mean loss, and the norm of its gradient: summed over passes, and averaged over ``group``.

        A task with neither a loss nor a gradient had no labels, and is left out.
        """
        sums = [self.scales, *(self.losses.get(position, (0.0, 0)) for position in range(len(tasks)))]
        if self._only is not None and group is None:
            norms = self._only.norms()
        else:
            self._sum_up()
            table = partial(torch.tensor, dtype=torch.float64, device=next(iter(self.grads.values())).device)
            if group is not None:
                sums = together(dist.all_reduce, table(sums), group=group).tolist()
                for rows in self.grads.values():
                    together(dist.all_reduce, rows, group=group).div_(dist.get_world_size(group))
            sizes = [math.hypot(*map(norm, grads)) for grads in zip(*self.grads.values(), strict=True)]
            if group is not None:  # Unlike hardware may round a norm differently.
                sizes = together(dist.broadcast, table(sizes), group=group, group_src=0).tolist()
            scales, passes = sums[0]
            norms = {task: size * (passes / scales) for task, size in zip(tasks, sizes, strict=True) if scales}

        means = {task: total / count for task, (total, count) in zip(tasks, sums[1:], strict=True) if count}
        present = [task for task in tasks if task in means or norms.get(task)]
        return {task: means.get(task, 0.0) for task in present}, {task: norms[task] for task in present}

    def _sum_up(self, latest: Measurement | None = None) -> None:
        for measurement in filter(None, [self._only, latest]):
            factors = measurement.factors
            for index, parameter in measurement.parameters.items():
                if index not in self.grads:
                    dtype = torch.promote_types(parameter.dtype, torch.float32)
                    self.grads[index] = parameter.new_zeros(len(factors), *parameter.shape, dtype=dtype)
                rows = self.grads[index] = self.grads[index].to(parameter.device)
                grads = measurement.grads.pop(index, {})
                for position, task in enumerate(factors):
                    if task in grads:
                        rows[position].add_(as_tensor(grads.pop(task)), alpha=1 / factors[task])
        self._only = None

    def state(self) -> dict[str, Any]:
        self._sum_up()
        # Ordinary tensors on the CPU, which a subclass's own `clone` wouldn't give.
        grads = {at: torch.empty(g.shape, dtype=g.dtype, device="cpu").copy_(g) for at, g in self.grads.items()}
        return {"losses": dict(self.losses), "grads": grads, "scales": self.scales, "awaits_step": self.awaits_step}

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
        # In version 1 of the format, every pass had a scale of 1.
        window.scales, window.awaits_step = state.get("scales", (1.0, 1)), state.get("awaits_step", False)
        return window
