"""Operators that take functions, such as ``torch.cond`` and ``flex_attention``.

They rely on ``torch.compile`` even in eager code: it finds the tensors that those functions close over, and
differentiates them. Where nothing may be compiled, each runs as torch's plain Python version of it, which for ``cond``
is an ``if``. Autograd then records the ordinary operators inside.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from ..nest import map_operands, map_tensors
from ..streams import streams_kept
from .names import C
from .storages import no_torch_function

_MAY_SKIP_A_FUNCTION = {"cond", "while_loop"}
_TAKE_FUNCTIONS = {*_MAY_SKIP_A_FUNCTION, "scan", "associative_scan", "map_impl", "flex_attention"}
_as_an_operator = HigherOrderOperator.__call__


def _as_python(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    # Under vmap, each row may take a branch of its own, which only the operator can do.
    if operator.name() not in _TAKE_FUNCTIONS or C._are_functorch_transforms_active():
        return _as_an_operator(operator, *args, **kwargs)
    with _disable_current_modes():  # The Python versions refuse to run under a dispatch mode.
        result = operator.py_kernels[C.DispatchKey.CompositeExplicitAutograd](*args, **kwargs)
        if operator.name() not in _MAY_SKIP_A_FUNCTION or not torch.is_grad_enabled():
            return result
        inputs = _InputFinder().inputs_of(args)
    # A weight of the branch not taken gets a gradient of zeros and not None, which matters to an optimizer.
    zero = sum(tensor.flatten()[:0].real.sum() for tensor in inputs)
    return map_tensors(lambda tensor: tensor + zero if tensor.is_floating_point() else tensor, result)


class _InputFinder(TorchFunctionMode):
    """Runs an operator's functions on meta tensors, to see which tensors with a gradient they use."""

    def inputs_of(self, args: tuple[Any, ...]) -> list[Tensor]:
        operands = [operand for arg in args if isinstance(arg, tuple | list) for operand in arg]
        self.found = {id(each): each for each in operands if isinstance(each, Tensor) and each.requires_grad}
        with streams_kept([]), torch.no_grad(), self:
            for function in filter(callable, args):
                function(*operands)
        return list(self.found.values())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with no_torch_function():  # The modes below this one see none of it.
            args, kwargs = map_operands(self._on_meta, args, kwargs or {})
            return func(*args, **kwargs)

    def _on_meta(self, tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            self.found[id(tensor)] = tensor
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


@contextlib.contextmanager
def higher_order_operators_as_python(on_arguments: Callable[[Any], None] | None = None) -> Iterator[None]:
    """``on_arguments`` is shown each call's arguments, since the compiled operator may read more of them."""

    def call(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        if on_arguments:
            on_arguments((args, kwargs))
        return _as_python(operator, *args, **kwargs)

    before = HigherOrderOperator.__call__
    HigherOrderOperator.__call__ = call  # type: ignore[method-assign]
    try:
        yield
    finally:
        HigherOrderOperator.__call__ = before  # type: ignore[method-assign]
