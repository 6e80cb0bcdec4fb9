"""Which ranks hold each weight and buffer, and keeping the copies of a tied one equal."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...core.errors import SplitlabError
from ...core.internals.modules import gradient_hooks
from ...core.internals.tensors import version_of
from ...core.text import listing


def gathered(value: Any) -> list[Any]:
    """Each rank's ``value``."""
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def find_holders(model: nn.Module, stages: list[nn.Module]) -> dict[str, tuple[int, ...]]:
    ranks = defaultdict(list)
    for rank, stage in enumerate(stages):
        for tensor in (*stage.parameters(), *stage.buffers()):
            ranks[id(tensor)].append(rank)
    return {name: tuple(ranks[id(tensor)] or [0]) for name, tensor in _tensors(model).items()}


class Holdings:
    """A tensor that several ranks hold is ``tied``. The first of them answers for it."""

    def __init__(self, model: nn.Module, stages: list[nn.Module], device: torch.device) -> None:
        self.model, self.device, self.rank = model, device, dist.get_rank()
        self.holders = find_holders(model, stages)
        self.tied = [name for name, holders in self.holders.items() if len(holders) > 1]
        self._groups = {ranks: dist.new_group(list(ranks)) for ranks in sorted({self.holders[n] for n in self.tied})}
        self.share(self.tied)

    def weights(self) -> dict[str, nn.Parameter]:
        """This rank's."""
        return {name: p for name, p in self.model.named_parameters() if self.rank in self.holders[name]}

    def share(self, names: Iterable[str]) -> None:
        tensors = _tensors(self.model)
        for name in names:
            value = tensors[name].detach().to(self.device, copy=True).contiguous()
            dist.broadcast(value, src=self.holders[name][0])
            tensors[name].detach().copy_(value)

    def tied_versions(self) -> set[tuple[str, int, int]]:
        tensors = _tensors(self.model) if self.tied else {}
        return {(name, id(tensors[name]), version_of(tensors[name])) for name in self.tied}

    @contextmanager
    def summing_tied_grads(self) -> Iterator[None]:
        """What the block adds to a tied weight's gradient is summed over its holders."""
        tied = {name: p for name, p in self.weights().items() if name in self.tied}
        earlier = {p: p.grad for p in tied.values() if p.grad is not None}
        for p in earlier:
            p.grad = None
        try:
            yield
            reached = gathered([name for name, p in tied.items() if p.grad is not None]) if self.tied else []
            for name, p in tied.items():
                if any(name in names for names in reached):
                    p.grad = torch.zeros_like(p) if p.grad is None else p.grad.to_dense()
                    dist.all_reduce(p.grad, group=self._groups[self.holders[name]])
        finally:
            for p, grad in earlier.items():
                p.grad = grad if p.grad is None else p.grad + grad

    def clip_grad_norm_(self, max_norm: float, norm_type: float) -> Tensor:
        weights = self.weights()
        grads = [p.grad for name, p in weights.items() if p.grad is not None and self.holders[name][0] == self.rank]
        norms = gathered(nn.utils.get_total_norm(grads, norm_type).cpu())
        total = torch.linalg.vector_norm(torch.stack(norms), norm_type)
        nn.utils.clip_grads_with_norm_(weights.values(), max_norm, total)
        return total

    def check_hooks(self, microbatches: int) -> None:
        weights = self.weights()
        tied = {name: p for name, p in weights.items() if name in self.tied}
        _refuse_hooks(tied, "each rank's share", "cut where all uses of that weight lie on one side")
        if microbatches > 1:
            _refuse_hooks(weights, "each micro-batch's share", "use microbatches=1")

    def check_loss(self, leaves: list[Tensor]) -> None:
        """``leaves`` are what the loss depends on besides the model's output."""
        ids = set(map(id, leaves))
        used = {name: p for name, p in self.model.named_parameters() if id(p) in ids}
        if foreign := [name for name in used if self.rank not in self.holders[name]]:
            raise SplitlabError(
                f"the loss uses {listing(foreign, 3)}, which another rank trains. Add such a penalty on each rank, "
                "over pipeline.stage.parameters()."
            )
        _refuse_hooks(used, "the loss's and the model's shares", "leave that weight out of the loss")


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def _refuse_hooks(weights: dict[str, nn.Parameter], shares: str, way_out: str) -> None:
    if hooked := [name for name, weight in weights.items() if gradient_hooks(weight)]:
        raise SplitlabError(
            f"the gradient hook on {listing(hooked, 3)} would see {shares}, and never their sum. Remove the hook, or "
            f"{way_out}."
        )
