"""Lesson 5's widget."""

import pytest
import torch

from splitlab.course.lessons import relay as lesson
from splitlab.course.lessons import relay_costs


def test_saved_tensors_grow_with_the_batch_and_the_weights_do_not():
    small, large = relay_costs.measure("LeNet", 2), relay_costs.measure("LeNet", 64)
    assert large["saved"].sent == pytest.approx(32 * small["saved"].sent, rel=0.01)
    assert large["inputs"].sent == 64 * (28 * 28 * 4 + 8)
    assert small["saved"].returned == large["inputs"].returned == 61_706 * 4


def test_the_two_ways_take_equally_long_at_the_break_even_point():
    costs = {"saved": relay_costs.Cost(10**7, 10**6, 0.1), "inputs": relay_costs.Cost(10**5, 10**6, 0.13)}
    turn = relay_costs.break_even(costs)
    assert costs["saved"].over(turn) == pytest.approx(costs["inputs"].over(turn))
    assert relay_costs.break_even(costs | {"inputs": relay_costs.Cost(10**5, 10**6, 0.1)}) == float("inf")


def test_the_controls_redraw_and_leave_the_random_stream_alone():
    state = torch.get_rng_state()
    explorer = lesson.explorer()
    pictures = {bytes(explorer.image.value), lesson.opening().png()}
    moves = [("rows", 2), *(("model", name) for name in relay_costs.MODELS), ("rows", 32)]
    for control, value in moves:
        explorer.controls[control].value = value
        assert explorer.status.value == ""
        pictures.add(bytes(explorer.image.value))
    assert len(pictures) == 2 + len(moves)  # Times are measured anew at each move.
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("sent", "seconds", "title"),
    [
        (10**7, 0.13, "below about 2.6 Gbit/s"),
        (10**7, 0.1, "The input is faster on all"),
        (3 * 10**5, 0.2, "What was saved is faster on all"),
        (11 * 10**4, 0.13, "the weights are nearly all"),
    ],
)
def test_the_title_names_no_link_that_the_plot_does_not_show(sent, seconds, title):
    costs = {"saved": relay_costs.Cost(sent, 10**6, 0.1), "inputs": relay_costs.Cost(10**5, 10**6, seconds)}
    assert title in relay_costs.verdict_on(costs)
