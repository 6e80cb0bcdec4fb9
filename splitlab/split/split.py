"""Train one model whose stages are on different devices, in different processes or on different hosts."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..core.boundary import continue_backward, grad_sources
from ..core.errors import SplitlabError
from ..core.internals.modules import gradient_hooks
from ..link.codecs import check_codec
from .engine.losses import Loss
from .engine.optimizing import MakeOptimizer, MakeScheduler
from .engine.placement import Placement
from .engine.trainer import Trainer, resolve_places
from .loss_site import LossSite
from .microbatches import RowCheck, checked_count
from .passes import Pass
from .tracing.ghost import Unforeseen
from .tracing.partition import Partition


class Split(Trainer):
    """``model``, cut after each submodule in ``at``, with a stage and an optimizer on each of ``devices``.

    It computes what the unsplit model would. Leaving the ``with`` block puts the trained weights into ``model``.

    >>> import functools, splitlab as sl
    >>> model = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 1))
    >>> x, y, sgd = torch.randn(16, 4), torch.randn(16, 1), functools.partial(torch.optim.SGD, lr=0.1)
    >>> with sl.spawn() as worker, Split(model, "1", ["cpu", worker], nn.MSELoss(), sgd) as split:
    ...     losses = [split.step(x, y) for _ in range(20)]
    >>> bool(nn.MSELoss()(model(x), y) < losses[-1] < losses[0])
    True
    """

    def __init__(
        self,
        model: nn.Module,
        at: str | Sequence[str],
        devices: Sequence[Any],
        loss: Loss,
        optimizer: MakeOptimizer,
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
        self._partition = Partition(model, at)
        places = resolve_places(devices, self._partition.count, f"at={at!r} makes {self._partition.count} stages")
        self._rows = RowCheck(model, batchnorm)
        self.microbatches = microbatches
        placement = Placement(
            "Split", model, places, optimizer, scheduler, snapshot_share=snapshot_share, compress=compress
        )
        self._site = LossSite(placement)
        super().__init__(placement, loss, auto_schedule, scaler)

    @property
    def microbatches(self) -> int:
        """How many parts a batch is divided into. It can be changed between steps."""
        return self._microbatches

    @microbatches.setter
    def microbatches(self, count: int) -> None:
        if checked_count(count) > 1:
            self._rows.refuse_batchnorm()
        self._microbatches = count

    def _backward(self, args: tuple[Any, ...], kwargs: dict[str, Any], y: Any, scale: float) -> Tensor:
        kwargs = self._partition.training_defaults | kwargs
        parts = self._rows.divide((args, kwargs), self.microbatches)

        def carry(run: Pass) -> Tensor:
            with self._placement.attempt():
                loss, grads = run.backward(self._site, self.loss, y, scale)
                self._refuse_hooks_on_tied_weights()
                # The inputs may come from a graph of the user's own.
                sources = [source for part in parts for source in grad_sources(part)]
                continue_backward(sources, [grad for part in grads for grad in part])
            return loss

        loss = self._run(parts, carry)
        if self._site.read_weights:  # A second call of the model may have moved running statistics.
            self._placement.ledger.send_edits(thorough=True)
        return loss

    def _run(self, parts: list[Any], carry: Callable[[Pass], Any]) -> Any:
        """A pass that takes a new path through the model is undone, and runs again on stages that know that path."""
        run = Pass(self._placement, self._partition, parts)
        devices = [place for place in self._placement.places if isinstance(place, torch.device)]
        try:
            with run, self._partition.rewinding(parts, devices):
                return carry(run)
        except Unforeseen:
            self._placement.sync()
            for args, kwargs in parts:
                self._partition.stages(args, kwargs, afresh=True)
            return carry(Pass(self._placement, self._partition, parts))

    def _refuse_hooks_on_tied_weights(self) -> None:
        """Each stage runs a backward pass of its own. This follows the pass, since a loss can tie further weights."""
        ledger, handles = self._placement.ledger, self._placement.handles
        hooked = {name: weight for name, weight in ledger.parameters.items() if gradient_hooks(weight)}
        users = Counter(id(p) for h in handles if hooked and h.module is not None for p in h.module.parameters())
        users.update(map(id, self._site.leaves))
        for name, weight in hooked.items():
            if max(users[id(weight)], len(ledger.holders[name])) > 1:
                raise SplitlabError(
                    f"{name!r} is used on both sides of a cut, or by the loss too, so its gradient hook would see each "
                    "share and never their sum. Remove the hook, or keep all uses of that weight in one stage."
                )

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        run = Pass(self._placement, self._partition, [(args, kwargs)])
        with run, self._placement.computing():
            return run.infer()

    def __repr__(self) -> str:
        places = " | ".join(map(str, self._placement.places))
        return f"<Split after {', '.join(self._partition.cuts)} on {places}, at step {self.steps}>"
