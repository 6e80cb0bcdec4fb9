"""Lesson 7: gradient norms and GradNorm. Its models are in ``gradnorm_models``."""

from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets
import torch
from torch import Tensor, nn

from ...core import palette
from ...core.style import Plot, figure
from ...multitask.gradnorm import GradNorm
from ...multitask.norms import task_grad_norms
from ...probes.memory import Memory, track_memory
from ..data import mnist1d
from ..exercises import LAST_LINE, exercise, factor_between, gradient_of, reject, require, same_gradients
from ..torch_errors import SECOND_BACKWARD
from ..widgets import PlotExplorer, fix_margins
from .gradnorm_models import TrainingRun, TwoTasks, dense_prediction, train

# Each move waits for two runs. With weights that move twice as fast, these show what the lesson's longer ones do.
WIDGET_STEPS, _WIDGET_LR = 400, 0.05
_COLOURS = {"digit": palette.BLUE, "redraw": palette.ORANGE}


def memory_curves(memories: Mapping[str, Memory]) -> Plot:
    plot, axes = figure(1, len(memories), size=(9, 2.7), sharey=True, squeeze=False)
    for ax, (name, memory) in zip(axes[0], memories.items(), strict=True):
        memory.plot(ax, by_time=False)
        ax.set_title(name, fontsize=10)
        ax.get_legend().remove()
        ax.set(xticks=[], xlabel="one step")
        ax.label_outer()
    ax.set_ylim(0, 1.15 * max(memory.peak for memory in memories.values()))
    plot.legend(*ax.get_legend_handles_labels(), loc="outside right center", frameon=False)
    return plot


def compare(alpha: float, scale: float) -> Plot:
    """A run with GradNorm beside one on the plain sum."""
    balanced, equal = train(scale, alpha, WIDGET_STEPS, _WIDGET_LR), train(scale, None, WIDGET_STEPS)
    assert balanced.gradnorm is not None
    history = balanced.gradnorm.history
    plot, (weights, norms, accuracy, error) = figure(1, 4, size=(9, 2.9), sharex=True)
    fix_margins(plot, left=0.06, right=0.98, bottom=0.17, top=0.79, wspace=0.36)
    steps = [record.step for record in history]
    for task, colour in _COLOURS.items():
        weights.semilogy(steps, [record.weights[task] for record in history], color=colour, label=task)
        sizes = [record.weights[task] * record.norms[task] for record in history]
        norms.semilogy(steps, sizes, color=colour, linewidth=0.7)
    for run, label, colour in (equal, "plain sum", palette.GREY), (balanced, "GradNorm", palette.GREEN):
        accuracy.plot(run.steps, [100 * share for share in run.accuracy], color=colour, label=label)
        error.semilogy(run.steps, run.error, color=colour)
    accuracy.set_ylim(0, 100)
    error.set_ylim(5e-4, 1)
    for ax in weights, norms, error:  # Minor ticks and powers of ten would take half of the time to draw.
        ax.minorticks_off()
        ax.yaxis.set_major_formatter("{x:g}")
    titles = "Weight", "Weight × gradient norm", "Test digits right (%)", "Test redrawing error"
    for ax, title in zip(plot.axes, titles, strict=True):
        ax.set_title(title, fontsize=10)
        ax.set_xlabel("step")
    plot.legend(loc="upper center", ncols=4, frameon=False)
    return plot


def explorer() -> PlotExplorer:
    scales = [(f"{scale:,g}", scale) for scale in (0.01, 0.1, 1, 10, 100, 1000, 10_000, 100_000)]
    return PlotExplorer(
        compare,
        alpha=ipywidgets.FloatSlider(0.5, min=0, max=3, step=0.25, description="alpha"),
        scale=ipywidgets.SelectionSlider(options=scales, value=1000, description="redraw loss ×"),
    )


def lengths_and_angles(norms: Mapping[str, Tensor], cosines: Any) -> Plot:
    """What ``task_grad_norms`` and ``task_grad_cosines`` found."""
    plot, (lengths, angles) = figure(1, 2, size=(8, 2.6), width_ratios=[1, 1.2])
    values = [float(norm) for norm in norms.values()]
    bars = lengths.barh(list(norms), values, 0.6, color=[_COLOURS[task] for task in norms])
    lengths.bar_label(bars, fmt="%.3g", padding=3)
    lengths.set(xlim=(0, 1.2 * max(values)))
    lengths.invert_yaxis()
    lengths.grid(False, axis="y")
    lengths.set_title("Gradient norm at the shared layer", fontsize=10)
    cosines.plot(ax=angles)
    angles.set_title("Cosine between the gradients", fontsize=10)
    return plot


