import copy
import functools
import random
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import splitlab as sl
from splitlab.course.models import ResNet18
from tests.architectures import gpt2
from tests.oracle import assert_same_state
from tests.torchscript import needs_torchscript


def function(forward, backward):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, grad):
            return backward(*ctx.saved_tensors, grad)

    return Custom.apply


RIGHT = {
    "in place": lambda: (nn.ReLU(inplace=True), torch.randn(4, 3)),
    "bias before batch norm": lambda: (nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), torch.randn(5, 3)),
    "lstm": lambda: (nn.LSTM(3, 4, 2), torch.randn(5, 2, 3)),
    "attention": lambda: (nn.TransformerEncoderLayer(8, 2, 16), torch.randn(5, 2, 8)),
    "sparse embedding": lambda: (nn.Embedding(5, 3, sparse=True), torch.tensor([1, 1, 4])),
    "labels": lambda: (F.cross_entropy, torch.randn(4, 3), torch.tensor([0, 1, 2, 0])),
    "complex": lambda: (lambda z: torch.fft.fft(z).conj() * z, torch.randn(4, dtype=torch.cfloat)),
    "half": lambda: (nn.Linear(3, 2).bfloat16(), torch.randn(2, 3).bfloat16()),
    "casts": lambda: (lambda x: x.float().softmax(0, dtype=torch.float32) @ torch.eye(3), torch.randn(3)),
    "closure": lambda: (lambda x, layer=nn.Linear(3, 2): layer(x), torch.randn(3)),  # noqa: B008
    "masked": lambda: (lambda x: x.masked_fill(torch.eye(3).bool(), -torch.inf).log_softmax(1), torch.randn(3, 3)),
    "large": lambda: (torch.square, 1e9 * torch.randn(3)),
    "flat point": lambda: (lambda x: x**3, torch.zeros(3)),
    "constant": lambda: (lambda x: x.softmax(0).sum() - 1, torch.randn(9)),
    "near a kink": lambda: (torch.relu, torch.tensor([3e-7, -3e-7])),
    "sharp": lambda: (torch.log, torch.tensor([1e-8, 1e-5])),
    "far out": lambda: (torch.sin, torch.tensor([1e5, 3e6])),
    "scalar": lambda: (torch.sin, torch.tensor(1.0)),
    "strided": lambda: (torch.cumsum, torch.randn(3, 1).expand(3, 4).t(), 1),
    "method": lambda: (nn.Linear(3, 2).forward, torch.randn(3)),
    "resnet": lambda: (ResNet18(width=2).eval(), torch.randn(1, 3, 16, 16)),
}


@pytest.mark.parametrize("case", RIGHT)
def test_a_right_backward_passes(case):
    verdict = sl.check_gradients(*RIGHT[case]())
    assert verdict, verdict


def test_gpt2_passes_with_its_dropout_and_its_cast_to_float32():
    ids = torch.randint(101, (2, 4))
    verdict = sl.check_gradients(gpt2(n_layer=1), ids, labels=ids)
    assert verdict
    assert "random" in verdict.message


@pytest.mark.parametrize("seed", range(20))
def test_it_agrees_with_gradcheck_and_finds_the_one_wrong_entry_of_a_jacobian(seed):
    torch.manual_seed(seed)
    rows, columns = torch.randint(1, 12, (2,)).tolist()
    matrix = torch.randn(rows, columns, dtype=torch.double)
    row, column = int(torch.randint(rows, ())), int(torch.randint(columns, ()))
    claimed = matrix.clone()
    claimed[row, column] *= [1, 1.0001, 1.02, -1][seed % 4]
    fn = function(lambda x: matrix @ x, lambda x, grad: grad @ claimed)
    x = torch.randn(columns, dtype=torch.double, requires_grad=True)
    verdict = sl.check_gradients(fn, x)
    assert bool(verdict) == torch.autograd.gradcheck(fn, x, raise_exception=False) == (seed % 4 < 2)
    if not verdict:
        assert f"d output[{row}] / d input[{column}]" in verdict.message
        assert (verdict.backward, verdict.numeric) == pytest.approx(
            (claimed[row, column].item(), matrix[row, column].item())
        )


def test_one_wrong_entry_among_many(device):
    factor = torch.ones(300, 300, device=device)
    factor[123, 45] = 1.1
    fn = function(torch.exp, lambda x, grad: grad * x.exp() * factor)
    verdict = sl.check_gradients(fn, torch.rand(300, 300, device=device))
    assert (verdict.cause, verdict.index) == ("wrong", (123, 45))


