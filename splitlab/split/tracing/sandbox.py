"""Forward passes that leave no trace."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...core.errors import SplitlabError
from ...core.internals.calls import hook_tables, set_version
from ...core.internals.tensors import version_of
from ...core.nest import map_tensors, tensors_in
from .effects import Snapshot
from .watcher import tensors_of


class _Saved(NamedTuple):
    tensor: Tensor
    data: Tensor  # Its memory, in case it is given another.
    values: Tensor
    version: int


class Sandbox:
    """A model and one input. Whatever runs in :meth:`trial` changes no buffer and no attribute."""

    def __init__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.model, self.arguments = model, (args, kwargs)
        self.modules = dict(model.named_modules())
        own = {id(t): (name, t) for name, module in self.modules.items() for _, t in tensors_of(module)}.values()
        for name, tensor in own:
            if nn.parameter.is_lazy(tensor):
                raise SplitlabError(f"{name!r} is a lazy module with no weights yet. Call the model once, then cut it.")
        self.devices = {t.device for t in (*model.parameters(), *model.buffers(), *tensors_in(self.arguments))}
        self._saved: dict[int, _Saved] = {}
        for buffer in model.buffers():
            self.protect(buffer)
        self.snapshot = Snapshot(self.modules.values(), self.arguments)
        self._hooks = self._count_hooks()

    def _count_hooks(self) -> int:
        return sum(len(table) for module in self.modules.values() for table in hook_tables(module))

    def keep_new_hooks(self) -> bool:
        """A model that hooks itself on first use, as transformers does for hidden states, keeps its note of that."""
        if self._count_hooks() <= self._hooks:
            return False
        for module in self.modules.values():
            before = self.snapshot.contents[id(vars(module))]
            before |= {key: value for key, value in vars(module).items() if value is True and not before.get(key)}
        self._hooks = self._count_hooks()
        return True

    def inputs(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Copies, which the model may write to."""

        def copy(tensor: Tensor) -> Tensor:
            twin = tensor.detach().clone()
            return twin.requires_grad_().clone() if tensor.requires_grad else twin

        return map_tensors(copy, self.arguments)

    def protect(self, tensor: Tensor) -> None:
        """Keep the values of a tensor that outlives the forward pass."""
        if id(tensor) not in self._saved and tensor.layout is torch.strided and not tensor.is_meta:
            self._saved[id(tensor)] = _Saved(tensor, tensor.data, tensor.detach().clone(), version_of(tensor))

    @contextmanager
    def trial(self) -> Iterator[None]:
        # Inference tensors don't count the writes to them.
        grad = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(grad):
            try:
                yield
            finally:
                self.snapshot.restore()
                for tensor, data, values, version in reversed(self._saved.values()):
                    # A write would fail on an expanded tensor, which forward can't have changed either.
                    if not torch.equal(data, values):
                        data.copy_(values)
                    tensor.data = data
                    set_version(tensor, version)
