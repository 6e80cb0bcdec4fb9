"""Train one model whose stages are on different devices, in different processes or on different hosts.

This is the recipe of lesson 4:

    h = front(x)                    # on the first device
    loss = back(h.to(second))       # the copy is a node of the graph,
    loss.backward()                 # so its gradient comes back by itself

Nobody has to write the ``to``. ``wrappers.py`` notices that the module at the cut has returned, and from then on
``routing.py`` copies what each torch call needs to the next device.
"""

import inspect
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..core.internals.nodes import next_sequence_nr
from ..core.nest import tensors_in
from ..link.codecs import check_codec
from ..remote.calls import Calls
from ..remote.transfer import fetch
from .driver import MakeOptimizer, MakeScheduler, check_training
from .losses import Loss, backpropagate, evaluate, join
from .microbatches import RowCheck, checked_count, refuse_what_bypasses_the_join
from .names import cut_names
from .placement import Placement, resolve_devices
from .routing import Route, run_routed
from .timeline import Step
from .trainer import Trainer, check_loss


class Split(Trainer):
    """``model``, cut after each submodule in ``at``, with a stage on each of ``devices``.

    It computes what the unsplit model would, so any loop can train it. Leaving the ``with`` block brings it home.

    >>> import functools, splitlab as sl
    >>> model = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 1))
    >>> x, y, sgd = torch.randn(16, 4), torch.randn(16, 1), functools.partial(torch.optim.SGD, lr=0.1)
    >>> worker, optimizer = sl.spawn(), sgd(model.parameters())
    >>> with Split(model, at="1", devices=["cpu", worker]):  # Cut after model[1].
    ...     nn.MSELoss()(model(x), y).backward()
    ...     optimizer.step()

    With a ``loss`` and an ``optimizer`` it is the loop itself, which allows micro-batches and a timeline.

    >>> with worker, Split(model, "1", ["cpu", worker], nn.MSELoss(), sgd) as split:
    ...     losses = [split.step(x, y) for _ in range(20)]
    >>> bool(nn.MSELoss()(model(x), y) < losses[-1] < losses[0])
    True

    ``compress`` is "bf16", "int8" or "int4", for what crosses to a worker. ``auto_schedule=False`` leaves the scheduler
    to ``step_scheduler``. ``snapshot_share`` is the share of the time that may go to copies for a lost worker's sake.
    """

    def __init__(
        self,
        model: nn.Module,
        at: str | Sequence[str],
        devices: Sequence[Any],
        loss: Loss | None = None,
        optimizer: MakeOptimizer | None = None,
        scheduler: MakeScheduler | None = None,
        microbatches: int = 1,
        compress: str | None = None,
        *,
        batchnorm: Literal["exact", "per_microbatch"] = "exact",
        auto_schedule: bool = True,
        scaler: torch.amp.GradScaler | None = None,
        snapshot_share: float = 0.03,
    ) -> None:
        check_codec(compress)
        cuts = cut_names(model, at)
        resolved = resolve_devices(devices, len(cuts) + 1, f"at={at!r} makes {len(cuts) + 1} stages")
        if any(given is not None for given in (loss, optimizer, scheduler, scaler)):
            check_loss(loss)
            check_training(optimizer, scheduler, scaler)
        self.model, self.loss = model, loss
        self._rows = RowCheck(model, batchnorm)
        self.microbatches = microbatches
        # A transformers decoder would keep every block's keys and values, which training never reads.
        caches = hasattr(getattr(model, "config", None), "use_cache")
        takes_flag = caches and "use_cache" in inspect.signature(model.forward).parameters
        self._defaults = {"use_cache": False} if takes_flag else {}
        options: dict[str, Any] = {"snapshot_share": snapshot_share, "compress": compress}
        placement = Placement("Split", model, cuts, resolved, has_optimizer=optimizer is not None, **options)
        self._open(placement, optimizer, scheduler, scaler, auto_schedule)

    def _forward_and_backward(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], y: Any, scale: float, step: Step
    ) -> Tensor:
        parts = self._rows.divide((args, self._defaults | kwargs), self.microbatches)
        last, start = len(self._placement.places) - 1, next_sequence_nr()
        if len(parts) > 1:
            step.overlap()

        # 1. Forward, which changes device at each cut. Nothing waits for a worker, so it computes one micro-batch
        # while this process begins the next. `step` only keeps the timeline.
        outputs = []
        for index, (part_args, part_kwargs) in enumerate(parts):
            step.microbatch = index
            outputs.append(self.model(*part_args, **part_kwargs))
            step.backward_begins_at(outputs[-1], last)
        step.microbatch, end = None, next_sequence_nr()

        # 2. The loss, once, on all the outputs.
        step.start_span(last, "loss")
        output = join(outputs)
        joins = {tensor.grad_fn for tensor in tensors_in(output)}
        with self._placement.autocast_everywhere():
            loss = self._take_loss(output, y)
        if len(parts) > 1:
            refuse_what_bypasses_the_join(loss, self.model, range(start, end), joins)

        # 3. One ordinary backward, through the crossings.
        del outputs, output
        backpropagate(loss, scale)
        return fetch(loss)

    def _take_loss(self, output: Any, y: Any) -> Tensor:
        assert self.loss is not None
        loss, placement = self.loss, self._placement
        if all(isinstance(place, Calls) or place.type == "cpu" for place in placement.places):
            return evaluate(loss, output, y)
        # A GPU's operators need all their inputs on it, so the labels have to be copied as the last stage's inputs are.
        route = Route(placement, is_whole_model=False, moves_weights=False)
        return run_routed(route, len(placement.places) - 1, lambda: evaluate(loss, output, y))

    @property
    def microbatches(self) -> int:
        """How many parts ``step`` and ``backward`` divide a batch into. It can be changed between steps."""
        return self._microbatches

    @microbatches.setter
    def microbatches(self, count: int) -> None:
        if checked_count(count) > 1:
            if self.loss is None:
                raise ValueError("microbatches= divides the batches of split.step, which needs loss= and optimizer=.")
            self._rows.refuse_batchnorm()
        self._microbatches = count

    def __repr__(self) -> str:
        places = " | ".join(map(str, self._placement.devices))
        return f"<Split after {', '.join(self._placement.cuts)} on {places}, at step {self.steps}>"
