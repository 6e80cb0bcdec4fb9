"""Each task's gradient norm, and the backward pass that finds them all."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.errors import SplitlabError
from .carrier import Carrier
from .routes import SHARED, edge_of
from .shares import norms
from .tally import Tally
from .tasks import Losses, Name, Shared, by_name, checked_loss, is_list, keyed, no_path, tensors_of, trainable


def task_grad_norms(losses: Losses, shared: Shared) -> Any:
    """The norm of each loss's own gradient at ``shared``, keyed like ``losses``. No parameter's ``.grad`` changes.

    ``shared`` is a module, a tensor or several. The graph is kept, so you can still call ``backward``. A loss of
    None has a norm of None.

    >>> import splitlab as sl
    >>> w = torch.tensor([3.0, 4.0], requires_grad=True)
    >>> sl.task_grad_norms({"sum": w.sum(), "square": w.square().sum()}, w)
    {'sum': tensor(1.4142), 'square': tensor(10.)}
    """
    named = {name: checked_loss(name, loss) for name, loss in by_name(losses, "losses").items()}
    names, scalars, tensors = list(named), list(named.values()), trainable(tensors_of(shared))
    if all(tensor.is_leaf for tensor in tensors):
        tally = Tally()
        backward_once(names, scalars, [1.0] * len(names), tensors, tally, only_measure=True)
        found = tally.norms(len(names))
    else:
        found = [0.0 if loss is None else _plain_norm(name, loss, tensors) for name, loss in named.items()]
    dtype, device = torch.promote_types(tensors[0].real.dtype, torch.float32), tensors[0].device
    values = zip(names, scalars, torch.tensor(found, dtype=dtype, device=device), strict=True)
    return keyed({name: None if loss is None else norm for name, loss, norm in values}, is_list(losses))


def _plain_norm(name: Name, loss: Tensor, tensors: list[Tensor]) -> float:
    grads = torch.autograd.grad(loss, tensors, retain_graph=True, allow_unused=True)
    if all(grad is None for grad in grads):
        raise no_path(name)
    return math.hypot(*(norms([grad])[0] for grad in grads if grad is not None))


def backward_once(
    names: Sequence[Name],
    losses: Sequence[Tensor | None],
    factors: Sequence[float],
    parameters: list[Tensor],
    tally: Tally,
    only_measure: bool = False,
) -> Sequence[Tensor | None]:
    """Backpropagate the sum of ``factors[i] * losses[i]``, and tally each term's gradient at ``parameters``."""
    present = {task: loss for task, loss in enumerate(losses) if loss is not None}
    if not present:
        return losses
    edges = {task: edge_of(loss) for task, loss in present.items()}
    carrier = Carrier.tallying(parameters, tally, [(node, task) for task, (node, _) in edges.items()])
    seeds = []
    for task, edge in edges.items():
        if edge[0] not in carrier.routes.owners:
            raise no_path(names[task])
        seeds.append(seed := seed_for(present[task], factors[task]))
        if carrier.routes.owners[edge[0]] == SHARED:  # Another loss is made from this one.
            carrier.ledger.note(edge, seed)
            carrier.deliver(edge, task, seed)

    roots = list(present.values())
    if only_measure and not carrier.routes.reentrant:
        with carrier.following():
            totals = torch.autograd.grad(roots, parameters, seeds, retain_graph=True, allow_unused=True)
        with torch.no_grad():
            for end, total in zip(carrier.ends, totals, strict=True):
                carrier.arrive(end, [total])
    else:
        if only_measure and torch.distributed.is_available() and torch.distributed.is_initialized():
            raise SplitlabError(
                "measuring through a reentrant checkpoint takes a full backward pass, which DistributedDataParallel "
                "would take for the real one. Pass use_reentrant=False, or read the norms from GradNorm.backward."
            )
        with carrier.following(mute=only_measure):
            torch.autograd.backward(roots, seeds, retain_graph=only_measure)
    carrier.check()
    check_reached(names, list(present), tally)
    return losses


def seed_for(loss: Tensor, factor: float) -> Tensor:
    """The gradient that ``(factor * loss).backward()`` hands to ``loss``. Too large for float16, it is infinite."""
    seed = loss.new_tensor(factor)
    return seed.view_as(loss) if loss.dim() else seed


def check_reached(names: Sequence[Name], tasks: Sequence[int], tally: Tally) -> None:
    for task in tasks:
        if task not in tally.reached:
            raise no_path(names[task])
