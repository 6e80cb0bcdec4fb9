"""What cutting a model costs: once, beside torch.distributed.pipelining's tracer, and in each step, beside eager."""

import copy
import warnings

import torch
from torch.distributed.pipelining import SplitPoint, pipeline

import splitlab as sl
from benchmarks.harness import heading, race, row
from splitlab.course.models import ResNet18, lenet
from tests import architectures

GPT2_SMALL = {"n_layer": 12, "n_embd": 768, "n_head": 12, "n_positions": 128, "vocab_size": 1000}


def cases():
    ids = torch.randint(101, (4, 16))
    yield "LeNet, batch 32", lenet(), "conv2", torch.randn(32, 1, 28, 28)
    yield "ResNet-18, batch 8", ResNet18(), "layer2", torch.randn(8, 3, 32, 32)
    yield "tiny GPT-2", architectures.gpt2(use_cache=False), "transformer.h.1", ids
    yield "tiny GPT-2 with its cache", architectures.gpt2(), "transformer.h.1", ids
    yield "12x768 GPT-2 with its cache", architectures.gpt2(**GPT2_SMALL), "transformer.h.5", ids


def train_pass(run, x):
    output = run(x)
    getattr(output, "logits", output).sum().backward()


def time_cutting(name, model, at, x, rounds=3):
    # The peer marks its cuts on the model, so each of its calls gets a fresh one, around the same weights.
    def peer():
        twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
        return pipeline(twin, (x,), split_spec={at: SplitPoint.END})

    times = race({"ours": lambda: sl.stages(model, at, x), "peer": peer}, rounds)
    row(name, times["ours"], "`pipelining.pipeline`", times["peer"], at_most=0.5)


def time_step(name, model, at, x):
    front, back = sl.stages(model, at, x)
    times = race({"ours": lambda: train_pass(lambda x: back(front(x)), x), "eager": lambda: train_pass(model, x)})
    row(name, times["ours"], "the unsplit model", times["eager"])


def main():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", FutureWarning)
    heading("Cutting a model in two")
    for name, *case in cases():
        if "cache" not in name:  # The peer can't trace the cache.
            time_cutting(name, *case)
    heading("Forward and backward through both stages")
    for case in cases():
        time_step(*case)


if __name__ == "__main__":
    main()
