"""How hard each loss pulls on the shared layers."""

from typing import Any

import torch
from torch import Tensor

from ..core.autocast import without_autocast
from ..core.errors import SplitlabError
from ..core.internals.nodes import expected_by
from ..core.internals.replay import fit
from ..core.streams import streams_kept
from .routes import edge_of
from .tasks import Loss, Losses, Name, Shared, check_paths, is_list, keyed, read_losses, tensors_of
from .tracker import Tracker
from .weighted_sum import routes_from
from .window import Measurement


def task_grad_norms(losses: Losses, shared: Shared) -> Any:
    """The norm of each loss's own gradient at ``shared``, keyed like ``losses``. Nothing is added to any ``.grad``.

    >>> import splitlab as sl
    >>> w = torch.tensor([3.0, 4.0], requires_grad=True)
    >>> sl.task_grad_norms({"sum": w.sum(), "square": w.square().sum()}, w)
    {'sum': tensor(1.4142), 'square': tensor(10.)}

    ``shared`` is a module, a tensor or several. The graph is kept, so you can still call ``backward``. A loss of
    None has a norm of None.
    """
    named, tensors = read_losses(losses), tensors_of(shared)
    found = measure(named, tensors, keep=False).norms()
    dtype, device = torch.promote_types(tensors[0].dtype.to_real(), torch.float32), tensors[0].device
    norms = dict(zip(found, torch.tensor(list(found.values()), dtype=dtype, device=device), strict=True))
    return keyed({name: norms.get(name) for name in named}, is_list(losses))


def measure(named: dict[Name, Loss | None], shared: list[Tensor], keep: bool) -> Measurement:
    """Each task's gradient at ``shared``. The graph, ``.grad`` and the global random generators stay as they are."""
    losses = {task: loss for task, loss in named.items() if loss is not None}
    routes = routes_from(losses, shared)
    if routes.reentrant and torch.distributed.is_available() and torch.distributed.is_initialized():
        raise SplitlabError(
            "measuring through a reentrant checkpoint takes a full backward pass, which DistributedDataParallel "
            "would take for the real one. Pass use_reentrant=False, or read the norms from GradNorm.backward."
        )
    found = Measurement(dict.fromkeys(losses, 1.0), shared, keep=keep or bool(routes.reentrant))
    tracker = Tracker(routes, found.receivers(), only_measure=True)
    roots, inputs = [loss.tensor for loss in losses.values()], list(found.parameters.values())
    seeds = [torch.ones_like(root) for root in roots]
    for (task, loss), seed in zip(losses.items(), seeds, strict=True):
        tracker.send(loss.edge, task, fit(seed, *expected_by(*loss.edge)))

    with streams_kept({tensor.device for tensor in shared}), without_autocast(), tracker.following():
        if routes.reentrant:  # These refuse torch.autograd.grad.
            torch.autograd.backward(roots, seeds, retain_graph=True)
        elif roots:
            totals = torch.autograd.grad(roots, inputs, seeds, retain_graph=True, allow_unused=True)
            # That stops short of the last nodes, and so of their hooks.
            for edge, total in zip(map(edge_of, inputs), totals, strict=True):
                tracker.arrive_at_end(edge, total)
    check_paths({task: loss.value for task, loss in losses.items()}, found.reached)
    return found
