"""Split computes what the unsplit model would."""

import functools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import splitlab as sl
from splitlab.course.data import batches, mnist1d
from splitlab.course.models import cnn
from tests.oracle import assert_same_grads, assert_same_state
from tests.split.training import Plain, adam, batch, mlp, sgd, split_of, train_both

LOSSES = {
    "mean": F.cross_entropy,
    "sum": lambda out, y: F.cross_entropy(out, y, reduction="sum") / 10,
    "ignore_index": lambda out, y: F.cross_entropy(out, y.index_fill(0, torch.tensor(0), 1), ignore_index=2),
    "class weights": nn.CrossEntropyLoss(torch.tensor([0.2, 1.0, 3.0], dtype=torch.float64)),
    "contrastive": lambda out, y: F.cross_entropy(out @ out.T, torch.arange(len(out))),
}


def test_the_cnn_has_the_unsplit_weights_after_50_steps(worker):
    data, model = mnist1d(), cnn()
    plain = Plain(model, optimizer=adam)
    with split_of(model, "cpu", worker, at="conv2", optimizer=adam) as split:
        for x, y in batches(data.x, data.y, 64, 50):
            assert split.step(x, y) == plain.step(x, y)
    assert_same_state(model, plain.model)


@pytest.mark.parametrize("seed", range(40))
def test_any_cuts_devices_loss_and_batch_sizes(seed, worker, second_worker):
    rng = random.Random(seed)
    model, loss = mlp(dtype=torch.float64), LOSSES[rng.choice(list(LOSSES))]
    at = sorted(rng.sample("0123", rng.randint(1, 3)))
    devices = rng.choices(["cpu", worker, second_worker], k=len(at) + 1)
    plain = Plain(model, loss)
    with split_of(model, *devices, at=at, loss=loss, microbatches=rng.randint(1, 5)) as split:
        for _ in range(3):
            train_both(split, plain, steps=1, rows=rng.randint(1, 11), dtype=torch.float64)
    assert_same_state(model, plain.model, 1e-12)


class Noise(nn.Module):
    def forward(self, x):
        return x * (1 + random.random() / 10) + np.random.rand()


@pytest.mark.parametrize("places", ["lw", "wl", "lwl", "ww", "ll"])
def test_dropout_batchnorm_and_every_random_stream_match(places, worker):
    def train(step):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(1)
        return [step(*batch()) for _ in range(5)], torch.rand(1), random.random(), np.random.rand()

    model = nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout(), Noise()) for _ in range(3)))
    plain = Plain(model)
    devices = [worker if place == "w" else "cpu" for place in places]
    with split_of(model, *devices, at=["0", "1"][: len(places) - 1]) as split:
        assert train(split.step) == train(plain.step)
    assert_same_state(model, plain.model)


def test_a_stage_on_another_device_gives_its_weights_back(device):
    model = mlp(dtype=torch.float64)
    plain = Plain(model)
    with split_of(model, "cpu", device, microbatches=2) as split:
        train_both(split, plain, dtype=torch.float64)
    assert {parameter.device.type for parameter in model.parameters()} == {"cpu"}
    assert_same_state(model, plain.model, 1e-10)


def test_micro_batches_on_a_gpu_worker(gpu):
    model = mlp()
    plain = Plain(model)
    with sl.spawn(gpu) as worker, split_of(model, "cpu", worker, microbatches=2) as split:
        train_both(split, plain)
    assert_same_state(model, plain.model, 1e-5)


def test_eval_and_sync_in_the_middle_of_training(worker):
    model = mlp(nn.BatchNorm1d(8), nn.Dropout())
    plain, (x, y) = Plain(model), batch()
    with split_of(model, "cpu", worker) as split:
        for _ in range(2):
            for step in (split.step, plain.step):
                torch.manual_seed(3)
                step(x, y)
            output = split.eval()(x[:5])
            assert torch.equal(output, plain.model.eval()(x[:5])) and not output.requires_grad
            split.sync()
            assert_same_state(model, plain.model)
            split.train()
            plain.model.train()


@pytest.mark.parametrize("microbatches", [1, 3])
@pytest.mark.parametrize("front", ["here", "worker"])
def test_inputs_and_targets_get_their_gradients(worker, microbatches, front):
    model, outside = mlp(), nn.Linear(6, 9)
    plain, x = Plain(model, F.mse_loss), torch.randn(8, 6)
    plain.backward(*outside(x).tanh().split(6, 1))
    expected, outside.weight.grad = outside.weight.grad, None
    devices = ("cpu", worker) if front == "here" else (worker, "cpu")
    with split_of(model, *devices, loss=F.mse_loss, microbatches=microbatches) as split:
        split.backward(*outside(x).tanh().split(6, 1))
        split.sync()
        assert_same_grads(model, plain.model, 1e-6)
    torch.testing.assert_close(outside.weight.grad, expected)


@pytest.mark.parametrize("places", ["lw", "wl", "ww", "ll", "lwl"])
def test_a_weight_tied_across_the_cut_stays_tied(worker, places):
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))
    model[4].weight = model[0].weight
    plain = Plain(model, optimizer=adam)
    devices = [worker if place == "w" else "cpu" for place in places]
    with split_of(model, *devices, at=["1", "3"][: len(places) - 1], optimizer=adam) as split:
        train_both(split, plain)
    assert model[4].weight is model[0].weight
    assert_same_state(model, plain.model)


