"""A stage on each rank of torchrun. It is ``sl.cut``, with ``isend`` and ``recv`` in between, on the GPipe schedule:

    rank 0    F0 F1 F2                   B0 B1 B2       F: forward of a micro-batch, and send its output on
    rank 1       F0 F1 F2  loss  B0 B1 B2               B: backward, and send the gradient of its input back

A rank that has failed still sends and receives each message, as None, so that no other waits for ever.
"""

import inspect
import pickle
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..core.autocast import without_autocast
from ..core.boundary import Boundary, continue_backward, grad_sources
from ..core.devices import GPU_TYPE
from ..core.errors import SplitlabError
from ..core.nest import as_call, map_tensors
from ..core.text import listing
from ..split.losses import Loss
from ..split.microbatches import RowCheck, checked_count, refuse_gradient_hooks
from .intercept import dotted
from .joined_loss import Grads, JoinedLoss
from .messages import gathered, receive, serialized
from .partition import Partition
from .refusals import NewPathError
from .tied import RankWeights, ranks_by_name


class Pipeline:
    """``model``, cut after each submodule in ``at``, with stage ``i`` on rank ``i``. Every rank makes every call.

    >>> pipeline = Pipeline(model, "layer2", example=x, loss=F.cross_entropy, microbatches=4)  # doctest: +SKIP
    >>> optimizer = torch.optim.SGD(pipeline.stage.parameters(), lr=0.1)  # doctest: +SKIP
    >>> loss = pipeline.backward(x, y)  # doctest: +SKIP
    >>> optimizer.step()  # doctest: +SKIP

    ``stage`` is this rank's stage, on ``device``. Only the first rank reads ``example`` and ``x``, and only the last
    reads ``y``. If one rank raises, all do.
    """

    def __init__(
        self,
        model: nn.Module,
        at: str | Sequence[str],
        example: Any,
        loss: Loss,
        microbatches: int = 1,
        *,
        device: torch.device | str | None = None,
        batchnorm: Literal["exact", "per_microbatch"] = "exact",
    ) -> None:
        checked_count(microbatches)
        self._partition, self._rows = Partition(model, at), RowCheck(model, batchnorm)
        if not dist.is_initialized():
            raise SplitlabError("there is no process group. Start with torchrun, and call init_process_group() first.")
        self.rank, self._last = dist.get_rank(), len(self._partition.cuts)
        if (ranks := dist.get_world_size()) != self._last + 1:
            raise ValueError(f"at={at!r} makes {self._last + 1} stages for {ranks} ranks. Each needs one.")
        on_gpu = "nccl" in dist.get_backend() and torch.accelerator.is_available()
        self.device = torch.device(
            device or (f"{GPU_TYPE}:{torch.accelerator.current_device_index()}" if on_gpu else "cpu")
        )
        self._wire = self.device if on_gpu else torch.device("cpu")  # gloo sends only from the CPU.
        self.model, self.loss, self.microbatches = model, loss, microbatches
        self._announced: Any = None  # The plan that the other ranks have.
        self._share_batch(() if example is None and self._partition.layers else example, 1, training=True)
        self.stage = self._partition.current()[self.rank].to(self.device)
        self._weights = RankWeights(model, self._partition.current(), self.device)

    def backward(self, x: Any = None, y: Any = None, scale: float = 1.0) -> Tensor:
        """Add the gradients of ``scale * loss(model(x), y)`` to this stage's parameters, and return the loss."""
        if not torch.is_grad_enabled():
            raise SplitlabError("backward was called with gradients turned off. To evaluate, call the pipeline itself.")
        with self._weights.summing_tied_grads():
            return self._run(x, self.microbatches, partial(self._train, y, scale))

    @torch.no_grad()
    def __call__(self, x: Any = None) -> Any:
        """``model(x)`` without gradients on the last rank, and None on the others."""
        return self._run(x, 1, self._evaluate)

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clip by the norm over all ranks, in which a tied weight counts once, and return that norm."""
        weights, ranks = self._weights.own(), self._weights.ranks
        grads = [p.grad for name, p in weights.items() if p.grad is not None and ranks[name][0] == self.rank]
        norms = gathered(nn.utils.get_total_norm(grads, norm_type).cpu())
        total = torch.linalg.vector_norm(torch.stack(norms), norm_type)
        nn.utils.clip_grads_with_norm_(weights.values(), max_norm, total)
        return total

    def sync(self) -> None:
        """Give every rank's ``model`` the trained weights and buffers of all stages."""
        self._weights.broadcast(self._weights.ranks)

    def _train(self, y: Any, scale: float, parts: list[Any], batch: "_RankBatch") -> Tensor:
        # The first rank can't see the hooks and modes that only another one has set.
        batch.attempt(self._weights.check_hooks, len(parts))
        if len(parts) > 1:
            batch.attempt(RowCheck(self.stage, self._rows.batchnorm).refuse_batchnorm)
        inputs, outputs = self._forward(parts, batch)

        def take_loss() -> tuple[Tensor, list[Grads]]:
            loss = JoinedLoss(self.loss, outputs, y, self.device)
            self._weights.check_loss(set(loss.other_leaves))
            return loss.value.detach().cpu(), loss.backward(scale)

        def backpropagate(part: int, grads: Grads) -> Grads:
            with without_autocast():
                continue_backward(grad_sources(outputs[part]), grads)
            return inputs[part].take_grads() if self.rank else []

        loss, loss_grads = (batch.attempt(take_loss) if self.rank == self._last else None) or (None, None)
        for part in range(len(parts)):
            grads = batch.receive(self.rank + 1) if self.rank < self._last else loss_grads and loss_grads[part]
            grads = batch.attempt(backpropagate, part, grads)
            if self.rank > 0:
                batch.send(grads, self.rank - 1)
        return batch.finish(loss)[-1]

    def _evaluate(self, parts: list[Any], batch: "_RankBatch") -> Any:
        _, outputs = self._forward(parts, batch)
        batch.finish(None)
        return outputs[0] if self.rank == self._last else None

    def _forward(self, parts: list[Any], batch: "_RankBatch") -> tuple[list[Boundary], list[Any]]:
        """The input and the output of this rank's stage for each micro-batch."""
        stage, versions = batch.attempt(self._current_stage), self._weights.tied_versions()
        inputs: list[Boundary] = []
        outputs = []

        def forward(arrived: Any) -> Any:
            if self.rank == 0:
                args, kwargs = map_tensors(lambda tensor: tensor.to(self.device), arrived)
                return stage(*args, **kwargs)
            inputs.append(Boundary(arrived, self.device, copy=False))
            return stage(inputs[-1].value)

        def check_tied() -> None:
            _refuse_changed(name for name, *_ in self._weights.tied_versions() - versions)

        for part in parts:
            outputs.append(batch.attempt(forward, batch.receive(self.rank - 1) if self.rank else part))
            batch.attempt(check_tied)
            if self.rank < self._last:
                batch.send(outputs[-1], self.rank + 1)
        return inputs, outputs

    def _run(self, x: Any, microbatches: int, work: Callable[[list[Any], "_RankBatch"], Any]) -> Any:
        """A batch that takes a new path through the model is undone, and runs again on stages that know that path."""

        def once(afresh: bool) -> Any:
            parts = self._share_batch(x, microbatches, torch.is_grad_enabled(), afresh)
            with self._partition.rewinding((parts, list(self.stage.buffers())), [self.device]):
                return work(parts, _RankBatch(self._wire))

        try:
            return once(afresh=False)
        except NewPathError:
            self.sync()  # The path may depend on any stage's weights.
            return once(afresh=True)

    def _share_batch(self, x: Any, microbatches: int, training: bool, afresh: bool = False) -> list[Any]:
        """The first rank divides the batch, and tells the others of any new plan. They get a None for each part."""
        batch = _RankBatch(self._wire)
        divided = batch.attempt(self._divide, x, microbatches, training, afresh) if self.rank == 0 else None
        parts, plan = divided or ([], None)
        count, plan = batch.finish((len(parts), plan))[0]
        if plan and self.rank:
            self._partition.shared.follow(pickle.loads(plan))
        self._announced = self._partition.shared.plan
        return parts or [None] * count

    def _divide(self, x: Any, microbatches: int, training: bool, afresh: bool) -> tuple[list[Any], bytes | None]:
        """The micro-batches, and the pickled plan if the other ranks don't have it."""
        if x is None:
            raise TypeError("the first rank needs the model's input, and got None.")
        args, kwargs = as_call(x)
        # A transformers decoder would send every earlier block's keys and values across the cut, for nothing.
        caches = training and hasattr(getattr(self.model, "config", None), "use_cache")
        if caches and "use_cache" in inspect.signature(self.model.forward).parameters:
            kwargs.setdefault("use_cache", False)
        parts = self._rows.divide((args, kwargs), microbatches)
        if len(parts) > 1:
            refuse_gradient_hooks(self.model)
        for args, kwargs in parts:
            self._partition.stages(args, kwargs, afresh)
        plan = self._partition.shared.plan
        _refuse_changed(
            dotted(name, key)
            for (name, key), setters in plan.assigned.items()
            if name in plan.entered and max(setters) > min(plan.runs[name])
        )
        return parts, None if self._partition.layers or plan is self._announced else pickle.dumps(plan)

    def _current_stage(self) -> nn.Module:
        stages = self._partition.current()
        if ranks_by_name(self.model, stages) != self._weights.ranks:
            raise SplitlabError(
                "an input has made a stage use other weights than the example did. Call sync(), and make a new "
                "Pipeline with that input as its example."
            )
        return stages[self.rank]


