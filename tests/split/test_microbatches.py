import copy
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import splitlab as sl
from splitlab.core.streams import read_streams
from splitlab.split.microbatches import RowCheck
from tests.experts import Experts
from tests.oracle import assert_same_grads, assert_same_state
from tests.split.training import Plain, batch, mlp, split_of, train_both


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def numpy_noise(x):
    return torch.from_numpy(np.random.rand(*x.shape)).float()


def nap(x):
    time.sleep(0.05)
    return x


def toil(x):
    square = x.new_ones(700, 700)
    return x + 0 * (square @ square @ square).mean()


def test_the_two_processes_work_at_the_same_time(worker):
    model = nn.Sequential(nn.Linear(6, 6), Apply(nap), Apply(toil), nn.Linear(6, 3))
    with split_of(model, "cpu", worker, microbatches=4) as split:
        for _ in range(2):
            split.step(*batch())
        timeline = split.timeline
    here, there = ([s for s in timeline.spans if (s.stage, s.kind) == (stage, "forward")] for stage in (0, 1))
    assert [span.microbatch for span in there] == [0, 1, 2, 3]
    assert any(a.start < b.end and b.start < a.end for a in here for b in there)
    assert all(a.end <= b.start for a, b in zip(here, there, strict=True))
    assert {span.kind for span in timeline.spans} == {"forward", "loss", "backward", "update"}
    assert timeline.plot().png().startswith(b"\x89PNG")


def test_batchnorm_in_training_mode_is_refused_unless_asked_for(worker):
    model = mlp(nn.BatchNorm1d(8))
    with pytest.raises(sl.SplitlabError, match="batchnorm='per_microbatch'"):
        split_of(model, "cpu", worker, microbatches=2)
    plain, (x, y) = Plain(model), batch()
    plain.loss(torch.cat([plain.model(half) for half in x.chunk(2)]), y).backward()
    plain.update()
    with split_of(model, "cpu", worker, microbatches=2, batchnorm="per_microbatch") as split:
        split.step(x, y)
    assert_same_state(model, plain.model, 1e-6)


def test_batchnorm_in_eval_mode_is_fine_until_it_is_switched_on(worker):
    model = mlp(nn.BatchNorm1d(8)).eval()
    with split_of(model, "cpu", worker, microbatches=2) as split:
        train_both(split, Plain(model))
        with pytest.raises(sl.SplitlabError, match="BatchNorm"):
            split.train().step(*batch())


@pytest.mark.parametrize(
    "layers",
    [
        [Apply(lambda x: x - x.mean(0))],
        [Apply(lambda x: x / len(x))],
        [nn.Dropout(0.1), Apply(lambda x: x.softmax(0))],
        [nn.Dropout(0.1), Apply(lambda x: x / len(x))],
        [Apply(lambda x: x / x.abs().max())],
        [Apply(lambda x: x + 0.1 * torch.arange(len(x))[:, None])],
        [Apply(lambda x: x - x.mean(0) + numpy_noise(x))],
        [nn.TransformerEncoderLayer(8, 2, 8)],
        [nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))],
    ],
)
def test_other_layers_that_see_the_whole_batch_are_refused(layers):
    with (
        split_of(mlp(*layers), "cpu", "cpu", microbatches=2) as split,
        pytest.raises(sl.SplitlabError, match="microbatches=1"),
    ):
        split.step(*batch())


def test_dropout_is_repeatable_and_differs_from_step_to_step(worker):
    def losses(seed):
        torch.manual_seed(0)
        model, x, y = mlp(nn.Dropout()), *batch()
        torch.manual_seed(seed)
        with split_of(model, "cpu", worker, microbatches=2) as split:
            return [float(split.backward(x, y)) for _ in range(3)]

    assert losses(1) == losses(1) != losses(2)
    assert len(set(losses(1))) == 3


def test_a_first_layer_may_work_in_place():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(6, 6), nn.Linear(6, 3))
    with split_of(model, "cpu", "cpu", microbatches=4) as split:
        train_both(split, Plain(model))


class Twice(nn.Linear):
    def forward(self, x):
        return super().forward(super().forward(x).tanh())


class Checkpointed(nn.Linear):
    def forward(self, x):
        return (
            checkpoint(super().forward, x, use_reentrant=self.reentrant)
            if torch.is_grad_enabled()
            else super().forward(x)
        )


def halve_the_gradient(x):
    if x.requires_grad:
        x.register_hook(lambda grad: grad / 2)
    return x


@pytest.mark.parametrize("kind", ["plain", "twice", "reentrant", "not reentrant", "conv", "attention", "autocast"])
def test_weight_gradients_add_up_to_those_of_the_whole_batch(worker, kind):
    width, checkpointed = 32, Checkpointed(32, 32)
    checkpointed.reentrant = kind == "reentrant"
    middle = {
        "twice": Twice(width, width),
        "conv": nn.Conv1d(64, 64, 3, padding=1),
        "attention": nn.TransformerEncoderLayer(width, 2, 8, dropout=0, batch_first=True),
        "reentrant": checkpointed,
        "not reentrant": checkpointed,
    }.get(kind, nn.Linear(width, width, bias=False))
    model = nn.Sequential(nn.Linear(4, width), nn.Tanh(), middle, nn.Linear(width, 8), Apply(halve_the_gradient))
    model.to(dtype := torch.float32 if kind == "autocast" else torch.float64)
    plain, x = Plain(model, lambda out, _: out.square().mean()), torch.randn(96, 64, 4, dtype=dtype)
    with split_of(model, "cpu", worker, loss=plain.loss, microbatches=3) as split:
        with torch.autocast("cpu", enabled=kind == "autocast"):
            split.backward(x)
            plain.backward(x, None)
        split.sync()
        assert_same_grads(model, plain.model, 2e-3 if kind == "autocast" else 1e-12)


