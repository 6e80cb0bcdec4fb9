"""A module that computes on a worker, with ordinary autograd through it: a split with one stage."""

import copy
from typing import Any

import torch
from torch import nn

from ..core.devices import DEVICE_TYPES
from ..core.errors import SplitlabError
from ..core.internals.modules import ModuleProxy
from ..link.codecs import check_codec
from ..remote.worker import Worker
from .driver import Driver, MakeOptimizer, MakeScheduler, check_training
from .placement import Placement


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
    """An ``nn.Module`` that runs ``module`` on ``worker``. Its inputs go there, and its outputs come back.

    It lists its parameters like any module. Train them with your own optimizer, or pass one and call ``update()``.

    >>> import splitlab as sl
    >>> x = torch.ones(1, 2, requires_grad=True)
    >>> with sl.spawn() as worker:
    ...     server = place(nn.Linear(2, 1), worker)
    ...     server(x).sum().backward()
    ...     torch.optim.SGD(server.parameters(), lr=0.1).step()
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
        check_training(optimizer, scheduler, scaler)
    check_codec(compress)
    worker.connection.check()
    options: dict[str, Any] = {"snapshot_share": snapshot_share, "compress": compress, "open_ends": True}
    placed = Placed(module)
    placement = Placement("place", module, [], [worker], has_optimizer=optimizer is not None, **options)
    placed._open(placement, optimizer, scheduler, scaler, auto_schedule)
    return placed


class Placed(Driver, ModuleProxy):
    """It has the module's own parameters, buffers and children, under the same names."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        placement = self._placement
        if placement.has_optimizer and not placement.ended and torch.is_grad_enabled():
            if not self._was_given_a_scaler and _float16_autocast():
                raise SplitlabError(
                    "float16 autocast is on, so the loss is probably scaled, and update() would apply scaled "
                    "gradients. Pass your loop's GradScaler to sl.place as scaler=, or use an optimizer of your own."
                )
            self._get_optimizer()
        return placement.model(*args, **kwargs)

    def update(self) -> None:
        """Step its own optimizer and scheduler, and clear its gradients."""
        with self._placement.in_use():
            self._update()

    def training_state(self) -> dict[str, Any]:
        """A copy of the weights, buffers, optimizer, scheduler and step count. ``state_dict`` has the first two."""
        return self._capture_state()

    def load_training_state(self, state: dict[str, Any]) -> None:
        self._load_state(state)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy or a pickle is of the module alone, since a worker belongs to one process."""
        return copy.copy, (self._placement.model,)

    def extra_repr(self) -> str:
        return f"{type(self._placement.model).__name__} on {self._placement.devices[0]}"


def _float16_autocast() -> bool:
    return any(
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) is torch.float16 for kind in DEVICE_TYPES
    )
