"""A stage's own part of the forward pass, and what it hands to the next stage.

That is some tensors and the notes, a JSON string. The notes hold the answers that the code before the cut got from
its tensors (a shape, an ``item()``, how many a ``split`` gave), so that a replay can give the same ones.
"""

import functools
import itertools
import json
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ...core.nest import tensors_in
from ...core.streams import python_streams
from .aliases import aliased
from .ghost import Ghost
from .notes import NEW, Relative, encode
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

    def start_recording(self, index: int) -> None:
        self.answers, self.streams = {}, python_streams()
        for (module, key), stage in self.plan.slots.items():
            if stage == index:
                attributes, site = vars(self.model.get_submodule(module)), slot_site(module, key)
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
        positions = itertools.count()

        def note(tensor: Tensor) -> Any:
            names = self.names(tensor)
            names.append(part(site, next(positions)))
            return NEW if len(names) == 1 else _Again(names)

        answer = note(result) if isinstance(result, Tensor) else encode(result, note, self._place)
        if answer is not NEW:
            self.answers[site] = answer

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
        self.record(site, result)
        self.relate(site, name, result, args, kwargs)
        return result

    def relate(self, site: str, name: str, result: Any, args: Any, kwargs: Any) -> None:
        """Mark an integer that is the size of one dimension."""
        if type(result) is int and name in ("size", "__len__"):
            self.answers[site] = Relative(result, args[1] if len(args) > 1 else kwargs.get("dim", 0))

    @functools.cached_property
    def _own(self) -> set[int]:
        return {id(tensor) for module in self.model.modules() for _, tensor in tensors_of(module)}

    def pack(self, cut: Cut, earlier: dict[str, Any], shared: list[Tensor]) -> Any:
        """What crosses ``cut``. ``earlier`` are the notes so far, and ``shared`` came in as aliases."""
        living = [(tensor, names) for ref, names in self.living.values() if names and (tensor := ref()) is not None]
        real = [(tensor, names) for tensor, names in living if not isinstance(tensor, Ghost)]
        chosen = self._choose(cut, real)
        tensors = [tensor for tensor, _ in chosen]
        forms = {
            names[-1]: encode(tensor.form if isinstance(tensor, Ghost) else (tensor.shape, tensor.dtype), id, id)
            for tensor, names in living
            if not cut.described.isdisjoint(names) and all(tensor is not other for other in tensors)
        }
        segment: dict[str, Any] = {"answers": self.answers}
        if (streams := python_streams()) != self.streams:
            segment["streams"] = {"start": self.streams, "end": streams}
        notes = {
            "inputs": earlier["inputs"],
            "segments": [*earlier["segments"], segment],
            "crossing": [names[-1] for _, names in chosen],
            "forms": dict(sorted(forms.items())),
            "aliased": aliased(tensors, shared),
        }
        matters = {*notes["crossing"], *forms}

        def spell(note: Relative | _Again) -> Any:
            if isinstance(note, Relative):
                return note.beside(tensors[0] if tensors else None)
            return ["again", note.names[0]] if note.names[-1] in matters else NEW

        for answers in (segment["answers"] for segment in notes["segments"]):
            for site, answer in list(answers.items()):
                if answer is NEW or (isinstance(answer, _Again) and spell(answer) is NEW):
                    del answers[site]
        text = json.dumps(notes, default=spell, separators=(",", ":"))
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


class _Again:
    """A result that is a tensor from before, as that of an in-place operation is."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
