"""Where a split model's loss is computed: beside the last stage if that is exact, and otherwise in this process."""

import functools
import time
from typing import Any

import torch
from torch import Tensor, nn

from ..core.errors import SplitlabError
from ..core.nest import tensors_in
from ..link.pickling import Packed, is_library_function, pack
from .engine.handles import RemoteHandle
from .engine.losses import Grads, JoinedLoss, Loss
from .engine.placement import Placement
from .engine.timeline import Span

_pack_once = functools.lru_cache(pack)


class LossSite:
    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.stays = False
        self.modules = set(map(id, placement.model.modules()))

    def may_travel(self, y: Any) -> bool:
        remote = isinstance(self.placement.handles[-1], RemoteHandle)
        return remote and not self.stays and not any(tensor.requires_grad for tensor in tensors_in(y))

    def send(self, function: Loss) -> bool:
        """Give the last stage the function as it stands. False if it refers to things that must be the real ones."""
        handle, packed = self.placement.handles[-1], self._pack(function)
        assert isinstance(handle, RemoteHandle)
        names = self.placement.ledger.names
        if packed is None or any(isinstance(p, nn.Module) or p.requires_grad or id(p) in names for p in packed.outside):
            self.stays = True
            return False
        if handle.is_news("loss", packed, {}):
            handle.ahead.append(("load_loss", *packed))
        return True

    def _pack(self, function: Loss) -> Packed | None:
        if is_library_function(function):
            return _pack_once(function)
        try:
            return pack(function, keep_out=lambda part: id(part) in self.modules)
        except SplitlabError:
            return None

    def take_here(self, function: Loss, outputs: list[Any], y: Any, scale: float) -> tuple[Tensor, list[Grads]]:
        placement, start = self.placement, time.perf_counter()
        ledger = placement.ledger
        self.stays = True
        local = [handle for handle in placement.handles if handle not in placement.remotes]
        device = self._device(function, y)
        loss = JoinedLoss(function, outputs, y, device)
        away = [leaf for leaf in loss.other_leaves if ledger.names.get(id(leaf)) in ledger.away]
        if away and local:
            # A penalty on weights that a worker trains: from now on they are tied to up-to-date copies here.
            ledger.provide(local[-1], away)
            loss = JoinedLoss(function, outputs, y, device)
        grads = loss.backward(scale)
        if local:
            placement.timeline.spans.append(Span(local[-1].index, "loss", None, start, time.perf_counter()))
        return loss.value.detach(), grads

    def _device(self, function: Loss, y: Any) -> torch.device:
        """That of the last stage, unless the function holds tensors, such as class weights, somewhere else."""
        last = self.placement.places[-1]
        targets = [tensor.device for tensor in tensors_in(y)]
        if not isinstance(last, torch.device):
            return targets[0] if targets else torch.device("cpu")
        if last.type == "cpu" and all(device == last for device in targets):
            return last
        packed = self._pack(function)
        held = [part.device for part in packed.outside if isinstance(part, Tensor) and part.dim()] if packed else []
        return held[0] if held else last
