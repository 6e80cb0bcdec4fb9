"""Sending an operator without waiting for it takes the shapes of its results. A plan remembers them.

A call's *signature* is all that those shapes follow from: the operator, its operands' layouts and its constants. The
first call with a signature asks the worker, or on a slow link works them out here. Later ones send only the plan's
number, the storages' ids and the scalars.
"""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..core.internals import storages
from ..core.internals.operators import Operator, aten, kernel_of, run_without_values
from ..core.internals.settings import all_settings, common_settings
from ..core.internals.storages import storage_of
from ..core.strides import span
from .calls import Calls
from .layout import Layout, layout_of
from .tensor import RemoteTensor, new_tensor

MOST_PLANS = 20_000
_WORTH_PREDICTING = 0.0005
"""Seconds of latency, one way. Working out a result's shape takes about as long as a round trip on such a link."""
_NUMBERS = (float, int, bool, complex)
_BACKENDS = ("mm", "conv", "rnn", "attention", "dot", "mv", "trilinear")
_ONLY_HERE = ("nested", "sparse", "::quantize", "padded_sequence", "pin_memory", "pinned", "record_stream", "to_mkldnn")
# The shapes of what these keep for their backward are each kernel's own affair.
_UNPREDICTABLE = ("mkldnn", "embedding_bag", "ctc_loss", "linalg")
_UNPREDICTABLE_ON_A_GPU = ("batch_norm", "log_sigmoid")


class RemoteOperator(Operator):
    """What follows from an operator's schema for sending it."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self.kernel = kernel_of(function)
        has_backends = any(word in self.name for word in _BACKENDS)
        self.read_settings = all_settings if has_backends else common_settings
        self.resizes = self.has_out or "resize" in self.name or "moving_avg" in self.name
        self.runs_only_here = any(word in self.name for word in _ONLY_HERE)
        self.is_static: bool | None = None
        """Whether its results' shapes follow from its signature. None until it has been tried."""
        # A learning rate changes at every step, and must not make a new signature. A scale factor has to.
        sets_a_size = "range" in self.name
        self.varies = {
            name: "Tensor" in kind or (not sets_a_size and ("number" in kind or (kind == "float" and self.is_foreach)))
            for name, kind in self.arguments.items()
        }
        self.varies_by_position = list(self.varies.values())


@dataclass(slots=True)
class Plan:
    number: int
    work: int
    results: Any = None
    """As ``describe_results`` gives them. None if they have to be asked for at each call."""
    resized: Any = ()


class Elsewhere(Exception):
    """An operand isn't on the worker."""


