"""The lessons' data. Nothing is downloaded."""

import contextlib
import functools
import random
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


@contextlib.contextmanager
def seeded(seed: int = 0) -> Iterator[None]:
    """The same random numbers every time, and the reader's own stream is left as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


class Digits(NamedTuple):
    x: Tensor
    y: Tensor
    x_test: Tensor
    y_test: Tensor


def mnist1d() -> Digits:
    """MNIST-1D (Greydanus and Kobak, 2020): 4,000 training and 1,000 test signals of shape (1, 40), in ten classes."""
    return Digits(*(tensor.clone() for tensor in _generate()))


@functools.cache
def _generate() -> Digits:
    from mnist1d.data import get_dataset_args, make_dataset

    # make_dataset reseeds the global generators.
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        raw = make_dataset(get_dataset_args())
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
    x, x_test = (torch.tensor(raw[key], dtype=torch.float32).unsqueeze(1) for key in ("x", "x_test"))
    return Digits(x, torch.tensor(raw["y"]).long(), x_test, torch.tensor(raw["y_test"]).long())


def batches(x: Tensor, y: Tensor, size: int, steps: int, seed: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
    """``steps`` random batches, drawn without touching the global random stream."""
    generator = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        rows = torch.randperm(len(x), generator=generator)[:size]
        yield x[rows], y[rows]


def four_bits() -> tuple[Tensor, Tensor]:
    """The 16 four-bit inputs, and the last bit of each as its target."""
    x = torch.cartesian_prod(*[torch.tensor([0.0, 1.0])] * 4)
    return x, x[:, -1:].clone()
