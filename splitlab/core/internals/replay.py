"""Run one node's backward on a gradient of our own, without the engine: no hook fires and nothing is freed."""

import copy
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node
from torch.utils.checkpoint import CheckpointFunction

from .compiling import is_compiled, overwrites
from .saved import checkpoint_inputs, hides_slots, is_packed, saved_slots

Grads = Sequence[Tensor | None]

# These pass gradients through unchanged, and tell DistributedDataParallel or a module's hooks that they did.
_MARKERS = frozenset({"_DDPSinkBackward", "BackwardHookFunctionBackward"})
_FIELDS = "input weight bias_sym_sizes_opt stride padding dilation transposed output_padding groups"
_CONVOLUTION = operator.attrgetter(*(f"_saved_{field}" for field in _FIELDS.split()))


def replayer(node: Any, wanted: Collection[int]) -> Callable[..., Any]:
    """A function that gives what calling ``node`` gives, at least at the ``wanted`` positions, and can be repeated."""
    name = node.name()
    if name in _MARKERS and len(node._input_metadata) == len(node.next_functions):
        return lambda *grads: grads
    if isinstance(node, BackwardCFunction):
        retain = not overwrites(node)
        return lambda *grads: _in_a_pass(torch.autograd.grad, lambda: _call_function(node, grads), retain)
    if hides_slots(node):
        return lambda *grads: _in_a_pass(lambda root, _, **kw: root.backward(**kw), lambda: node(*grads))
    if name != "ConvolutionBackward0":
        return node
    # Called directly, the node would compute its input's gradient too, at twice the cost.
    saved, mask = _CONVOLUTION(node), [position in wanted for position in range(3)]
    return lambda grad: torch.ops.aten.convolution_backward.default(grad, *saved, mask)


def _call_function(node: Any, grads: Grads) -> Grads:
    """An ``autograd.Function`` expects zeros for unused outputs, and may write into what it is given."""
    filled = [
        torch.zeros(like.shape, dtype=like.dtype, device=like.device) if grad is None else grad.clone()
        for grad, like in zip(grads, node._input_metadata, strict=True)
    ]
    results = type(node).apply(_Spare(node) if overwrites(node) else node, *filled)
    results = results if isinstance(results, tuple | list) else (results,)
    needed = (grad for grad, need in zip(results, node.needs_input_grad, strict=False) if need)
    return tuple(None if source is None else next(needed) for source, _ in node.next_functions)


class _Spare:
    """Stands in for a node that overwrites its activations, with copies for it to use up."""

    def __init__(self, node: Any) -> None:
        self._node = node
        self.saved_tensors = tuple(t if t.requires_grad else copy.deepcopy(t.detach()) for t in node.saved_tensors)

    def maybe_clear_saved_tensors(self) -> None:
        self.saved_tensors = ()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._node, name)


def _in_a_pass(start: Callable[..., Any], call: Callable[[], Any], retain: bool = True) -> Any:
    """Compiled code frees what it saved unless the running pass retains it, and a checkpoint unpacks once a pass."""
    results = []
    root = torch.zeros((), requires_grad=True)
    root.register_hook(lambda _: results.append(call()))
    start(root, root, retain_graph=retain)
    return results[0]


def fit(grad: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """What the engine does to a node's result: undo broadcasting and type promotion."""
    if grad.shape != shape:
        grad = grad.sum_to_size(shape)
    return grad if grad.dtype == dtype else (grad if dtype.is_complex else grad.real).to(dtype)


def is_plain_sum(node: Any) -> bool:
    """Whether ``node`` is that of ``a + b``, which hands its gradient to both."""
    return node.name() == "AddBackward0" and node._saved_alpha == 1


def linear_input(node: Any) -> Tensor | None:
    """``x``, if ``node`` is a real, dense ``x @ weight`` or ``bias + x @ weight``, and the weight needs a gradient."""
    name = node.name()
    if name == "AddmmBackward0" and node._saved_alpha == node._saved_beta == 1:
        x = node._saved_mat1
    elif name == "MmBackward0":
        x = node._saved_self
    else:
        return None
    return x if x is not None and x.layout == torch.strided and x.is_floating_point() else None


def linear_weight(node: Any) -> Tensor:
    """The ``weight`` of such a node, if ``x`` needs a gradient."""
    return node._saved_mat2


class _Kept(dict):
    def __setitem__(self, key: object, handle: object) -> None:
        if handle is not None:
            super().__setitem__(key, handle)


def checkpoint_holders(node: Node) -> list[Any]:
    """What a non-reentrant checkpoint left in ``node`` in place of its saved tensors."""
    if not is_packed(node):
        return []
    return [slot.data for slot in saved_slots(node) if checkpoint_inputs(slot) is not None]


def keep_recomputed(node: Node) -> None:
    """A checkpoint drops a recomputed tensor at its first use. Make ``node``'s last until the node is freed."""
    for holder in checkpoint_holders(node):
        holder.handles = _Kept(holder.handles)


def is_reentrant_checkpoint(node: Node) -> bool:
    """Whether ``node`` has an inner graph, which exists only during its backward."""
    return type(node) is CheckpointFunction._backward_cls  # type: ignore[attr-defined]


class Recomputation:
    """Shows ``see(inputs, outputs)`` a reentrant checkpoint's inner graph. ``remove`` ends that, and calls ``end``."""

    def __init__(self, node: Any, see: Callable[[list[Tensor], Sequence[Any]], None], end: Callable[[], None]) -> None:
        self.node, self.function, self.end = node, node.run_function, end

        def run(*args: Any) -> Any:
            outputs = self.function(*args)
            see([args[i] for i in node.tensor_indices], (outputs,) if isinstance(outputs, Tensor) else outputs)
            return outputs

        node.run_function = run

    def remove(self) -> None:
        self.node.run_function = self.function
        self.end()


def is_users_function(node: Any) -> bool:
    """Whether ``node``'s backward is Python that could do anything: an ``autograd.Function`` or a custom op."""
    return node.name() not in _MARKERS and isinstance(node, BackwardCFunction) and not is_compiled(node)
