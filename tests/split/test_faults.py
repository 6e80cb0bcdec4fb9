"""Errors, interrupts and lost workers."""

import contextlib
import gc
import itertools
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.optimizer import register_optimizer_step_pre_hook

import splitlab as sl
from splitlab.core.internals.modes import function_mode_count
from splitlab.remote.current_stage import stages
from splitlab.split.routing import current
from tests.oracle import assert_same_state
from tests.split.training import Plain, adam, batch, kill, mlp, sgd, split_of, stored_on, train_both


class Trap(nn.Module):
    does = None

    def forward(self, x):
        if self.does == "raise":
            raise ValueError("bad moon")
        if self.does == "hang":
            time.sleep(600)
        if self.does == "fail" and torch.is_grad_enabled():  # Only a kernel can tell that this index is too large.
            return x + x.index_select(1, self.index)
        if (
            self.does == "work" and torch.is_grad_enabled()
        ):  # For minutes, on a worker that this process doesn't wait for.
            square = x.new_ones(1000, 1000)
            for _ in range(10_000):
                square = square @ square
        if callable(self.does):
            self.does()
        if self.does == "raise in backward" and x.requires_grad:
            x.register_hook(lambda _: 1 / 0)
        return x

    index = torch.tensor([99])


RAISES = {"raise": ValueError, "raise in backward": ZeroDivisionError, "fail": (IndexError, RuntimeError)}


def interrupt_in(seconds):
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT))
    timer.start()
    return timer


def step_until_interrupted(trainer, x, y, seconds):
    """Python drops an interrupt that lands in a finalizer, so another follows if need be."""
    with pytest.raises(KeyboardInterrupt):
        for _ in range(3):
            timer = interrupt_in(seconds)
            while timer.is_alive():
                trainer.step(x, y)
            trainer.step(x, y)


def test_an_error_on_the_worker_names_the_operation(worker):
    with split_of(mlp(), "cpu", worker) as split:
        split.step(*batch())
        with pytest.raises(
            IndexError, match=r"(?s)Target 7 is out of bounds.*aten::nll_loss_forward on the worker"
        ) as caught:
            split.step(batch()[0], torch.full((8,), 7))
    assert isinstance(caught.value, sl.RemoteError)


@pytest.mark.parametrize("microbatches", [1, 3])
@pytest.mark.parametrize("does", ["raise", "raise in backward", "fail", "hang", "work"])
def test_a_failed_pass_leaves_no_trace_and_keeps_earlier_gradients(worker, does, microbatches):
    model = mlp(*[nn.BatchNorm1d(8)] * (microbatches == 1), Trap())
    plain, (x, y) = Plain(model), batch()
    with split_of(model, "cpu", worker, microbatches=microbatches) as split:
        for trainer in (split, plain):
            trainer.backward(x, y)
        model[-3].does = does
        if does not in RAISES:
            interrupt_in(1)
        with pytest.raises(RAISES.get(does, KeyboardInterrupt)):
            split.step(*batch())
        model[-3].does = None
        train_both(split, plain)
    assert_same_state(model, plain.model, 1e-6)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("microbatches", [1, 3])
def test_an_interrupt_at_any_moment_leaves_a_whole_number_of_steps(worker, microbatches):
    model, rng, (x, y) = mlp(dtype=torch.float64), random.Random(0), batch(dtype=torch.float64)
    plain = Plain(model, optimizer=adam)
    with split_of(model, "cpu", worker, optimizer=adam, microbatches=microbatches) as split:
        split.step(x, y)
        for _ in range(60):
            step_until_interrupted(split, x, y, rng.uniform(0.001, 0.01))
    for _ in range(split.steps):
        plain.step(x, y)
    assert_same_state(model, plain.model, 1e-9)


def test_a_loss_that_is_not_a_number_or_has_the_wrong_labels(worker):
    model = mlp()
    with split_of(model, "cpu", worker, loss=nn.CrossEntropyLoss(reduction="none")) as split:
        with pytest.raises(ValueError, match=r"tensor of shape \(8,\)"):
            split.step(*batch())
        split.loss = nn.CrossEntropyLoss()
        with pytest.raises(IndexError, match="out of bounds"):
            split.step(batch()[0], torch.full((8,), 7))
        train_both(split, Plain(model))


@pytest.mark.parametrize("where", ["here", "there"])
def test_an_update_that_fails_on_one_side_is_undone_on_both(worker, where):
    class Fails(torch.optim.SGD):
        def step(self):
            self.count = getattr(self, "count", 0) + 1
            super().step()
            if self.count == 3 and where == "here":
                raise OverflowError("third time")
            bias = self.param_groups[0]["params"][-1].data
            bias.index_select(0, bias.new_full((1,), 99 if self.count == 3 else 0, dtype=torch.int64))

    model = mlp()
    plain = Plain(model, optimizer=torch.optim.SGD)
    with split_of(model, "cpu", worker, optimizer=Fails, snapshot_share=0) as split:
        train_both(split, plain, 2)
        split.sync()
        with pytest.raises(OverflowError if where == "here" else sl.RemoteError, match="gone back to step 2"):
            for _ in range(2):
                split.step(*batch())
        train_both(split, plain, 1)
    assert_same_state(model, plain.model)


