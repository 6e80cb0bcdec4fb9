"""Modules' outputs are new in each forward pass. `watch` shows those of the latest training step, and no evaluation.

An evaluation that forgot ``no_grad`` builds a graph like any other pass. What gives it away is that backward never
comes. So a pass takes the key of earlier ones only when its first gradient arrives. Until then it is held by the
hooks on its graph, and goes when that does.

Time is counted in arrivals of gradients. Passes that began at the same count belong to one step.
"""

import functools
import itertools
import weakref
from collections import ChainMap, Counter
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..core.internals.arrivals import ArrivedGrad, on_gradient
from ..core.internals.engine import in_backward, in_evaluation, in_transform
from ..core.nest import named_in
from ..core.unwatched import is_unwatched
from .gradients import Watched, is_continuous

OutputKey = tuple[str, str]
"""A module's name, and the place of a tensor in its output, such as ``[1][0]``."""


class ForwardPass:
    """A call of a watched module from outside, and the outputs of all the calls inside it."""

    _numbers = itertools.count()

    def __init__(self, root: str, began: int, training: bool) -> None:
        self.root, self.began, self.number = root, began, next(self._numbers)
        self.with_grad, self.training = torch.is_grad_enabled(), training
        self.reached = False  # By a backward.
        self.outputs: list[tuple[OutputKey, Watched]] = []
        self.calls: Counter[OutputKey] = Counter()
        self.handles: list[RemovableHandle] = []

    def unhook(self) -> None:
        while getattr(self, "handles", None):  # torch.compile makes and drops instances without __init__.
            self.handles.pop().remove()

    __del__ = unhook


class ModuleOutputs:
    """``enter`` and ``leave`` are module hooks. They have ``arrive`` called for each output's gradient."""

    def __init__(self, arrive: Callable[[Watched, ArrivedGrad], None]) -> None:
        self.arrive = arrive
        self.wanted: set[str] = set()  # The names of the modules to show.
        self.now = 0  # How many gradients have arrived.
        # These three are by root: usually the model, or else a part of it that is called on its own.
        self.latest: dict[str, ForwardPass] = {}
        self._steps: dict[str, list[ForwardPass]] = {}
        self._heard: Counter[str] = Counter()  # When a gradient last arrived.
        self._alive: weakref.WeakSet[ForwardPass] = weakref.WeakSet()
        self._running: ForwardPass | None = None
        self._root: str | None = None  # That of the running pass, even if the pass is ignored.
        self._checkpointed: dict[OutputKey, list[tuple[ForwardPass, Watched]]] = {}

    def enter(self, name: str, module: nn.Module, _args: Any) -> None:
        # Ctrl-C skips the hook that ends a pass, so the same module's next call begins a new one all the same.
        if _is_ignored() or in_backward() or self._root not in (None, name):
            return
        self._root, self._running = name, None
        if name not in self.latest or not in_evaluation():
            if name in self.latest and self._was_missed(name):
                self._show(self.latest[name])
            self._running = self.latest[name] = ForwardPass(name, self.now, module.training)
            self._alive.add(self._running)

    def leave(self, name: str, _module: nn.Module, _args: Any, output: Any) -> None:
        if _is_ignored():
            return
        for path, tensor in named_in(output) if name in self.wanted else ():
            if in_backward():
                self._hook_recomputed((name, path), tensor)
            elif self._running and is_continuous(tensor):
                self._hook(self._running, (name, path), tensor)
        if self._root == name and not in_backward():
            self._root = self._running = None

    def _hook(self, running: ForwardPass, key: OutputKey, tensor: Tensor) -> None:
        running.calls[key] += 1
        row = Watched(unused_name(key, running.calls[key]), "output", tensor)
        running.outputs.append((key, row))
        if tensor.grad_fn is not None:
            running.handles += on_gradient(tensor, functools.partial(self._reach, running, row))
        elif tensor.requires_grad:  # A module that returns its parameter. Any other pass may send that a gradient.
            running.handles += on_gradient(tensor, functools.partial(self.arrive, row))
        elif not torch.is_grad_enabled() and not in_evaluation():  # A reentrant checkpoint's first run has no graph.
            if not (first_runs := self._checkpointed.get(key)) or first_runs[-1][0].began != running.began:
                self._checkpointed[key] = []
            self._checkpointed[key].append((running, row))

    def _hook_recomputed(self, key: OutputKey, tensor: Tensor) -> None:
        """The checkpoint's second run gets the gradients, and gives them to the first runs, latest first."""
        if tensor.requires_grad and (first_runs := self._checkpointed.get(key)):
            for _, row in first_runs:
                row.requires_grad = True

            def reach_latest(arrival: ArrivedGrad) -> None:
                if first_runs:
                    self._reach(*first_runs.pop(), arrival)

            last_pass, _ = first_runs[-1]
            last_pass.handles += on_gradient(tensor, reach_latest)

    def _reach(self, reached: ForwardPass, row: Watched, arrival: ArrivedGrad) -> None:
        self.arrive(row, arrival)
        self._heard[reached.root] = self.now
        if not reached.reached:
            reached.reached = True
            self._show(reached)

    def _show(self, new: ForwardPass) -> None:
        """Show ``new`` beside the passes of its step, and let go of those before."""
        old = [each for each in self._steps.get(new.root, ()) if each is not new]
        self._steps[new.root] = [*(each for each in old if each.began >= new.began), new]
        for each in old:
            if each.began < new.began:
                each.unhook()

    def _was_missed(self, root: str) -> bool:
        """Whether a backward has run since the latest training pass, and has missed it. That is a fault to show."""
        latest = self.latest[root]
        return latest.with_grad and latest.training and self._heard[root] <= latest.began < self.now

    def shown(self) -> list[ForwardPass]:
        """In the order in which they ran."""
        steps = (
            [last] if self._was_missed(root) else self._steps.get(root, [last]) for root, last in self.latest.items()
        )
        return sorted(itertools.chain(*steps), key=lambda each: each.number)

    def rows(self, taken: dict[str, Watched]) -> dict[str, Watched]:
        """The outputs to show, by name. A part that trains inside its model may also be evaluated on its own."""
        trained = {key for each in self.shown() if each.reached for key in each.calls}
        rows: dict[str, Watched] = {}
        calls: Counter[OutputKey] = Counter()
        outputs = [
            (key, row) for each in self.shown() for key, row in each.outputs if each.reached or key not in trained
        ]
        for key, row in outputs:
            calls[key] += 1
            row.name = unused_name(key, calls[key], ChainMap(rows, taken))
            rows[row.name] = row
        return rows

    def unhook(self) -> None:
        for each in self._alive:
            each.unhook()


def unused_name(key: OutputKey, call: int, taken: Container[str] = ()) -> str:
    """Such as ``lstm[0]`` for a first call, and ``lstm#2[0]`` for a second one, or if that name is taken."""
    names = (f"#{number}".join(key) if number > 1 else "".join(key) for number in itertools.count(call))
    return next(name for name in names if name not in taken)


def _is_ignored() -> bool:
    """Under ``torch.func``, outputs are stand-ins, whose gradients can't be read."""
    return is_unwatched.get() or (not torch.compiler.is_compiling() and in_transform())
