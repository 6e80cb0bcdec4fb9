"""The one backward pass that gives the model its gradient, and each task's share of it at the shared parameters."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..core.autocast import without_autocast
from ..core.errors import SplitlabError
from .carrier import Carrier
from .routes import SHARED, edge_of
from .tally import Tally
from .tasks import Name, check_unlabelled


def backward_once(
    losses: dict[Name, Tensor],
    factors: Mapping[Name, float],
    parameters: list[Tensor],
    tally: Tally,
    only_measure: bool = False,
) -> dict[Name, Tensor]:
    """Backpropagate the sum of ``factors[task] * losses[task]``, and tally each term's gradient at ``parameters``."""
    if not losses:
        return losses
    edges = {task: edge_of(loss) for task, loss in losses.items()}
    carrier = Carrier.tallying(parameters, tally, [(node, task) for task, (node, _) in edges.items()])
    roots, seeds = list(losses.values()), [seed_for(loss, factors[task]) for task, loss in losses.items()]
    for (task, edge), seed in zip(edges.items(), seeds, strict=True):
        if edge[0] not in carrier.routes.owners:
            check_unlabelled(task, losses[task])
        elif carrier.routes.owners[edge[0]] is SHARED:  # Another loss is made from this one.
            carrier.ledger.note(edge, seed)
            carrier.deliver(edge, task, seed)

    if only_measure and not carrier.routes.reentrant:
        with without_autocast(), carrier.following():
            totals = torch.autograd.grad(roots, parameters, seeds, retain_graph=True, allow_unused=True)
            with torch.no_grad():
                for end, total in zip(carrier.ends, totals, strict=True):
                    carrier.arrive(end, [total])
    elif only_measure and torch.distributed.is_available() and torch.distributed.is_initialized():
        raise SplitlabError(
            "measuring through a reentrant checkpoint takes a full backward pass, which DistributedDataParallel "
            "would take for the real one. Pass use_reentrant=False, or read the norms from GradNorm.backward."
        )
    else:
        with without_autocast(), carrier.following(mute=only_measure):
            torch.autograd.backward(roots, seeds, retain_graph=only_measure)
    carrier.check()
    check_reached(losses, tally)
    return losses


def seed_for(loss: Tensor, factor: float) -> Tensor:
    """The gradient that ``(factor * loss).backward()`` hands to ``loss``. Too large for float16, it is infinite."""
    seed = loss.new_tensor(factor)
    return seed.view_as(loss) if loss.dim() else seed


def check_reached(losses: Mapping[Name, Tensor], tally: Tally) -> None:
    for task, loss in losses.items():
        if task not in tally.reached:
            check_unlabelled(task, loss)
