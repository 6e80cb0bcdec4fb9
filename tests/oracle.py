"""Comparisons with plain PyTorch, parameter by parameter. With no tolerance given, they are exact."""

import torch


def assert_same(actual, expected, tol=0.0):
    """Two {name: tensor or None} mappings agree."""
    assert list(actual) == list(expected)
    for name, tensor in expected.items():
        if tensor is None or actual[name] is None:
            assert actual[name] is tensor, f"{name}: only one side has a value"
        else:
            torch.testing.assert_close(
                actual[name], tensor, rtol=tol, atol=tol, check_device=False, msg=lambda m, name=name: f"{name}: {m}"
            )


def grads(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_same_grads(model, reference, tol=0.0):
    assert_same(grads(model), grads(reference), tol)


def assert_same_state(model, reference, tol=0.0):
    assert_same(model.state_dict(), reference.state_dict(), tol)
