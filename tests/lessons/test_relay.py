"""Lesson 5's widget and checkers."""

import pytest
import torch
import torch.nn.functional as F

from splitlab.course.lessons import relay as lesson


def test_saved_tensors_grow_with_the_batch_and_the_weights_do_not():
    small, large = lesson.measure("LeNet", 2), lesson.measure("LeNet", 64)
    assert large["saved"].sent == pytest.approx(32 * small["saved"].sent, rel=0.01)
    assert large["inputs"].sent == 64 * (28 * 28 * 4 + 8)
    assert small["saved"].returned == large["inputs"].returned == 61_706 * 4


def test_the_two_ways_take_equally_long_at_the_break_even_point():
    costs = {"saved": lesson.Cost(10**7, 10**6, 0.1), "inputs": lesson.Cost(10**5, 10**6, 0.13)}
    turn = lesson.break_even(costs)
    assert costs["saved"].over(turn) == pytest.approx(costs["inputs"].over(turn))
    assert lesson.break_even(costs | {"inputs": lesson.Cost(10**5, 10**6, 0.1)}) == float("inf")


def test_the_controls_redraw_and_leave_the_random_stream_alone():
    state = torch.get_rng_state()
    explorer = lesson.explorer()
    pictures = {bytes(explorer.image.value), lesson.opening().png()}
    moves = [("rows", 2), *(("model", name) for name in lesson.MODELS), ("rows", 32)]
    for control, value in moves:
        explorer.controls[control].value = value
        assert explorer.status.value == ""
        pictures.add(bytes(explorer.image.value))
    assert len(pictures) == 7
    assert torch.equal(torch.get_rng_state(), state)


def late_state(model, x, y):
    return F.cross_entropy(model(x), y), (x, y, torch.get_rng_state())


def from_state(model, message):
    torch.set_rng_state(message[2])
    F.cross_entropy(model(message[0]), message[1]).backward()


@pytest.mark.parametrize(
    ("check", "answer", "hint"),
    [
        (lesson.check_relu, (lambda x: (x.relu(), x), lambda grad, x: grad * (x > 0)), "100% of the size"),
        (lesson.check_relu, (lambda x: (x.relu(), None), lambda grad, _: grad), "not ReLU's gradient"),
        (lesson.check_bytes_to_send, (lambda saved, _: sum(t.nbytes for t in saved),), "travels once"),
        (lesson.check_bytes_to_send, (lambda s, _: sum({t.data_ptr(): t.nbytes for t in s}.values()),), "A slice"),
        (lesson.check_recompute, (late_state, from_state), "other dropout masks"),
        (lesson.check_recompute, (late_state, lambda model, message: None), "must leave gradients"),
    ],
)
def test_a_wrong_answer_gets_a_hint(check, answer, hint):
    verdict = check(*answer)
    assert verdict.status == "wrong" and hint in verdict.message