class Call:
    """One call of an operator whose operands are all on one worker, taken apart for sending."""

    __slots__ = ("calls", "operands", "operator", "origin", "signature", "values")

    def __init__(self, operator: RemoteOperator, args: Any, kwargs: Any) -> None:
        self.operator = operator
        self.calls: Any = None
        self.origin = 0
        self.operands: list[Tensor] = []
        self.values: list[Any] = []
        """What the signature leaves out, in order: each operand's id and offset, and each scalar."""
        describe = self._describe
        positional = [
            describe(arg) if varies else ("list", *arg) if type(arg) is list else arg
            for arg, varies in zip(args, operator.varies_by_position, strict=False)
        ]
        keywords: tuple[Any, ...] = ()
        if kwargs:
            keywords = tuple(
                (name, describe(arg) if operator.varies[name] else ("list", *arg) if type(arg) is list else arg)
                for name, arg in kwargs.items()
            )
        self.signature = operator.name, operator.read_settings(), keywords, *positional
        if self.calls is None:
            raise Elsewhere

    def _describe(self, arg: Any) -> Any:
        """A tensor becomes its layout, a number its type, and a list a tuple that starts with "list"."""
        if isinstance(arg, RemoteTensor):
            handle = storage_of(arg).handle
            if handle is None or (handle.calls is not self.calls and self.calls is not None):
                raise Elsewhere
            self.calls = handle.calls
            if handle.origin > self.origin:
                self.origin = handle.origin
            self.operands.append(arg)
            self.values += handle.id, arg.storage_offset()
            return arg.dtype, arg.shape, arg.stride(), arg.is_conj(), arg.is_neg()
        kind = type(arg)
        if kind in _NUMBERS:
            self.values.append(arg)
            return kind
        if kind is list or kind is tuple:
            return "list", *map(self._describe, arg)
        if arg is None:
            return None
        raise Elsewhere

    def send(self, random_state: Any = None) -> Any:
        """Have the worker run it, and return its results."""
        calls: Calls = self.calls
        id = next(calls.ids)
        plan = calls.plans.get(self.signature) or self._make_plan()
        if plan.results is not None:
            calls.add(("run", plan.number, id, self.values, random_state, False), plan.work)
            results, resized = plan.results, plan.resized
        else:
            results, resized = self._ask(plan, id, random_state)
        for index, layout, offset in resized:
            resize(self.operands[index], layout, offset)
        return self._build(results, id)

    def _build(self, result: Any, id: int) -> Any:
        kind = result[0]
        if kind == "new":
            return new_tensor(self.calls, id + result[1], result[2], result[3], origin=self.origin)
        if kind == "operand":
            return self.operands[result[1]]
        if kind == "value":
            return result[1]
        parts = [self._build(part, id) for part in result[1]]
        return parts if kind == "list" else tuple(parts)

    def _make_plan(self) -> Plan:
        calls = self.calls
        size = sum(operand.numel() for operand in self.operands)
        plan = Plan(next(calls.ids), work=1 + size // 8192)
        if calls.latency > _WORTH_PREDICTING and self._is_predictable():
            with contextlib.suppress(Exception):  # The worker knows better, and has the error that PyTorch would give.
                plan.results = self._predict()
        if len(calls.plans) >= MOST_PLANS:
            calls.plans.clear()
            calls.add(("forget_plans",))
        calls.add(("define", plan.number, self.signature, plan.results))
        calls.plans[self.signature] = plan
        return plan

    def _ask(self, plan: Plan, id: int, random_state: Any) -> tuple[Any, Any]:
        self.calls.add(("run", plan.number, id, self.values, random_state, True))
        try:
            results, resized = self.calls.ask("description")
        except BaseException:
            self.calls.add(("free_results", id))
            raise
        if self._is_static():
            plan.results, plan.resized = results, resized
        return results, resized

    def _is_static(self) -> bool:
        """Tags miss some operators whose results' shapes depend on values. One that runs without values has none."""
        operator = self.operator
        if operator.function is aten.index.Tensor:
            return not any(index.dtype in (torch.bool, torch.uint8) for index in self.operands[1:])
        if operator.reads_values or any("Tensor" not in kind for kind in operator.returns):
            return False
        if not operator.returns:  # One that neither returns nor writes only checks, and its error is awaited.
            return bool(operator.writes)
        if operator.is_static is None or (not operator.is_static and not operator.resizes):
            try:
                args, kwargs = self._without_values(torch.device("meta"))
                operator.function(*args, **kwargs)
                operator.is_static = True
            except Exception:
                operator.is_static = False
        return operator.is_static

    def _is_predictable(self) -> bool:
        words = _UNPREDICTABLE if self.calls.device.type == "cpu" else _UNPREDICTABLE + _UNPREDICTABLE_ON_A_GPU
        return not self.operator.resizes and not any(word in self.operator.name for word in words) and self._is_static()

    def _predict(self) -> Any:
        if not self.operator.returns:
            return "value", None
        operands: list[Tensor] = []
        device = torch.device("cpu") if "for_cpu" in self.operator.name else self.calls.device
        result = run_without_values(self.operator.function, lambda: self._without_values(device, operands))
        return describe_results(result, operands, [])

    def _without_values(self, device: torch.device, operands: list[Tensor] | None = None) -> Any:
        def operand(layout: Layout, _id: int, _offset: int) -> Tensor:
            tensor = torch.empty_strided(layout[1], layout[2], dtype=layout[0], device=device)
            storages.set_conj(tensor, layout[3])
            storages.set_neg(tensor, layout[4])
            return tensor

        return build_arguments(self.signature, self.values, operand, device, [] if operands is None else operands)


def build_arguments(
    signature: tuple[Any, ...], values: list[Any], operand: Any, device: torch.device, operands: list[Tensor]
) -> tuple[list[Any], dict[str, Any]]:
    """Put a call together again. ``operand(layout, id, offset)`` makes each tensor, which ``operands`` then lists."""
    how = iter(values).__next__, operand, device, operands
    args = _build_all(signature[3:], *how)
    if not signature[2]:
        return args, {}
    names, items = zip(*signature[2], strict=True)
    return args, dict(zip(names, _build_all(items, *how), strict=True))


def _build_all(items: Any, take: Any, operand: Any, device: torch.device, operands: list[Tensor]) -> list[Any]:
    built = []
    for item in items:
        kind = type(item)
        if kind is tuple:
            if item[0] == "list":
                item = _build_all(item[1:], take, operand, device, operands)
            else:
                operands.append(item := operand(item, take(), take()))
        elif kind is type:
            item = take()
        elif kind is torch.device:
            item = device
        built.append(item)
    return built


def describe_results(result: Any, operands: list[Tensor], new: list[Tensor]) -> Any:
    """``result`` as plain data. Its tensors, other than the ``operands`` themselves, are added to ``new``."""
    if isinstance(result, Tensor):
        for index, operand in enumerate(operands):
            if result is operand:
                return "operand", index
        new.append(result)
        return "new", len(new) - 1, layout_of(result), result.storage_offset()
    if isinstance(result, list | tuple):
        parts = [describe_results(part, operands, new) for part in result]
        return "list" if isinstance(result, list) else "tuple", parts
    return "value", result


def resize(tensor: Tensor, layout: Layout, offset: int) -> None:
    """Give a RemoteTensor the shape that an operator has given the real one."""
    dtype, shape, stride, *_ = layout
    storage, size = storage_of(tensor), (offset + span(shape, stride)) * dtype.itemsize
    if storage.handle and size > storage.nbytes():
        larger = storages.without_memory(RemoteTensor, (size,), dtype=torch.uint8, device="cpu")
        storages.replace_memory(storage, storage_of(larger))
    with storages.no_dispatch():
        tensor.set_(storage, offset, shape, stride)
