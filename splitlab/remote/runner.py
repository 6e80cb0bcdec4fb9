"""The worker's half of ``plans.py``: putting an operator's call together again, and keeping its results."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..core.errors import SplitlabError
from ..core.internals.kernels import SUBSTITUTES
from ..core.internals.operators import find_operator, kernel_of, tree_map_only
from ..core.internals.settings import all_settings, apply_settings
from ..core.internals.storages import storage_of
from ..core.strides import span
from .layout import Layout, layout_of, pack, view_of
from .plans import build_arguments, describe_results
from .store import StorageTable


@dataclass(slots=True)
class Definition:
    """``layouts`` has the index, the layout and the offset that the client expects of each new tensor."""

    signature: tuple[Any, ...]
    kernel: Callable[..., Any]
    layouts: list[Any]


class OperatorRunner:
    def __init__(self, storages: StorageTable) -> None:
        self.storages, self.device = storages, storages.device
        self.definitions: dict[int, Definition] = {}
        self.usual_settings = all_settings()
        self._settings: tuple[Any, ...] | None = None
        self._described: Any = None

    def define(self, number: int, signature: tuple[Any, ...], predicted: Any) -> None:
        name = signature[0]
        kernel = SUBSTITUTES.get(name) if self.device.type != "cpu" else None
        if kernel is None and "rnn_layer" in name:  # It leaves out what its backward needs unless gradients are on.
            kernel = torch.enable_grad()(kernel_of(find_operator(name)))
        layouts = _new_layouts(predicted) if predicted else []
        self.definitions[number] = Definition(signature, kernel or kernel_of(find_operator(name)), layouts)

    def forget_plans(self) -> None:
        self.definitions.clear()

    def run_operator(self, number: int, id: int, values: list[Any], random_state: Any, describe: bool) -> None:
        """Keep the results as ``id``, ``id + 1``, ... The client has made its own already, unless ``describe``."""
        definition = self.definitions[number]
        self._prepare(definition.signature[1], random_state)
        operands: list[Tensor] = []
        args, kwargs = build_arguments(definition.signature, values, self.storages.view, self.device, operands)
        before = list(map(layout_of, operands)) if describe else []
        try:
            result = definition.kernel(*args, **kwargs)
        except NotImplementedError:
            if self.device.type == "cpu":
                raise
            result = self._on_the_cpu(definition, values, operands)

        new = [result]  # As it is for most operators.
        if describe:
            described = describe_results(result, operands, new := [])
            resized = [
                (index, layout_of(operand), operand.storage_offset())
                for index, operand in enumerate(operands)
                if layout_of(operand) != before[index]
            ]
            self._described, definition.layouts = (described, resized), _new_layouts(described)
        elif not definition.layouts:
            return
        elif type(result) is not Tensor:
            describe_results(result, operands, new := [])
        for tensor, (index, layout, offset) in zip(new, definition.layouts, strict=True):
            is_as_expected = layout_of(tensor) == layout and tensor.storage_offset() == offset
            self.storages.tensors[id + index] = tensor if is_as_expected else _conform(tensor, layout, offset)

    def description(self) -> Any:
        """The latest results that were described, and the operands whose layout that operator changed."""
        return self._described

    def restore_settings(self) -> None:
        if self._settings is not None:
            self._settings = None
            apply_settings(self.usual_settings)

    def _prepare(self, settings: tuple[Any, ...], random_state: bytes | int | None) -> None:
        """Take on the client's backend flags, and its generator's state or a seed."""
        if settings != self._settings:
            apply_settings(settings)
            self._settings = settings
        if isinstance(random_state, bytes):
            torch.set_rng_state(torch.frombuffer(bytearray(random_state), dtype=torch.uint8))
        elif random_state is not None:
            torch.default_generator.manual_seed(random_state)
            if self.device.type != "cpu":
                torch.get_device_module(self.device).manual_seed(random_state)

    def _on_the_cpu(self, definition: Definition, values: list[Any], operands: list[Tensor]) -> Any:
        """For an operator that the device has no kernel for."""
        copies: list[Tensor] = []
        remaining, cpu = iter(operands), torch.device("cpu")
        args, kwargs = build_arguments(definition.signature, values, lambda *_: next(remaining).cpu(), cpu, copies)
        result = definition.kernel(*args, **kwargs)
        for operand, copy in zip(operands, copies, strict=True):
            if not operand.cpu().equal(copy):
                operand.resize_as_(copy).copy_(copy)
        originals = dict(zip(map(id, copies), operands, strict=True))
        return tree_map_only(Tensor, lambda t: originals[id(t)] if id(t) in originals else t.to(self.device), result)


def _new_layouts(result: Any) -> list[Any]:
    """The index, layout and offset of each new tensor among described results."""
    if result[0] in ("list", "tuple"):
        return [layout for part in result[1] for layout in _new_layouts(part)]
    return [result[1:]] if result[0] == "new" else []


def _conform(tensor: Tensor, layout: Layout, offset: int) -> Tensor:
    """A result whose strides were predicted wrongly, copied to those that the client has gone on with."""
    if layout_of(tensor)[:2] != layout[:2]:
        raise SplitlabError(f"its result is {layout_of(tensor)[:2]}, where {layout[:2]} was expected.")
    conforming = view_of(storage_of(tensor.new_empty(offset + span(*layout[1:3]))), layout, offset)
    pack(conforming).copy_(tensor[tuple(map(slice, pack(conforming).shape))])
    return conforming