def test_gradients_left_from_earlier_training_are_not_used(worker):
    model = mlp()
    plain = Plain(model)
    model(batch()[0]).sum().backward()
    with split_of(model, "cpu", worker) as split:
        train_both(split, plain)
    assert_same_state(model, plain.model)


def test_the_labels_stay_home_in_the_u_shape(worker):
    def sent(y):
        with split_of(mlp(), "cpu", worker, "cpu", at=["1", "2"], loss=lambda out, y: out.sum() * y.mean()) as split:
            split.step(batch()[0], y)
            return split.traffic.sent

    assert abs(sent(torch.zeros(100_000)) - sent(torch.zeros(1))) < 200


def test_traffic_is_the_activations_and_their_gradients(worker):
    model, x, y = nn.Sequential(nn.Linear(6, 500), nn.Linear(500, 3)), *batch(100)
    with split_of(model, "cpu", worker, at="0") as split:
        for _ in range(2):  # Each operator is described when it first runs, and momentum starts at the second step.
            split.step(x, y)
        before = split.traffic
        split.step(x, y)
        split.sync()
        moved = split.traffic - before
    # The labels take 800 bytes, and about 20 calls in 5 messages take 2 kB.
    assert 200_800 < moved.sent < 203_000 and 200_000 < moved.received < 201_000
    assert moved.snapshots > 2 * 1500 * 4


@pytest.mark.parametrize(
    ("codec", "share", "error"), [("bf16", 0.51, 0.01), ("int8", 0.27, 0.02), ("int4", 0.15, 0.25)]
)
def test_compression_shrinks_both_directions(worker, codec, share, error):
    model, x, y = nn.Sequential(nn.Linear(6, 500), nn.Linear(500, 3)), *batch(100)
    plain = Plain(model)
    plain.backward(x, y)
    with split_of(model, "cpu", worker, at="0", compress=codec) as split:
        for _ in range(3):  # The first two describe their operators.
            before = split.traffic
            split.backward(x, y, scale=1 / 3)
        moved = split.traffic - before
        split.sync()
        for ours, exact in zip(model.parameters(), plain.model.parameters(), strict=True):
            assert (ours.grad - exact.grad).norm() < error * exact.grad.norm()
    assert max(moved.sent - y.nbytes, moved.received) < share * 200_000


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"at": "9"}, ValueError, "no submodule named '9'"),
        ({"at": ["0", "1"]}, ValueError, "makes 3 stages"),
        ({"devices": ["cpu", "gpu"]}, ValueError, "'gpu' is not a device"),
        ({"microbatches": 0}, ValueError, "1 or more"),
        ({"compress": "int-8"}, ValueError, "Did you mean 'int8'"),
        ({"optimizer": torch.optim.SGD(mlp().parameters())}, TypeError, "functools.partial"),
        ({"loss": "mse"}, TypeError, "Pass a function"),
        ({"loss": None}, TypeError, "loss is None"),
        ({"optimizer": None}, TypeError, "optimizer is None"),
        ({"loss": None, "optimizer": None, "microbatches": 2}, ValueError, "needs loss= and optimizer="),
    ],
)
def test_bad_arguments_name_the_cause(options, error, words):
    good = {"at": "1", "devices": ["cpu", "cpu"], "loss": F.cross_entropy, "optimizer": adam}
    with pytest.raises(error, match=words):
        sl.Split(mlp(), **good | options)


def test_an_optimizer_that_looks_at_all_parameters_at_once(worker):
    model, (x, y), lbfgs = mlp(), batch(), functools.partial(torch.optim.LBFGS, max_iter=4)
    plain = Plain(model, optimizer=lbfgs)
    with split_of(model, "cpu", worker, optimizer=lbfgs) as split:
        for _ in range(2):
            assert split.step(x, y) == plain.optimizer.step(lambda: plain.model.zero_grad() or plain.backward(x, y))
        split.backward(x, y)
        with pytest.raises(sl.SplitlabError, match=r"LBFGS runs the model several times.*step\(x, y\)"):
            split.update()
    assert_same_state(model, plain.model)


def test_the_optimizer_function_is_called_once_and_may_ignore_its_argument(worker):
    model, given = mlp(), []
    plain = Plain(model)
    with split_of(
        model, "cpu", worker, optimizer=lambda named: given.append(named) or sgd(model.parameters())
    ) as split:
        train_both(split, plain)
    assert given == [list(model.named_parameters())]
    assert_same_state(model, plain.model)


def test_cuts_in_the_wrong_order_or_never_reached_are_named(worker):
    with split_of(mlp(), "cpu", worker, "cpu", at=["3", "1"]) as split, pytest.raises(ValueError, match="in the order"):
        split.step(*batch())
    model = mlp()
    model[0].unused = nn.Linear(1, 1)
    with split_of(model, "cpu", worker, at="0.unused") as split, pytest.warns(UserWarning, match="wasn't called"):
        split.step(*batch())


def test_a_model_on_the_meta_device_is_refused_with_the_recipe(worker):
    with pytest.raises(ValueError, match=r"torch.load\(path, mmap=True\), assign=True"):
        sl.Split(mlp().to("meta"), "1", ["cpu", worker])


def test_a_closed_split_says_so():
    with split_of(mlp(), "cpu", "cpu") as split, pytest.raises(sl.SplitlabError, match="no gradients"):
        split.update()
    with pytest.raises(sl.SplitlabError, match="is closed"):
        split.step(*batch())
