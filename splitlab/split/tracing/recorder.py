"""A stage's own part of the forward pass, and what it hands to the next stage.

That is some tensors and the notes, a JSON string. The notes hold the answers that the code before the cut got from
its tensors (a shape, an ``item()``, how many a ``split`` gave), so that a replay can give the same ones.
"""

import functools
import itertools
import json
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ...core.nest import tensors_in
from ...core.streams import python_streams
from .aliases import aliased
from .ghost import Ghost
from .notes import NEW, Reference, Relative, encode
from .plan import Cut, Plan, slot_site
from .watcher import INPUT, Watcher, part, tensors_of, variables

# Answers that aren't values: replay this call's Python; run this operation; it returns its first argument, which is
# one of the model's own tensors; this attribute didn't exist.
OPEN, RUN, FIRST, UNSET = ["open"], ["run"], ["first"], ["unset"]


class Stop(BaseException):
    """Unwinds the model's forward from the cut. Its ``except Exception`` clauses let this pass."""


class Recorder(Watcher):
    """The names of the tensors that are alive, and the answers so far."""

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        super().__init__()
        self.model, self.plan = model, plan
        self.living: dict[int, tuple[weakref.ref[Tensor], list[str]]] = {}
        self.answers: dict[str, Any] = {}

    def slots(self, stage: int) -> Iterator[tuple[str, dict[str, Any], str]]:
        """The attributes that ``stage`` is the first to set, each as its site, its module's table and its key."""
        for (module, key), first in self.plan.slots.items():
            if first == stage:
                yield slot_site(module, key), vars(self.model.get_submodule(module)), key

    def start_recording(self, stage: int) -> None:
        self.answers, self.streams = {}, python_streams()
        for site, attributes, key in self.slots(stage):
            if key in attributes:
                self.record(site, attributes[key])
            else:
                self.answers[site] = UNSET

    def names(self, tensor: Tensor) -> list[str]:
        """The list of a tensor's names, which is empty if it is new."""
        entry = self.living.get(id(tensor))
        if entry is None or entry[0]() is not tensor:
            entry = self.living[id(tensor)] = weakref.ref(tensor), []
        return entry[1]

    def record(self, site: str, result: Any) -> None:
        """Note ``result``, unless it is what a replay assumes: one new tensor."""
        if isinstance(result, Tensor):
            answer = self._name(result, site)
        else:
            positions = itertools.count()
            answer = encode(result, lambda tensor: self._name(tensor, part(site, next(positions))), self._place)
        if answer is not NEW:
            self.answers[site] = answer

    def _name(self, tensor: Tensor, name: str) -> Any:
        names = self.names(tensor)
        names.append(name)
        return NEW if len(names) == 1 else _Again(names)

    def _place(self, known: Any) -> int | None:
        return next((number for number, other in enumerate(self.plan.objects) if other is known), None)

    def record_operation(self, site: str, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            if args and result is args[0] and not self.names(result) and id(result) in self._own:
                self.answers[site] = FIRST
                return result
        elif not (args and isinstance(args[0], Tensor)) and not tensors_in((result, args, kwargs)):
            self.answers[site] = RUN  # It sets or reads some state of torch's, such as the grad mode.
            return result
        self.record_result(site, name, result, args, kwargs)
        return result

    def record_result(self, site: str, name: str, result: Any, args: Any, kwargs: Any) -> None:
        if type(result) is int and name in ("size", "__len__"):
            self.answers[site] = Relative(result, args[1] if len(args) > 1 else kwargs.get("dim", 0))
        else:
            self.record(site, result)

    @functools.cached_property
    def _own(self) -> set[int]:
        return {id(tensor) for module in self.model.modules() for _, tensor in tensors_of(module)}

    def pack(self, cut: Cut, earlier: dict[str, Any], shared: list[Tensor]) -> Any:
        """What crosses ``cut``. ``earlier`` are the notes so far, and ``shared`` came in as aliases."""
        living = [(tensor, names) for ref, names in self.living.values() if names and (tensor := ref()) is not None]
        chosen = self._choose(cut, [(tensor, names) for tensor, names in living if type(tensor) is not Ghost])
        tensors, crossing = [tensor for tensor, _ in chosen], [names[-1] for _, names in chosen]
        forms = {
            names[-1]: encode(tensor.form if type(tensor) is Ghost else (tensor.shape, tensor.dtype), id, id)
            for tensor, names in living
            if not cut.described.isdisjoint(names) and names[-1] not in crossing
        }
        segment: dict[str, Any] = {"answers": self.answers}
        if (streams := python_streams()) != self.streams:
            segment["streams"] = {"start": self.streams, "end": streams}
        segments, matters, first = [*earlier["segments"], segment], {*crossing, *forms}, Reference.of(tensors)
        views = [tensor for tensor, names in chosen if not cut.views.isdisjoint(names)]

        def spell(note: Relative | _Again) -> Any:
            if isinstance(note, Relative):
                return note.beside(first)
            return ["again", note.names[0]] if note.names[-1] in matters else NEW

        for answers in (segment["answers"] for segment in segments):
            for site in [site for site, answer in answers.items() if type(answer) is _Again and spell(answer) is NEW]:
                del answers[site]
        notes = {
            "inputs": earlier["inputs"],
            "segments": segments,
            "crossing": crossing,
            "forms": dict(sorted(forms.items())),
            "aliased": aliased(tensors, shared + views),
        }
        text = json.dumps(notes, default=spell, separators=(",", ":"), check_circular=False)
        return tensors[0] if text == cut.usual and len(tensors) == 1 else (*tensors, text)

    def _choose(self, cut: Cut, real: list[tuple[Tensor, list[str]]]) -> list[tuple[Tensor, list[str]]]:
        """The tensors that later stages need, with the cut module's own output first."""
        wanted = {id(tensor) for tensor, names in real if not cut.needed.isdisjoint(names)}
        new = {id(tensor) for tensor, names in real if self.plan.known.isdisjoint(names)}
        if new or not cut.needed <= {name for _, names in real for name in names}:
            # This path may differ from the surveyed ones, so go by the variables that hold the tensors too.
            inputs = {id(tensor) for tensor, names in real if names[0].startswith(INPUT)}
            held = {id(tensor) for key, tensor in variables().items() if id(tensor) in new or key in cut.variables}
            wanted |= held - inputs
        chosen = [(tensor, names) for tensor, names in real if id(tensor) in wanted]
        return sorted(chosen, key=lambda item: (not item[1][-1].startswith(f"{cut.module}()"), item[1][-1]))


@dataclass
class _Again:
    """A result that is a tensor from before, as that of an in-place operation is."""

    names: list[str]
