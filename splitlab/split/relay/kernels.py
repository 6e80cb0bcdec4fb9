"""Kernels that save the same tensors on a CPU and on a GPU."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode


@contextlib.contextmanager
def portable_kernels() -> Iterator[None]:
    with sdpa_kernel(SDPBackend.MATH), _Portable():
        yield


class _Portable(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout:
            return _dropout(*args, **kwargs)
        if func in (F.batch_norm, F.instance_norm):
            # cuDNN's node has no backward on a CPU. Convolutions keep cuDNN, since their node is the same everywhere.
            with torch.backends.cudnn.flags(enabled=False):
                return func(*args, **kwargs)
        return func(*args, **kwargs)


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """As a CPU does it. A GPU fuses the steps into a node of another kind."""
    if inplace or not training or not 0 < p < 1:
        return F.dropout(input, p, training, inplace)
    return input * torch.empty_like(input).bernoulli_(1 - p).div_(1 - p)