class _RankBatch:
    """One rank's messages for one batch, and its first error, which :meth:`finish` raises on every rank."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.error: Exception | None = None
        self.failed = False  # Here, or on a rank that has told this one.
        self.sending: list[Any] = []

    def attempt(self, function: Callable[..., Any], *args: Any) -> Any:
        """``function(*args)``, or None once anything has failed."""
        try:
            return None if self.failed else function(*args)
        except Exception as error:
            self.error, self.failed = error, True
            return None

    def send(self, value: Any, rank: int) -> None:
        tensors = self.attempt(serialized, [value], self.device) or serialized(None, self.device)
        self.sending += [(dist.isend(tensor, rank), tensor) for tensor in tensors]

    def receive(self, rank: int) -> Any:
        message = receive(rank, self.device)
        self.failed |= message is None
        return message and message[0]

    def finish(self, result: Any) -> list[Any]:
        """Each rank's ``result``, if none has failed."""
        for request, _ in self.sending:
            request.wait()
        error = self.error and (repr(self.error), isinstance(self.error, NewPathError))
        errors, results = zip(*gathered((error, result)), strict=True)
        failures = [(f"rank {rank} raised {error[0]}", error[1]) for rank, error in enumerate(errors) if error]
        for message, is_new_path in failures:
            if is_new_path:  # It comes first, so that all ranks agree on whether to try again.
                raise NewPathError(message)
        if failures:
            raise self.error or SplitlabError(failures[0][0])
        return list(results)


def _refuse_changed(names: Iterable[str]) -> None:
    if changed := sorted(names):
        raise SplitlabError(
            f"forward changes {listing(changed, 3)}, of which two ranks each have a copy, so they would drift "
            "apart. Cut where all of its uses lie on one side."
        )
