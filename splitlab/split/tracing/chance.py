"""The random streams that a forward pass may draw from."""

import random
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ..engine.ambient import Streams, read_streams, write_streams


def python_streams() -> tuple[Any, ...]:
    """Those that a replay draws from again, ``random``'s and NumPy's. Every run compares them, so this is quick."""
    _, words, *rest = np.random.get_state()
    return random.getstate(), words.tobytes(), *rest  # type: ignore[attr-defined]


def as_json(streams: tuple[Any, ...]) -> list[Any]:
    python, words, *rest = streams
    return [python, words.hex(), *rest]


def set_from_json(note: list[Any]) -> None:
    (version, numbers, gauss), words, position, has_gauss, cached = note
    random.setstate((version, tuple(numbers), gauss))
    np.random.set_state(("MT19937", np.frombuffer(bytes.fromhex(words), np.uint32), position, has_gauss, cached))


def digest(streams: tuple[Any, ...]) -> int:
    return zlib.crc32(repr(streams).encode())


def all_streams(devices: Iterable[torch.device]) -> Streams:
    gpus = {device for device in devices if device.type == "cuda"}
    return read_streams() | {"gpus": {gpu: torch.cuda.get_rng_state(gpu).numpy().tobytes() for gpu in gpus}}


def set_all_streams(streams: Streams) -> None:
    write_streams(streams)
    for gpu, state in streams["gpus"].items():
        torch.cuda.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8), gpu)


@contextmanager
def streams_kept(devices: Iterable[torch.device]) -> Iterator[None]:
    streams = all_streams(devices)
    try:
        yield
    finally:
        set_all_streams(streams)
