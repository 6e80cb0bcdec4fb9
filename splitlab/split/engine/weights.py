"""One stage's parameters, buffers, gradients and optimizer. The same class runs here and on a worker."""

from typing import Any

import torch
from torch import Tensor, nn

from ...core.autocast import without_autocast
from ...core.contents import checksum
from ...core.errors import SplitlabError
from .optimizing import MakeOptimizer, Optimizing


class Weights:
    """Everything goes by the name that it has in the whole model."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.parameters: dict[str, Tensor] = {}
        self.buffers: dict[str, Tensor] = {}
        self.optimizing: Optimizing | None = None
        self._attempt = -1
        self._earlier_grads: list[tuple[Tensor, Tensor]] = []
        self._earlier_buffers: list[tuple[Tensor, Tensor]] = []
        self._constants: dict[str, Tensor] = {}
        self._untrained: dict[str, Any] = {}
        """The checksum of each parameter from another process that has had no update yet."""

    def tensor(self, name: str) -> Tensor:
        return self.parameters[name] if name in self.parameters else self.buffers[name]

    def hold(self, parameters: dict[str, Tensor], buffers: dict[str, Tensor]) -> None:
        for name, tensor in parameters.items():
            if not isinstance(tensor, nn.Parameter):
                tensor, self._untrained[name] = nn.Parameter(tensor, False), checksum(tensor)
            self.parameters[name] = tensor
        self.buffers |= buffers
        for tensor in map(self.tensor, parameters | buffers):
            if tensor.device != self.device:
                tensor.data = tensor.data.to(self.device)
                tensor.grad = None if tensor.grad is None else tensor.grad.to(self.device)

    def tag(self, tags: dict[str, tuple[Any, dict[str, Any]]]) -> None:
        """Give parameters their classes, and attributes such as ``_no_weight_decay``."""
        for name, (kind, attributes) in tags.items():
            self.parameters[name].__class__, self.parameters[name].__dict__ = kind, attributes

    def optimize(self, trainable: dict[str, bool], optimizer: MakeOptimizer, saved: list[dict[str, Any]]) -> Any:
        """Make an optimizer, and return the names in its groups."""
        named = {name: self.parameters[name].requires_grad_(flag) for name, flag in trainable.items()}
        self.optimizing = Optimizing.of(named, optimizer, None, saved)
        return self.optimizing and self.optimizing.groups

    def tune(self, news: dict[tuple[int, str], Any]) -> None:
        assert self.optimizing
        self.optimizing.tune(news)

    # A backward pass is all or nothing: `begin`, then `keep` or `undo`.

    def begin(self, attempt: int) -> None:
        self._earlier_buffers = [(buffer, buffer.detach().clone()) for buffer in self.buffers.values()]
        self._earlier_grads = [(p, p.grad) for p in self.parameters.values() if p.grad is not None]
        self._attempt = attempt
        for parameter, _ in self._earlier_grads:
            parameter.grad = None

    def keep(self) -> None:
        for parameter, earlier in self._earlier_grads:
            parameter.grad = _sum(earlier, parameter.grad)
        self._earlier_grads = []

    def undo(self, attempt: int) -> None:
        if attempt == self._attempt:
            self.zero_grad()
            self.keep()
            for buffer, earlier in self._earlier_buffers:
                buffer.data = earlier

    def zero_grad(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def grads(self, names: list[str], take: bool) -> dict[str, Tensor]:
        found = {name: grad for name in names if (grad := self.parameters[name].grad) is not None}
        for name in found if take else ():
            self.parameters[name].grad = None
        return found

    def add_grads(self, grads: dict[str, Tensor]) -> None:
        for name, grad in grads.items():
            add_grad(self.parameters[name], grad)

    def norms(self, order: float) -> dict[str, Tensor]:
        grads = self.grads(list(self.parameters), take=False)
        return {name: torch.linalg.vector_norm(grad, order) for name, grad in grads.items()}

    def unscale(self, scale: float) -> bool:
        """Divide the gradients by ``scale``, and say whether they are all finite."""
        grads = [grad.mul_(1 / scale) for grad in self.grads(list(self.parameters), take=False).values()]
        finite = [(grad.coalesce().values() if grad.is_sparse else grad).isfinite().all() for grad in grads]
        return not finite or bool(torch.stack(finite).all())

    def clip(self, max_norm: float, total: Tensor) -> None:
        nn.utils.clip_grads_with_norm_(self.parameters.values(), max_norm, total)

    def update(self) -> None:
        for name in self.grads(list(self._untrained), take=False):
            del self._untrained[name]
        if self.optimizing:
            with without_autocast():
                self.optimizing.optimizer.step()
        self.zero_grad()

    def read(self, names: list[str]) -> dict[str, Tensor]:
        return {name: self.tensor(name).detach() for name in names}

    def trained(self, names: list[str]) -> dict[str, Tensor]:
        """Those of ``names`` that may have changed since they came here. A frozen layer never travels back."""
        return self.read(
            [n for n in names if n not in self._untrained or self._untrained[n] != checksum(self.tensor(n))]
        )

    def checksums(self, names: list[str]) -> list[Any]:
        return [checksum(self.tensor(name)) for name in names]

    def write(self, values: dict[str, Tensor]) -> None:
        for name, value in values.items():
            overwrite(self.tensor(name), value)
            self._untrained.pop(name, None)
        self.watch([name for name in values if name in self._constants])

    def optimizer_state(self) -> dict[str, Any] | None:
        return self.optimizing.state() if self.optimizing else None

    def watch(self, names: list[str]) -> None:
        """These buffers have a copy in another process, which is only right while nothing changes them."""
        self._constants |= {name: self.buffers[name].clone() for name in names}

    def check_constants(self) -> None:
        for name, value in self._constants.items():
            if not torch.equal(self.buffers[name], value):
                raise SplitlabError(
                    f"the buffer {name!r} is used on both sides of a cut, and forward changes it, so the two sides "
                    "would drift apart. Cut where all of its uses lie on one side."
                )


def overwrite(tensor: Tensor, value: Tensor) -> None:
    if (tensor.shape, tensor.dtype) == (value.shape, value.dtype) and 0 not in tensor.stride():
        tensor.detach().copy_(value)
    else:  # A buffer that forward has resized or that `expand` made, or a tensor that has been given another dtype.
        tensor.data = value.to(tensor.device, copy=True)


def add_grad(parameter: Tensor, grad: Tensor) -> None:
    """``grad`` may be overwritten."""
    parameter.grad = _sum(grad.to(parameter.device), parameter.grad)


def _sum(ours: Tensor, other: Tensor | None) -> Tensor:
    """``ours`` may be overwritten."""
    if other is None:
        return ours
    return other + ours if ours.is_sparse else ours.add_(other)
