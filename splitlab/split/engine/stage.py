"""One stage's forward and backward passes. The same class runs here and on a worker."""

import time
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ...core.autocast import without_autocast
from ...core.boundary import Boundary, continue_backward, grad_sources
from .deferred import Deferred
from .losses import Grads
from .weights import Weights

Call = tuple[Any, ...]
"""A method's name, then its arguments."""
Weighing = Literal["now", "later", "never"]
"""When a backward pass computes the gradients of the weights."""


class Stage(Weights):
    module: nn.Module

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.graphs: dict[int, tuple[Boundary, Any]] = {}
        self.deferred: list[Deferred] = []
        self.visitors: dict[str, Tensor] = {}
        """Tensors of ``module`` that live on another device of this process: tied weights."""

    def run(self, calls: list[Call]) -> tuple[list[Any], list[float]]:
        """The result of each call, and the times between them."""
        results, times = [], [time.perf_counter()]
        for method, *args in calls:
            results.append(getattr(self, method)(*args))
            times.append(self.clock())
        return results, times

    def clock(self) -> float:
        return time.perf_counter()

    def use(self, module: nn.Module, visitors: dict[str, Tensor]) -> None:
        self.module, self.visitors = module, visitors

    def forward(self, key: int | None, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run the module, and keep its graph under ``key``. With no key, build no graph."""
        with torch.set_grad_enabled(key is not None):
            boundary = Boundary((tuple(args), kwargs), self.device, copy=False)
            if self.visitors:
                moved = {name: tensor.to(self.device) for name, tensor in self.visitors.items()}
                output = torch.func.functional_call(self.module, moved, *boundary.value)
            else:
                output = self.module(*boundary.value[0], **boundary.value[1])
        self.check_constants()
        if key is not None:
            self.graphs[key] = boundary, output
        return output

    def backward(self, key: int, grads: Grads, retain_graph: bool = False, weights: Weighing = "now") -> Grads:
        """Continue backward from the gradients of the outputs under ``key``, and return those of the inputs."""
        boundary, output = self.graphs[key] if retain_graph else self.graphs.pop(key)
        sources, inputs = grad_sources(output), boundary.leaves if weights == "never" else None
        with without_autocast():
            if weights == "later":
                self.deferred.append(Deferred(sources, boundary))
                inputs = self.deferred[-1].first
            continue_backward(sources, grads, retain_graph, inputs)
        return boundary.take_grads()

    def weights(self) -> None:
        """Compute the weight gradients that were left for later."""
        with without_autocast():
            while self.deferred:
                self.deferred.pop().finish()

    def drop(self, key: int) -> None:
        self.graphs.pop(key, None)

    def undo(self, attempt: int) -> None:
        super().undo(attempt)
        self.graphs.clear()
        self.deferred.clear()
