import torch
from torch.nn import functional as F

from splitlab.course.lessons import two_devices
from splitlab.course.lessons.dashboard import Run, Settings
from tests.oracle import assert_same_state
from tests.split.training import Plain


def test_changing_the_controls_midway_does_not_disturb_the_training(worker):
    run = Run()
    plain = Plain(run.model, F.cross_entropy, lambda named: torch.optim.Adam(named, lr=0.005))
    sent, data = [], Run().batches
    for settings in (Settings(), Settings(at="conv4", bandwidth=1e9), Settings(at="conv1", latency_ms=5), Settings()):
        run.step(worker, settings)
        assert run.losses[-1] == plain.step(*next(data))
        sent.append(run.last.sent)
    run.split.close()
    assert_same_state(run.model, plain.model)
    assert sent[1] < sent[3] < sent[2]
    assert run.draw().png() != Run().draw().png()


def test_wrong_answers_get_a_hint():
    def averaged(model, loss, x, y):
        for rows, labels in zip(x.split(3), y.split(3), strict=True):
            (loss(model(rows), labels) * len(rows) / len(x)).backward()

    assert "gradient comes back" in two_devices.check_bytes(lambda front, x: front(x).nbytes).message
    assert "four bytes" in two_devices.check_bytes(lambda front, x: 2 * front(x).numel()).message
    assert "What could you join" in two_devices.check_microbatches(averaged).message
    assert (
        "three rows" in two_devices.check_microbatches(lambda model, loss, x, y: loss(model(x), y).backward()).message
    )
