"""Backward reads what was written through `.data`, as it does in plain PyTorch."""

import copy
import functools
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import splitlab as sl
from tests.oracle import assert_same_grads, assert_same_state
from tests.split.training import Plain, batch, mlp, sgd, stored_on, train_both


def assign(tensor):
    tensor.data = tensor.data.round(decimals=1)


def write(tensor):
    tensor.data.mul_(0.9)


def write_to_a_view(tensor):
    tensor[..., :2].data.mul_(0.9)


def write_through_numpy(tensor):
    tensor.detach().numpy()[...] *= 0.9


EDITS = [assign, write, write_to_a_view, write_through_numpy]
TARGETS = {
    "the cut's output": lambda layer, h: h,
    "a saved input": lambda layer, h: h * 2,
    "a saved output": lambda layer, h: h.sigmoid(),
    "a weight": lambda layer, h: layer.bias,
    "a weight whose view is saved": lambda layer, h: layer.weight,
}


class Editing(nn.Linear):
    def forward(self, h):
        target = self.target(self, h)
        before = super().forward(h * target.mean(0)) * (1 if target is self.weight else target)
        self.edit(target)
        return before + super().forward(h)


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("remote", [0, 1])
@pytest.mark.parametrize(
    "kind",
    [functools.partial(sl.Split, at="1"), sl.Relay, functools.partial(sl.Relay, send="inputs")],
    ids=["Split", "saved", "inputs"],
)
def test_an_edit_after_a_use(worker, kind, remote, target, edit):
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), Editing(8, 8), nn.Linear(8, 3))
    model[2].target, model[2].edit = TARGETS[target], edit
    plain, devices = Plain(model), [worker if index == remote else "cpu" for index in range(2)]
    with kind(model, devices=devices, loss=F.cross_entropy, optimizer=sgd) as trainer:
        train_both(trainer, plain)
    assert_same_state(model, plain.model, tol=1e-6)


class EditingInBackward(nn.Linear):
    def forward(self, h):
        target = self.target(self, h)
        before = super().forward(h * target.mean(0)) * (1 if target is self.weight else target)
        before.register_hook(lambda _: self.edit(target))
        return before.tanh() + super().forward(h)


def editing_in_backward(target, edit):
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), EditingInBackward(8, 8), nn.Linear(8, 3))
    model[2].target, model[2].edit = TARGETS[target], edit
    return model


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("remote", [0, 1])
def test_an_edit_by_a_hook_between_two_uses_in_backward(worker, remote, target, edit):
    model = editing_in_backward(target, edit)
    plain, devices = Plain(model), [worker if index == remote else "cpu" for index in range(2)]
    with sl.Split(model, "1", devices, F.cross_entropy, sgd) as trainer:
        train_both(trainer, plain)
    assert_same_state(model, plain.model, tol=1e-6)


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("remote", [0, 1])
@pytest.mark.parametrize("send", ["saved", "inputs"])
def test_a_relay_follows_such_an_edit_of_a_weight_and_refuses_others(worker, send, remote, target, edit):
    model = editing_in_backward(target, edit)
    plain, devices = Plain(model), [worker if index == remote else "cpu" for index in range(2)]
    with sl.Relay(model, devices, F.cross_entropy, sgd, send=send) as relay:
        if "weight" in target:
            train_both(relay, plain)
        else:
            with pytest.raises(sl.SplitlabError, match=r"\.data or NumPy during backward.*Edit a clone"):
                relay.step(*batch())
    assert_same_state(model, plain.model, tol=1e-6)


@pytest.mark.parametrize("remote", [0, 1])
def test_a_relay_refuses_an_edit_of_the_batch_in_backward(worker, remote):
    model, (x, y) = mlp(), batch()
    model[-1].weight.register_hook(lambda _: write(x))
    relay = sl.Relay(model, [worker if index == remote else "cpu" for index in range(2)], F.cross_entropy, sgd)
    with relay, pytest.raises(sl.SplitlabError, match="during backward"):
        relay.step(x, y)


class Tied(nn.Module):
    """The back saves the cut's output, a view of it, and the front's weight. The front saves its own output."""

    def __init__(self):
        super().__init__()
        self.front, self.back = nn.Sequential(nn.Linear(6, 6), nn.Tanh()), nn.Linear(6, 6)

    def forward(self, x):
        self.x, self.h = x, self.front(x)
        hidden = self.back(self.h.view(2, 4, 6)).relu_().flatten(0, 1)
        hidden = F.linear(hidden * self.h, self.front[0].weight) * self.front[0].bias
        return hidden.mul_(self.h).tanh()


BETWEEN = {
    "the input": lambda model: model.x,
    "the cut's output": lambda model: model.h,
    "a tied weight": lambda model: model.front[0].weight,
    "a tied bias": lambda model: model.front[0].bias,
    "the back's weight": lambda model: model.back.weight,
}


