"""GradNorm beside a plain weighted sum and gradnorm-pytorch. Arguments pick from `PARTS`."""

import sys
from itertools import pairwise

import torch
import torch.nn.functional as F
from gradnorm_pytorch import GradNormLossWeighter
from torch import nn

import splitlab as sl
from benchmarks.harness import heading, race, row


def stack(layer, widths):
    return nn.Sequential(*(part for pair in pairwise(widths) for part in (layer(*pair), nn.ReLU())))


def conv3(inputs, outputs):
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def mlp(tasks):
    """The paper's: 250 inputs, four layers of 100, and 100 outputs a task."""
    heads = [nn.Linear(100, 100) for _ in range(tasks)]
    return stack(nn.Linear, [250, 100, 100, 100, 100]), heads, torch.randn(100, 250)


def conv(tasks):
    heads = [
        nn.Sequential(nn.Upsample(scale_factor=2), *stack(conv3, [32, 16, 16]), conv3(16, 1)) for _ in range(tasks)
    ]
    return stack(conv3, [3, 32, 32, 32, 32]), heads, torch.randn(8, 3, 16, 16)


def wide(tasks, batch=64):
    return stack(nn.Linear, [1024] * 5), [nn.Linear(1024, 1) for _ in range(tasks)], torch.randn(batch, 1024)


def steps(trunk, heads, x):
    """A training step in each way. The optimizer is SGD: a dearer one would flatter the ratios."""
    optimizer = torch.optim.SGD(nn.ModuleList([trunk, *heads]).parameters(), lr=1e-6)
    with torch.no_grad():
        targets = [torch.randn_like(head(trunk(x))) for head in heads]
    tasks = [lambda h, head=head, y=y: F.mse_loss(head(h), y) for head, y in zip(heads, targets, strict=True)]
    # The peer measures at one parameter only. splitlab takes the layer's bias too.
    ours, by_head = sl.GradNorm(trunk[-2]), sl.GradNorm(trunk[-2])
    peer = GradNormLossWeighter(num_losses=len(heads), restoring_force_alpha=1.5, grad_norm_parameters=trunk[-2].weight)
    weights = torch.ones(len(heads))

    def losses():
        features = trunk(x)
        return [task(features) for task in tasks]

    def step(backward):
        def run():
            backward()
            optimizer.step()
            optimizer.zero_grad()

        return run

    return {
        "plain": step(lambda: (torch.stack(losses()) * weights).sum().backward()),
        "ours": step(lambda: ours.backward(losses())),
        "by head": step(lambda: by_head.backward_heads(trunk(x), tasks)),
        "peer": step(lambda: peer.backward(losses())),
    }


def speed(title, model, overhead):
    heading(title)
    for tasks in (2, 10, 40):
        contenders = steps(*model(tasks))
        peer = contenders.pop("peer")
        times = race(contenders, rounds=11)
        row(f"{tasks} tasks", times["ours"], "a plain step", times["plain"], overhead)
        row(f"{tasks} tasks, `backward_heads`", times["by head"], "a plain step", times["plain"])
        times = race({"ours": contenders["ours"], "peer": peer}, rounds=3 if tasks == 40 else 7)
        row(f"{tasks} tasks", times["ours"], "gradnorm-pytorch", times["peer"], 0.1 if tasks == 40 else 0.5)


def memory():
    heading("GradNorm: peak memory, conv trunk with decoder heads")
    for tasks in (2, 10, 40):
        peaks = {}
        for name, step in steps(*conv(tasks)).items():
            if name != "peer":
                with sl.track_memory() as tracked:
                    step()
                peaks[name] = tracked.peak
        row(f"{tasks} tasks", peaks["ours"], "a plain step", peaks["plain"], unit="B")
        target = 0.5 if tasks == 10 else None
        row(f"{tasks} tasks, `backward_heads`", peaks["by head"], "a plain step", peaks["plain"], target, unit="B")


PARTS = {
    "mlp": lambda: speed("GradNorm: the paper's MLP, batch 100", mlp, 1.6),
    "conv": lambda: speed("GradNorm: conv trunk with decoder heads, batch 8", conv, 1.25),
    "wide": lambda: speed("GradNorm: 4 x 1024 trunk with one-output heads, batch 64", wide, 1.6),
    "wide256": lambda: speed("GradNorm: the same trunk, batch 256", lambda tasks: wide(tasks, 256), 1.6),
    "memory": memory,
}

if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
