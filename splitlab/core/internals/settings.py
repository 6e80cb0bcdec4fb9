"""The process-wide settings that kernels read, and that a worker has to follow."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .names import C


def _precision(backend: str, operation: str) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    ways = C._get_fp32_precision_getter, C._set_fp32_precision_setter
    return functools.partial(ways[0], backend, operation), functools.partial(ways[1], backend, operation)


_SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (C._get_deterministic_algorithms, C._set_deterministic_algorithms),
    (C._get_mkldnn_enabled, C._set_mkldnn_enabled),
    (C._get_cudnn_enabled, C._set_cudnn_enabled),
    (C._get_cudnn_benchmark, C._set_cudnn_benchmark),
    (C._get_cudnn_deterministic, C._set_cudnn_deterministic),
    *(_precision(backend, operation) for backend in ("cuda", "mkldnn") for operation in ("matmul", "conv")),
]
_default_dtype, _deterministic = _SETTINGS[0][0], _SETTINGS[1][0]


def common_settings() -> tuple[Any, ...]:
    """The first few of `all_settings`, which any kernel may read."""
    return _default_dtype(), _deterministic()


def all_settings() -> tuple[Any, ...]:
    """Also the backends' flags, which matrix products and convolutions read."""
    return tuple([read() for read, _ in _SETTINGS])


def apply_settings(settings: tuple[Any, ...]) -> None:
    for (read, write), value in zip(_SETTINGS, settings, strict=False):
        if read() != value:
            write(value)
