"""What cutting a model costs: once, beside torch.distributed.pipelining's tracer, and in each step, beside eager."""

import contextlib
import copy
import functools
import warnings

import torch
from torch.distributed.pipelining import SplitPoint, pipeline
from torch.overrides import TorchFunctionMode

import splitlab as sl
from benchmarks.harness import growth, heading, race, row
from splitlab.core.internals.calls import intercepted
from splitlab.core.internals.modes import leave
from splitlab.course.models import ResNet18, lenet
from splitlab.staging.partition import Partition
from tests import architectures

GPT2_SMALL = {"n_layer": 12, "n_embd": 768, "n_head": 12, "n_positions": 128, "vocab_size": 1000}
IDS = torch.randint(101, (4, 16))


def cases():
    yield "LeNet, batch 32", lenet(), "conv2", torch.randn(32, 1, 28, 28)
    yield "ResNet-18, batch 8", ResNet18(), "layer2", torch.randn(8, 3, 32, 32)
    yield "tiny GPT-2", architectures.gpt2(use_cache=False), "transformer.h.1", IDS
    yield "tiny GPT-2 with its cache", architectures.gpt2(), "transformer.h.1", IDS
    yield "12x768 GPT-2 with its cache", architectures.gpt2(**GPT2_SMALL), "transformer.h.5", IDS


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


def time_listing(name, model, _, x):
    times = race({"ours": lambda: sl.cuts(model, x), "eager": lambda: model(x)}, rounds=3)
    row(name, times["ours"], "one forward pass", times["eager"])


class Stop(BaseException):
    pass


class BareReplay(TorchFunctionMode):
    """The floor for two stages: the first keeps every result in a list, and the second's replay reads that list.

    Nothing is named, checked or written down, so this works only in one process and on one path through the model.
    """

    def __init__(self, model, at, x):
        partition = Partition(model, at)
        partition.stages((x,), {})
        self.model, self.at = model, at
        self.entered = partition.shared.plan.entered
        self.called = {name: model.get_submodule(name) for name in partition.shared.plan.intercepted}

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if self.replay:
            return next(self.replay)
        self.results.append(func(*args, **kwargs or {}))
        return self.results[-1]

    def module_called(self, name, func, args, kwargs):
        if name in self.entered or self.past_cut:
            result = func(*args, **kwargs)
        else:
            leave(self)
            result = self.__torch_function__(func, (), args, kwargs)
            self.__enter__()
        if name == self.at:
            self.past_cut = leave(self)
            if not self.replay:
                raise Stop
        return result

    def stage(self, x, replay):
        self.replay, self.past_cut = replay, False
        with intercepted(self.called, self.module_called), contextlib.suppress(Stop):
            self.__enter__()
            return self.model(x)

    def __call__(self, x):
        self.results = []
        self.stage(x, None)
        return self.stage(x, iter(self.results))


def time_step(name, model, at, x):
    front, back = sl.stages(model, at, x)
    runs = {"ours": lambda x: back(front(x)), "eager": model}
    if "tiny" in name:
        runs["floor"] = BareReplay(model, at, x)
    times = race({key: functools.partial(train_pass, run, x) for key, run in runs.items()})
    row(name, times["ours"], "the unsplit model", times["eager"])
    if "floor" in times:
        row(name, times["ours"], "a replay with no checks or notes", times["floor"])


def deep_gpt2(layers, use_cache):
    return architectures.gpt2(n_layer=layers, use_cache=use_cache), f"transformer.h.{layers // 2 - 1}"


def time_growth(name, use_cache):
    def cutting(layers):
        return functools.partial(sl.stages, *deep_gpt2(layers, use_cache), IDS)

    def listing(layers):
        return functools.partial(sl.cuts, deep_gpt2(layers, use_cache)[0], IDS)

    def step(layers):
        front, back = cutting(layers)()
        return lambda: train_pass(lambda x: back(front(x)), IDS)

    for job, make in ("`stages`", cutting), ("`cuts`", listing), ("A step", step):
        growth(f"{job}, {name}, layers", make, 6)


def main():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", FutureWarning)
    models = list(cases())
    heading("Cutting a model in two")
    for name, *case in models:
        if "cache" not in name:  # The peer can't trace the cache.
            time_cutting(name, *case)
    heading("Listing the cuts")
    for case in models:
        time_listing(*case)
    heading("Forward and backward through both stages")
    for case in models:
        time_step(*case)
    heading("Stages of ten times the layers")
    time_growth("tiny GPT-2", use_cache=False)
    time_growth("with its cache", use_cache=True)


if __name__ == "__main__":
    main()
