"""Users' hooks between the heads and the shared layer."""

import pytest
import torch
from pytest import approx

import splitlab as sl
from tests.multitask.naive import plain_norms
from tests.multitask.nets import Checkpointed, Plain, seeded, step, twins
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


def retaining(net):
    """A list that will hold each module's outputs, all with retain_grad()."""
    outputs = []
    for module in net.first, net.last, *net.outs:
        on_output(module, lambda out: out.requires_grad and (out.retain_grad(), outputs.append(out)))
    return outputs


@pytest.mark.parametrize("measure", [sl.task_grad_norms, sl.task_grad_cosines])
@pytest.mark.parametrize("places", [[], ["after"]])
@pytest.mark.parametrize("at", ["layer", "activation"])
def test_measuring_adds_nothing_to_a_tensor_that_retains_its_gradient(at, places, measure):
    model, reference, x = twins(Checkpointed, places, True)
    ours, theirs = retaining(model), retaining(reference)
    losses = seeded(model, x)
    measure(losses, model.last if at == "layer" else ours[2])
    assert not any(out.grad is not None and out.grad.any() for out in ours)
    sum(losses).backward(), sum(seeded(reference, x)).backward()
    torch.testing.assert_close([out.grad for out in ours], [out.grad for out in theirs], rtol=0, atol=0)


@pytest.mark.parametrize("case", ["hook", "penalty"])
def test_repeating_a_tensors_hooks_adds_nothing_to_what_it_retains(case):
    model, reference, x = twins(Plain)
    retained = []
    for net, total in (model, sl.GradNorm(model.last)), (reference, sum):
        features = net.features(x)
        features.retain_grad(), retained.append(features)
        if case == "hook":
            features.register_hook(lambda grad: 2 * grad)
        (total([head(features) for head in net.heads]) + (case == "penalty") * features.abs().sum()).backward()
    torch.testing.assert_close(retained[0].grad, retained[1].grad)


def test_norms_at_activations_that_are_outputs_of_one_node_or_feed_each_other():
    model, _, x = twins(Plain)
    low = model.first(x)
    left, right = model.last(low).chunk(2, dim=1)
    left.register_hook(lambda grad: 3 * grad)
    losses = [(left * right).sum(), left.exp().sum() + low.sum()]
    for shared in [right, left], [low, model.first.weight], [right, low]:
        assert torch.stack(sl.task_grad_norms(losses, shared)).tolist() == approx(plain_norms(losses, shared))


@pytest.mark.parametrize("case", ["hook", "penalty"])
def test_repeating_a_tensors_hooks_adds_nothing_to_what_watch_shows(case):
    model, reference, x = twins(Plain)
    shown = []
    for net, total in (model, sl.GradNorm(model.last)), (reference, sum):
        features = net.features(x)
        if case == "hook":
            features.register_hook(lambda grad: 2 * grad)
        with sl.watch(features=features) as grads:
            (total([head(features) for head in net.heads]) + (case == "penalty") * features.abs().sum()).backward()
        shown.append(grads["features"])
    torch.testing.assert_close(*shown)