FAULTS = {
    "tiny but wrong": ("wrong", function(lambda x: 1e-9 * x, lambda x, grad: 2e-9 * grad), [1.0]),
    "straight through": ("wrong", lambda x: x + (x.round() - x).detach(), [0.3]),
    "wrong, and on a kink": ("wrong", function(torch.relu, lambda x, grad: 0.7 * grad * (x > 0)), [0.0]),
    "ignores grad_output": ("not linear", function(lambda x: x.square().sum(), lambda x, grad: 2 * x), [1.0, 2.0]),
    "detached": ("cut", lambda x: x.detach().sin(), [1.0]),
    "where": ("unstable", lambda x: torch.where(x > 0, x.sqrt(), 0), [-1.0, 1.0]),
    "relu at 0": ("kink", torch.relu, [1.0, 0.0]),
    "sign at 0": ("kink", torch.sign, [0.0]),
    "sqrt at 0": ("kink", torch.sqrt, [0.0]),
    "a tie": ("kink", lambda x: x.max(0).values, [1.0, 1.0]),
    "numpy float32": (
        "rough",
        function(lambda x: torch.from_numpy(x.detach().numpy().astype("f") ** 2 + 9), lambda x, grad: 2 * x * grad),
        [0.7, 1.3, 2.9, 0.1, 0.2],
    ),
    "a generator of its own": ("random", functools.partial(lambda rng, x: x * rng.random(), random.Random(0)), [1.0]),
    "overflow": ("nan", lambda x: (1 + x.exp()).log(), [1.0, 800.0]),
    "nan": ("nan", torch.log, [1.0, -1.0]),
}


@pytest.mark.parametrize("case", FAULTS)
def test_it_names_the_cause(case):
    cause, fn, x = FAULTS[case]
    verdict = sl.check_gradients(fn, torch.tensor(x))
    assert not verdict
    assert verdict.cause == cause, verdict


def test_pythons_random_is_held_fixed_too():
    assert sl.check_gradients(lambda x: x * random.random(), torch.ones(1))


def test_it_names_a_parameter_and_a_nested_input():
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.tensor(3.0))

        def forward(self, x):
            return x * self.gain.data

    assert sl.check_gradients(nn.Sequential(Scale()), torch.ones(2)).name == "0.gain"
    batch = {"a": torch.ones(2), "b": torch.ones(2)}
    assert sl.check_gradients(lambda batch: batch["a"] * batch["b"].detach(), batch=batch).name == "batch['b']"
    batch["a"].requires_grad_()
    assert sl.check_gradients(lambda batch: batch["a"] * batch["b"].detach(), batch)


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*jit.script")
def test_a_script_module():
    assert sl.check_gradients(torch.jit.script(nn.Linear(3, 2)), torch.randn(3))


def test_a_target_that_cannot_be_varied_gets_the_way_out():
    with pytest.raises(RuntimeError, match="just the inputs to check"):
        sl.check_gradients(nn.BCELoss(), torch.rand(3), torch.ones(3))
    assert sl.check_gradients(nn.BCELoss(), torch.rand(3).requires_grad_(), torch.ones(3))


def test_it_leaves_the_module_the_input_and_the_random_stream_alone():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout())
    reference, x = copy.deepcopy(model), torch.randn(4, 3)
    model.cached = model[1](x)
    x_before, state = x.clone(), torch.get_rng_state()
    with torch.inference_mode():
        assert sl.check_gradients(model, x)
    assert_same_state(model, reference)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert torch.equal(x, x_before) and not x.requires_grad
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "message"),
    [
        ((torch.ones(2),), {}, TypeError, "module or a function"),
        ((torch.neg, torch.ones(2).long()), {}, ValueError, "nothing to check"),
        ((torch.argmax, torch.ones(2)), {}, TypeError, "torch.int64"),
        ((torch.neg, torch.ones(2)), {"eps": 0}, ValueError, "eps must be above 0"),
        ((torch.neg, torch.ones(2, device="meta")), {}, ValueError, "input is on the meta device"),
        ((nn.LazyLinear(2), torch.ones(2)), {}, ValueError, "Run the module once"),
    ],
)
def test_bad_arguments(args, kwargs, error, message):
    with pytest.raises(error, match=message):
        sl.check_gradients(*args, **kwargs)


class Logistic(nn.Module):
    def forward(self, x):
        return x.exp() / (1 + x.exp())