def test_a_killed_worker_leaves_the_model_at_one_recent_step_and_the_run_resumes(worker):
    model, (x, y) = mlp(nn.BatchNorm1d(8)), batch()
    plain = Plain(model, optimizer=adam)
    with sl.spawn() as doomed, split_of(model, "cpu", doomed, optimizer=adam) as split:
        while split.steps < 100 or split._placement.snapshots.latest.steps in (0, split.steps):
            split.step(x, y)
        done = split.steps
        split._placement.snapshots._due = float("inf")
        kill(doomed)
        with pytest.raises(sl.WorkerLost, match=r"was killed.* left at step \d+") as caught:
            split.step(x, y)
    assert 0 < split.steps < done and f"step {split.steps} of the {done}" in str(caught.value)
    for _ in range(split.steps):
        plain.step(x, y)
    assert_same_state(model, plain.model)
    with split_of(model, "cpu", worker, optimizer=adam) as resumed:
        resumed.load_state_dict(split.state_dict())
        train_both(resumed, plain)
    assert_same_state(model, plain.model)


@pytest.mark.parametrize("kind", ["Split", "place"])
def test_a_worker_that_is_lost_just_before_closing_leaves_the_model_at_one_step(kind):
    model, (x, y) = mlp(nn.BatchNorm1d(8)), batch()
    plain = Plain(model, optimizer=adam)
    with sl.spawn() as doomed, pytest.raises(sl.WorkerLost, match="left at step 3 of the 10"):
        options = {"optimizer": adam, "snapshot_share": 0}
        opened = split_of(model, "cpu", doomed, **options) if kind == "Split" else sl.place(model, doomed, **options)
        with opened:
            for step in range(1, 11):
                if kind == "Split":
                    opened.step(x, y)
                else:
                    plain.loss(opened(x), y).backward()
                    opened.update()
                if step == 3:
                    opened.sync()
            kill(doomed)
    for _ in range(opened.steps):
        plain.step(x, y)
    assert_same_state(model, plain.model)
    with pytest.raises(sl.WorkerLost, match="left at step 3"):
        opened.sync()


def test_a_worker_that_dies_in_the_first_step_leaves_the_model_untouched():
    model = mlp(Trap()).insert(0, nn.BatchNorm1d(6))
    untouched = Plain(model).model
    with sl.spawn() as doomed, split_of(model, "cpu", doomed) as split, pytest.raises(sl.WorkerLost, match="killed"):
        model[4].does = lambda: kill(doomed)
        split.step(*batch())
    assert_same_state(model, untouched)


@pytest.mark.parametrize("ending", ["dropped", "replaced", "worker closed"])
def test_training_comes_home_without_a_with_block(worker, ending):
    model, host = mlp(), sl.spawn() if ending == "worker closed" else worker
    plain, split = Plain(model), split_of(model, "cpu", host, snapshot_share=0)
    train_both(split, plain)
    if ending == "dropped":
        del split
    elif ending == "replaced":
        split_of(model, "cpu", host)
    else:
        host.close()
    assert_same_state(model, plain.model)


def test_a_closed_split_leaves_nothing_on_the_worker(worker):
    before = stored_on(worker)
    with split_of(mlp(), "cpu", worker) as split:
        split.step(*batch())
        assert stored_on(worker) == before + 8  # Four weights and their momentum.
    assert stored_on(worker) == before


class Carrying(nn.Module):
    """It rebinds a buffer and an attribute after a lookup that a bad index makes fail."""

    def __init__(self):
        super().__init__()
        self.table, self.hidden = nn.Embedding(3, 8), None
        self.register_buffer("average", torch.zeros(8))

    def forward(self, h):
        h = h + self.table(self.indices)
        self.average = 0.9 * self.average + h.detach().mean(0)
        h = h + self.average + (0 if self.hidden is None else self.hidden)
        self.hidden = h.detach().clone()
        return h


