"""What a computation reads from its process without being passed it: random streams, autocast, the default dtype."""

import contextlib
import random
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

Streams = dict[str, Any]
_SEEDERS: dict[str, Any] = {
    "torch": torch.default_generator.manual_seed,
    "random": random.seed,
    "numpy": np.random.seed,
}
STREAMS = list(_SEEDERS)


def read_streams() -> Streams:
    """The state of torch's, Python's and NumPy's generators, as plain values that compare with ``==``."""
    name, keys, *rest = np.random.get_state()
    return {
        "torch": torch.get_rng_state().numpy().tobytes(),
        "random": random.getstate(),
        "numpy": (name, keys.tobytes(), *rest),  # type: ignore[attr-defined]
    }


def write_streams(streams: Streams) -> None:
    if "torch" in streams:
        torch.set_rng_state(torch.frombuffer(bytearray(streams["torch"]), dtype=torch.uint8))
    if "random" in streams:
        random.setstate(streams["random"])
    if "numpy" in streams:
        name, keys, *rest = streams["numpy"]
        np.random.set_state((name, np.frombuffer(keys, np.uint32), *rest))  # type: ignore[arg-type]


def differing(streams: Streams, known: Streams) -> Streams:
    return {name: state for name, state in streams.items() if known.get(name) != state}


def derive_seed(*place: int) -> int:
    """A seed that follows from the user's own and from ``place``, and draws nothing from the user's stream."""
    return zlib.crc32(repr(place).encode(), zlib.crc32(torch.get_rng_state().numpy().data))


def seed_streams(seed: int, names: list[str]) -> None:
    for name in names:
        _SEEDERS[name](seed)


def read_modes() -> dict[str, torch.dtype]:
    """The dtype of each kind of device that autocast is on for, and the default dtype unless it is float32."""
    modes = {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}
    return modes if torch.get_default_dtype() is torch.float32 else modes | {"default": torch.get_default_dtype()}


@contextlib.contextmanager
def under_modes(modes: dict[str, torch.dtype]) -> Iterator[None]:
    torch.set_default_dtype(modes.get("default", torch.float32))
    with contextlib.ExitStack() as stack:
        for kind, dtype in modes.items():
            if kind == "cpu" or (kind == "cuda" and torch.cuda.is_available()):
                stack.enter_context(torch.autocast(kind, dtype))
        yield