def trade_off(
    fixed: Mapping[float, TrainingRun],
    balanced: Mapping[float, TrainingRun],
    toy: Mapping[str, float],
    uncertainty: tuple[float, float] | None = None,
) -> Plot:
    """Final test scores by loss scale, by alpha and with uncertainty weighting, and the paper's toy by method."""
    plot, (ax, bars) = figure(1, 2, size=(9, 3.2), width_ratios=[3, 2])
    series = (
        (fixed, "fixed weights: redraw loss × k", "× {:g}", palette.GREY, (-6, 6), "right"),
        (balanced, "GradNorm, from × 1000", "alpha {:g}", palette.GREEN, (6, -12), "left"),
    )
    for runs, label, tag, colour, offset, side in series:
        points = [(run.error[-1], 100 * run.accuracy[-1]) for run in runs.values()]
        ax.semilogx(*zip(*points, strict=True), "o-", color=colour, label=label)
        for setting, point in zip(runs, points, strict=True):
            ax.annotate(tag.format(setting), point, offset, textcoords="offset points", ha=side, fontsize=9)
    if uncertainty is not None:
        accuracy, error = uncertainty
        ax.plot(error, 100 * accuracy, "D", color=palette.PURPLE, label="uncertainty weighting, from × 1000")
    ax.set(xlabel="test redrawing error", ylabel="test digits right (%)", ylim=(10, 100))
    ax.margins(x=0.18)
    ax.set_title("MNIST-1D: up and left is better", fontsize=10)
    ax.legend(frameon=False, loc="lower right", fontsize=9)
    colours = [palette.GREEN if "GradNorm" in name else palette.GREY for name in toy]
    bars.bar_label(bars.bar(list(toy), list(toy.values()), 0.6, color=colours), fmt="%.2f")
    bars.set(ylabel="mean test loss / σ²", ylim=(0, 1.15 * max(toy.values())))
    bars.set_title("The paper's toy: lower is better", fontsize=10)
    bars.grid(False, axis="x")
    return plot


@exercise
def check_targets(targets: Callable[[Tensor, Tensor, Tensor, float], Tensor]) -> str:
    for tasks, alpha in ((3, 2.0), (4, 0.5)):
        pulls, losses, first = (torch.rand(3, tasks) * 5 + 0.5).requires_grad_()
        found = targets(pulls, losses, first, alpha)
        require(found is not None, "It returns nothing. Return a tensor with one target a task.", at=LAST_LINE)
        is_a_vector = isinstance(found, Tensor) and found.shape == (tasks,)
        require(is_a_vector, "Return a tensor with one target a task.", at=LAST_LINE)
        left, mean = losses / first, pulls.mean()
        r = left / left.mean()
        if not found.allclose(mean * r**alpha, rtol=1e-4):
            for mistake, hint in (
                (mean * r**-alpha, _UPSIDE_DOWN),
                (mean * (1 / left / (1 / left).mean()) ** alpha, _UPSIDE_DOWN),
                (mean * (losses / losses.mean()) ** alpha, "Divide each loss by its own first value: units differ."),
                (mean * left**alpha, "Divide the ratios of the losses by their mean, before the power."),
                (mean * (left / left.sum()) ** alpha, "The ratios are divided by their sum. It should be their mean."),
                (mean * left**alpha / (left**alpha).mean(), "Divide the ratios by their mean first, then the power."),
                (mean * r, "`alpha` plays no part yet."),
                (mean * r * alpha, "`alpha` is a power, and not a factor."),
                ((mean * r) ** alpha, "Only the ratio is raised to `alpha`, and not the mean pull."),
                (r**alpha, "The pulls play no part yet. Multiply by their mean."),
                (pulls * r**alpha, "That uses each task's own pull. Every target starts from the mean pull."),
                (pulls.sum() * r**alpha, "That uses the sum of the pulls. Every target starts from their mean."),
            ):
                require(not found.allclose(mistake, rtol=1e-4), hint, at=LAST_LINE)
            reject(f"With {tasks} tasks and `alpha={alpha}`, those aren't the table's targets.", at=LAST_LINE)
        require(
            not found.requires_grad,
            "The numbers are right, but they still have a graph. Detach the result: a target is a constant.",
            at=LAST_LINE,
        )
    return "The slowest task gets the largest target, and the target is a constant."