@pytest.mark.parametrize("fn", [Logistic(), lambda x: 1 / (1 + x.exp()), lambda x: (-x).softmax(0).log()])
@pytest.mark.parametrize(("dtype", "far"), [(torch.float32, 110.0), (torch.float16, 20.0)])
def test_a_backward_that_is_finite_only_in_float64_fails(fn, dtype, far):
    x = torch.tensor([far, 0.5], dtype=dtype, requires_grad=True)
    assert not torch.autograd.grad(fn(x).sum(), x)[0].isfinite().all()
    verdict = sl.check_gradients(fn, x)
    assert (verdict.cause, verdict.name, verdict.index) == ("precision", "x", (0,))
    assert str(dtype) in verdict.message
    assert sl.check_gradients(fn, x.double()) and sl.check_gradients(fn, x / far)


def test_a_forward_that_is_finite_only_in_float64_fails():
    verdict = sl.check_gradients(lambda x: x * x, torch.tensor([1.0, 300.0]).half())
    assert verdict.cause == "precision" and "Forward gives inf for output[1]" in verdict.message


def test_it_says_when_only_float64_ran():
    verdict = sl.check_gradients(nn.Linear(2, 2), torch.ones(2).double())
    assert verdict and "In its own types it raises" in verdict.message


def test_a_module_that_the_function_closes_over_keeps_its_buffers():
    class Rebinding(nn.BatchNorm1d):
        def forward(self, x):
            self.running_var = self.running_var + 1
            return super().forward(x)

    model = nn.Sequential(nn.Linear(3, 3), Rebinding(3), nn.BatchNorm1d(3))
    reference, buffers = copy.deepcopy(model), list(model.buffers())
    assert sl.check_gradients(lambda x: model(x).sin(), torch.randn(4, 3))
    assert_same_state(model, reference)
    assert all(now is before for now, before in zip(model.buffers(), buffers, strict=True))


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def encode(self, x):
        self.total += x.detach()
        return x * 2


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: lambda x: model.encode(x),
        lambda model: lambda x, models=[model]: models[0].encode(x),
        lambda model: functools.partial(model.encode),
        lambda model: functools.partial(lambda holder, x: holder.model.encode(x), types.SimpleNamespace(model=model)),
    ],
)
def test_it_keeps_them_too_if_only_a_method_is_called(wrap):
    model = Tally()
    assert sl.check_gradients(wrap(model), torch.ones(3))
    assert not model.total.any()


class Scale(nn.Module):
    def __init__(self, size, claimed=1.0):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3))
        self.scaled = function(lambda w: size * w.sin(), lambda w, grad: claimed * size * w.cos() * grad)

    def forward(self, x):
        return x + self.scaled(self.weight)


@pytest.mark.parametrize("wrong", range(7))
def test_a_small_wrong_gradient_does_not_hide_behind_large_right_ones(wrong):
    model = nn.Sequential(*(Scale(0.01, 1.1) if index == wrong else Scale(100) for index in range(7)))
    assert sl.check_gradients(model, torch.ones(3)).name == f"{wrong}.weight"


def test_a_right_model_takes_the_same_few_runs_however_many_tensors_it_has():
    runs = []
    model = nn.Sequential(*(Scale(1) for _ in range(30)))
    model.register_forward_hook(lambda *_: runs.append(1))
    assert sl.check_gradients(model, torch.ones(3))
    assert len(runs) == 5


@pytest.mark.parametrize("factor", [2, 1])
def test_an_adapter_whose_hook_refers_to_its_module_is_checked(factor):
    layer, double = nn.Linear(3, 3), function(lambda x: 2 * x, lambda x, grad: factor * grad)
    layer.adapter, layer.norm = nn.Parameter(torch.randn(3, 3)), nn.BatchNorm1d(3)
    layer.register_forward_hook(lambda _, args, output: layer.norm(output + args[0] @ double(layer.adapter)))
    before, parameters = copy.deepcopy(layer), list(layer.parameters())
    assert sl.check_gradients(layer, torch.randn(5, 3)).name == (None if factor == 2 else "adapter")
    assert_same_state(layer, before)
    assert all(now is then for now, then in zip(layer.parameters(), parameters, strict=True))


def test_a_function_that_closes_over_its_input_is_refused():
    layer = nn.Linear(3, 2)
    with pytest.raises(sl.SplitlabError, match="closes over weight"):
        sl.check_gradients(lambda weight: layer(torch.ones(3)), layer.weight)
