"""The number types that a graph computes in, and the layers whose output depends on the batch."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn


def dtypes_of(nodes: Iterable[Any]) -> set[torch.dtype]:
    """The types of the tensors that ``nodes`` produced."""
    return {output.dtype for node in nodes for output in node._input_metadata}


def uses_batch_statistics(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm) and (module.training or module.running_mean is None)
