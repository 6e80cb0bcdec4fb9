"""What a user waits for: imports, commands, a worker's start, and a message."""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import splitlab as sl
from splitlab.course.lab import copy_lessons

from .harness import heading, race, row


def python(*arguments):
    return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def starting():
    heading("Starting")
    found = race(
        {
            "torch": python("-c", "import torch"),
            "import splitlab": python("-c", "import splitlab"),
            "import splitlab, and load every public name": python("-c", "from splitlab import *"),
            "`sl.spawn()`, and close": lambda: sl.spawn().close(),
            "`splitlab --help`": python("-m", "splitlab", "--help"),
        },
        rounds=3,
    )
    theirs = found.pop("torch")
    for case, seconds in found.items():
        row(case, seconds, "`import torch`", theirs)
    with tempfile.TemporaryDirectory() as folder:
        found = race({"copy": lambda: copy_lessons(Path(folder)), "lab": python("-c", "import jupyterlab.labapp")}, 3)
    row("`splitlab lab`: its own work", found["copy"], "importing JupyterLab", found["lab"])


def link():
    heading("A round trip to a local worker")
    with sl.spawn() as worker:
        for count in (1, 800_000, 8_000_000):
            tensor = torch.zeros(count)
            found = race({"trip": lambda t=tensor: worker.run(torch.detach, t), "copy": tensor.clone})
            row(f"{tensor.nbytes:,} bytes each way", found["trip"], "four copies in one process", 4 * found["copy"])


if __name__ == "__main__":
    torch.set_num_threads(1)
    starting()
    link()
