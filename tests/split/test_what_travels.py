"""What a worker is sent, how often this process waits for it, and what stays in this process's memory."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import splitlab as sl
from splitlab.remote.calls import Calls
from tests import architectures
from tests.oracle import assert_same_grads, assert_same_state
from tests.split.training import Plain, adam, batch, mlp, split_of, stored_on, train_both


@pytest.fixture
def sent(monkeypatch):
    """The shape of each tensor that goes to a worker. Whole storages are bytes, and so have one dimension."""
    shapes, usual = [], Calls.add_with_values

    def noting(self, call, values, size):
        shapes.append(tuple(getattr(values, "tensor", values).shape))
        usual(self, call, values, size)

    monkeypatch.setattr(Calls, "add_with_values", noting)
    return shapes


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        return x * scale

    @staticmethod
    def backward(ctx, grad):
        return -grad, None


class Skipping(nn.Module):
    """Only tensors of 13 rows and 8 or 9 columns are the middle's business."""

    def __init__(self, join):
        super().__init__()
        self.front, self.middle, self.head, self.join = nn.Linear(6, 8), nn.Linear(8, 9), nn.Linear(9, 3), join
        self.skip = nn.Linear(6, 9)

    def forward(self, x, labels):
        skip = self.skip(x)
        h = self.middle(Reverse.apply(self.front(x), 2.0).tanh())
        return F.cross_entropy(self.head(self.join(h, skip)), labels)


@pytest.mark.parametrize("join", [torch.add, torch.mul, torch.Tensor.add_], ids=["add", "mul", "in place"])
def test_in_a_u_shape_with_a_skip_neither_inputs_labels_nor_other_weights_leave(device, join, sent):
    model = Skipping(join).double()
    plain = copy.deepcopy(model)
    with sl.spawn(device) as worker, sl.Split(model, ["front", "middle"], ["cpu", worker, "cpu"]):
        for each in (model, plain):
            torch.manual_seed(1)
            optimizer = adam(each.parameters())
            for _ in range(3):
                optimizer.zero_grad()
                each(*batch(13, torch.float64)).backward()
                optimizer.step()
        assert [name for name, p in model.named_parameters() if hasattr(p, "worker")] == [
            "middle.weight",
            "middle.bias",
        ]
    weights, in_place = {(72 * 8,), (9 * 8,)}, {(9, 13), (9,)} if join is torch.Tensor.add_ else set()
    assert set(sent) == weights | {(13, 8), (13, 9)} | in_place and sent.count((13, 8)) == 3
    assert_same_state(model, plain, 1e-12)


def test_labels_stay_home_from_a_loss_on_what_a_hook_kept_or_with_a_penalty(worker, sent):
    model, kept = mlp(), []
    model[2].register_forward_hook(lambda _, __, out: kept.append(out.clone()))
    with sl.Split(model, ["1", "2"], ["cpu", worker, "cpu"]):
        x, y = batch(13)
        target = torch.randn(13, 1)
        loss = F.cross_entropy(model(x), y) + F.cross_entropy(kept[0], y) + F.mse_loss(kept[0][:, :1], target)
        (loss + sum(p.square().sum() for p in model.parameters())).backward()
    assert not {(13,), (13, 6), (13, 3), (8, 6), (3, 8)} & set(sent)


def test_data_that_is_kept_on_its_owners_worker_never_travels(worker):
    def load():
        generator = torch.Generator().manual_seed(0)
        return {"x": torch.randn(1000, 500, generator=generator), "y": torch.randint(3, (1000,), generator=generator)}

    model = nn.Sequential(nn.Linear(500, 4), nn.Tanh(), nn.Linear(4, 3))
    plain, before = Plain(model), worker.traffic
    rows, here = worker.run(load, keep=True), load()
    assert worker.run(lambda rows: len(rows["x"]), rows) == 1000
    with split_of(model, worker, "cpu") as split:
        for picked in torch.randperm(1000).chunk(4):
            assert split.step(rows["x"][picked], rows["y"][picked]) == plain.step(here["x"][picked], here["y"][picked])
    assert (worker.traffic - before).received < here["x"].nbytes / 20
    assert_same_state(model, plain.model)


