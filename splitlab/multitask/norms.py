"""How hard each loss pulls on the shared layers."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ..core.autocast import without_autocast
from ..core.internals.replay import expected_by
from ..core.walk import walk
from .once import backward_once
from .shares import by_rows_is_cheaper, norm
from .tally import Tally
from .tasks import Losses, Name, Shared, by_name, check_unlabelled, checked_loss, is_list, keyed, tensors_of, trainable

_LARGE = 2**16  # The entries of a weight whose gradient costs more than following a pass from Python.


def task_grad_norms(losses: Losses, shared: Shared) -> Any:
    """The norm of each loss's own gradient at ``shared``, keyed like ``losses``. No parameter's ``.grad`` changes.

    ``shared`` is a module, a tensor or several. The graph is kept, so you can still call ``backward``. A loss of
    None has a norm of None.

    >>> import splitlab as sl
    >>> w = torch.tensor([3.0, 4.0], requires_grad=True)
    >>> sl.task_grad_norms({"sum": w.sum(), "square": w.square().sum()}, w)
    {'sum': tensor(1.4142), 'square': tensor(10.)}
    """
    named, tensors = by_name(losses, "losses"), trainable(tensors_of(shared))
    present = {name: loss for name, value in named.items() if (loss := checked_loss(name, value)) is not None}
    if _one_pass_is_better(present, tensors):
        backward_once(present, dict.fromkeys(present, 1.0), tensors, tally := Tally(), only_measure=True)
        found = tally.norms()
    else:
        with without_autocast():
            found = _plain_norms(present, tensors)
    dtype, device = torch.promote_types(tensors[0].dtype.to_real(), torch.float32), tensors[0].device
    norms = dict(zip(found, torch.tensor(list(found.values()), dtype=dtype, device=device), strict=True))
    return keyed({name: norms.get(name) for name in named}, is_list(losses))


def _plain_norms(losses: dict[Name, Tensor], tensors: list[Tensor]) -> dict[Name, float]:
    found = {}
    for name, loss in losses.items():
        grads = torch.autograd.grad(loss, tensors, retain_graph=True, allow_unused=True)
        if norms := [norm(grad) for grad in grads if grad is not None]:
            found[name] = math.hypot(*norms)
        else:
            check_unlabelled(name, loss)
        del grads  # One task's at a time.
    return found


def _one_pass_is_better(losses: dict[Name, Tensor], tensors: list[Tensor]) -> bool:
    """``torch.autograd.grad`` can't see into a Function, such as a checkpoint, and forms each gradient of a Linear."""
    if not all(tensor.is_leaf for tensor in tensors):
        return False
    nodes = walk(loss.grad_fn for loss in losses.values())
    if any(isinstance(node, BackwardCFunction) for node in nodes):
        return True
    weights = [tensor for tensor in tensors if tensor.dim() == 2 and tensor.numel() >= _LARGE]
    linears = [node for node in nodes if node.name() in ("AddmmBackward0", "MmBackward0")]
    rows = max((expected_by(node, 0)[0][0] for node in linears), default=math.inf)
    return len(losses) > 1 and any(by_rows_is_cheaper(rows, *reversed(weight.shape)) for weight in weights)
