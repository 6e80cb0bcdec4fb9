"""The random streams that a forward pass may draw from."""

import base64
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..engine.ambient import Streams, read_streams, write_streams


def python_streams(streams: Streams | None = None) -> Streams:
    """Those that a replay draws from again: the ones of ``random`` and of NumPy."""
    streams = streams or read_streams()
    return {name: streams[name] for name in ("random", "numpy")}


def as_json(streams: Streams) -> dict[str, list[Any]]:
    def spell(field: Any) -> Any:
        return [base64.b64encode(field).decode()] if isinstance(field, bytes) else field

    return {name: list(map(spell, state)) for name, state in streams.items()}


def from_json(note: dict[str, list[Any]]) -> Streams:
    def read(field: Any) -> Any:
        return base64.b64decode(field[0]) if isinstance(field, list) else field

    return {name: tuple(map(read, state)) for name, state in note.items()}


def digest(streams: Streams) -> int:
    return zlib.crc32(repr(as_json(streams)).encode())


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
