"""The function behind `frozen_loss`: freeze the modules that it calls, and refuse what chunks would get wrong."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node, get_gradient_edge
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from ..core.boundary import grad_sources
from ..core.errors import SplitlabError
from ..core.internals.calls import around_every_module
from ..core.internals.compiling import overwrites, repeatable_backward
from ..core.internals.modules import uses_batch_statistics
from ..core.internals.nodes import bytes_of, dtypes_of
from ..core.internals.tensors import version_of
from ..core.walk import walk
from .frozen import frozen


class BackEnd(contextlib.ExitStack):
    """While open, each module that this thread calls is frozen. Any other weight in a loss's graph is refused."""

    def __init__(self, fn: Callable[..., Tensor]) -> None:
        super().__init__()
        if not callable(fn):
            raise TypeError(f"fn is a {type(fn).__name__}. Pass a function first: frozen_loss(fn, z, y).")
        self.fn = fn
        self.dtypes: set[torch.dtype] = set()  # All that its graphs have computed in.
        self.row_bytes = 0.0  # All that the operations of its first graph produced, for one row.
        self.opaque = False  # Whether a graph held an autograd.Function, whose size and backward may be anything.
        self.weights: dict[Tensor, str] = {}  # Those that were trainable, with their names.
        self._all_weights: set[Tensor] = set()
        self._thread = threading.get_ident()
        self._modules: dict[nn.Module, str] = {}
        self._buffers: list[tuple[str, Tensor, int]] = []
        self._constants = WeakIdKeyDictionary()  # Modules' outputs that needed no gradient.

    def __enter__(self) -> Self:
        if isinstance(owner := getattr(self.fn, "__self__", None), nn.Module):
            self._adopt(owner)
        self.enter_context(around_every_module(self._before_call, self._after_call))
        self.enter_context(repeatable_backward())  # The search for a float16 scale repeats it.
        return self

    def _before_call(self, module: nn.Module, _args: Any) -> None:
        if torch.compiler.is_compiling() or threading.get_ident() != self._thread:
            return
        if module not in self._modules:
            self._adopt(module)
        if uses_batch_statistics(module):
            cure = "Call .eval() on the back end" if module.running_mean is not None else "It has no running statistics"
            raise SplitlabError(
                f"{self._modules[module]} is a {type(module).__name__} that normalizes with the batch's statistics, "
                f"so each row's loss depends on the other rows. {cure}; {WHOLE_BATCH}"
            )

    def _after_call(self, _module: nn.Module, _args: Any, output: Any) -> None:
        """For its checkpoints' sake, a hook may next turn such an output into a leaf, as transformers' hooks do."""
        if not torch.compiler.is_compiling() and isinstance(output, Tensor) and not output.requires_grad:
            self._constants[output] = None

    def _adopt(self, module: nn.Module) -> None:
        root = type(module).__name__
        self._modules |= {part: name for name, part in module.named_modules(prefix=root)}
        names = {weight: name for name, weight in module.named_parameters(root)}
        weights = {weight: name for weight, name in names.items() if weight.requires_grad}
        self.weights.update(weights.items())
        self._all_weights.update(names)
        buffers = (item for item in module.named_buffers(root) if not is_lazy(item[1]))
        self._buffers += [(name, buffer, version_of(buffer)) for name, buffer in buffers]
        self.enter_context(frozen(weights))

    @property
    def weight_bytes(self) -> int:
        return sum(weight.numel() * weight.itemsize for weight in self._all_weights if not is_lazy(weight))

    @property
    def eps(self) -> float:
        """The coarsest rounding that it has used. With no graph to tell, the coarsest of all."""
        return max(torch.finfo(dtype).eps for dtype in self.dtypes or [torch.bfloat16])

    def run(self, args: tuple[Any, ...], rows: int, mode: contextlib.AbstractContextManager | None = None) -> Tensor:
        """One loss for each of the ``rows``, computed inside ``mode``."""
        entries = {tensor.grad_fn for tensor in grad_sources(args)}
        try:
            with mode or contextlib.nullcontext():
                losses = self.fn(*args)
        except (RuntimeError, ValueError) as error:
            if not isinstance(error, SplitlabError):
                error.add_note(f"frozen_loss called fn on {rows} of the rows. {_PASS_ROWS}")
            raise
        if not isinstance(losses, Tensor) or not losses.is_floating_point():
            what = f"{losses.dtype} tensor" if isinstance(losses, Tensor) else type(losses).__name__
            raise TypeError(f"fn returned a {what}, but must return a floating-point tensor with one loss a row.")
        if losses.numel() != rows or losses.shape[:1] not in ((rows,), ()):
            cure = 'Pass reduction="none" to the loss' if losses.dim() == 0 else "Use .reshape(len(z), -1).sum(1)"
            raise ValueError(
                f"fn returned shape {tuple(losses.shape)} for {rows} rows, but must return one loss a row. "
                f"{cure}. For a mean, divide the sum of what frozen_loss returns by the number of terms in the whole "
                f"batch: for tokens that is (labels != -100).sum(). {_PASS_ROWS}"
            )
        for name, buffer, version in self._buffers:
            if version_of(buffer) != version:
                raise SplitlabError(
                    f"the back end changes {name} at each call, so each chunk would meet another network. "
                    f"Call .eval() on it; {WHOLE_BATCH}"
                )
        losses = losses.reshape(rows)
        self._inspect(losses, entries)
        return losses

    def _inspect(self, losses: Tensor, entries: set[Node | None]) -> None:
        """Refuse a graph that leads anywhere but to ``entries``, the nodes of this chunk's arguments."""
        nodes = walk([losses.grad_fn], stop=entries.__contains__)
        self.dtypes |= dtypes_of(nodes)
        self.row_bytes = self.row_bytes or bytes_of(nodes) / max(1, len(losses))
        self.opaque |= any(isinstance(node, BackwardCFunction) and node not in entries for node in nodes)
        if self.opaque and torch.is_autocast_enabled(kind := losses.device.type):
            self.dtypes.add(torch.get_autocast_dtype(kind))  # A Function shows only the types of its results.
        if torch.float16 in self.dtypes and any(map(overwrites, nodes)):
            raise SplitlabError(
                "fn runs code that was compiled earlier to allow one backward only, and finding a float16 scale takes "
                "several. Set torch._functorch.config.donated_buffer = False before its first call, or use bfloat16."
            )
        for leaf in _leaves(nodes):
            if leaf not in self.weights and leaf not in self._constants:
                raise SplitlabError(
                    f"fn depends on a {type(leaf).__name__} of shape {tuple(leaf.shape)} that needs a gradient and "
                    "would get none: it is no argument of frozen_loss, and no weight of a module that fn calls. To "
                    "train it, pass it, or what fn uses of it, as an argument with a row for each row of z, such as "
                    "t.expand(len(z), *t.shape). Otherwise detach it, or put `with sl.frozen(...):` around frozen_loss."
                )

    def refuse_shared_weights(self, sources: list[Tensor]) -> None:
        """A weight on both sides would get only a part of its gradient."""
        front = walk(get_gradient_edge(source).node for source in sources) if self.weights else []
        for leaf in _leaves(front):
            if leaf in self.weights:
                raise SplitlabError(
                    f"{self.weights[leaf]} is in the frozen back end, but also helped to compute an argument, so "
                    "it would get only a part of its gradient. If that argument is a target, compute it under "
                    "torch.no_grad(). If the front's part is all you want, put `with sl.frozen(back):` around "
                    "frozen_loss. For the whole gradient, call the back end directly."
                )


_PASS_ROWS = "If fn closes over targets or masks of the whole batch, pass them after z: only arguments are split."
WHOLE_BATCH = "to run the whole batch at once, call the back end directly inside `with sl.frozen(back):`."


def _leaves(nodes: list[Node]) -> list[Tensor]:
    return [node.variable for node in nodes if hasattr(node, "variable")]
