"""What sl.diagnose adds to a training step, beside a plain step and PyTorch's anomaly mode."""

import warnings

import torch
import torch.nn.functional as F
from torch import nn

import splitlab as sl
from splitlab.course.models import ResNet18

from .harness import heading, race, row


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(8, 32), nn.Linear(32, 10)

    def forward(self, x):
        state = None
        for column in x.unbind(1):
            state = self.cell(column, state)
        return self.head(state)


def compare(case, model, x, optimizer, steps, plain_target=None, anomaly_target=None, rounds=9):
    """Each call is a whole block of `steps` steps, so opening it, the first close looks and the report all count."""
    y = torch.randint(10, (len(x),))

    def plain():
        for _ in range(steps):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()

    def diagnosed():
        with sl.diagnose() as report:
            plain()
        assert not report.findings and not report.unseen, report

    def anomaly():
        with torch.autograd.detect_anomaly():
            plain()

    times = race({"plain": plain, "diagnose": diagnosed, "anomaly": anomaly}, rounds=rounds)
    ours = times["diagnose"] / steps
    row(case, ours, "a plain step", times["plain"] / steps, plain_target)
    row(case, ours, "anomaly mode", times["anomaly"] / steps, anomaly_target)


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Anomaly Detection")
    heading("diagnose: one training step")
    for kind in (torch.optim.SGD, torch.optim.Adam):
        mlp = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 10))
        optimizer = kind(mlp.parameters(), lr=1e-3)
        compare(f"Tiny MLP, {kind.__name__}", mlp, torch.randn(32, 16), optimizer, steps=100, anomaly_target=0.5)
    rnn = Recurrent()
    compare("GRU cell, 100 time steps", rnn, torch.randn(16, 100, 8), torch.optim.Adam(rnn.parameters()), 5, rounds=3)
    resnet = ResNet18()
    optimizer = torch.optim.SGD(resnet.parameters(), lr=1e-3, momentum=0.9)
    compare(
        "ResNet-18, 16 images of 32×32", resnet, torch.randn(16, 3, 32, 32), optimizer, 5, plain_target=1.2, rounds=5
    )


if __name__ == "__main__":
    main()
