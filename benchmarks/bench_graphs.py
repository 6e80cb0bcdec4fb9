"""From a loss to a finished picture, beside torchviz, and how the time grows with the graph."""

import random
import re
import sys

import torch
import torchviz
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

import splitlab as sl
from benchmarks.harness import heading, race, row
from splitlab.course.models import ResNet18


def rnn(nodes):
    cell, h = nn.RNNCell(4, 8), None
    for x in torch.randn(nodes // 6, 2, 4):
        h = cell(x, h)
    return h.sum(), cell


def tangle(nodes):
    """No modules and next to no repetition: every way of folding is tried, and fails."""
    rng, values = random.Random(0), [torch.ones(2, requires_grad=True)]
    for _ in range(nodes):
        values.append(rng.choice([torch.add, torch.mul, torch.sub, torch.maximum])(values[-1], rng.choice(values[-9:])))
    return values[-1], None


def pixels_tall(svg):
    """torchviz shrinks its drawing to a page size, so undo the scale to compare at a readable font size."""
    scale = re.search(r'transform="scale\(([\d.]+)', svg)
    height, points = re.search(r'height="(\d+)(pt)?"', svg).groups()
    return round(int(height) * (4 / 3 if points else 1) / (float(scale[1]) if scale else 1))


def beside_torchviz(case, loss, model, at_most=None):
    contenders = {
        "ours": lambda: sl.graph(loss, model).to_svg(),
        "unfolded": lambda: sl.graph(loss, model, fold=False).to_svg(),
        "theirs": lambda: torchviz.make_dot(loss, dict(model.named_parameters())).pipe(format="svg").decode(),
    }
    times = race(contenders, rounds=5)
    tall = {name: f"{pixels_tall(draw()):,} px tall" for name, draw in contenders.items()}
    row(f"{case} ({tall['ours']})", times["ours"], f"torchviz ({tall['theirs']})", times["theirs"], at_most)
    row(f"{case}, fold=False ({tall['unfolded']})", times["unfolded"], "torchviz", times["theirs"])


def writers(loss, model, **options):
    return {
        "text": lambda: str(sl.graph(loss, model, **options)),
        "SVG": lambda: sl.graph(loss, model, **options).to_svg(),
    }


def main():
    torch.set_num_threads(1)
    sys.setrecursionlimit(10_000)  # torchviz recurses.
    heading("From a loss to SVG")
    gpt2 = GPT2LMHeadModel(GPT2Config())
    beside_torchviz("GPT-2", gpt2(torch.ones(1, 32, dtype=torch.long)).logits.sum(), gpt2, at_most=0.5)
    resnet = ResNet18()
    beside_torchviz("ResNet-18", resnet(torch.randn(2, 3, 64, 64)).sum(), resnet)
    del gpt2

    heading("Big graphs")
    for case, build, options in (("RNN", rnn, {}), ("RNN, fold=False", rnn, {"fold": False}), ("tangle", tangle, {})):
        for form, seconds in race(writers(*build(12_000), **options), rounds=3).items():
            row(f"{case}, 12,000 nodes to {form}", seconds, "one second", 1, at_most=1)
    times = race({nodes: writers(*rnn(nodes))["SVG"] for nodes in (12_000, 120_000)}, rounds=3)
    row("RNN, 120,000 nodes to SVG", times[120_000], "ten times 12,000 nodes", 10 * times[12_000], at_most=1.25)


if __name__ == "__main__":
    main()
