"""What each probe costs, beside the plain way to get the same answer."""

import copy

import torch
from torch import nn

import splitlab as sl
from splitlab.course.models import ResNet18, cnn

from .harness import heading, race, row


def trackers(name, model, x):
    def step():
        model.zero_grad()
        model(x).square().mean().backward()

    def tracked():
        with sl.track_memory() as memory:
            step()
        return memory.peak

    def profiled():
        with torch.profiler.profile(profile_memory=True) as profile:
            step()
        return profile.events()

    def watched():
        with sl.watch(model) as grads:
            step()
        return grads.stats

    def by_hand():
        kept = []

        def keep(_module, _args, output):
            output.register_hook(lambda grad: kept.append(grad.clone()))

        handles = [module.register_forward_hook(keep) for module in model.modules()]
        step()
        for handle in handles:
            handle.remove()
        kept += [parameter.grad.clone() for parameter in model.parameters()]
        return [[float(f) for f in (g.min(), g.max(), g.mean(), g.norm(), g.isnan().sum())] for g in kept]

    times = race({"step": step, "tracked": tracked, "profiled": profiled, "watched": watched, "hand": by_hand}, 5)
    row(f"track_memory, {name}", times["tracked"], "the step alone", times["step"])
    row(f"track_memory, {name}", times["tracked"], "torch.profiler", times["profiled"])
    row(f"watch with its figures, {name}", times["watched"], "the step alone", times["step"])
    row(f"watch with its figures, {name}", times["watched"], "hooks by hand", times["hand"])


def checkers(name, model, x):
    double = copy.deepcopy(model).double()
    names, weights = zip(*double.named_parameters(), strict=True)
    inputs = (x.double().requires_grad_(), *weights)

    def call(x, *weights):
        return torch.func.functional_call(double, dict(zip(names, weights, strict=True)), x)

    def ours():
        assert sl.check_gradients(model, x)

    times = race(
        {
            "ours": ours,
            "gradcheck": lambda: torch.autograd.gradcheck(call, inputs),
            "gradcheck(fast_mode=True)": lambda: torch.autograd.gradcheck(call, inputs, fast_mode=True),
        },
        rounds=3,
    )
    row(f"check_gradients, {name}", times["ours"], "gradcheck", times["gradcheck"], at_most=0.5)
    row(f"check_gradients, {name}", times["ours"], "gradcheck(fast_mode=True)", times["gradcheck(fast_mode=True)"])


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    heading("Probes")
    trackers("small CNN", cnn(), torch.randn(32, 1, 40))
    trackers("ResNet-18", ResNet18(), torch.randn(8, 3, 64, 64))
    checkers("Linear(8, 4)", nn.Linear(8, 4), torch.randn(3, 8))
    checkers("transformer layer", nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0), torch.randn(6, 2, 16))
