"""One call of one stage: replay the model's forward up to the stage's start, then run it as far as the stage's end."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ..core.devices import device_of
from ..core.errors import SplitlabError
from ..core.internals.compiling import eager_only
from ..core.internals.modes import leave
from ..core.internals.tensors import version_of
from ..core.nest import tensors_in
from ..core.streams import differing, python_streams, read_streams, write_streams
from .encoding import TENSOR, Relative, fingerprint
from .intercept import Interceptor, containers, dotted, input_sites
from .placeholder import Placeholder
from .planning import StagePlan
from .refusals import WRITTEN_ALIAS, NewPathError, cannot_cut, new_path
from .rollback import PythonState
from .stage_notes import Notes

# Notes that aren't values, and tell the replay what to do.
_CALL = ["call"]  # Make this call again.
_FIRST = ["first"]  # Return the first argument, a tensor that the replay has too.
_UNSET = ["unset"]  # This attribute didn't exist.


class _ReachedCut(BaseException):
    """Unwinds the model's forward from the cut. Its ``except Exception`` clauses let this pass."""


class StagePass(Interceptor):
    """Stage ``index`` of the model ``modules[""]``, for one call of :meth:`first` or :meth:`later`."""

    def __init__(self, modules: dict[str, nn.Module], plan: StagePlan, index: int) -> None:
        super().__init__()
        self.modules, self.plan, self.index = modules, plan, index
        self.notes = Notes(plan.known)
        self.cuts_passed = 0

    @property
    def replaying(self) -> bool:
        return self.cuts_passed < self.index

    def on_function(self, site: str, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        notes = self.notes
        notes.see_operands(site, args, kwargs)
        if self.replaying:
            if notes.read(site) == _CALL:
                return func(*args, **kwargs)
            return args[0] if notes.read(site) == _FIRST else notes.recall(site)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and args and result is args[0] and not notes.names_of(result):
            notes.by_site[site] = _FIRST
        elif type(result) is int and name in ("size", "__len__"):
            notes.by_site[site] = Relative(result, args[1] if len(args) > 1 else kwargs.get("dim", 0))
        elif isinstance(result, Tensor) or tensors_in((args, kwargs, result)):
            notes.record(site, result)
        else:  # It sets or reads some state of torch's, such as the grad mode.
            notes.by_site[site] = _CALL
        return result

    def on_module(self, site: str, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not self.replaying and self.plan.enters(name, len(containers(args, kwargs))):
            self.call_plainly(self._refuse_dropped_padding, name, args, kwargs)
            self.notes.by_site[site] = _CALL
        if self.notes.read(site) == _CALL:
            result = func(*args, **kwargs)
        else:
            result = self.call_plainly(self._call_or_skip, site, name, func, args, kwargs)
        if self.paused or name != self.plan.cuts[self.cuts_passed].module:
            return result
        if not self.replaying:
            crossing, self.paused = self.call_plainly(self._end_stage, result), True
            raise _ReachedCut(crossing)
        self.call_plainly(self._pass_cut)
        if self.cuts_passed == len(self.plan.cuts):  # The last stage writes no notes, so the rest is plain PyTorch.
            self.paused = True
            leave(self)
        return result

    def first(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._refuse_dropped_padding("", args, kwargs)
        self.notes.by_site["inputs"] = [len(args), *kwargs]
        for site, value in input_sites(args, kwargs).items():
            self.notes.record(site, value)
        return self._forward(args, kwargs)

    def later(self, crossing: Any) -> Any:
        cut, notes = self.plan.cuts[self.index - 1], self.notes
        notes.unpack(cut, crossing)
        # A replay runs no operator, but its Python may draw, reseed, or change objects a second time.
        self.callers_streams = read_streams([device_of(crossing)])
        touched = {*self.plan.entered, *(name for name, _ in self.plan.assigned)} if self.plan.changes_python else ()
        self.python = PythonState([self.modules[name] for name in touched if name in self.modules])
        try:
            count, *keys = notes.read("inputs")
            args = tuple(notes.recall(f"input {position}") for position in range(count))
            output = self._forward(args, {key: notes.recall(f"input {key}") for key in keys})
        except Exception as error:
            if self.replaying and not isinstance(error, NewPathError):
                reason = f"the code before the cut can't be replayed without its tensors ({error!r:.200})"
                raise cannot_cut([cut.name], reason) from error
            raise
        finally:
            if self.replaying:
                self._end_replay()
            self.python.undo(self.replays_changes)
        if any(version_of(alias) != version for alias, version in notes.aliases.items()):
            raise cannot_cut([cut.name], WRITTEN_ALIAS)
        for tensor in tensors_in(output):
            if isinstance(tensor, Placeholder):
                raise new_path(f"the model returns {tensor.label}, which the last stage doesn't have")
        return output

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        grad_mode = torch.is_grad_enabled()
        intercepted = {name: self.modules[name] for name in self.plan.intercepted if name in self.modules}
        self._begin_stage()
        try:
            with eager_only() if self.plan.is_eager else nullcontext():
                output = self.call_model(self.modules[""], intercepted, args, kwargs)
        except _ReachedCut as reached:
            torch.set_grad_enabled(grad_mode)  # The statement that would switch it back may come after the cut.
            return reached.args[0]
        if self.cuts_passed < len(self.plan.cuts):
            raise SplitlabError(
                f"the model returned without calling {self.plan.cuts[self.cuts_passed].name!r}, after which it is "
                "cut. Cut after a module that runs in every forward pass."
            )
        return output

    def _call_or_skip(self, site: str, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """A module that a replay skips. Its result and the attributes that it sets must be all that it gives."""
        self.notes.see_operands(site, args, kwargs)
        if self.replaying:
            result = self.notes.recall(site)
        else:
            given = containers(args, kwargs)
            before, result = fingerprint(given), func(*args, **kwargs)
            if fingerprint(given) != before:
                raise new_path(f"{site!r} changes an object that it is given")
            self.notes.record(site, result)
        self._carry_attributes(f"after {site}", within=f"{name}.")
        return result

    def _carry_attributes(self, prefix: str, within: str = "") -> None:
        """Note the attributes that this part of the forward pass sets, or in a replay give them the noted values."""
        for (name, key), setters in self.plan.assigned.items():
            if min(setters) == self.cuts_passed and name in self.modules and f"{name}.".startswith(within):
                site, attributes = f"{prefix} {dotted(name, key)}", vars(self.modules[name])
                if not self.replaying and key in attributes:
                    self.notes.record(site, attributes[key])
                elif not self.replaying:
                    self.notes.by_site[site] = _UNSET
                elif self.notes.read(site) == _UNSET:
                    attributes.pop(key, None)
                else:
                    attributes[key] = self.notes.recall(site)

    def _begin_stage(self) -> None:
        """Besides its inputs, a stage starts from some attributes, and from the streams of ``random`` and NumPy."""
        if (draws := self.notes.read(f"draws {self.cuts_passed}")) is not TENSOR:
            write_streams(draws["start"])
        self.streams = python_streams()
        self._carry_attributes("attribute")

    def _end_stage(self, result: Any) -> Any:
        if python_streams() != self.streams:
            self.notes.by_site[f"draws {self.index}"] = {"start": self.streams, "end": python_streams()}
        return self.notes.pack(self.plan.cuts[self.index], result, self.modules)

    def _pass_cut(self) -> None:
        """The replay has come to a cut. If this stage starts there, the placeholders become what crossed."""
        cut, draws = self.plan.cuts[self.cuts_passed], self.notes.by_site.get(f"draws {self.cuts_passed}")
        arrives = self.cuts_passed + 1 == self.index
        if (draws and draws["end"] != python_streams()) or (arrives and self.notes.unread):
            raise new_path(f"the code before {cut.name!r} went another way in its replay")
        if arrives:
            self.notes.fill_placeholders()
            self._end_replay()
        self.cuts_passed += 1
        if self.cuts_passed < len(self.plan.cuts):
            self._begin_stage()

    def _end_replay(self) -> None:
        write_streams(differing(self.callers_streams, read_streams(self.callers_streams["gpus"])))
        self.replays_changes = self.python.changes()

    def _refuse_dropped_padding(self, name: str, args: Any, kwargs: Any) -> None:
        """Whole, such an encoder gives zeros at padded positions. It takes another path while any mode is active."""
        module = self.modules[name]
        if isinstance(module, nn.TransformerEncoder) and module.use_nested_tensor and not module.training:
            padding = args[2] if len(args) > 2 else kwargs.get("src_key_padding_mask")
            trains = torch.is_grad_enabled() and any(weight.requires_grad for weight in module.parameters())
            if padding is not None and not trains:
                raise cannot_cut(
                    [self.plan.cuts[self.index].name],
                    "without gradients, nn.TransformerEncoder drops padding, which its stages can't do",
                    " Build it with enable_nested_tensor=False.",
                )
