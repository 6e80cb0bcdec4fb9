"""What an ATen operator does to its arguments."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only as tree_map_only

from .names import C

aten: Any = torch.ops.aten


class Operator:
    """One overload, such as ``aten.add_.Tensor``. An argument is named by its position and its name.

    >>> add_ = Operator(aten.add_.Tensor)
    >>> add_.name, add_.writes, add_.is_view
    ('aten::add_.Tensor', [(0, 'self')], False)
    """

    def __init__(self, function: Any) -> None:
        schema, tags = function._schema, set(function.tags)
        self.function, self.name = function, function.name()
        self.arguments = {argument.name: str(argument.type) for argument in schema.arguments}
        """The type of each argument. A ``Scalar`` is called ``number`` here."""
        # Unlike the schema, this knows that batch norm writes to its running statistics.
        details = C._SchemaInfo(schema)
        self.writes = [(index, name) for index, name in enumerate(self.arguments) if details.is_mutable(name)]
        self.returns = [str(result.type) for result in schema.returns]
        self.has_out = any(argument.is_out for argument in schema.arguments)
        self.is_aten = function.namespace == "aten"
        self.is_foreach = self.name.startswith(_FOREACH) and "List[Tensor]" in self.arguments.values()
        self.is_view = function.is_view or function in _UNDECLARED_VIEWS
        self.is_inplace_view = torch.Tag.inplace_view in tags
        self.is_random = torch.Tag.nondeterministic_seeded in tags
        self.reads_values = bool({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & tags)
        """Whether its tags say that the shape of its result, or a Python number that it returns, depends on values."""
        kernels = {key for key in _KERNELS if C._dispatch_has_kernel_for_dispatch_key(self.name, key)}
        self.is_composite = kernels == {"CompositeImplicitAutograd"}

    def decompose(self, *args: Any, **kwargs: Any) -> Any:
        """Run a composite operator as the operators that it is made of."""
        return self.function._op_dk(C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


_UNDECLARED_VIEWS = (aten._unsafe_view.default, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default)
_FOREACH = ("aten::_foreach", "aten::_fused_", "aten::_amp_foreach")
_KERNELS = ("CompositeImplicitAutograd", "CompositeExplicitAutograd", "CPU")


@functools.cache
def find_operator(name: str) -> Any:
    """The overload that ``Operator.name`` names."""
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def kernel_of(function: Any) -> Callable[..., Any]:
    """``function``, less a layer of Python."""
    return function._op


def may_return_a_view(name: str) -> bool:
    """Whether the operator called ``name``, if there is one, can return its argument's memory without writing to it."""
    results = (result for schema in C._jit_get_schemas_for_operator(f"aten::{name}") for result in schema.returns)
    return any(result.alias_info and not result.alias_info.is_write for result in results)


def returns_a_tensor(name: str) -> bool:
    results = (result for schema in C._jit_get_schemas_for_operator(f"aten::{name}") for result in schema.returns)
    return any("Tensor" in str(result.type) for result in results)


def run_without_values(function: Any, make_arguments: Callable[[], Any]) -> Any:
    """``function``'s result on fake tensors, which have shapes, strides and a device. It raises if it needs values."""
    with _fake_mode():
        args, kwargs = make_arguments()
        return function(*args, **kwargs)


@functools.cache
def _fake_mode() -> Any:
    from torch._subclasses.fake_tensor import FakeTensorMode

    mode = FakeTensorMode(allow_fallback_kernels=False)
    mode.cache_enabled = False  # It has no bound, and each shape is asked for once.
    return mode


def named_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of an ATen call, all by name."""
    return {argument.name: value for argument, value in zip(operator._schema.arguments, args, strict=False)} | kwargs


def written_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Those arguments of an ATen call that it changes in place."""
    given = named_arguments(operator, args, kwargs)
    return [given.get(arg.name) for arg in operator._schema.arguments if arg.alias_info and arg.alias_info.is_write]
