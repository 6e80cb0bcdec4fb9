"""Training a front through a frozen back end at batch 16: peak memory and time, against the usual ways."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential

import splitlab as sl
from splitlab.course.models import lenet

from .harness import heading, race, row

BATCH = 16


def conv_net():
    blocks = [nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.ReLU()) for _ in range(12)]
    return nn.Conv2d(3, 32, 3, padding=1), nn.Sequential(*blocks), torch.randn(BATCH, 3, 64, 64)


def transformer():
    blocks = [nn.TransformerEncoderLayer(128, 4, 512, activation="gelu", batch_first=True) for _ in range(12)]
    return nn.Linear(16, 128), nn.Sequential(*blocks), torch.randn(BATCH, 256, 16)


def per_row(output):
    return output.flatten(1).sin().mean(1)


def compare(title, front, back, x):
    back.eval().requires_grad_(False)

    def step(losses):
        return lambda: torch.autograd.grad(losses(front(x)).mean(), front.weight)[0]

    def peak(call):
        with sl.track_memory() as memory:
            grad = call()
        assert (grad - expected).norm() < 1e-4 * expected.norm()
        return memory.peak

    def checkpointed(segments):
        return step(lambda z: per_row(checkpoint_sequential(back, segments, z, use_reentrant=False)))

    def chunked(chunks, check=True):
        return step(lambda z: sl.frozen_loss(lambda z: per_row(back(z)), z, chunks=chunks, check=check))

    def scoped(z):
        with sl.frozen(back):
            return per_row(back(z))

    plain = step(lambda z: per_row(back(z)))
    expected = plain()
    plain_peak = peak(plain)
    best_peak, segments = min((peak(checkpointed(count)), count) for count in (3, 4, 6, 12))
    ours = {f"frozen_loss, chunks={chunks}": chunked(chunks) for chunks in (16, 8)}
    times = race(
        ours | {"unchecked": chunked(16, False), "plain": plain, "checkpoint": checkpointed(segments)}, rounds=5
    )
    best = f"checkpoint_sequential, its best: {segments} segments"

    heading(title)
    for name, call in ours.items():
        ours_peak = peak(call)
        row(f"{name}: peak", ours_peak, "requires_grad_(False)", plain_peak, at_most=0.25, unit="B")
        row(f"{name}: peak", ours_peak, best, best_peak, at_most=0.5, unit="B")
        row(f"{name}: time", times[name], "requires_grad_(False)", times["plain"], at_most=1.1)
        row(f"{name}: time", times[name], best, times["checkpoint"])
    row("frozen_loss, chunks=16, check=False: time", times["unchecked"], "requires_grad_(False)", times["plain"])
    back.requires_grad_(True)
    row("frozen: peak", peak(step(scoped)), "requires_grad_(False)", plain_peak, at_most=1, unit="B")


def overhead():
    back, z = lenet().requires_grad_(False), torch.randn(BATCH, 1, 28, 28, requires_grad=True)

    def step(run, **options):
        return lambda: torch.autograd.grad(run(lambda z: per_row(back(z)), z, **options).mean(), z)

    times = race({chunks: step(sl.frozen_loss, chunks=chunks) for chunks in (16, 2)} | {0: step(lambda fn, z: fn(z))})
    heading("A back end too small to need it: LeNet")
    for chunks in (16, 2):
        row(f"frozen_loss, chunks={chunks}: time", times[chunks], "requires_grad_(False)", times[0])


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    compare("A frozen conv net: 12 layers, 32 channels, 64 x 64", *conv_net())
    compare("A frozen transformer: 12 layers, width 128, 256 tokens", *transformer())
    overhead()
