"""What one stage hands to the next: the tensors that later stages need, and *notes*.

The notes say what each call gave, by site, unless that was just one tensor. A replay reads its answers there instead
of computing them. Where one tensor crosses and the notes are the example's, the tensor goes alone.
"""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..core.boundary import overlapping
from ..core.internals.storages import become
from ..core.internals.tensors import version_of
from ..core.nest import operands_in, tensors_in
from .encoding import TENSOR, decode, encode, from_json, identity, to_json
from .intercept import local_tensors, own_tensors, tensor_name
from .placeholder import Placeholder
from .planning import CutPlan

_OPERAND = "operand "


class Notes:
    """The notes of one forward pass so far, and the names of its living tensors. ``known`` is the plan's."""

    def __init__(self, known: Sequence[Any]) -> None:
        self.known = known
        self.by_site: dict[str, Any] = {}
        self.unread: set[str] = set()  # What came from the stage before, and the replay hasn't asked for.
        self.aliases: dict[Tensor, int] = {}  # The tensors that arrived and had shared their memory, with versions.
        self._names: dict[int, tuple[weakref.ref[Tensor], list[str]]] = {}
        self._operands: dict[int, tuple[weakref.ref[Tensor], str, int]] = {}
        self._awaited: dict[str, Tensor] = {}
        self._arrived: list[tuple[Tensor, list[str], bool]] = []

    def names_of(self, tensor: Tensor) -> list[str]:
        entry = self._names.get(id(tensor))
        if entry is None or entry[0]() is not tensor:
            entry = self._names[id(tensor)] = weakref.ref(tensor), []
        return entry[1]

    def record(self, site: str, result: Any) -> None:
        positions = itertools.count()

        def name(tensor: Tensor) -> Any:
            self.names_of(tensor).append(tensor_name(site, next(positions)))
            return TENSOR

        def number(known: Any) -> int | None:
            key = identity(known)
            return next((position for position, each in enumerate(self.known) if identity(each) == key), None)

        if (note := encode(result, name, number)) is not TENSOR:
            self.by_site[site] = note

    def read(self, site: str) -> Any:
        self.unread.discard(site)
        return self.by_site.get(site, TENSOR)

    def recall(self, site: str) -> Any:
        """What ``site`` gave in an earlier stage, with placeholders for its tensors."""
        positions = itertools.count()

        def placeholder() -> Tensor:
            name = tensor_name(site, next(positions))
            self.unread.discard(name)
            return self._awaited[name] if name in self._awaited else Placeholder.of(f"the result of {name!r}")

        return decode(self.read(site), placeholder, self.known)

    def see_operands(self, site: str, args: Any, kwargs: Any) -> None:
        """A replay makes for itself the tensors that no site returned, such as one from ``torch.from_numpy``.

        It skips the writes to them, though. So one that has changed by the time of the cut crosses too.
        """
        for position, tensor in enumerate(operands_in((*args, *kwargs.values()))):
            entry = self._operands.get(id(tensor))
            if type(tensor) is Tensor and (entry is None or entry[0]() is not tensor) and not self.names_of(tensor):
                self._operands[id(tensor)] = weakref.ref(tensor), f"{_OPERAND}{position} of {site}", version_of(tensor)

    def pack(self, cut: CutPlan, result: Any, modules: dict[str, nn.Module]) -> Any:
        """What crosses ``cut``. The tensors of ``result``, which the cut's module returned, come first."""
        written, variables, returned = self._name_written(modules), set(local_tensors()), set(tensors_in(result))
        living = {tensor: names for ref, names in self._names.values() if names and (tensor := ref()) is not None}

        def crosses(tensor: Tensor) -> bool:
            is_new = tensor in variables and cut.in_variables.isdisjoint(living[tensor])
            return is_new or tensor in written or not cut.needed.isdisjoint(living[tensor])

        sent = {tensor for tensor in living if not isinstance(tensor, Placeholder) and crosses(tensor)}
        tensors = sorted(sent, key=lambda tensor: (tensor not in returned, living[tensor][-1]))
        aliases = {*overlapping(tensors), *self.aliases, *(t for t in tensors if not cut.views.isdisjoint(living[t]))}
        shapes = [
            (names, encode((tensor.shape, tensor.dtype, tensor.device), id, id))
            for tensor, names in living.items()
            if tensor not in sent and not cut.shape_only.isdisjoint(names)
        ]
        contents = {
            "cut": cut.name,
            "tensors": [(living[tensor], tensor in aliases) for tensor in tensors],
            "shapes": sorted(shapes, key=lambda entry: entry[0]),
            "notes": self.by_site,
        }
        text = to_json(contents, tensors)
        return tensors[0] if text == cut.usual_notes else (*tensors, text)

    def unpack(self, cut: CutPlan, crossing: Any) -> None:
        """Take over the notes that :meth:`pack` wrote, and make a placeholder for each tensor and each shape."""
        *tensors, text = crossing if isinstance(crossing, tuple | list) and crossing else (crossing, cut.usual_notes)
        is_ours = isinstance(text, str) and text.startswith('{"cut"') and all(isinstance(t, Tensor) for t in tensors)
        contents = from_json(text, tensors) if is_ours else {}
        if contents.get("cut") != cut.name or len(contents["tensors"]) != len(tensors):
            raise TypeError(
                f"the stage after {cut.name!r} takes all that the stage before it returned, as one argument. "
                f"This {type(crossing).__name__} is something else."
            )
        # Copies, since a write to a leaf is forbidden, and since each is used up when its placeholder becomes it.
        self._arrived = [(t.clone(), *entry) for t, entry in zip(tensors, contents["tensors"], strict=True)]
        self.by_site, self.unread = contents["notes"], set(contents["notes"])
        for names, metadata in (*((names, None) for names, _ in contents["tensors"]), *contents["shapes"]):
            placeholder = Placeholder.of(f"the result of {names[-1]!r}", decode(metadata, Tensor, ()))
            self._awaited |= dict.fromkeys(names, placeholder)
            self.names_of(placeholder).extend(name for name in names if not name.startswith(_OPERAND))
            self.unread.update(self.names_of(placeholder))

    def fill_placeholders(self) -> None:
        """Each becomes the tensor that crossed, in every variable and container that holds it."""
        operands = {name: ref() for ref, name, _ in self._operands.values()}
        for tensor, names, is_alias in self._arrived:
            filled, operand = self._awaited[names[0]], operands.get(names[-1])
            become(filled, tensor)
            if operand is not None and (filled.requires_grad or not torch.equal(operand, filled.to(operand.device))):
                operand.copy_(filled)
            self.aliases |= {each: version_of(each) for each in (filled, operand) if is_alias and each is not None}

    def _name_written(self, modules: dict[str, nn.Module]) -> set[Tensor]:
        """The operands that may have changed, apart from the model's own. Inference tensors count no writes."""
        written = {
            tensor: name
            for ref, name, version in self._operands.values()
            if (tensor := ref()) is not None and (tensor.is_inference() or version_of(tensor) != version)
        }
        for _, _, tensor in own_tensors(modules) if written else ():
            written.pop(tensor, None)
        for tensor, name in written.items():
            self.names_of(tensor).append(name)
        return set(written)
