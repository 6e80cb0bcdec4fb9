"""The random streams that a forward pass may draw from."""

import base64
import random
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

Streams = tuple[tuple[Any, ...], tuple[Any, ...]]


def python_streams() -> Streams:
    """The states of ``random`` and of numpy's global generator, in a form that ``==`` compares."""
    _, words, *rest = np.random.get_state()
    return random.getstate(), (words.tobytes(), *rest)  # type: ignore[attr-defined]


def set_python_streams(streams: Streams) -> None:
    python, (words, *rest) = streams
    random.setstate(python)
    np.random.set_state(("MT19937", np.frombuffer(words, np.uint32), *rest))


def as_json(streams: Streams) -> list[Any]:
    (version, numbers, gauss), (words, *rest) = streams
    packed = (np.array(numbers, np.uint32).tobytes(), words)
    return [*(base64.b64encode(data).decode() for data in packed), version, gauss, *rest]


def from_json(note: list[Any]) -> Streams:
    numbers, words, version, gauss, *rest = note
    python = tuple(np.frombuffer(base64.b64decode(numbers), np.uint32).tolist())
    return (version, python, gauss), (base64.b64decode(words), *rest)


def digest(streams: Streams) -> int:
    return zlib.crc32(repr(as_json(streams)).encode())


def torch_streams(devices: Iterable[torch.device]) -> dict[torch.device, torch.Tensor]:
    others = {device for device in devices if device.type not in ("cpu", "meta")}
    states = {device: torch.get_device_module(device).get_rng_state(device) for device in others}
    return {torch.device("cpu"): torch.get_rng_state(), **states}


def set_torch_streams(states: dict[torch.device, torch.Tensor]) -> None:
    for device, state in states.items():
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def streams_kept(devices: Iterable[torch.device]) -> Iterator[None]:
    python, native = python_streams(), torch_streams(devices)
    try:
        yield
    finally:
        set_python_streams(python)
        set_torch_streams(native)
