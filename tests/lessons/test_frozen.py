import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import splitlab as sl
from splitlab.course.lessons import frozen


@pytest.mark.parametrize("back_end", frozen.BACK_ENDS)
def test_each_method_trains_like_the_plain_one_or_not_at_all(back_end):
    plain, *others = (frozen.trial(back_end, method, 4) for method in frozen.METHODS)
    assert plain.losses[-1] < plain.losses[0] / 2
    for method, trial in zip(frozen.METHODS[1:], others, strict=True):
        expected = [plain.losses[0]] * len(plain.losses) if method in ("no_grad", "detach") else plain.losses
        assert trial.losses == pytest.approx(expected, rel=0.01), method
    assert others[-1].memory.peak < plain.memory.peak / 3


def test_the_controls_work_at_both_ends_and_leave_the_random_stream_alone():
    state = torch.get_rng_state()
    explorer = frozen.explorer()
    method, back_end, parts = explorer.controls.values()
    moves = [(back_end, back_end.options[1]), (parts, parts.min), (parts, parts.max)]
    for control, value in [*moves, (method, "checkpoint_sequential"), (method, "no_grad")]:
        before, control.value = explorer.image.value, value
        assert explorer.status.value == "" and explorer.image.value != before
    assert parts.disabled
    assert torch.equal(torch.get_rng_state(), state)


def test_the_still_pictures_draw():
    assert frozen.opening().png()
    assert frozen.signals(("a", torch.ones(1, 4), 0.5), ("b", torch.ones(1, 4), 1)).png()
    plot = frozen.bars({"a": {"x": 2e6, "y": 1e6}, "b": {"x": 3e6, "y": 4e6}})
    assert [bar.get_width() for ax in plot.axes for bar in ax.patches] == [2, 1, 3, 4]


def step(run, reduce=torch.mean):
    def answer(net1, net2, x, y):
        with sl.frozen(net2):
            reduce(F.cross_entropy(run(net2, net1(x)), y, reduction="none")).backward()

    return answer


def call(net2, z):
    return net2(z)


@pytest.mark.parametrize(
    ("checker", "answer", "hint"),
    [
        ("front_only", lambda net1, net2, x, y: F.cross_entropy(net2(net1(x).detach()), y).backward(), "no gradient"),
        ("front_only", lambda net1, net2, x, y: F.cross_entropy(net2(net1(x)), y).backward(), "still get"),
        ("front_only", lambda net1, net2, x, y: step(call)(net1, net2.requires_grad_(False), x, y), "flags"),
        ("hardest_half", step(call), "differs"),
        ("hardest_half", step(call, lambda losses: losses.topk(32).values.mean()), "fewer rows"),
        ("one_long_row", step(lambda net2, z: checkpoint(net2, z, use_reentrant=False)), "several segments"),
    ],
)
def test_a_wrong_answer_gets_its_hint(checker, answer, hint):
    verdict = getattr(frozen, f"check_{checker}")(answer)
    assert verdict.status == "wrong" and hint in verdict.message, verdict
