"""A twin in this process. It is driven as one on a worker is, and shares no tensor and no module with the model."""

import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...core.interrupts import Interrupts
from ...core.nest import map_tensors
from ...core.streams import streams_kept
from ...link.pickling import Packed, pack, unpack
from ..engine.ledger import SNAPSHOTS
from .changes import fresh_copy

_shared: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


class Loopback:
    """Stands in for a worker, its connection, and the one object on it."""

    clock_offset = 0.0

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def create(self, factory: Callable[..., Any], *args: Any) -> "Loopback":
        self.target = factory(*args)
        return self

    @property
    def connection(self) -> "Loopback":
        return self

    def cancel(self) -> None:
        """Nothing is under way, since each call runs as it is posted."""

    def post(self, method: str, *args: Any, cancellable: bool = False, account: str | None = None) -> "Answer":
        gpus = range(torch.cuda.device_count() if self.device.type == "cuda" else 0)
        try:
            with Interrupts(allowed=False), streams_kept([torch.device("cuda", index) for index in gpus]):
                result = getattr(self.target, method)(*map_tensors(fresh_copy, args))
        except Exception as error:
            return Answer(None, error)
        return Answer(map_tensors(fresh_copy, result) if account == SNAPSHOTS else result, None)


class Answer:
    def __init__(self, value: Any, error: Exception | None) -> None:
        self.value, self.error = value, error

    def done(self) -> bool:
        return True

    def result(self) -> Any:
        if self.error:
            raise self.error
        return self.value


def pack_for_here(value: Any) -> Packed:
    """Classes and Python modules are shared: unpickling one in the process that it came from would overwrite it."""
    code, outside = pack(value, keep_out=lambda part: isinstance(part, type | types.ModuleType))
    _shared.update({id(part): part for part in outside if not isinstance(part, Tensor)})
    return pack(_Call(unpack, code, [p if isinstance(p, Tensor) else _Call(_find, id(p)) for p in outside]))


def _find(number: int) -> Any:
    return _shared[number]


class _Call:
    """Unpickles as ``function(*args)``."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self.call = function, args

    def __reduce__(self) -> Any:
        return self.call