@pytest.mark.parametrize("own_loop", [False, True])
def test_training_goes_on_after_a_bad_batch_and_comes_home_after_another(own_loop):
    model, (x, y) = mlp(Carrying()), batch()
    plain, optimizer = Plain(model), sgd(model.parameters())
    options = {} if own_loop else {"loss": F.cross_entropy, "optimizer": sgd}

    def own_step(x, y):
        F.cross_entropy(model(x), y).backward()
        optimizer.step(), optimizer.zero_grad()

    with sl.spawn() as worker, sl.Split(model, "1", ["cpu", worker], **options) as split:
        for index in (1, 2, 0, 9, 1, 2, 9):
            model[3].indices = plain.model[3].indices = torch.full((8,), index)
            for step in (own_step if own_loop else split.step, plain.step):
                with pytest.raises(IndexError) if index == 9 else contextlib.nullcontext():
                    step(x, y)
    assert {type(tensor) for tensor in model.state_dict().values()} == {torch.Tensor}
    assert_same_state(model, plain.model)


def test_an_error_that_nobody_has_met_is_raised_by_close_and_costs_no_weights(worker):
    model, (x, y) = nn.Sequential(nn.Identity(), nn.Linear(6, 3)), batch()
    untouched = Plain(model).model
    with pytest.raises(IndexError), sl.Split(model, "0", ["cpu", worker]):
        for labels in (y, y + 5):
            model.zero_grad()
            F.cross_entropy(model(x), labels).backward()
    assert all(type(parameter) is nn.Parameter and parameter.grad is None for parameter in model.parameters())
    assert_same_state(model, untouched)


def test_a_failed_update_leaves_other_models_on_that_worker_alone(worker):
    class Fails(torch.optim.SGD):
        def step(self):
            bias = self.param_groups[0]["params"][-1].data
            bias.index_select(0, bias.new_full((1,), next(indices), dtype=torch.int64))

    model, indices = mlp(), iter([0, 99])
    plain = Plain(model)
    with split_of(model, "cpu", worker, snapshot_share=0) as bystander:
        train_both(bystander, plain)
        with pytest.raises(sl.RemoteError, match="gone back"), split_of(mlp(), "cpu", worker, optimizer=Fails) as split:
            for _ in range(3):
                split.step(*batch())
        assert bystander.steps == 3
    assert_same_state(model, plain.model)


def test_a_model_that_is_dropped_while_it_is_split_leaves_nothing_on_the_worker(worker):
    before = stored_on(worker)
    sl.place(mlp(), worker)(batch()[0]).sum().backward()
    assert stored_on(worker) == before


def test_the_collector_may_find_a_dropped_split_at_any_moment(worker, monkeypatch):
    """Here that is while a reply is read, and while another thread waits for its turn."""
    model = mlp()
    plain, cycle = Plain(model), [split_of(model, "cpu", worker)]
    train_both(cycle[0], plain)
    channel, read = worker.connection.channel, worker.connection.channel.read
    reader = threading.Thread(target=lambda: model[4].weight.detach().norm().item(), daemon=True)

    def collect_then_read(message):
        if cycle:
            reader.start()
            time.sleep(0.05)
            cycle.clear()
            gc.collect()
        return read(message)

    monkeypatch.setattr(channel, "read", collect_then_read)
    assert worker.run(abs, -1) == 1
    reader.join(30)
    assert not reader.is_alive()
    split_of(model, "cpu", worker).close()
    assert_same_state(model, plain.model)


def test_a_split_may_be_opened_while_another_thread_steps_an_optimizer(worker):
    optimizer, inside, opened = sgd(mlp().parameters()), threading.Event(), threading.Event()
    split_of(mlp(), "cpu", worker).close()

    def hook(*_):
        inside.set()
        opened.wait(30)

    handle = register_optimizer_step_pre_hook(hook)
    with ThreadPoolExecutor(1) as pool:
        step = pool.submit(optimizer.step)
        inside.wait(30)
        split = split_of(model := mlp(), "cpu", worker)
        opened.set()
        try:
            step.result()
        finally:
            handle.remove()
    with split:
        train_both(split, plain := Plain(model))
    assert_same_state(model, plain.model)


def test_an_interrupt_at_any_call_leaves_no_stage_current(worker):
    files = ("routing.py", "inputs.py", "current_stage.py", "wrappers.py")

    def interrupt_at(count):
        def on_event(frame, event, _):
            in_routing = Path(frame.f_code.co_filename).name in files
            in_routing &= frame.f_code.co_name != "<genexpr>"  # Python drops what lands in one that is being closed.
            if in_routing and event == "call" and next(calls) == count:  # Python looks for signals there.
                signal.raise_signal(signal.SIGINT)

        calls = itertools.count()
        sys.setprofile(on_event)
        try:
            model(x)
        except KeyboardInterrupt:
            return True
        finally:
            sys.setprofile(None)

    model, (x, _) = mlp(), batch()
    expected = model(x).detach()
    with sl.Split(model, "1", ["cpu", worker]):
        model(x)
        for count in itertools.takewhile(interrupt_at, itertools.count()):
            assert stages.current is None and current.route is None and not function_mode_count(), count
    with sl.Split(model, "1", ["cpu", worker]):
        assert count > 50 and model(x).equal(expected) and model[4].weight.worker
