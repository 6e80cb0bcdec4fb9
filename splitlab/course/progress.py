"""A progress bar whose last state is stored with the notebook."""

import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


class _Bar(tqdm):
    monitor_interval = 0  # tqdm would otherwise leave a thread behind.


def progress(items: Iterable[T], total: int, label: str = "training") -> Iterable[T]:
    """Text and not a widget, so that it also shows with no kernel."""
    return _Bar(items, label, total, file=sys.stdout, ascii=False, bar_format="{desc} {bar:40} {n_fmt}/{total_fmt}")