def edit_between(model, edit, target):
    torch.manual_seed(1)
    for _ in range(2):
        x, y = batch()
        loss = F.cross_entropy(model(x.requires_grad_()), y)
        for _ in range(2):
            edit(BETWEEN[target](model))
            loss.backward(retain_graph=True)


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("target", BETWEEN)
@pytest.mark.parametrize("remote", [0, 1])
def test_an_edit_between_forward_and_backward(worker, remote, target, edit):
    plain = copy.deepcopy(model := Tied())
    with sl.Split(model, "front", [worker if index == remote else "cpu" for index in range(2)]):
        for each in (model, plain):
            edit_between(each, edit, target)
    assert_same_grads(model, plain, 1e-6)


def penalty_of(model, x):
    grads = torch.autograd.grad(model(x).square().sum(), list(model.parameters()), create_graph=True)
    return sum(grad.square().sum() for grad in grads)


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("remote", [0, 1])
def test_an_edit_before_a_double_backward_is_refused_and_a_look_is_not(worker, remote, edit):
    plain, x = copy.deepcopy(model := Tied()), batch()[0]
    with sl.Split(model, "front", [worker if index == remote else "cpu" for index in range(2)]):
        for each in (model, plain):
            penalty = penalty_of(each, x)
            each.h.detach().numpy()
            penalty.backward()
        assert_same_grads(model, plain, 1e-4)
        penalty = penalty_of(model, x)
        edit(model.h)
        with pytest.raises(sl.SplitlabError, match=r"shape \(8, 6\).*\.data or NumPy.*create_graph=True.*Edit a clone"):
            penalty.backward()


@pytest.mark.parametrize("edit", [write, write_to_a_view])
@pytest.mark.parametrize("target", BETWEEN)
@pytest.mark.parametrize("held", ["the copy", "the original"])
def test_an_edit_between_forward_and_backward_with_a_gpu_in_this_process(device, held, target, edit):
    plain, kept = copy.deepcopy(model := Tied()), []
    if held == "the original":
        model.front[1].register_forward_hook(lambda _, __, out: kept.append(out))
        model.register_forward_hook(lambda *_: setattr(model, "h", kept[-1]))
    with sl.Split(model, "front", ["cpu", device]):
        for each in (model, plain):
            edit_between(each, edit, target)
    assert_same_grads(model, plain, 1e-5)


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("target", ["input", "output"])
def test_an_edit_of_what_a_placed_module_took_or_gave(worker, target, edit):
    model, x = nn.Sequential(nn.Linear(6, 8), nn.Tanh()), batch()[0]
    plain = copy.deepcopy(model)
    with sl.place(model, worker) as placed:
        for each in (placed, plain):
            output = each(given := x.clone())
            loss = output.square().sum()
            edit(given if target == "input" else output)
            del given, output
            loss.backward()
    assert_same_grads(model, plain)


def test_an_edit_through_an_array_from_before_the_split(worker):
    plain = copy.deepcopy(model := mlp())
    arrays, (x, y) = [each[2].weight.detach().numpy() for each in (model, plain)], batch()
    with sl.Split(model, "1", ["cpu", worker]):
        for each, array in zip((model, plain), arrays, strict=True):
            loss = F.cross_entropy(each(x), y)
            array *= -2
            loss.backward()
    assert_same_grads(model, plain)


@pytest.mark.parametrize("backward", [True, False])
def test_a_copy_and_its_original_are_freed_with_what_the_graph_saved(worker, backward):
    model, kept = mlp(), []
    model[1].register_forward_hook(lambda _, __, out: kept.append(weakref.ref(out.untyped_storage())))
    with sl.Split(model, "1", ["cpu", worker]):
        F.cross_entropy(model((x := batch())[0]), x[1]).backward()
        before, loss = stored_on(worker), F.cross_entropy(model(x[0]), x[1])
        if backward:
            loss.backward()
        else:
            loss = loss.detach()
        gc.collect()
        assert kept[-1]() is None and stored_on(worker) == before + 1


def test_a_pass_that_adds_to_what_has_crossed_is_freed_without_a_backward(worker):
    class Residual(nn.Linear):
        def forward(self, h):
            kept.append(weakref.ref(h.untyped_storage()))
            return h.add_(h + self.bias)

    model, kept = nn.Sequential(nn.Linear(6, 8), Residual(8, 8)), []
    with sl.Split(model, "0", ["cpu", worker]):
        model(batch()[0])
        gc.collect()
        assert kept[0]() is None


def test_a_batch_that_numpy_shares_is_sent_once_and_may_be_edited_in_forward(worker):
    model, (x, y) = mlp(), batch()
    arrays = {id(model[2]): x.clone().numpy()}
    with sl.Relay(model, ["cpu", worker], F.cross_entropy, sgd, send="inputs") as relay:
        relay.backward(x, y)
        usual = relay.last.sent
        relay.backward(torch.from_numpy(arrays[id(model[2])]), y)
        assert relay.last.sent == usual
        relay.zero_grad()
        model[2].register_forward_hook(lambda layer, *_: arrays[id(layer)].fill(1))
        plain = Plain(model)
        arrays[id(plain.model[2])] = x.clone().numpy()
        for trainer in (relay, plain):
            trainer.backward(torch.from_numpy(arrays[id(trainer.model[2])]), y)
        assert_same_grads(model, plain.model)
