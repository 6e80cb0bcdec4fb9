import pytest
import torch

from splitlab.course.lessons import detach


@pytest.mark.parametrize("after", [1, 2, 3, 4])
def test_the_widgets_bars_meet_its_circles_only_when_the_gradient_is_carried(after):
    model, x = detach.small_net()
    v = torch.tensor([0.5, -2.0])
    torch.testing.assert_close(*detach.gradients(model, x, after, v, carry=True))
    found, expected = detach.gradients(model, x, after, v, carry=False)
    assert not found[:9].any() and expected[:9].all()


def test_the_widget_redraws_and_leaves_the_random_stream_alone():
    state, widget = torch.get_rng_state(), detach.explorer()
    widget.controls["v2"].value = 2
    assert widget.image.value != widget.still and torch.get_rng_state().equal(state)


def test_wrong_answers_get_a_hint():
    def uncut(first, second, third, x):
        third(second(first(x))).sum().backward()

    def not_carried(first, second, third, x):
        third(second(first(x).detach()).detach()).sum().backward()

    def two_passes(a, grad, penalty):
        penalty.backward(retain_graph=True)
        a.backward(grad)

    assert "Detach it first" in detach.check_three_parts(uncut).message
    assert "`first` got no gradient" in detach.check_three_parts(not_carried).message
    assert "two passes" in detach.check_auxiliary_loss(two_passes).message
    assert "sum of both" in detach.check_auxiliary_loss(lambda a, grad, _: a.backward(grad)).message
    assert "isn't row 0" in detach.check_jacobian_row(lambda out, _: out.sum().backward()).message
