"""Where a split model's loss is computed: beside the last stage if that is exact, and otherwise in this process."""

import contextlib
import functools
import logging
import time
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..core.devices import device_of
from ..core.errors import SplitlabError
from ..core.internals.anatomy import birth, next_birth
from ..core.nest import tensors_in
from ..link.pickling import Packed, is_library_function, pack
from .engine.handles import Handle, RemoteHandle
from .engine.ledger import Ledger
from .engine.losses import Grads, JoinedLoss, Loss
from .engine.placement import Placement
from .engine.timeline import Span
from .tracing.ghost import form_only, operation_name

_pack_once = functools.lru_cache(pack)


class _Refreshing(TorchFunctionMode):
    """A loss that uses weights which a worker trains, in a penalty or a second call of the model, gets current ones."""

    def __init__(self, ledger: Ledger, local: list[Handle]) -> None:
        super().__init__()
        self.ledger, self.local = ledger, local
        self.fresh: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        for tensor in tensors_in((args, kwargs)):
            name = self.ledger.names.get(id(tensor), "")
            if name in self.ledger.away and tensor is not form_only(operation_name(func), args):
                if self.local and tensor.requires_grad and torch.is_grad_enabled():
                    self.ledger.provide(self.local[-1], [tensor])  # From now on it is a tied weight.
                elif name not in self.fresh:
                    self.ledger.refresh([name])
                    self.fresh.add(name)
        return func(*args, **(kwargs or {}))


class LossSite:
    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.stays = self.read_weights = False
        self.leaves: list[Tensor] = []
        """What the latest loss that ran here depended on, besides the model's output."""
        self.modules = set(map(id, placement.model.modules()))

    def may_travel(self, y: Any) -> bool:
        remote = isinstance(self.placement.handles[-1], RemoteHandle)
        return remote and not self.stays and not any(tensor.requires_grad for tensor in tensors_in(y))

    def send(self, function: Loss) -> bool:
        """Give the last stage the function as it stands. False if it refers to things that must be the real ones."""
        handle, packed = self.placement.handles[-1], self._pack(function)
        assert isinstance(handle, RemoteHandle)
        names = self.placement.ledger.names
        if packed is None or any(type(p) is not Tensor or p.requires_grad or id(p) in names for p in packed.outside):
            self.stays = True
            return False
        if handle.is_news("loss", packed, {}):
            handle.ahead.append(("load_loss", *packed))
        return True

    def _pack(self, function: Loss) -> Packed | None:
        if is_library_function(function):
            return _pack_once(function)
        try:
            return pack(function, keep_out=lambda part: id(part) in self.modules or isinstance(part, logging.Logger))
        except SplitlabError:
            return None

    def take_here(
        self, function: Loss, outputs: list[Any], y: Any, scale: float, since: int
    ) -> tuple[Tensor, list[Grads]]:
        """``since`` is the number of the first graph node that this pass made."""
        placement, start = self.placement, time.perf_counter()
        ledger = placement.ledger
        self.stays = True
        local = [handle for handle in placement.handles if handle not in placement.remotes]
        device = self._device(function, y)
        made_by_stages = range(since, next_birth())
        watching = ledger.away and not is_library_function(function)
        with _Refreshing(ledger, local) if watching else contextlib.nullcontext() as used:
            loss = JoinedLoss(function, outputs, y, device)
        self.leaves = loss.other_leaves
        self.read_weights = bool(used and used.fresh)
        if len(outputs) > 1 and any(birth(node) in made_by_stages for node in loss.nodes):
            raise SplitlabError(
                "the loss uses a tensor that a layer or a hook kept during forward, which would be that of the last "
                "micro-batch only. Return it from the model, with a row for each sample, or use microbatches=1."
            )
        grads = loss.backward(scale)
        if local:
            placement.timeline.spans.append(Span(local[-1].index, "loss", None, start, time.perf_counter()))
        return loss.value.detach(), grads

    def _device(self, function: Loss, y: Any) -> torch.device:
        """That of the last stage, unless the function holds tensors, such as class weights, somewhere else."""
        last = self.placement.places[-1]
        if not isinstance(last, torch.device):
            return device_of(y)
        if last.type == "cpu" and all(tensor.device == last for tensor in tensors_in(y)):
            return last
        packed = self._pack(function)
        held = [part.device for part in packed.outside if isinstance(part, Tensor) and part.dim()] if packed else []
        return held[0] if held else last
