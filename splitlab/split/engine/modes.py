"""What a computation reads from its process without being passed it: autocast and the default dtype."""

import contextlib

import torch


def read_modes() -> dict[str, torch.dtype]:
    """The dtype of each kind of device that autocast is on for, and the default dtype unless it is float32."""
    modes = {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}
    return modes if torch.get_default_dtype() is torch.float32 else modes | {"default": torch.get_default_dtype()}


def under_modes(modes: dict[str, torch.dtype]) -> contextlib.ExitStack:
    """Autocast lasts until the result is closed, and the default dtype until the next call."""
    if (default := modes.get("default", torch.float32)) is not torch.get_default_dtype():
        torch.set_default_dtype(default)
    stack = contextlib.ExitStack()
    for kind, dtype in modes.items():
        if kind == "cpu" or (kind == "cuda" and torch.cuda.is_available()):
            stack.enter_context(torch.autocast(kind, dtype))
    return stack
