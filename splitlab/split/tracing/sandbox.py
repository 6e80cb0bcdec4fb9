"""Forward passes that leave no trace."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ...core.errors import SplitlabError
from ...core.internals.calls import hook_tables
from ...core.nest import map_tensors, tensors_in
from .chance import streams_kept
from .effects import Snapshot
from .watcher import tensors_of


class Sandbox:
    """A model and one input. Whatever runs in :meth:`trial` changes no buffer, attribute or random stream."""

    def __init__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.model, self.arguments = model, (args, kwargs)
        self.modules = dict(model.named_modules())
        own = {id(t): (name, t) for name, module in self.modules.items() for _, t in tensors_of(module)}.values()
        for name, tensor in own:
            if nn.parameter.is_lazy(tensor):
                raise SplitlabError(f"{name!r} is a lazy module with no weights yet. Call the model once, then cut it.")
        self.devices = {t.device for t in (*model.parameters(), *model.buffers(), *tensors_in(self.arguments))}
        self._saved: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        for buffer in model.buffers():
            self.protect(buffer)
        self.take_snapshot()

    def take_snapshot(self) -> None:
        self.snapshot = Snapshot(self.modules.values(), self.arguments)
        self._hooks = self._count_hooks()

    def _count_hooks(self) -> int:
        return sum(len(table) for module in self.modules.values() for table in hook_tables(module))

    def installed_hooks(self) -> bool:
        return self._count_hooks() > self._hooks

    def inputs(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Copies, which the model may write to."""

        def copy(tensor: Tensor) -> Tensor:
            twin = tensor.detach().clone()
            return twin.requires_grad_().clone() if tensor.requires_grad else twin

        return map_tensors(copy, self.arguments)

    def protect(self, tensor: Tensor) -> None:
        """Keep the values of a tensor that outlives the forward pass. ``data`` hides their return from autograd."""
        if id(tensor) not in self._saved and tensor.layout is torch.strided and not tensor.is_meta:
            self._saved[id(tensor)] = tensor, tensor.data, tensor.detach().clone()

    def overwritten(self) -> list[Tensor]:
        return [tensor for tensor, _, values in self._saved.values() if not same_values(tensor, values)]

    @contextmanager
    def trial(self) -> Iterator[None]:
        # Inference tensors don't count the writes to them.
        grad = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(grad):
            try:
                yield
            finally:
                self.snapshot.restore()
                for tensor in reversed(self.overwritten()):
                    _, data, values = self._saved[id(tensor)]
                    tensor.data = data.copy_(values)

    def streams_kept(self) -> Any:
        return streams_kept(self.devices)


def same_values(one: Tensor, other: Tensor) -> bool:
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    return torch.equal(one, other) or bool(torch.isclose(one, other, rtol=0, atol=0, equal_nan=True).all())
