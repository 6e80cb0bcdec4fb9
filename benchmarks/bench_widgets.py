"""How long each lesson's widget takes to answer a control, without the browser. A slow one shows "running…"."""

import importlib
import statistics
import time

import torch

from splitlab.course.data import mnist1d
from splitlab.course.models import cnn

from .harness import heading, row


def far_end(control):
    if hasattr(control, "index"):
        return "index", 0 if control.index else len(control.options) - 1
    if hasattr(control, "max"):
        return "value", control.min if control.value == control.max else control.max
    return "value", not control.value


if __name__ == "__main__":
    torch.set_num_threads(1)
    heading("Widgets")
    lessons = {"detach": 2, "retain": 3, "relay": 5, "frozen": 6, "gradnorm": 7, "missing": 8, "split_learning": 9}
    for name, number in lessons.items():
        arguments = (cnn(), mnist1d()) if name == "split_learning" else ()
        widget, times = importlib.import_module(f"splitlab.course.lessons.{name}").explorer(*arguments), []
        for control in widget.controls.values():
            start = time.perf_counter()
            setattr(control, *far_end(control))
            times.append(time.perf_counter() - start)
        row(f"lesson {number}, median move (slowest {max(times):.1f} s)", statistics.median(times), "300 ms", 0.3)
