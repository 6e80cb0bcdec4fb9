"""Which ranks hold each weight and buffer, and keeping the copies of a tied one equal."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..core.errors import SplitlabError
from ..core.internals.tensors import gradient_hooks, version_of
from ..core.text import listing
from .messages import gathered


def ranks_by_name(model: nn.Module, stages: list[nn.Module]) -> dict[str, tuple[int, ...]]:
    held = [{*stage.parameters(), *stage.buffers()} for stage in stages]
    return {
        name: tuple(rank for rank, tensors in enumerate(held) if tensor in tensors) or (0,)
        for name, tensor in _named_tensors(model).items()
    }


class RankWeights:
    """A tensor that several ranks hold is ``tied``. Where one copy has to stand for all, it is the first rank's."""

    def __init__(self, model: nn.Module, stages: list[nn.Module], device: torch.device) -> None:
        self.model, self.device, self.rank = model, device, dist.get_rank()
        self.ranks = ranks_by_name(model, stages)
        self.tied = [name for name, ranks in self.ranks.items() if len(ranks) > 1]
        self._groups = {ranks: dist.new_group(list(ranks)) for ranks in sorted({self.ranks[n] for n in self.tied})}
        self.broadcast(self.tied)

    def own(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.model.named_parameters() if self.rank in self.ranks[name]}

    def broadcast(self, names: Iterable[str]) -> None:
        tensors = _named_tensors(self.model)
        for name in names:
            value = tensors[name].detach().to(self.device, copy=True).contiguous()
            dist.broadcast(value, src=self.ranks[name][0])
            tensors[name].detach().copy_(value)

    def tied_versions(self) -> set[tuple[str, int, int]]:
        tensors = _named_tensors(self.model) if self.tied else {}
        return {(name, id(tensors[name]), version_of(tensors[name])) for name in self.tied}

    @contextmanager
    def summing_tied_grads(self) -> Iterator[None]:
        """What the block adds to a tied weight's gradient is summed over the ranks that hold it."""
        tied = {name: weight for name, weight in self.own().items() if name in self.tied}
        earlier = {weight: weight.grad for weight in tied.values() if weight.grad is not None}
        for weight in earlier:
            weight.grad = None
        try:
            yield
            reached = gathered([name for name, weight in tied.items() if weight.grad is not None]) if self.tied else []
            for name, weight in tied.items():
                if any(name in names for names in reached):
                    weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
                    dist.all_reduce(weight.grad, group=self._groups[self.ranks[name]])
        finally:
            for weight, grad in earlier.items():
                weight.grad = grad if weight.grad is None else weight.grad + grad

    def check_hooks(self, microbatches: int) -> None:
        tied = {name: weight for name, weight in self.own().items() if name in self.tied}
        _refuse_hooks(tied, "each rank's share", "cut where all uses of that weight lie on one side")
        if microbatches > 1:
            _refuse_hooks(self.own(), "each micro-batch's share", "use microbatches=1")

    def check_loss(self, leaves: set[Tensor]) -> None:
        """``leaves`` are what the loss depends on besides the model's output."""
        used = {name: weight for name, weight in self.model.named_parameters() if weight in leaves}
        if others := [name for name in used if self.rank not in self.ranks[name]]:
            raise SplitlabError(
                f"the loss uses {listing(others, 3)}, which another rank trains. Add such a penalty on each rank, "
                "over pipeline.stage.parameters()."
            )
        _refuse_hooks(used, "the loss's and the model's shares", "leave that weight out of the loss")


def _named_tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def _refuse_hooks(weights: dict[str, nn.Parameter], parts: str, way_out: str) -> None:
    if hooked := [name for name, weight in weights.items() if gradient_hooks(weight)]:
        raise SplitlabError(
            f"the gradient hook on {listing(hooked, 3)} would see {parts}, and never their sum. Remove the hook, or "
            f"{way_out}."
        )
