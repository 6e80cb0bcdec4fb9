import copy
import threading

import pytest
import torch
from torch import nn

import splitlab as sl
from tests.oracle import assert_same_grads


def modules(output):
    return [(node.op.split("Backward")[0], node.module) for node in sl.graph(output).nodes if node.kind == "operation"]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.act = nn.PReLU(), nn.Tanh()

    def forward(self, x):
        self.aside = self.scale(x).sin()
        return self.act(self.act(x.exp()))


def test_each_node_knows_its_module_and_each_call_is_its_own():
    model = nn.Sequential(Net())
    with sl.record(model):
        loss = model(torch.ones(1, requires_grad=True)) + model[0].aside
    assert modules(loss)[-5:] == [("Sin", "0"), ("Exp", "0"), ("Tanh", "0.act"), ("Tanh", "0.act"), ("Add", None)]
    assert str(sl.graph(loss, depth=2)).count("0.act: Tanh") == 2


def test_a_view_that_is_changed_in_place_keeps_its_module():
    layer = nn.Linear(2, 2)
    with sl.record({"layer": layer}):
        output = layer(torch.ones(2, 2, 2)).relu_()
    assert ("Addmm", "layer") in modules(output)


def test_recordings_combine():
    front, back = nn.Tanh(), nn.Sigmoid()
    with sl.record({"front": front}):
        h = front(torch.ones(1, requires_grad=True))
    with sl.record({"back": back}), sl.record({"front": front}):
        output = front(back(h).exp())
    assert modules(output) == [("Tanh", "front"), ("Sigmoid", "back"), ("Exp", None), ("Tanh", "front")]


def test_a_long_recording_stays_exact():
    act, h = nn.Tanh(), torch.ones(1, requires_grad=True)
    with sl.record({"act": act}):
        for _ in range(5100):
            h = act(h).neg()
    assert modules(h) == [("Tanh", "act"), ("Neg", None)] * 5100


def test_gradients_are_unchanged_and_hooks_go_after_an_error():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.ReLU(inplace=True), nn.Linear(2, 1)), torch.randn(3, 2)
    reference = copy.deepcopy(model)
    with pytest.raises(KeyError), sl.record(model):
        with pytest.raises(RuntimeError):
            model(torch.ones(5))
        loss = model(x).sum()
        raise KeyError
    assert modules(loss)[-2:] == [("Addmm", "2"), ("Sum", None)]
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    loss.backward()
    reference(x).sum().backward()
    assert_same_grads(model, reference)


def test_a_graph_from_two_threads_is_not_called_exact():
    model = nn.ModuleDict({"a": nn.Linear(2, 2), "b": nn.Linear(2, 2)})
    with sl.record(model):
        values = [model["a"](torch.ones(1, 2))]
        thread = threading.Thread(target=lambda: values.append(model["b"](values[0])))
        thread.start()
        thread.join()
    graph = sl.graph(values[1], model, depth=1)
    assert "inferred" in str(graph)
    assert all(source < index for index, node in enumerate(graph.nodes) for source in node.inputs)
