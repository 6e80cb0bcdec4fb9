"""What a lesson's cells use: the setup, and a progress bar."""

import sys
from collections.abc import Iterable
from typing import TypeVar

import torch
from IPython.core.getipython import get_ipython
from tqdm import tqdm

T = TypeVar("T")


def prepare() -> None:
    """Seed torch, give it one thread, and show errors without their tracebacks (``%xmode Context`` brings them back).

    One thread is what a worker has, and the number of threads changes the last bits of a sum.
    """
    torch.manual_seed(0)
    torch.set_num_threads(1)
    if shell := get_ipython():
        shell.InteractiveTB.set_mode("Minimal")


class _Bar(tqdm):
    monitor_interval = 0  # tqdm would otherwise leave a thread behind.


def progress(items: Iterable[T], total: int | None = None, label: str = "training") -> Iterable[T]:
    """Text and not a widget, so that its last state also shows with no kernel."""
    return _Bar(items, label, total, file=sys.stdout, ascii=" ━", bar_format="{desc} {bar:30} {n_fmt}/{total_fmt}")
