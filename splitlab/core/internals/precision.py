"""The number types and sizes of what a graph computes, and the layers whose output depends on the batch."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn


def dtypes_of(nodes: Iterable[Any]) -> set[torch.dtype]:
    """The types of the tensors that ``nodes`` produced."""
    return {output.dtype for node in nodes for output in node._input_metadata}


def bytes_of(nodes: Iterable[Any]) -> int:
    """The size of the tensors that ``nodes`` produced, views included. 0 if one is ragged, and so has no shape."""
    outputs = [output for node in nodes for output in node._input_metadata]
    if any(output.is_nested_tensor for output in outputs):
        return 0
    return sum(math.prod(output.shape) * output.dtype.itemsize for output in outputs)


def uses_batch_statistics(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm) and (module.training or module.running_mean is None)
