"""Checkers for the lesson on running forward here and backward there."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...core.internals.anatomy import storages_of
from ...core.nest import map_tensors, tensors_in
from ..exercises import exercise, require
from .retain_checks import same_gradients


def _size(message: Any) -> int:
    return sum({key: size for tensor in tensors_in(message) for key, size in storages_of(tensor).items()}.values())


def _sent(message: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().clone(), message)


@exercise
def check_relu(relu_here: Callable[..., Any], relu_there: Callable[..., Any]) -> str:
    xs, grad = [torch.randn(32, 64, requires_grad=True) for _ in range(2)], torch.randn(32, 64)
    # Both go forward before either goes back, so nothing can pass through a global variable.
    for x, (y, message) in [(x, relu_here(x.detach().clone())) for x in xs]:
        require(torch.equal(y, x.relu()), "relu_here must return relu(x) first, and then the message.")
        (expected,) = torch.autograd.grad(x.relu(), x, grad)
        require(torch.equal(relu_there(grad.clone(), _sent(message)), expected), "That is not ReLU's gradient.")
        share = _size(message) / x.nbytes
        require(share <= 0.25, f"The message is {share:.0%} of the size of x. Backward needs only to know where x > 0.")
    return "A quarter of the bytes, and the same gradient."


@exercise
def check_bytes_to_send(bytes_to_send: Callable[..., Any]) -> str:
    model, x, h = nn.Linear(30, 20), torch.randn(8, 30), torch.randn(8, 20)
    require(bytes_to_send([x, h], model) == x.nbytes + h.nbytes, "Two separate tensors cost the sum of their bytes.")
    require(bytes_to_send([h, h.view(-1), h.T], model) == h.nbytes, "Views share a storage, which travels once.")
    require(bytes_to_send([h[1:], h], model) == h.nbytes, "A slice starts at another address, in the same storage.")
    require(bytes_to_send([x, model.weight], model) == x.nbytes, "The other side has the parameters already.")
    require(bytes_to_send([x, model.weight.T], model) == x.nbytes, "Linear saves weight.T, a view of a parameter.")
    return "Each storage once, and no parameter."


@exercise
def check_recompute(forward_here: Callable[..., Any], backward_there: Callable[..., Any]) -> str:
    here = nn.Sequential(nn.Linear(8, 512), nn.ReLU(), nn.Dropout(), nn.Linear(512, 3))
    there, reference = copy.deepcopy(here), copy.deepcopy(here)
    x, y = torch.randn(64, 8), torch.randint(3, (64,))
    with torch.random.fork_rng(devices=[]):
        expected: Tensor = F.cross_entropy(reference(x), y)
        expected.backward()
    loss, message = forward_here(here, x, y)
    require(torch.allclose(loss, expected), "forward_here must return the batch's loss first, and then the message.")
    require(_size(message) < 20_000, "The message is too large. Leave the activations and the masks out of it.")
    torch.default_generator.manual_seed(1)
    backward_there(there, _sent(message))
    require(there[0].weight.grad is not None, "backward_there must leave gradients in the model that it is given.")
    require(same_gradients(there, reference), "The other side drew other dropout masks. What decides them, and when?")
    return "The other side repeats the very same pass."
