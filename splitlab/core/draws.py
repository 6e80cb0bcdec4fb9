"""Run code without using up random numbers."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


def with_same_draws(call: Callable[[], T], tensors: Iterable[Tensor]) -> tuple[T, bool]:
    """``call()``, and whether it drew from torch's generators on the CPU or on the devices of ``tensors``.

    The generators are put back, so the next call draws the same numbers.

    >>> with_same_draws(lambda: torch.rand(()), []) == (torch.rand(()), True)
    True
    """
    devices = list({tensor.device for tensor in tensors if tensor.is_cuda})

    def state() -> Tensor:
        return torch.cat([torch.get_rng_state(), *map(torch.cuda.get_rng_state, devices)])

    with torch.random.fork_rng(devices):
        before = state()
        return call(), not torch.equal(before, state())
