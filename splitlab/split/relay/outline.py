"""A graph as text. Two graphs with the same text give the same gradients from the same saved values."""

import functools
import hashlib
import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from ...core.boundary import Boundary
from ...core.errors import SplitlabError
from ...core.internals.anatomy import birth, memory_of, results_of
from ...core.internals.observing import LeafNode, function_of
from ...core.internals.saved import hides_slots, saved_slots
from ...core.internals.settings import is_readable, keeps_secrets, settings_of
from ...core.nest import map_tensors, tensors_in
from ...core.walk import walk
from ...link.pickling import pack
from ...link.wire import is_plain
from .parcels import can_travel
from .recording import Kept, Recording


class Outline:
    """``lines`` has a line a node, in the order that they were made. What they leave out is sent with each pass:

    the tensors in ``kept``, the Python ``numbers`` of an operation such as ``x * 0.5``, and what is on ``contexts``.
    """

    def __init__(
        self, loss: Tensor, recording: Recording, boundary: Boundary, module: nn.Module, parameters: dict[str, Tensor]
    ) -> None:
        self.lines: list[str] = []
        self.kept: list[Kept] = []
        self.numbers: list[Tensor] = []
        self.contexts: list[dict[str, Any]] = []
        self.notes: list[dict[str, Any]] = []
        """``contexts``, with each tensor as its place in ``kept``, its ``requires_grad``, and which weight it is."""
        self.strangers: list[Tensor] = []
        """Leaves that are neither parameters nor inputs."""
        self.obstacle: str | None = "forward registers a hook" if recording.hooked else None
        """Why this graph can't be used for another pass, if it can't."""
        self.secretive = False
        self._names = {id(tensor): name for name, tensor in parameters.items()}
        self._places = {key: place for place, key in enumerate(self._names)}
        self._module = module
        self._code: dict[type, bytes] = {}
        self._strides: list[Any] = []

        inputs = {id(leaf): f"input {index}" for index, leaf in enumerate(boundary.leaves)}
        nodes = sorted((node for node in walk([loss.grad_fn]) if type(node) is not LeafNode), key=birth)
        self._labels: dict[Node | None, Any] = {None: None} | {node: index for index, node in enumerate(nodes)}
        self._births = set(map(birth, nodes))
        for node in nodes:
            if not recording.start <= birth(node) < recording.end:
                raise SplitlabError(
                    f"the loss depends on a {node.name()} that was made before this forward pass, or in another "
                    "thread, so the second device can't build it. Detach that tensor, or pass it in as an input."
                )
            edges = node.next_functions
            if entry := edges and inputs.get(id(getattr(edges[0][0], "variable", None))):
                self.lines.append(f"{entry} {_results(node)}")
            else:
                sources = [(self._label(source), number) for source, number in edges]
                self.lines.append(f"{node.name()} of {sources} gives {_results(node)} with {self._fields(node)}")
        self._add_secrets(recording, nodes)
        del self._module  # A cached graph would keep that copy of the buffers alive.
        self.leaves = sorted(label for label in self._labels.values() if isinstance(label, str))
        self.code = digest(*self._code.values())
        """Stands for the backward functions that are written in Python."""
        flags = [tensor.requires_grad for tensor in parameters.values()]
        self.key = digest(repr((self.lines, self._strides, flags, self.code)).encode())

    def _label(self, node: Any) -> Any:
        if node not in self._labels:
            leaf = node.variable
            self._labels[node] = self._names.get(id(leaf)) or f"tensor {len(self.strangers)} {_form(leaf)}"
            if id(leaf) not in self._names:
                self.strangers.append(leaf)
        return self._labels[node]

    def _fields(self, node: Node) -> dict[str, Any]:
        fields, first = settings_of(node), len(self.kept)
        # These decide a gradient's layout and no more, so the two devices needn't agree on them.
        self._strides += [fields.pop(name) for name in list(fields) if name.endswith("_sym_strides")]
        for name, state, data, _ in saved_slots(node):
            if isinstance(data, Kept):
                fields[name] = self._keep(data, node)
            elif state == "live" and not data.dim():  # The one kind of tensor that hooks aren't shown.
                fields[name] = data.dtype
                self.numbers.append(data)
            else:
                self._give_up(node, "has its saved tensors under a checkpoint or other hooks")
        if function := function_of(node):
            fields["ctx"] = self._read_function(node, function, self.kept[first:])
        elif not is_readable(node):
            self._give_up(node, "doesn't show what it saved")
        return fields

    def _keep(self, kept: Kept, node: Node) -> Any:
        assert kept.tensor is not None
        kept.user = node.name()
        self.kept.append(kept)
        if not can_travel(kept.tensor):
            return self._give_up(node, f"saves a kind of tensor that can't be sent ({kept.tensor.layout})")
        return _form(kept.tensor)

    def _read_function(self, node: Node, function: Any, saved: list[Kept]) -> Any:
        """An ``autograd.Function`` can use whatever is on ``ctx``, and whatever its code can reach."""
        if function not in self._code:
            try:
                self._code[function], outside = pack((function.backward, function.vjp))
            except SplitlabError:
                return self._give_up(node, "has a backward that can't be pickled")
            if outside:
                self._give_up(node, "has a backward that uses tensors from outside ctx")
        values = carried(vars(node))
        if odd := [name for name, value in values.items() if not is_plain(value)]:
            return self._give_up(node, f"keeps a {type(values[odd[0]]).__name__} in ctx.{odd[0]}")
        self.contexts.append(vars(node))
        forms: list[Any] = []

        def keep(tensor: Tensor) -> Tensor:
            saved.append(Kept(tensor))
            forms.append(self._keep(saved[-1], node))
            return torch.tensor(
                [len(self.kept) - 1, tensor.requires_grad, self._places.get(id(tensor), -1)], device="cpu"
            )

        self.notes.append(map_tensors(keep, values))
        if any(kept.maker is not None and kept.maker not in self._births for kept in saved):
            self._give_up(node, "keeps a graph of its own")
        mutable = [id(value) for value in values.values() if isinstance(value, list | dict | set)]
        mutable += [memory_of(kept.tensor) for kept in saved if kept.tensor is not None]
        if mutable and not self._state.isdisjoint(mutable):
            self._give_up(node, "keeps a buffer or an attribute of the model, which its backward may change")
        return forms

    @functools.cached_property
    def _state(self) -> set[int]:
        values = [value for module in self._module.modules() for value in vars(module).values()]
        return {*map(id, values), *(memory_of(t) for t in tensors_in(values) if id(t) not in self._names)}

    def _add_secrets(self, recording: Recording, nodes: list[Node]) -> None:
        """The call that made a node tells what the node doesn't."""
        claimed: set[int] | None = None
        for index, node in enumerate(nodes):
            if not keeps_secrets(node):
                continue
            self.secretive = True
            if (call := recording.call_behind(node)) is None:
                self._give_up(node, "doesn't show what it saved")
                continue
            self.lines[index] += f" in {call.text}"
            claimed = claimed or set(map(id, self.kept))
            for kept in (reference() for reference in call.kept) if hides_slots(node) else ():
                if kept is not None and id(kept) not in claimed:
                    claimed.add(id(kept))
                    self.lines[index] += f" {self._keep(kept, node)}"

    def _give_up(self, node: Node, reason: str) -> None:
        self.obstacle = self.obstacle or f"{node.name()} {reason}"


def carried(context: dict[str, Any]) -> dict[str, Any]:
    """What travels of a Function's ``ctx``. A device doesn't, since each side means its own."""
    return {name: value for name, value in context.items() if not isinstance(value, torch.device)}


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.dtype


def _results(node: Node) -> list[Any]:
    return [result[:2] for result in results_of(node, ())]


def digest(*parts: bytes) -> str:
    """Empty for nothing."""
    return hashlib.sha256(b"".join(parts)).hexdigest()[:32] if parts else ""


def first_difference(ours: list[str], theirs: list[str]) -> tuple[str, str] | None:
    return next((pair for pair in itertools.zip_longest(ours, theirs, fillvalue="nothing") if pair[0] != pair[1]), None)
