"""A module that runs on a worker, with ordinary autograd through it."""

import functools
import itertools
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..core.boundary import grad_sources
from ..core.devices import device_of
from ..core.errors import SplitlabError
from ..core.internals.modules import asking_method, backward_keeps_graph, backward_will_run
from ..core.nest import map_tensors
from ..link.client import Worker
from ..link.codecs import Lossy, check_codec
from .engine.handles import RemoteHandle
from .engine.optimizing import MakeOptimizer, MakeScheduler, check_factories
from .engine.owner import Owner
from .engine.placement import Placement


def place(
    module: nn.Module,
    worker: Worker,
    optimizer: MakeOptimizer | None = None,
    scheduler: MakeScheduler | None = None,
    *,
    compress: str | None = None,
    scaler: torch.amp.GradScaler | None = None,
    auto_schedule: bool = True,
    snapshot_share: float = 0.03,
) -> "Placed":
    """An ``nn.Module`` that runs ``module`` on ``worker``. Gradients of its weights collect there until ``update()``.

    >>> import splitlab as sl
    >>> x = torch.ones(1, 2, requires_grad=True)
    >>> with sl.spawn() as worker:
    ...     remote = place(nn.Linear(2, 1), worker, optimizer=functools.partial(torch.optim.SGD, lr=0.1))
    ...     remote(x).sum().backward()
    ...     remote.update()
    >>> x.grad.shape
    torch.Size([1, 2])
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"place takes an nn.Module, not a {type(module).__name__}. For a function, use worker.run.")
    if not isinstance(worker, Worker):
        raise TypeError(
            f"{worker!r} is not a worker. Get one from sl.spawn() or sl.connect(); for a device, use .to()."
        )
    if optimizer is not None or scheduler is not None:
        check_factories(optimizer, scheduler)
    elif any(parameter.requires_grad for parameter in module.parameters()):
        warnings.warn(
            "this module is placed with no optimizer, so it won't train: an optimizer in this process can't reach it. "
            "Pass optimizer=, or freeze it with requires_grad_(False).",
            stacklevel=2,
        )
    check_codec(compress)
    worker.connection.check()
    placement = Placement(
        "place",
        module,
        [worker],
        optimizer,
        scheduler,
        snapshot_share=snapshot_share,
        compress=compress,
        open_ends=True,
    )
    return Placed(placement, auto_schedule, scaler)


class Placed(Owner, nn.Module):
    """It has no parameters in this process, so an optimizer for the layers around it leaves it alone."""

    def __init__(self, placement: Placement, auto_schedule: bool, scaler: torch.amp.GradScaler | None) -> None:
        nn.Module.__init__(self)
        self.auto_schedule, self.training = auto_schedule, placement.model.training
        self._keys = itertools.count()
        self._own(placement, scaler)
        with placement.guard():
            placement.prepare([placement.model])

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        placement = self._placement
        key = next(self._keys) if torch.is_grad_enabled() else None
        # The graph on the worker lives as long as this tensor, which autograd frees with the graph here.
        lease = torch.empty(0)
        with placement.guard():
            placement.prepare([placement.model])
            handle = placement.remotes[0]
            handle.strangers = []
            if key is not None:
                ending = weakref.finalize(lease, handle.remote.mention, "drop", key)
                ending.atexit = False
            with placement.computing():
                placement.seed(handle, own_streams=False)
                placement.equip(handle, placement.model)
                squeeze = functools.partial(_squeeze, codec=placement.compress)
                request = ("forward", key, list(map(squeeze, args)), {k: squeeze(v) for k, v in kwargs.items()})
                output = handle.post(request, computes=True, share_streams=True).result()
        home = device_of((args, kwargs))
        results = grad_sources(output)
        attached = {}
        if results:
            # This stands for the weights: it gives the output a graph, and shows whether a pass wants their gradients.
            weights = torch.empty(0, requires_grad=True).clone()
            call = _Call(self, handle, key, results, weights.grad_fn, ending, lease)
            attached = dict(
                zip(map(id, results), OnWorker.apply(call, lease, weights, *grad_sources((args, kwargs))), strict=True)
            )
        return map_tensors(lambda tensor: attached.get(id(tensor), tensor).to(home), output)

    def update(self) -> None:
        """Step the optimizer and scheduler on the worker, and clear the gradients there."""
        if self._placement.optimizer is None:
            raise SplitlabError("this module was placed with no optimizer. Pass optimizer= to sl.place to train it.")
        with self._placement.guard():
            self._placement.take_back()
            self._scaling.before_update()
            self._placement.update(self.auto_schedule)

    def zero_grad(self, set_to_none: bool = True) -> None:
        with self._placement.guard():
            self._placement.zero_grad()

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        """A parent's ``zero_grad`` and ``requires_grad_`` call no child's. This is all that they call."""
        method = asking_method()
        if method == "zero_grad" and not self._placement.ended:
            self.zero_grad()
        root = self._placement.model if method == "requires_grad_" else self
        yield from nn.Module.named_modules(root, *args, **kwargs)

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        self._placement.model.apply(fn)
        return self

    def train(self, mode: bool = True) -> Self:
        self._placement.model.train(mode)
        return super().train(mode)

    def training_state(self) -> dict[str, Any]:
        """A copy of the weights, buffers, optimizer, scheduler and step count. ``state_dict`` has the first two."""
        return self._placement.state_dict()

    def load_training_state(self, state: dict[str, Any]) -> None:
        self._placement.load_state_dict(state)
        with self._placement.guard():
            self._placement.prepare([self._placement.model])

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The module's own, up to date, so a model that holds this saves as if it held the module."""
        return self._placement.model.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *details: Any) -> None:
        *_, missing, unexpected, _ = details
        ours = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        result = self._placement.model.load_state_dict(ours, strict=False)
        missing += [prefix + key for key in result.missing_keys]
        unexpected += [prefix + key for key in result.unexpected_keys]

    def extra_repr(self) -> str:
        return f"{type(self._placement.model).__name__} on {self._placement.places[0]}"


