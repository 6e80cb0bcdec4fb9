"""What diagnose adds to training, through each interface, beside plain PyTorch and its anomaly mode."""

import contextlib
import functools
import io
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
from IPython.core.interactiveshell import InteractiveShell
from torch import nn
from torch.overrides import TorchFunctionMode
from traitlets.config import Config

import splitlab as sl
from splitlab.core.walk import walk
from splitlab.course.models import ResNet18

from .harness import growth, heading, race, row

SETUP = """
import torch, torch.nn.functional as F
from torch import nn
from splitlab.course.models import ResNet18
torch.set_num_threads(1)
model, x = {}
optimizer, y = torch.optim.Adam(model.parameters()), torch.randint(10, (len(x),))
"""
LOOP = """
for _ in range({}):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    loss.item()
"""
PROGRAMS = {
    "tiny MLP, 100 steps": ("nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 10)), torch.randn(32, 16)", 100),
    "ResNet-18, 5 steps": ("ResNet18(), torch.randn(16, 3, 32, 32)", 5),
}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(8, 32), nn.Linear(32, 10)

    def forward(self, x):
        state = None
        for column in x.unbind(1):
            state = self.cell(column, state)
        return self.head(state)


class Floor(TorchFunctionMode):
    """The least that any such tool does: see each call and its callers, walk the graph, and read the gradients."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        frame = sys._getframe(1)
        while frame:
            frame = frame.f_back
        if func is torch.Tensor.backward:
            grads = [node.variable.grad for node in walk([args[0].grad_fn]) if hasattr(node, "variable")]
            torch.nn.utils.get_total_norm(grads, foreach=True).item()
        return result


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 10))


def loop(model, x, steps, kind=torch.optim.SGD):
    optimizer, y = kind(model.parameters(), lr=1e-3), torch.randint(10, (len(x),))

    def train(watching=contextlib.nullcontext):
        for _ in range(steps):
            optimizer.zero_grad()
            with watching():
                F.cross_entropy(model(x), y).backward()
            optimizer.step()

    return train


def diagnosed(train, findings=0):
    """Each call is a whole block, so opening it, the first close looks and the report all count."""

    def call():
        with sl.diagnose() as report:
            train()
        assert len(report.findings) == findings and not report.unseen, report

    return functools.partial(call)  # Or diagnose finds every other contender's model in the harness's variables.


def compare(case, model, x, kind, steps, plain_target=None, anomaly_target=None, rounds=9):
    train = loop(model, x, steps, kind)

    def anomaly():
        with torch.autograd.detect_anomaly():
            train()

    calls = {"plain": train, "diagnose": diagnosed(train), "anomaly": anomaly, "floor": lambda: train(Floor)}
    times = {name: time / steps for name, time in race(calls, rounds).items()}
    row(case, times["diagnose"], "a plain step", times["plain"], plain_target)
    row(case, times["diagnose"], "anomaly mode", times["anomaly"], anomaly_target)
    row(case, times["diagnose"], "the floor", times["floor"])


def steps():
    heading("diagnose: one training step")
    for kind in (torch.optim.SGD, torch.optim.Adam):
        compare(f"Tiny MLP, {kind.__name__}", mlp(), torch.randn(32, 16), kind, 100, anomaly_target=0.5)
    compare("GRU cell, 100 time steps", Recurrent(), torch.randn(16, 100, 8), torch.optim.Adam, 5, rounds=3)
    images = torch.randn(16, 3, 32, 32)
    compare("ResNet-18, 16 images of 32×32", ResNet18(), images, torch.optim.SGD, 5, plain_target=1.2, rounds=5)


def interfaces():
    heading("diagnose: a whole cell, a whole script")
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    shell.run_cell("%load_ext splitlab")

    def cell(source):
        def call():
            with contextlib.redirect_stdout(io.StringIO()):
                shell.run_cell(source).raise_error()

        return call

    def command(*arguments):
        return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)

    for case, (model, count) in PROGRAMS.items():
        setup, body = SETUP.format(model), LOOP.format(count)
        cell(setup)()
        times = race({"plain": cell(body), "ours": cell(f"%%diagnose{body}")}, rounds=5)
        row(f"`%%diagnose`, {case}", times["ours"], "the plain cell", times["plain"])
        with tempfile.TemporaryDirectory() as folder:
            (script := Path(folder, "train.py")).write_text(setup + body)
            times = race({"plain": command(script), "ours": command("-m", "splitlab", "diagnose", script)}, rounds=2)
        row(f"`splitlab diagnose`, {case}", times["ours"], "`python SCRIPT`", times["plain"])


def sizes():
    heading("diagnose: growth")
    x = torch.randn(32, 16)

    def stack(tensors, cut=False):
        model = nn.Sequential(*(nn.LayerNorm(16) for _ in range(tensors // 2)))
        if cut:
            model[len(model) // 2].register_forward_hook(lambda module, inputs, output: output.detach())
        return diagnosed(loop(model, x, 5), findings=cut)

    growth("Steps", lambda count: diagnosed(loop(mlp(), x, count)), 200, rounds=3)
    growth("Parameter tensors", stack, 200, rounds=3)
    growth("Parameter tensors, half of them cut off", lambda count: stack(count, cut=True), 200, rounds=3)
    growth("Graph depth", lambda count: diagnosed(loop(Recurrent(), torch.randn(4, count, 8), 3)), 100, rounds=3)


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Anomaly Detection")
    steps()
    sizes()
    interfaces()


if __name__ == "__main__":
    main()
