"""Layers that aren't made of plain operators on plain tensors, through each helper that stands in autograd's way."""

import functools
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import flex_attention as flex

import splitlab as sl
from tests.oracle import assert_same_grads, assert_same_state
from tests.torchscript import needs_torchscript

WIDTH = 16
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:`torch.jit.")
# Decay tells a gradient of zeros from None.
SGD = functools.partial(torch.optim.SGD, lr=0.1, weight_decay=0.1)


class Cond(nn.Module):
    """Each branch closes over a layer, and the first over an activation too."""

    def __init__(self):
        super().__init__()
        self.taken, self.other = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("switch", torch.tensor(True))

    def forward(self, x):
        gate = x.sigmoid()
        return torch.cond(self.switch, lambda h: self.taken(h) * gate, lambda h: self.other(h), (x.tanh(),))


class Flex(nn.Module):
    """On a CPU, flex_attention has no backward."""

    def forward(self, x):
        query = x.detach().view(-1, 1, 4, 4)
        return x * flex.flex_attention(query, query, query, lambda score, b, h, q, k: score + q - k).flatten(1)


class Jagged(nn.Module):
    def forward(self, x):
        nested = torch.nested.nested_tensor_from_jagged(x.reshape(-1, 4), 4 * torch.arange(len(x) + 1))
        return nested.sin().values().reshape(-1, WIDTH)


class Mkldnn(nn.Module):
    def forward(self, x):
        return x.to_mkldnn().relu().to_dense()


def traced():
    return torch.jit.trace(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()), torch.ones(2, WIDTH))


def scripted():
    return torch.jit.script(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()))


class Net(nn.Module):
    def __init__(self, layer):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.layer, self.after = nn.Linear(WIDTH, WIDTH), layer(), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, 3)

    def forward(self, x):
        return self.head(self.after(self.layer(self.first(x))))


MKLDNN = pytest.param(Mkldnn, marks=pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no MKLDNN"))
TORCHSCRIPT = [pytest.param(layer, marks=needs_torchscript) for layer in (traced, scripted)]


@pytest.fixture(params=[Cond, Flex, Jagged, MKLDNN, *TORCHSCRIPT])
def case(request):
    """A model, its twin and a batch."""
    return Net(request.param), Net(request.param), torch.randn(8, WIDTH), torch.randint(3, (8,))


TRAINERS = {
    "here": lambda model, worker: sl.Split(model, "first", ["cpu", "cpu"], F.cross_entropy, SGD),
    "on a worker": lambda model, worker: sl.Split(model, "first", ["cpu", worker], F.cross_entropy, SGD),
    "in parts": lambda model, worker: sl.Split(model, "first", ["cpu", worker], F.cross_entropy, SGD, microbatches=2),
    "relay": lambda model, worker: sl.Relay(model, ["cpu", worker], F.cross_entropy, SGD),
    "relay inputs": lambda model, worker: sl.Relay(model, ["cpu", worker], F.cross_entropy, SGD, send="inputs"),
}


@pytest.mark.parametrize("way", TRAINERS)
def test_training(case, way, worker):
    model, twin, x, y = case
    optimizer = SGD(twin.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        F.cross_entropy(twin(x), y).backward()
        optimizer.step()
    with TRAINERS[way](model, worker) as trainer:
        trainer.step(x, y)
        trainer.step(x, y)
    assert_same_state(model, twin, 1e-5)


@pytest.mark.parametrize("at", ["first", "after"])
def test_stages(case, at):
    model, twin, x, y = case
    front, back = sl.stages(model, at, x)
    for output in back(front(x)), twin(x):
        F.cross_entropy(output, y).backward()
    assert_same_grads(model, twin, 1e-6)


@pytest.mark.parametrize("dropout", [0, 1e-9])
def test_frozen_loss(case, dropout):
    model, twin, x, y = case

    def losses(z, y):
        return F.cross_entropy(model.head(model.after(F.dropout(model.layer(z), dropout))), y, reduction="none")

    sl.frozen_loss(losses, model.first(x), y, chunks=2).mean().backward()
    F.cross_entropy(twin(x), y).backward()
    assert_same_grads(model.first, twin.first, 1e-6)


def test_task_gradients(case):
    model, twin, x, y = case

    def losses(net):
        output = net(x)
        return [F.cross_entropy(output, y), output.square().mean()]

    expected = [torch.autograd.grad(losses(twin)[task], twin.first.weight)[0].norm() for task in (0, 1)]
    torch.testing.assert_close(sl.task_grad_norms(losses(model), model.first.weight), expected)
    sl.GradNorm(model.first).backward(losses(model))
    sum(losses(twin)).backward()
    assert_same_grads(model, twin, 1e-6)


def test_a_split_trains_what_a_score_mod_closes_over(monkeypatch):
    class Biased(nn.Module):
        def __init__(self):
            super().__init__()
            self.bias = nn.Parameter(torch.randn(4, 4))

        def forward(self, x):
            query = x.view(-1, 1, 4, 4)
            return self.attend(query).flatten(1)

        def attend(self, query):
            return flex.flex_attention(query, query, query, lambda score, b, h, q, k: score + self.bias[q, k])

    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)  # As on a GPU.
    model, twin, x = Net(Biased), Net(Biased), torch.randn(8, WIDTH)
    twin.layer.attend = lambda query: F.scaled_dot_product_attention(query, query, query, twin.layer.bias)
    with sl.Split(model, "first", ["cpu", "cpu"]):
        model(x).square().mean().backward()
    twin(x).square().mean().backward()
    assert_same_grads(model, twin, 1e-5)


FIRST_CALL = """
import torch, splitlab as sl

class Cond(torch.nn.Linear):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: x @ self.weight, lambda x: -x @ self.weight, (x,))

class Net(torch.nn.ModuleList):
    def forward(self, x):
        return self[1](self[0](x))

model, x = Net([Cond(4, 4), Cond(4, 4)]), torch.ones(2, 4)
front, back = sl.stages(model, "0", x)
assert torch.equal(back(front(x)), model(x))
"""


def test_a_cond_that_is_the_first_to_use_the_compiler():
    subprocess.run([sys.executable, "-c", FIRST_CALL], check=True, timeout=120)