def _squeeze(value: Any, codec: str | None) -> Any:
    """An argument that needs no gradient may be a label or a mask, and travels as it is."""
    return Lossy(value, codec) if grad_sources(value) else value


@dataclass
class _Call:
    placed: Placed
    handle: RemoteHandle
    key: int | None
    results: list[Tensor]
    weights: Any
    ending: Any
    lease: Tensor  # Held here as well as saved, since a checkpoint throws away what is saved.


class OnWorker(torch.autograd.Function):
    """The one node that stands for the whole graph on the worker."""

    @staticmethod
    def forward(ctx: Any, call: _Call, lease: Tensor, _weights: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.call, ctx.devices = call, [tensor.device for tensor in inputs]
        ctx.save_for_backward(lease)
        ctx.set_materialize_grads(False)
        results, call.results = call.results, []
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # Raises PyTorch's own error on a second backward through a freed graph.
        if torch.is_grad_enabled():
            raise SplitlabError(
                "create_graph=True can't go through a placed module, since the graph of its backward pass would be on "
                "the worker. Keep the layers that need second derivatives in this process."
            )
        call, placement = ctx.call, ctx.call.placed._placement
        retain, weights = backward_keeps_graph(), backward_will_run(call.weights)
        sent = [grad if grad is None else Lossy(grad, placement.compress) for grad in grads]
        with placement.guard(), placement.computing():
            if weights:
                call.placed._scaling.factor()
            placement.take_back()
            request = "backward", call.key, sent, retain, "now" if weights else "never"
            found = call.handle.post(request, computes=True).result()
            placement.has_grads |= weights
        if not retain:
            call.ending.detach()
        return None, None, None, *(g if g is None else g.to(d) for g, d in zip(found, ctx.devices, strict=True))
