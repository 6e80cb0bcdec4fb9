"""Checking a device before anything is moved to it, and finding that of a nest."""

from typing import Any

import torch

from .nest import tensors_in


def resolve_device(device: torch.device | str | int) -> torch.device:
    """``device`` as a tensor on it would report it (``cuda`` is ``cuda:0``), or an error if this machine lacks it."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ValueError(
            f"{device!r} is not a device of this machine ({str(error).splitlines()[0]}). "
            "Use 'cpu', or 'cuda' where torch.cuda.is_available()."
        ) from None


def device_of(nest: Any) -> torch.device:
    """That of its first tensor, or the CPU if it has none."""
    return next((tensor.device for tensor in tensors_in(nest)), torch.device("cpu"))
