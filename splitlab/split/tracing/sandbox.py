"""Forward passes that leave no trace."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ...core.errors import SplitlabError
from ...core.internals.calls import hook_tables, set_version
from ...core.internals.tensors import version_of
from ...core.nest import map_tensors, tensors_in
from .effects import Snapshot
from .watcher import tensors_of


class Saved:
    """A tensor as it is now."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.values, self.version = tensor, tensor.detach().clone(), version_of(tensor)
        self.data = tensor.data  # Its memory, in case it is given another.

    @staticmethod
    def can_hold(tensor: Tensor) -> bool:
        return tensor.layout is torch.strided and not tensor.is_meta and not tensor.is_nested

    def restore(self) -> None:
        # A write would fail on an expanded tensor, which forward can't have changed either.
        if not torch.equal(self.data, self.values):
            self.data.copy_(self.values)
        self.tensor.data = self.data
        set_version(self.tensor, self.version)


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
        self._saved: dict[int, Saved] = {}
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
        if id(tensor) not in self._saved and Saved.can_hold(tensor):
            self._saved[id(tensor)] = Saved(tensor)

    @contextmanager
    def trial(self) -> Iterator[None]:
        # Inference tensors don't count the writes to them.
        grad = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(grad):
            try:
                yield
            finally:
                self.snapshot.restore()
                for saved in reversed(self._saved.values()):
                    saved.restore()