def test_kept_data_ends_with_its_worker_and_other_tensors_come_home():
    with sl.spawn() as worker:
        rows = worker.run(torch.ones, 3, keep=True)
        with sl.Split(model := mlp(), "1", ["cpu", worker]):
            output = model(x := batch()[0])
    assert output.equal(model(x))
    with pytest.raises(sl.WorkerLost, match="has been closed"):
        rows.sum().item()


@pytest.mark.parametrize("own_loop", [False, True])
def test_new_lengths_on_a_slow_link_take_two_round_trips_a_step_at_most(worker, own_loop):
    model = architectures.gpt2(tie_word_embeddings=False)
    plain = Plain(model, optimizer=adam)
    optimizer = adam(model.parameters())
    options = {} if own_loop else {"loss": lambda out, _: out.loss, "optimizer": adam}
    worker.emulate(latency=0.002)
    try:
        with sl.Split(model, "transformer.h.0", ["cpu", worker], snapshot_share=0, **options) as split:
            for length in range(5, 9):
                ids, before = torch.randint(100, (2, length)), worker.calls.round_trips
                torch.manual_seed(length)
                if own_loop:
                    (loss := model(ids, labels=ids).loss).backward()
                    optimizer.step(), optimizer.zero_grad(), loss.item()
                else:
                    split.step({"input_ids": ids, "labels": ids})
                assert worker.calls.round_trips - before <= 2 + (length == 5)  # The first step takes a snapshot.
                torch.manual_seed(length)
                plain.model(ids, labels=ids, use_cache=own_loop).loss.backward()
                plain.update()
    finally:
        worker.emulate()
    assert_same_state(model, plain.model)


def test_a_large_attribute_or_a_frozen_weight_travels_once_or_never(worker):
    class Looking(nn.Linear):
        def forward(self, x):
            return super().forward(x) + self.table[:8]

    model = mlp(Looking(8, 8).requires_grad_(False))
    model[3].table, model[3].unused = torch.randn(1_000_000), torch.randn(5_000_000)
    plain = Plain(model)
    with split_of(model, "cpu", worker) as split:
        for _ in range(3):
            train_both(split, plain, 1)
            split.sync()
        assert 4_000_000 < split.traffic.total + split.traffic.snapshots < 4_100_000
    assert_same_state(model, plain.model)


