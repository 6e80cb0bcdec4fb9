import pytest
import torch
import torch.nn.functional as F
from torch import nn

from splitlab.course.lessons import missing


@pytest.mark.parametrize("choice", missing.CHOICES)
def test_only_the_choices_that_pass_a_gradient_find_the_word(choice):
    run = missing.search(choice)
    expected = {"one_hot(argmax)": {None}, "torch.tensor(soft)": {None}, "soft.round()": {0}}
    if choice in expected:
        assert set(run.norms) == expected[choice] and len(set(run.errors)) == 1
    assert (run.word == missing.SECRET) == (choice not in expected)


def test_a_sharp_softmax_is_too_flat_to_find_it():
    assert missing.search("straight-through", 0.01).word != missing.SECRET


def test_the_pictures_and_every_control_work_and_leave_the_random_stream_alone():
    stream = torch.get_rng_state()
    assert missing.opening().png().startswith(b"\x89PNG")
    explorer = missing.explorer()
    pictures = {bytes(explorer.image.value)}
    for name, values in (("temperature", (0.01, 10)), ("choice", list(missing.CHOICES)[:4])):
        for value in values:
            explorer.controls[name].value = value
            assert explorer.status.value == ""
            pictures.add(bytes(explorer.image.value))
    assert len(pictures) == 7
    assert torch.equal(torch.get_rng_state(), stream)


@pytest.mark.parametrize(
    ("clears", "weight_of", "hint"),
    [(True, torch.Tensor.detach, "no penalty"), (False, lambda weight: weight, "own batch's gradient")],
)
def test_a_half_repaired_loop_gets_a_hint(clears, weight_of, hint):
    def train(model, optimizer, batches):
        for x, y in batches:
            if clears:
                optimizer.zero_grad()
            (F.mse_loss(model(x), y) + 0.1 * weight_of(model.weight).abs().sum()).backward()
            optimizer.step()

    assert hint in missing.check_train(train).message


@pytest.mark.parametrize(
    ("container", "dim", "hint"),
    [(list, 1, "was given 3"), (nn.ModuleList, -1, "score.weight never"), (nn.ModuleList, 0, "rest of its batch")],
)
def test_a_half_repaired_model_gets_a_hint(container, dim, hint):
    class Pooler(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = container([nn.Linear(8, 8), nn.Linear(8, 8)])
            self.score, self.head = nn.Linear(8, 1, bias=False), nn.Linear(8, 3)

        def forward(self, x):
            x = self.layers[1](self.layers[0](x).tanh())
            return self.head((self.score(x).softmax(dim) * x).sum(1))

    assert hint in missing.check_pooler(Pooler).message


@pytest.mark.parametrize(
    ("formula", "hint"),
    [
        (lambda grad, x: grad * x.sinh(), "slope is wrong"),
        (lambda grad, x: x.tanh(), "plays no part"),
        (lambda grad, x: grad * x.sinh() / x.cosh(), "gives nan"),
    ],
)
def test_a_wrong_backward_gets_a_hint(formula, hint):
    class LogCosh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.cosh().log()

        @staticmethod
        def backward(ctx, grad):
            return formula(grad, *ctx.saved_tensors)

    assert hint in missing.check_log_cosh(LogCosh).message
