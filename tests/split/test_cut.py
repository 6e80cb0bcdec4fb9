import copy
import dataclasses
import random
from collections import namedtuple

import pytest
import torch
from torch import nn

import splitlab as sl
from tests.oracle import assert_same_grads


class Transpose(nn.Module):
    def forward(self, x):
        return x.mT


class EveryOther(nn.Module):
    def forward(self, x):
        return x.repeat(1, 1, 2)[..., ::2]


@pytest.mark.parametrize("seed", range(30))
def test_gradients_are_bit_identical_wherever_the_cut_falls(seed):
    rng = random.Random(seed)
    kinds = [nn.Tanh, nn.GELU, Transpose, EveryOther, lambda: nn.LayerNorm(17), lambda: nn.BatchNorm1d(17)]
    layers = []
    for _ in range(4):
        layers += [nn.Linear(17, 17), rng.choice([*kinds, lambda: nn.ReLU(inplace=True)])()]
    model = nn.Sequential(*layers)
    reference, x, at = copy.deepcopy(model), torch.randn(5, 17, 17), rng.randrange(1, 9)
    reference(x).sum().backward()
    c = sl.cut(model[:at](x))
    model[at:](c.value).sum().backward()
    c.backward()
    assert_same_grads(model, reference)


Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True, slots=True)
class Box:
    item: torch.Tensor


def test_a_nest_keeps_its_shape_and_its_other_values():
    def front(w):
        h = w.exp()
        return {"pair": Pair(h, h), "box": Box(w * 3), "ids": w.argmax(), "unused": [w.sin()], "name": "text"}

    def back(v):
        return (v["pair"].first.mul_(2) * v["pair"].second).sum() + v["box"].item[v["ids"]]

    w = torch.randn(4, requires_grad=True)
    c = sl.cut(front(w))
    back(c.value).backward()
    assert c.value["name"] == "text"
    assert c.grad["ids"] is None and c.grad["unused"] == [None] and w.grad is None
    c.backward()
    torch.testing.assert_close(w.grad, torch.autograd.grad((2 * w.exp()).square().sum() + 3 * w.max(), w)[0])


def test_the_back_half_can_be_on_another_device(device):
    w = torch.randn(3, requires_grad=True)
    c = sl.cut(w * 2, device=device)
    assert c.value.device.type == device
    c.value.relu_().sum().backward()
    c.backward()
    assert torch.equal(w.grad, 2.0 * (w > 0))


def test_backward_too_early_says_so_and_loses_nothing():
    w = torch.ones(2, requires_grad=True)
    c = sl.cut(w * w)
    with pytest.raises(sl.SplitlabError, match="back half's backward hasn't run"):
        c.backward()
    c.value.sum().backward()
    c.backward()
    assert w.grad.tolist() == [2, 2]
    with pytest.raises(sl.SplitlabError, match="already gone"):
        c.backward()


def test_each_gradient_goes_back_once():
    w = torch.ones(2, requires_grad=True)
    c = sl.cut(w * w)
    for _ in range(2):
        c.value.sum().backward()
        c.value.sum().backward()
        c.backward(retain_graph=True)
    assert w.grad.tolist() == [8, 8]


def test_a_gradient_from_elsewhere_is_matched_by_key():
    w = torch.ones(2, requires_grad=True)
    c = sl.cut({"a": w * 2, "b": w * 3, "c": w * 5})
    with pytest.raises(ValueError, match=r"grad\['b'\] has shape \(3,\)"):
        c.backward({"a": None, "b": torch.ones(3), "c": None})
    with pytest.raises(ValueError, match=r"nested like c\.value"):
        c.backward(torch.ones(2))
    c.backward({"c": None, "b": torch.full((2,), 10.0), "a": torch.ones(2)})
    assert w.grad.tolist() == [32, 32]


def test_a_frozen_front_has_nothing_to_do():
    c = sl.cut(torch.ones(2))
    c.backward()
    assert c.grad is None and not c.value.requires_grad


def test_an_in_place_change_of_one_of_two_views_is_refused():
    h = torch.randn(4, requires_grad=True) * 2
    c = sl.cut((h, h.view(2, 2)))
    (c.value[0].relu_().sum() + c.value[1].sum()).backward()
    with pytest.raises(sl.SplitlabError, match="share memory"):
        c.backward()


def test_there_must_be_a_tensor():
    with pytest.raises(TypeError, match="no tensor to cut in this Linear"):
        sl.cut(nn.Linear(1, 1))
