"""The same stages under torchrun, one to a rank, on ``torch.distributed.pipelining``."""

import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..core.errors import SplitlabError
from ..core.internals.modules import gradient_hooks
from ..core.internals.tensors import version_of
from ..core.text import listing
from .distributed_leg import Conveyor, Finish, Leg
from .distributed_parcels import EMPTY_SIZE
from .engine.losses import Grads, JoinedLoss, Loss
from .engine.trainer import as_call
from .microbatches import RowCheck
from .tracing.ghost import Unforeseen
from .tracing.partition import Partition


class Pipeline:
    """``model``, cut after each submodule in ``at``, with stage ``i`` on rank ``i``. Every rank makes every call.

    ``stage`` is this rank's stage, on ``device``: give its parameters to an optimizer. Only the first rank reads
    ``example`` and ``x``, and only the last reads ``y``. If one rank raises, all do.

    >>> pipeline = Pipeline(model, "layer2", example=x, loss=F.cross_entropy, microbatches=4)  # doctest: +SKIP
    >>> optimizer = torch.optim.SGD(pipeline.stage.parameters(), lr=0.1)  # doctest: +SKIP
    >>> loss = pipeline.backward(x, y)  # doctest: +SKIP
    >>> optimizer.step()  # doctest: +SKIP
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
        if not isinstance(microbatches, int) or microbatches < 1:
            raise ValueError(f"microbatches must be a whole number, 1 or more, not {microbatches!r}.")
        if batchnorm not in ("exact", "per_microbatch"):
            raise ValueError(f"batchnorm must be 'exact' or 'per_microbatch', not {batchnorm!r}.")
        self._partition, self._rows = Partition(model, at), RowCheck(model, batchnorm == "per_microbatch")
        if not dist.is_initialized():
            raise SplitlabError("there is no process group. Start with torchrun, and call init_process_group() first.")
        self.rank, ranks = dist.get_rank(), dist.get_world_size()
        if ranks != self._partition.count:
            raise ValueError(f"at={at!r} makes {self._partition.count} stages for {ranks} ranks. Each needs one.")
        on_gpu = "nccl" in dist.get_backend() and torch.cuda.is_available()
        self.device = torch.device(device or (f"cuda:{torch.cuda.current_device()}" if on_gpu else "cpu"))
        self.model, self.loss, self.microbatches = model, loss, microbatches
        self._sizes = {grad_mode: [EMPTY_SIZE] * (ranks - 1) for grad_mode in (False, True)}
        self._conveyors: dict[tuple[bool, int], Conveyor] = {}
        self._announced: Any = None
        self._holders: dict[str, tuple[int, ...]] = {}
        self._begin(example, 1)
        self.stage = self._partition.current()[self.rank].to(self.device)
        self._holders = self._find_holders()
        tied = sorted({holders for holders in self._holders.values() if len(holders) > 1})
        self._groups = {holders: dist.new_group(list(holders)) for holders in tied}
        self._share([name for name, holders in self._holders.items() if len(holders) > 1])

    def backward(self, x: Any = None, y: Any = None, scale: float = 1.0) -> Tensor:
        """Add the gradients of ``scale * loss(model(x), y)`` to this stage's parameters, and return the loss."""
        if not torch.is_grad_enabled():
            raise SplitlabError("backward was called with gradients turned off. To evaluate, call the pipeline itself.")
        losses = []

        def finish(outputs: list[Any]) -> list[Grads]:
            loss = JoinedLoss(self.loss, outputs, y, self.device)
            self._check_penalty(loss.other_leaves)
            losses.append(loss.value.detach().cpu())
            return loss.backward(scale)

        tied = {name: p for name, p in self._held().items() if len(self._holders[name]) > 1}
        earlier = {name: p.grad for name, p in tied.items()}
        for parameter in tied.values():
            parameter.grad = None
        try:
            _, reports = self._run(x, self.microbatches, finish, lambda: (losses, _with_grads(tied)))
            for name, p in tied.items():
                if any(name in names for _, names in reports):
                    p.grad = torch.zeros_like(p) if p.grad is None else p.grad.to_dense()
                    dist.all_reduce(p.grad, group=self._groups[self._holders[name]])
        finally:
            for name, grad in earlier.items():
                if grad is not None:
                    tied[name].grad = grad if (new := tied[name].grad) is None else grad + new
        return reports[-1][0][0]

    @torch.no_grad()
    def __call__(self, x: Any = None) -> Any:
        """``model(x)`` without gradients on the last rank, and None on the others."""
        leg, _ = self._run(x, 1, list, lambda: None)
        return leg.outputs[0] if self.rank == self._partition.count - 1 else None

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clip by the norm over all ranks, in which a tied weight counts once, and return that norm."""
        held = self._held()
        grads = [p.grad for name, p in held.items() if p.grad is not None and self._holders[name][0] == self.rank]
        norms = _gathered(nn.utils.get_total_norm(grads, norm_type).cpu())
        total = torch.linalg.vector_norm(torch.stack(norms), norm_type)
        nn.utils.clip_grads_with_norm_(held.values(), max_norm, total)
        return total

    def sync(self) -> None:
        """Give every rank's ``model`` the trained weights and buffers of all stages."""
        self._share(list(self._holders))

    def _run(self, x: Any, microbatches: int, finish: Finish, report: Callable[[], Any]) -> tuple[Leg, list[Any]]:
        """This rank's part in a batch, and what each rank has to ``report`` after it."""
        leg = self._leg(*self._begin(x, microbatches), finish)
        try:
            with self._partition.rewinding((leg.parts, list(self.stage.buffers())), [self.device]):
                return leg, self._carry(leg, report)
        except Unforeseen:
            self.sync()
            leg = self._leg(*self._begin(x, microbatches, afresh=True), finish)
            return leg, self._carry(leg, report)

    def _leg(self, count: int, parts: list[Any], finish: Finish) -> Leg:
        leg = Leg(self._partition.current()[self.rank], count, parts, finish)
        if leg.grad_mode:
            leg.guarded(self._check_stage, count)
        return leg

    def _carry(self, leg: Leg, report: Callable[[], Any]) -> list[Any]:
        """Send the batch through, again with larger parcels if need be. An error on one rank is raised on all."""
        sizes, shared = self._sizes[leg.grad_mode], self._shared_versions()
        while True:
            if (key := (leg.grad_mode, leg.count)) not in self._conveyors:
                self._conveyors[key] = Conveyor(leg.count, sizes, self.device, leg.grad_mode)
            self._conveyors[key].carry(leg)
            if changed := [name for name, _ in self._shared_versions().items() - shared.items()]:
                leg.error = leg.error or _needed_twice(changed)
            errors, needs, reports = zip(*_gathered((leg.error and repr(leg.error), leg.need, report())), strict=True)
            if failed := [_elsewhere(rank, error) for rank, error in enumerate(errors) if error]:
                # All ranks have to agree on whether to try again.
                raise next(filter(Unforeseen.is_behind, failed), leg.error or failed[0])
            if all(need <= size for need, size in zip(needs, sizes, strict=False)):
                return list(reports)
            sizes[:] = map(max, needs, sizes)
            self._conveyors.clear()

    def _check_stage(self, count: int) -> list[Any]:
        """Each rank looks at its own stage, since the first can't see the hooks and modes that only another has set."""
        hooked = [name for name, parameter in self._held().items() if gradient_hooks(parameter)]
        if tied := [name for name in hooked if len(self._holders[name]) > 1]:
            raise _in_shares(tied, "rank's share", "cut where all uses of that weight lie on one side")
        if count > 1 and hooked:
            raise _in_shares(hooked, "micro-batch's share", "use microbatches=1")
        if count > 1:
            RowCheck(self.stage, self._rows.allow_batchnorm).refuse_batchnorm()
        return []

    def _check_penalty(self, leaves: list[Tensor]) -> None:
        """``leaves`` are what the loss depends on besides the model's output."""
        used = set(map(id, leaves))
        weights = {name: p for name, p in self.model.named_parameters() if id(p) in used}
        if foreign := [name for name in weights if self.rank not in self._holders[name]]:
            raise SplitlabError(
                f"the loss uses {listing(foreign, 3)}, which another rank trains. Add such a penalty on each rank, "
                "over pipeline.stage.parameters()."
            )
        if hooked := [name for name, weight in weights.items() if gradient_hooks(weight)]:
            raise _in_shares(hooked, "of the loss's and the model's shares", "leave that weight out of the loss")

    def _begin(self, x: Any, microbatches: int, afresh: bool = False) -> tuple[int, list[Any]]:
        """The first rank divides the batch, and tells the others how many parts there are and how the model is cut."""
        news: list[Any] = [None]
        parts, error = [], None
        if self.rank == 0:
            try:
                parts = self._divide(x, microbatches, afresh)
                plan = None if self._partition.chain else self._partition.whole.plan
                # Pickled here, since a failure within the broadcast would leave the other ranks waiting.
                news, self._announced = [(len(parts), pickle.dumps(None if plan is self._announced else plan))], plan
            except Exception as raised:
                news, error = [repr(raised)], raised
        dist.broadcast_object_list(news, src=0)
        if isinstance(news[0], str):
            raise error or _elsewhere(0, news[0])
        count, pickled = news[0]
        if (plan := pickle.loads(pickled)) is not None:
            if self.rank:
                self._partition.follow(plan)
            if self._holders and self._find_holders() != self._holders:
                raise SplitlabError("this input makes a stage use other weights than the example did. Cut elsewhere.")
        return count, parts

    def _divide(self, x: Any, microbatches: int, afresh: bool) -> list[Any]:
        if x is None and not (self._partition.chain and not self._holders):
            raise TypeError("the first rank needs the model's input, and got None.")
        parts = self._rows.divide(as_call(x), microbatches)
        for args, kwargs in parts:
            self._partition.stages(args, kwargs, afresh)
        if shared := self._partition.whole.plan.shared_state:
            raise _needed_twice(shared)
        return parts

    def _tensors(self) -> dict[str, Tensor]:
        return dict(self.model.named_parameters()) | dict(self.model.named_buffers())

    def _shared_versions(self) -> dict[str, tuple[int, int]]:
        tensors = self._tensors() if self._groups else {}
        return {name: (id(t), version_of(t)) for name, t in tensors.items() if len(self._holders.get(name, ())) > 1}

    def _held(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.model.named_parameters() if self.rank in self._holders[name]}

    def _find_holders(self) -> dict[str, tuple[int, ...]]:
        ranks = defaultdict(list)
        for rank, stage in enumerate(self._partition.current()):
            for tensor in (*stage.parameters(), *stage.buffers()):
                ranks[id(tensor)].append(rank)
        return {name: tuple(ranks[id(tensor)] or [0]) for name, tensor in self._tensors().items()}

    def _share(self, names: list[str]) -> None:
        tensors = self._tensors()
        for name in names:
            value = tensors[name].detach().to(self.device, copy=True).contiguous()
            dist.broadcast(value, src=self._holders[name][0])
            tensors[name].detach().copy_(value)


def _gathered(value: Any) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _with_grads(parameters: dict[str, nn.Parameter]) -> list[str]:
    return [name for name, parameter in parameters.items() if parameter.grad is not None]


def _needed_twice(names: Iterable[str]) -> SplitlabError:
    return SplitlabError(
        f"forward changes {listing(sorted(names), 3)}, of which two ranks each have a copy, so they would drift "
        "apart. Cut where all of its uses lie on one side."
    )


def _in_shares(names: list[str], share: str, way_out: str) -> SplitlabError:
    return SplitlabError(
        f"the gradient hook on {listing(names, 3)} would see each {share}, and never their sum. Remove the hook, or "
        f"{way_out}."
    )


def _elsewhere(rank: int, error: str) -> SplitlabError:
    return SplitlabError(f"rank {rank} raised {error}")
