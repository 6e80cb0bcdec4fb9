"""One call of one stage: replay the model's forward up to the stage's start, then run it as far as the stage's end."""

import functools
import itertools
import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...core.errors import SplitlabError
from ...core.internals.calls import become, leave
from ...core.nest import tensors_in
from ...core.streams import differing, python_streams, read_streams, write_streams
from .aliases import check_unwritten
from .effects import Snapshot
from .ghost import Ghost, Unforeseen, ghost, running
from .names import CannotCut
from .notes import NEW, Reference, decode
from .plan import Plan
from .recorder import FIRST, OPEN, RUN, UNSET, Recorder, Stop
from .watcher import INPUT, containers, fingerprint, named_inputs, part

_parse = functools.lru_cache(16)(json.loads)


def _refuse_dropped_padding(module: nn.Module, cut: str, args: Any, kwargs: Any) -> None:
    """Whole, such an encoder gives zeros at padded positions. It takes another path while its layers are watched."""
    if isinstance(module, nn.TransformerEncoder) and module.use_nested_tensor and not module.training:
        padding = args[2] if len(args) > 2 else kwargs.get("src_key_padding_mask")
        if padding is not None and not (torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters())):
            reason = "without gradients, nn.TransformerEncoder drops padding, which its stages can't do"
            raise CannotCut([cut], f"{reason}. Build it with enable_nested_tensor=False")


