"""Users' hooks between the heads and the shared layer."""

import pytest
import torch
from pytest import approx

import splitlab as sl
from tests.multitask.naive import plain_norms
from tests.multitask.nets import Plain, step, twins
from tests.oracle import assert_same_grads


def on_output(module, action):
    module.register_forward_hook(lambda _, args, out: action(out) and None)


@pytest.mark.parametrize("route", ["backward", "heads"])
def test_hooks_that_only_look_fire_once_with_the_plain_gradient(route):
    model, reference, x = twins(Plain)
    seen, outputs = {model: [], reference: []}, []
    for net, grads in seen.items():
        net.last.register_full_backward_hook(lambda _, inputs, outputs, grads=grads: grads.append(outputs[0]))
        net.last.weight.register_hook(grads.append)
        on_output(net.last, lambda out, grads=grads: (out.register_hook(grads.append), out.retain_grad()))
        on_output(net.last, outputs.append)
    gradnorm = sl.GradNorm(model.last)
    step(route, gradnorm, model, x)
    sum(reference(x)).backward()
    torch.testing.assert_close(seen[model], seen[reference])
    torch.testing.assert_close(outputs[0].grad, outputs[1].grad)
    plain, _, _ = twins(Plain)
    assert gradnorm.history[0].norms == approx(plain_norms(plain(x), plain.shared))


@pytest.mark.parametrize("hook", [lambda g: g * 0.25, lambda g: g.mul_(3), lambda g: g.clamp(-0.05, 0.05)])
@pytest.mark.parametrize("place", ["features", "layer", "weight"])
@pytest.mark.parametrize("tasks", [1, 3])
def test_a_hook_that_changes_the_gradient_changes_the_norms_as_in_plain_pytorch(hook, place, tasks):
    def losses(net):
        features = net.features(x)
        if place == "features":
            features.register_hook(hook)
        return [head(features) for head in net.heads[:tasks]]

    model, reference, x = twins(Plain)
    for net in model, reference:
        if place == "layer":
            on_output(net.last, lambda out: out.register_hook(hook))
        elif place == "weight":
            net.last.weight.register_hook(hook)
    expected = plain_norms(losses(reference), reference.shared)
    assert torch.stack(sl.task_grad_norms(losses(model), model.last)).tolist() == approx(expected)
    gradnorm = sl.GradNorm(model.last)
    gradnorm.backward(losses(model))
    assert gradnorm.history[0].norms == approx(expected)
    sum(losses(reference)).backward()
    assert_same_grads(model, reference)


@pytest.mark.parametrize("case", ["module hook", "heads"])
def test_a_change_that_cant_be_repeated_is_refused_after_a_whole_backward(case):
    model, reference, x = twins(Plain)
    for net in model, reference:
        if case == "heads":
            on_output(net.last, lambda out: out.register_hook(lambda grad: 2 * grad))
        else:
            net.last.register_full_backward_pre_hook(lambda _, grads: (2 * grads[0],))
    gradnorm = sl.GradNorm(model.last)
    with pytest.raises(sl.SplitlabError, match="changes the gradient"):
        step("heads" if case == "heads" else "backward", gradnorm, model, x)
    sum(reference(x)).backward()
    assert_same_grads(model, reference, tol=1e-12)
    assert not gradnorm.history


@pytest.mark.parametrize("measure", [False, True])
def test_a_home_made_checkpoint_that_hides_a_use_of_shared_is_refused(measure):
    model, _, x = twins(Plain)

    class Hidden(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            ctx.h = h.detach().requires_grad_()
            return model.last(h)

        @staticmethod
        def backward(ctx, grad):
            with torch.enable_grad():
                model.last(ctx.h).backward(grad)
            return ctx.h.grad

    features = model.last(Hidden.apply(model.first(x)))
    losses = [head(features) for head in model.heads]
    with pytest.raises(sl.SplitlabError, match="backward pass of its own"):
        sl.task_grad_norms(losses, [model.first, model.last]) if measure else sl.GradNorm(model.last).backward(losses)
