import torch

from splitlab.course.data import Digits, mnist1d
from splitlab.course.lessons import split_learning
from splitlab.course.models import cnn


def test_a_wide_cut_gives_away_more_than_the_logits_and_the_widget_shows_it():
    model, data = cnn(width=8), Digits(*(part[:500] for part in mnist1d()))
    wide, narrow = (split_learning.measure(model, data, depth, 32).explained for depth in (1, 5))
    assert wide > 0.95 > narrow
    widget = split_learning.explorer(model, data)
    widget.controls["bits"].value = 4
    assert widget.image.value != widget.still and not widget.status.value


def test_wrong_answers_get_a_hint():
    def unsorted(left, right, server, one, other):
        return server(torch.cat([left(one[1]), right(other[1])], dim=1))

    assert "negative" in split_learning.check_labels(lambda grad: grad.argmax(1)).message
    assert "mix up people" in split_learning.check_vertical(unsorted).message