_UPSIDE_DOWN = "The ratios are upside down. The task that has improved least should get the largest target."


@exercise
def check_lean_backward(backward: Callable[[nn.Module, list[nn.Module], Tensor], Any]) -> str:
    (trunk, heads, x), (plain_trunk, plain_heads, _) = dense_prediction(10), dense_prediction(10)
    with track_memory() as plain:
        features = plain_trunk(x)
        torch.stack([head(features) for head in plain_heads]).sum().backward()
    passes: list[None] = []

    def count(*_: Any) -> None:
        passes.append(None)
        require(len(passes) == 1, "This runs the trunk forward a second time. Once is enough.")

    trunk[0].register_forward_pre_hook(count)
    try:
        with track_memory() as memory:
            backward(trunk, heads, x)
    except RuntimeError as error:
        require(
            SECOND_BACKWARD not in str(error),
            "An earlier backward has gone through this part of the graph, and freed it. Stop each head's backward at "
            "a cut after the trunk, and go through the trunk once, at the end.",
        )
        raise

    require(passes, "The trunk is never called.", at=LAST_LINE)
    for part, pair in ("heads", (heads, plain_heads)), ("trunk", (trunk, plain_trunk)):
        ours, theirs = (nn.ModuleList(side) for side in pair)
        reached = [weight.grad is not None for weight in ours.parameters()]
        require(any(reached), f"No gradient reached the {part}. Each side of a cut needs its backward.", at=LAST_LINE)
        require(all(reached), f"Only some weights of the {part} got a gradient.", at=LAST_LINE)
        if not same_gradients(ours, theirs):
            is_mean = abs((factor_between(gradient_of(ours), gradient_of(theirs)) or 0) - 1 / len(heads)) < 1e-4
            require(
                not is_mean, "These are the gradients of the mean loss. The task is the sum.", ("mean|/", LAST_LINE)
            )
            reject(f"The gradient of the {part} isn't that of the summed losses.", at=("backward", LAST_LINE))
    require(
        memory.peak <= plain.peak / 2,
        "The gradients are right, but the peak is over half of the plain step's. Only one head's graph should be in "
        "memory at a time.",
        at=("retain_graph", r"head\(", LAST_LINE),
    )
    return "The same gradients, in less than half the memory."


@exercise
def check_accumulation(accumulate: Callable[[GradNorm, TwoTasks, list[tuple[Tensor, Tensor]]], Any]) -> str:
    data, calls = mnist1d(), (r"gradnorm(\.backward)?\(", LAST_LINE)
    for count in (4, 3):
        model, x, y = TwoTasks(), data.x[: 16 * count], data.y[: 16 * count]
        microbatches = list(zip(x.chunk(count), y.chunk(count), strict=True))
        whole = task_grad_norms(model(x, y), model.shared)
        gradnorm = GradNorm(model.shared)
        model.register_forward_pre_hook(
            lambda _, batch: require(len(batch[0]) <= 16, "This shows the model more than one micro-batch at once.")
        )
        accumulate(gradnorm, model, microbatches)
        updates = len(gradnorm.history)
        require(
            updates,
            "The weights were never updated. The last micro-batch should do that, or `gradnorm.step()`.",
            at=calls,
        )
        require(updates == 1, f"The weights moved {updates} times, and should move once. See `update=`.", at=calls)
        ratios = torch.tensor([gradnorm.history[0].norms.get(task, 0) / float(norm) for task, norm in whole.items()])
        require(
            not ratios.allclose(torch.tensor(float(count)), rtol=1e-3),
            f"With {count} micro-batches the norms are {count} times the whole batch's. Divide each loss by their "
            "number before you hand it to GradNorm.",
            at=calls,
        )
        require(
            ratios.allclose(torch.ones(()), rtol=1e-3),
            f"With {count} micro-batches, the update's norms aren't those of the whole batch's mean losses.",
            at=calls,
        )
    return "One update, on the norms of the whole batch."
