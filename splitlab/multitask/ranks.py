"""Agreeing with the other processes of ``torch.distributed``."""

from collections import deque
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..core.errors import SplitlabError

# The latest collectives. If gloo's own thread is the last to hold one, it aborts a process that is exiting.
_latest: deque[Any] = deque(maxlen=8)


def ranks(group: Any) -> Any:
    """The process group to agree with, or None if this process is on its own."""
    if group is False or not (dist.is_available() and dist.is_initialized()) or dist.get_world_size(group) < 2:
        return None
    return group or dist.group.WORLD


def together(collective: Any, tensor: Tensor, **options: Any) -> Tensor:
    """``tensor``, once ``collective`` has filled it."""
    _latest.append(collective(tensor, async_op=True, **options))
    _latest[-1].wait()
    return tensor


def names_on_all_ranks(names: Iterable[Any], group: Any) -> list[Any]:
    """Every rank's task names, in one order."""
    gathered: list[Any] = [list(names)]
    if group is not None:
        gathered *= dist.get_world_size(group)
        dist.all_gather_object(gathered, gathered[0], group=group)
    return list(dict.fromkeys(name for theirs in gathered for name in theirs))


def check_agreement(shared: list[Tensor], weights: Iterable[float], group: Any) -> None:
    """Refuse, on every rank, if their ``weights`` differ. If the user named no ``group``, ``shared`` mustn't either."""
    sample = sum(tensor.numel() + tensor.detach().flatten()[:64].double().sum().item() for tensor in shared)
    samples = torch.tensor([sample, *weights], dtype=torch.float64, device=shared[0].device)
    # The largest of the negatives is minus the smallest.
    spread = together(dist.all_reduce, torch.stack([samples, -samples]), op=dist.ReduceOp.MAX, group=group).sum(0)
    if group is None and spread[0] > 1e-5:
        raise SplitlabError(
            "`shared` differs between the ranks, so they train different models. Pass group=False to balance each by "
            "itself, or the process group whose gradients should be averaged, such as torch.distributed.group.WORLD."
        )
    if spread[1:].max() > 1e-5:
        raise SplitlabError(
            "GradNorm's weights differ between the ranks. Give each the same `weights`, and load the state on all of "
            "them: DistributedDataParallel doesn't broadcast it."
        )