MEMORY = """
import sys, threading, psutil, torch, splitlab as sl
from torch import nn

def build():
    return nn.Sequential(nn.Linear(8, 2048), *[nn.Linear(2048, 2048) for _ in range(6)])

def anonymous():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared

def watch():
    while not done.wait(0.002):
        peaks.append(anonymous())

if sys.argv[1] == "save":
    torch.save(build().state_dict(), "weights.pt")
    sys.exit()
worker, done = sl.spawn(), threading.Event()
torch.optim.Adam([torch.ones(1, requires_grad=True)]).step()
peaks = [anonymous()]
threading.Thread(target=watch, daemon=True).start()
with torch.device("meta"):
    model = build()
state = torch.load("weights.pt", mmap=True)
model.load_state_dict(state, assign=True)
with sl.Split(model, "0", ["cpu", worker], lambda out, _: out.square().mean(), torch.optim.Adam) as split:
    for _ in range(2):
        split.step(torch.ones(4, 8))
        split.sync()
assert not model[3].weight.equal(torch.load("weights.pt", mmap=True)["3.weight"])
print((max(peaks) - peaks[0]) / sum(p.nbytes for p in model.parameters()))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts anonymous memory apart")
def test_a_model_that_is_loaded_with_mmap_is_never_all_in_memory(tmp_path):
    subprocess.run([sys.executable, "-c", MEMORY, "save"], cwd=tmp_path, check=True)
    assert float(subprocess.check_output([sys.executable, "-c", MEMORY, "train"], cwd=tmp_path)) < 0.8


def test_weights_that_are_views_of_one_vector_move_apart(worker, sent):
    model = mlp()
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()).detach(), model.parameters())
    plain = Plain(model)
    with split_of(model, "cpu", worker, "cpu", at=["1", "2"]) as split:
        train_both(split, plain)
        assert [name for name, p in model.named_parameters() if hasattr(p, "worker")] == ["2.weight", "2.bias"]
    assert set(sent) == {(64 * 4,), (8 * 4,), (8, 8)}
    assert_same_state(model, plain.model)


def test_a_weight_that_is_a_slice_of_the_data_does_not_take_the_data_along(worker, sent):
    model, rows = mlp(), torch.randn(100, 8)
    model[2].weight = nn.Parameter(rows[:8])
    with split_of(model, "cpu", worker) as split:
        split.step(*batch())
    assert type(rows) is torch.Tensor and rows[:8].equal(model[2].weight) and (3200,) not in sent


@pytest.mark.parametrize("blocks", [3, 4])
def test_a_skipped_block_does_not_leave_the_labels_in_the_workers_stage(worker, sent, blocks):
    class Dropping(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks, self.head = nn.ModuleList(nn.Linear(6, 6) for _ in range(blocks)), nn.Linear(6, 3)

        def forward(self, x, labels):
            for index, block in enumerate(self.blocks):
                x = x if index == 2 else block(x)
            return F.cross_entropy(self.head(x), labels)

    with sl.Split(model := Dropping(), ["blocks.0", "blocks.2"], ["cpu", worker, "cpu"]):
        model(*batch(13)).backward()
    assert set(sent) == {(36 * 4,), (6 * 4,), (13, 6)}


def test_a_front_that_is_called_twice_keeps_both_inputs(worker, sent):
    class Siamese(nn.Module):
        def __init__(self):
            super().__init__()
            self.front, self.middle, self.head = nn.Linear(6, 8), nn.Linear(8, 9), nn.Linear(9, 3)

        def forward(self, x, other):
            return self.head(self.middle(self.front(x) * self.front(other)))

    model = Siamese()
    plain = Plain(model)
    with sl.Split(model, ["front", "middle"], ["cpu", worker, "cpu"]):
        x, y = batch(13)
        for each in (model, plain.model):
            F.cross_entropy(each(x, x.flip(0)), y).backward()
    assert not {(13, 6), (8, 6), (48 * 4,)} & set(sent)
    assert_same_grads(model, plain.model, 1e-6)


def test_labels_stay_home_from_an_inplace_call_on_what_a_hook_kept(worker, sent):
    model, kept, (x, y) = mlp(), [], batch(13)
    model[2].register_forward_hook(lambda _, __, out: kept.append(out.detach().clone()))
    with sl.Split(model, ["1", "2"], ["cpu", worker, "cpu"]):
        model(x)
        before, prototypes = len(sent), kept[0].new_zeros(3, 8).index_add_(0, y, kept[0])
        assert len(sent) == before
    assert prototypes.equal(torch.zeros(3, 8).index_add_(0, y, kept[0].cpu()))


@pytest.mark.parametrize("edited", [False, True])
@pytest.mark.parametrize("loss", [F.mse_loss, F.cross_entropy], ids=["mse", "soft labels"])
def test_labels_go_to_the_last_stage_once_unless_they_are_edited(worker, sent, loss, edited):
    plain = copy.deepcopy(model := mlp())
    with sl.Split(model, "1", ["cpu", worker]):
        for each in (plain, model):
            torch.manual_seed(1)
            value = loss(each(batch(13)[0]), y := torch.rand(13, 3))
            if edited:
                y.data.mul_(2)
            value.backward()
        assert sent.count((13, 3)) == 1 + edited
        before = stored_on(worker)
        del value
        assert stored_on(worker) == before - 1  # Only the loss was left.
    assert_same_grads(model, plain)
