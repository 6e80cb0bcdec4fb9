"""A step with forward here and backward on a local worker, against an ordinary step on one thread."""

import copy
import functools

import torch
from torch.nn import functional as F

import splitlab as sl
from splitlab.course.models import ResNet18, lenet
from tests.architectures import gpt2

from .harness import heading, race, row

sgd = functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9)


def compare(worker, title, model, x, y, loss=F.cross_entropy, at_most=None, rounds=5):
    optimizer = sgd(model.parameters())

    def ordinary():
        loss(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()

    def relay_that_sends(way):
        return sl.Relay(copy.deepcopy(model), ["cpu", worker], loss, sgd, send=way)

    with relay_that_sends("saved") as saved, relay_that_sends("inputs") as inputs:
        steps = {relay: functools.partial(relay.step, x, y) for relay in (saved, inputs)}
        times = race({"ordinary": ordinary} | steps, rounds=rounds)
        used = {}
        for relay, step in steps.items():
            before = relay.traffic
            step()
            used[relay] = relay.traffic - before
        assert saved.twin_forwards == 1
    row(f"{title}, saved: time", times[saved], "an ordinary step", times["ordinary"], at_most)
    row(f"{title}, inputs: time", times[inputs], "an ordinary step", times["ordinary"])
    row(f"{title}, inputs: sent", used[inputs].sent, "saved", used[saved].sent, unit="B")
    row(f"{title}, inputs: both ways", used[inputs].total, "saved", used[saved].total, unit="B")


def images(rows, channels, side):
    return torch.randn(rows, channels, side, side), torch.randint(10, (rows,))


def next_token(output, tokens):
    return F.cross_entropy(output.logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    heading("Relay on a local worker")
    with sl.spawn() as worker:
        compare(worker, "ResNet-18, 8 x 224 x 224", ResNet18(), *images(8, 3, 224), at_most=1.25)
        compare(worker, "ResNet-18, 16 x 64 x 64", ResNet18(), *images(16, 3, 64), at_most=1.25)
        compare(worker, "ResNet-18, 64 x 32 x 32", ResNet18(), *images(64, 3, 32), at_most=1.25)
        tokens = torch.randint(1000, (8, 128))
        model = gpt2(n_layer=4, n_embd=256, n_head=4, n_positions=128, vocab_size=1000)
        compare(worker, "GPT-2, 4 layers of 256, 8 x 128", model, tokens, tokens, next_token)
        compare(worker, "LeNet, 64 x 28 x 28", lenet(), *images(64, 1, 28))