class Keeps(nn.Linear):
    def forward(self, x):
        self.penalty = (h := super().forward(x)).square().sum()
        return h


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return x + self.gate * x.mean(0)


class Averaging(nn.Linear):
    def forward(self, x):
        self.follower.data.lerp_(self.weight.data, 0.5)
        return x


def test_what_would_happen_once_for_each_microbatch_is_refused():
    keeps, hooked, averaging = Keeps(8, 8), Checkpointed(8, 8), Averaging(8, 8)
    hooked.reentrant = True
    hooked.weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    averaging.follower = nn.Parameter(averaging.weight.detach().clone(), requires_grad=False)
    for layer, words in {
        keeps: "kept during",
        hooked: "gradient hook",
        averaging: "3.follower",
        Gated(): "other rows",
    }.items():
        split = split_of(
            mlp(layer),
            "cpu",
            "cpu",
            loss=lambda out, _, layer=layer: out.sum() + getattr(layer, "penalty", 0),
            microbatches=2,
        )
        with split, pytest.raises(sl.SplitlabError, match=words):
            split.step(*batch())


def test_a_gradient_hook_on_a_weight_sees_the_whole_batch(worker):
    model = mlp()
    plain = Plain(model)
    for each in (model, plain.model):
        each[2].weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    with split_of(model, "cpu", worker, microbatches=3) as split:
        train_both(split, plain)
    assert_same_state(model, plain.model, 1e-6)


def test_a_square_mask_is_not_taken_for_a_batch():
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(5, 5), nn.Linear(5, 3)

        def forward(self, x, mask):
            return self.b(self.a(x) @ mask)

    model, mask = Masked(), torch.rand(5, 5)
    plain = Plain(model)
    with split_of(model, "cpu", "cpu", at="a", microbatches=2) as split:
        for rows in (8, 5, 1, 5):
            x, y = torch.randn(rows, 5), torch.randint(3, (rows,))
            split.step((x, mask), y)
            plain.loss(plain.model(x, mask), y).backward()
            plain.update()
    assert_same_state(model, plain.model, 1e-6)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("capacity", "experts"), [(8, 4), (8, 32), (63, 4)])
def test_experts_of_limited_capacity_are_refused_even_before_one_overflows(capacity, experts, seed):
    torch.manual_seed(seed)
    split = split_of(mlp(nn.Dropout(0.1), Experts(8, capacity, experts)), "cpu", "cpu", microbatches=4)
    with split, pytest.raises(sl.SplitlabError, match=r"limited capacity.*microbatches=1"):
        split.step(*batch(64))


def test_experts_train_until_a_batch_could_overflow_them(worker):
    model = mlp(Experts(8, capacity=16))
    plain, (x, y) = Plain(model), batch(16)
    with split_of(model, "cpu", worker, microbatches=4) as split:
        split.step(x, y)
        with pytest.raises(sl.SplitlabError, match="limited capacity"):
            split.step(*batch(17))
    plain.backward(x, y)
    plain.update()
    assert_same_state(model, plain.model, 1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + numpy_noise(x),
        lambda x: x + torch.empty_like(x).log_normal_() + torch.randn_like(x),
        lambda x: x[x > 0],
        lambda x: (x.view(-1, 2), x > 0, x.masked_fill(x > 0, -torch.inf)),
    ],
)
def test_the_experiment_runs_once_and_leaves_the_random_streams_alone(function):
    sizes, x = [], torch.randn(12, 6)
    check, before = RowCheck(Apply(lambda x: sizes.append(len(x)) or function(x)), "exact"), read_streams()
    assert len(check.divide(((x,), {}), 4)) == 4
    assert read_streams() == before
    sizes.clear()
    for rows in (12, 7, 12):
        assert len(check.divide(((x[:rows],), {}), 4)) == 4
    assert sizes == []


def test_the_experiment_copies_no_weight_and_takes_few_rows_of_a_large_batch(monkeypatch):
    sizes, model = [], nn.Sequential(nn.Linear(1024, 1024).requires_grad_(False), nn.Linear(1024, 1))
    with sl.track_memory() as memory:
        RowCheck(model, "exact").divide(((torch.randn(8, 1024),), {}), 2)
    assert memory.peak < model[0].weight.nbytes / 4
    wide = Apply(lambda x: sizes.append(len(x)) or x.to(torch.int8).repeat(1, 2**11))
    monkeypatch.setattr("splitlab.split.microbatches._LARGE", 2**14)
    assert len(RowCheck(wide, "exact").divide(((torch.randn(64, 2),), {}), 2)) == 2
    assert max(sizes) == 5


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("update", [lambda w: w.data.mul_(2), lambda w: setattr(w, "data", 2 * w.data)])
def test_a_weight_that_forward_updates_is_refused_before_it_changes(update, trainable):
    model = nn.Linear(6, 6).requires_grad_(trainable)
    before = copy.deepcopy(model)
    model.register_forward_pre_hook(lambda module, _: (update(module.weight), None)[1])
    with pytest.raises(sl.SplitlabError, match="forward updates weight"):
        RowCheck(model, "exact").divide(((torch.randn(8, 6),), {}), 2)
    assert_same_state(model, before)


def test_a_cast_in_forward_that_changes_no_weight_is_divided():
    model = nn.Sequential(nn.Linear(6, 6))
    model.register_forward_pre_hook(lambda module, _: (module[0].to(torch.float32), None)[1])
    assert len(RowCheck(model, "exact").divide(((torch.randn(8, 6),), {}), 2)) == 2
