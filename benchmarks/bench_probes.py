"""What each probe costs, beside the plain way to get the same answer."""

import copy
import functools
import io

import torch
from matplotlib.figure import Figure
from torch import nn

import splitlab as sl
from splitlab.course.models import ResNet18, cnn

from .harness import growth, heading, race, row


def step(model, x):
    model.zero_grad()
    model(x).square().mean().backward()


def tracked(model, x):
    with sl.track_memory() as memory:
        step(model, x)
    return memory


def profiled(model, x):
    with torch.profiler.profile(profile_memory=True) as profile:
        step(model, x)
    return profile.events()


def watched(model, x):
    with sl.watch(model) as grads:
        step(model, x)
    return grads


def hooked_by_hand(model, x):
    kept = []

    def keep(_module, _args, output):
        output.register_hook(lambda grad: kept.append(grad.clone()))

    handles = [module.register_forward_hook(keep) for module in model.modules()]
    step(model, x)
    for handle in handles:
        handle.remove()
    kept += [parameter.grad.clone() for parameter in model.parameters()]
    return [[float(f) for f in (g.min(), g.max(), g.mean(), g.norm(), g.isnan().sum())] for g in kept]


def plot_by_hand(*series, log=False):
    """Plain matplotlib: a panel for each series, with a tick for each name if it is a dict."""
    figure = Figure((8, 3 * len(series)), layout="constrained")
    for (ax,), values in zip(figure.subplots(len(series), squeeze=False), series, strict=True):
        ax.plot(*((list(values), list(values.values())) if isinstance(values, dict) else (values,)))
        ax.set_yscale("log" if log else "linear")
    figure.savefig(io.BytesIO(), format="png")


def trackers(name, model, x):
    grads, memory = watched(model, x), tracked(model, x)
    stats = grads.stats
    norms = [{key: row.norm for key, row in stats.items() if row.kind == kind} for kind in ("output", "parameter")]
    times = race(
        {
            "step": lambda: step(model, x),
            "tracked": lambda: tracked(model, x).peak,
            "profiled": lambda: profiled(model, x),
            "watched": lambda: watched(model, x).stats,
            "hand": lambda: hooked_by_hand(model, x),
            "memory plot": lambda: memory.plot().png(),
            "curve": lambda: plot_by_hand([sample.bytes for sample in memory.samples]),
            "flow plot": lambda: grads.plot().png(),
            "norms": lambda: plot_by_hand(*norms, log=True),
        },
        rounds=5,
    )
    row(f"track_memory, {name}", times["tracked"], "the step alone", times["step"])
    row(f"track_memory, {name}", times["tracked"], "torch.profiler", times["profiled"])
    row(f"its plot as a PNG, {name}", times["memory plot"], "the bare curve in matplotlib", times["curve"])
    row(f"watch with its figures, {name}", times["watched"], "the step alone", times["step"])
    row(f"watch with its figures, {name}", times["watched"], "hooks by hand", times["hand"])
    row(f"its plot as a PNG, {name}", times["flow plot"], "the bare norms in matplotlib", times["norms"])


def check(model, x):
    assert sl.check_gradients(model, x)


def gradcheck(model, x, fast_mode):
    """The same job by hand: a float64 copy, its input and its parameters."""
    double = copy.deepcopy(model).double()
    names, weights = zip(*double.named_parameters(), strict=True)

    def call(x, *weights):
        return torch.func.functional_call(double, dict(zip(names, weights, strict=True)), x)

    torch.autograd.gradcheck(call, (x.double().requires_grad_(), *weights), fast_mode=fast_mode)


def checkers(name, model, x, slow_too=True):
    contenders = {"ours": lambda: check(model, x), "fast": lambda: gradcheck(model, x, True)}
    times = race(contenders | ({"slow": lambda: gradcheck(model, x, False)} if slow_too else {}), rounds=3)
    if slow_too:
        row(f"check_gradients, {name}", times["ours"], "gradcheck", times["slow"], at_most=0.5)
    row(f"check_gradients, {name}", times["ours"], "gradcheck(fast_mode=True)", times["fast"])


def transformer(layers, width):
    layer = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0.0, activation="gelu")
    return nn.TransformerEncoder(layer, layers, enable_nested_tensor=False), torch.randn(6, 2, width)


def layers(count):
    return nn.Sequential(*(nn.LayerNorm(4) for _ in range(count))), torch.randn(2, 4)


def calls(count):
    return nn.Sequential(nn.Linear(4, 4), *[nn.Tanh()] * count), torch.randn(2, 4)


def entries(count):
    return nn.Linear(count // 100, 100), torch.randn(2, count // 100)


def grows(case, probe, build, size):
    growth(case, lambda count: functools.partial(probe, *build(count)), size, rounds=3)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    heading("Probes")
    trackers("small CNN", cnn(), torch.randn(32, 1, 40))
    trackers("ResNet-18", ResNet18(), torch.randn(8, 3, 64, 64))
    checkers("Linear(8, 4)", nn.Linear(8, 4), torch.randn(3, 8))
    checkers("a transformer layer of 16", *transformer(1, 16))
    checkers("six transformer layers of 64", *transformer(6, 64), slow_too=False)

    heading("Probes: growth")
    for name, build, size in ("layers", layers, 50), ("calls of a module", calls, 200), ("weights", entries, 100_000):
        grows(f"watch and its table, {name}", lambda model, x: str(watched(model, x)), build, size)
        grows(f"track_memory, {name}", tracked, build, size)
        grows(f"check_gradients, {name}", check, build, size)