class Run(Recorder):
    """Stage ``index`` replays the segments before its own, and records its own for the stages after it."""

    def __init__(self, model: nn.Module, plan: Plan, modules: dict[str, nn.Module], index: int) -> None:
        super().__init__(model, plan)
        self.modules, self.index = modules, index
        self.segment = 0  # The stage whose part of the forward pass is under way.
        self.given: dict[str, Any] = {}  # The answers that the replay of this segment has yet to ask for.
        self.ghosts: dict[str, Tensor] = {}
        self.shared: list[Tensor] = []  # The tensors that arrived and were aliases.
        self.earlier: dict[str, Any] = {}  # The notes on the segments that are over.
        self.snapshot: Snapshot | None = None
        self.replayed: dict[int, Any] | None = None  # What the replay changed in the snapshot's objects.

    def first(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.earlier = {"inputs": [len(args), *kwargs], "segments": []}
        _refuse_dropped_padding(self.model, self.plan.cuts[0].name, args, kwargs)
        self.start_recording(0)
        for site, value in named_inputs(args, kwargs).items():
            self.record(site, value)
        return self._forward(args, kwargs)

    def later(self, crossing: Any) -> Any:
        cut = self.plan.cuts[self.index - 1]
        *tensors, text = crossing if isinstance(crossing, tuple | list) and crossing else (crossing, cut.usual)
        self.notes = _parse(text) if isinstance(text, str) and text.startswith('{"inputs"') else {}
        expected = len(self.notes.get("segments", ())), len(self.notes.get("crossing", ()))
        if expected != (self.index, len(tensors)) or not all(isinstance(tensor, Tensor) for tensor in tensors):
            raise TypeError(
                f"the stage after {cut.name!r} takes all that the stage before it returned, as one argument. "
                f"This {type(crossing).__name__} is something else."
            )
        # Copies, since a write to a leaf is forbidden, and since each is used up when its ghost becomes real.
        self.arrived = [tensor.clone() for tensor in tensors]
        self.reference = Reference.of(tensors)
        running.device = self.reference.device
        self._prepare_undo([tensor.device for tensor in tensors[:1]])
        self.earlier = {"inputs": self.notes["inputs"], "segments": []}
        try:
            self._start_replaying()
            count, *keys = self.notes["inputs"]
            args = tuple(self._replay(f"{INPUT}{position}") for position in range(count))
            output = self._forward(args, {key: self._replay(f"{INPUT}{key}") for key in keys})
        except Exception as error:
            if self.segment < self.index and not isinstance(error, Unforeseen):
                reason = f"the code before the cut can't be replayed without its tensors ({error!r:.200})"
                raise CannotCut([cut.name], reason) from error
            raise
        finally:
            if self.segment < self.index:
                self._stop_replaying()
            if self.snapshot is not None and self.replayed:
                self.snapshot.undo(self.replayed)
        check_unwritten(self.shared, cut.name)
        for tensor in tensors_in(output):
            if isinstance(tensor, Ghost):
                raise Unforeseen.since(f"the model returns {tensor.label}, which the last stage doesn't have")
        return output

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        grad_mode = torch.is_grad_enabled()
        try:
            output = self.watch(self.model, self.modules, args, kwargs)
        except Stop as stop:
            torch.set_grad_enabled(grad_mode)  # The statement that would switch it back may come after the cut.
            return stop.args[0]
        if self.segment < len(self.plan.cuts):
            raise SplitlabError(
                f"the model returned without calling {self.plan.cuts[self.segment].name!r}, after which it is cut. "
                "Cut after a module that runs in every forward pass."
            )
        return output

    def operation(self, site: str, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.segment == self.index:
            return self.record_operation(site, name, func, args, kwargs)
        if self.given.get(site) in (RUN, FIRST):
            answer = self.answers[site] = self.given.pop(site)
            return func(*args, **kwargs) if answer == RUN else args[0]
        result = self._recall(site)
        if self.index < len(self.plan.cuts):
            self.record_result(site, name, result, args, kwargs)
        return result

    def call(self, site: str, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.segment < self.index:
            if self.given.get(site) == OPEN:
                del self.given[site]
                result = self._call_open(site, func, args, kwargs)
            else:
                result = self._replay(site)
        elif self.plan.opens(name, len(given := containers(args, kwargs))) or name not in self.plan.runs:
            if (cut := self.plan.cuts[self.index]).module.startswith(f"{name}."):
                _refuse_dropped_padding(self.modules[name], cut.name, args, kwargs)
            result = self._call_open(site, func, args, kwargs)
        else:
            result = self.unwatched(self._call_closed, site, func, args, kwargs, given)
        if not self.muted and name == self.plan.cuts[self.segment].module:
            self._cross()
        return result

    def _call_open(self, site: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Its Python runs in a replay too, so each of its operations is watched."""
        self.answers[site] = OPEN
        result = func(*args, **kwargs)
        for index, tensor in enumerate(tensors_in(result)):
            self.names(tensor).append(part(site, index))
            if self.segment < self.index:
                self.ghosts[part(site, index)] = tensor
        return result

    def _call_closed(self, site: str, func: Callable[..., Any], args: Any, kwargs: Any, given: list[Any]) -> Any:
        """A replay skips it and has only its result, so that must be all that it gives."""
        before, result = fingerprint(given), func(*args, **kwargs)
        if fingerprint(given) != before:
            raise Unforeseen.since(f"{site!r} changes an object that it is given")
        self.record(site, result)
        return result

    def _cross(self) -> None:
        if self.segment == self.index:
            crossing = self.unwatched(self.pack, self.plan.cuts[self.index], self.earlier, self.shared)
            self.muted = True
            raise Stop(crossing)
        self.unwatched(self._next_segment)
        if self.segment == len(self.plan.cuts):
            self.muted = True
            leave(self)

    def _start_replaying(self) -> None:
        segment = self.notes["segments"][self.segment]
        self.given, self.answers = dict(segment["answers"]), {}
        if "streams" in segment:
            write_streams(segment["streams"]["start"])
        for site, attributes, key in self.slots(self.segment):
            if self.given.get(site) == UNSET:
                self.answers[site] = self.given.pop(site)
                attributes.pop(key, None)
            else:
                attributes[key] = self._replay(site)

    def _replay(self, site: str) -> Any:
        """Recall ``site``, and note it again if there is a later stage."""
        result = self._recall(site)
        if self.index < len(self.plan.cuts):
            self.record(site, result)
        return result

    def _recall(self, site: str) -> Any:
        """What ``site`` gave in an earlier stage, with ghosts for its tensors."""
        if site not in self.given:
            return self._ghost(site, NEW)
        positions = itertools.count()

        def tensor(note: list[Any]) -> Tensor:
            return self._ghost(part(site, next(positions)), note)

        return decode(self.given.pop(site), tensor, self.plan.objects, self.reference)

    def _ghost(self, name: str, note: list[Any]) -> Tensor:
        self.ghosts[name] = self.ghosts[note[1]] if note[0] == "again" else ghost(f"the result of {name!r}")
        return self.ghosts[name]

    def _next_segment(self) -> None:
        segment = self.notes["segments"][self.segment]
        same_draws = "streams" not in segment or segment["streams"]["end"] == python_streams()
        arrives = self.segment + 1 == self.index
        awaited = [*self.notes["crossing"], *self.notes["forms"]] if arrives else []
        found = all(isinstance(self.ghosts.get(name), Ghost) for name in awaited)
        if self.given or not (same_draws and found):
            cut = self.plan.cuts[self.segment]
            raise Unforeseen.since(f"the code before {cut.name!r} went another way in its replay")
        self.earlier["segments"].append({**segment, "answers": self.answers})
        self.segment += 1
        if not arrives:
            return self._start_replaying()
        for name, form in self.notes["forms"].items():
            self.ghosts[name].form = decode(form, torch.as_tensor, (), self.reference)  # type: ignore[attr-defined]
        for name, real in zip(self.notes["crossing"], self.arrived, strict=True):
            become(self.ghosts[name], real)
        self.shared = [self.ghosts[self.notes["crossing"][position]] for position in self.notes["aliased"]]
        self.ghosts = {}
        self._stop_replaying()
        return self.start_recording(self.index) if self.index < len(self.plan.cuts) else None

    def _prepare_undo(self, devices: list[torch.device]) -> None:
        """A replay runs no operation, but its Python may draw, reseed, or change objects a second time."""
        self.kept = read_streams(devices)
        if self.plan.effects:
            self.snapshot = Snapshot([self.model, *(m for name, m in self.modules.items() if name in self.plan.opened)])

    def _stop_replaying(self) -> None:
        write_streams(differing(self.kept, read_streams(self.kept["gpus"])))
        self.replayed = self.snapshot.changes() if self.snapshot is not None else None
