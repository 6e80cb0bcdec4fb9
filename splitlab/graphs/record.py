"""Note which module and which line are running when each node is made.

Autograd numbers its nodes as it makes them. So it is enough to read the count as each module starts and ends, and
before and after each torch call. The notes are stored in the nodes' ``metadata``, and go when the graph does.
"""

import contextlib
import itertools
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from ..core.internals.following import Follower
from ..core.internals.freeing import touched
from ..core.internals.nodes import next_sequence_nr
from ..core.internals.storages import no_torch_function
from ..core.internals.tensors import base_of
from ..core.lines import Line
from ..core.nest import tensors_in
from .data import CalledModule, Path
from .hooks import hook_calls
from .names import Model, named_modules

_KEY = "splitlab.notes"
_LONGEST = 10_000  # Then fresh notes start, so that a block around a whole training run holds no more.


@dataclass(eq=False)
class NodeOrigins:
    """Where one thread made its nodes, by their numbers."""

    paths: dict[int, Path] = field(default_factory=dict)
    lines: dict[int, Line | None] = field(default_factory=dict)
    thread: int = field(default_factory=threading.get_ident)


class _RunningModules(threading.local):
    """The module calls that are open, outermost first. Each thread has its own, as it has its own node numbers."""

    def __init__(self) -> None:
        self.path: Path = ()
        self.since = next_sequence_nr()
        self.calls = itertools.count()
        self.notes = NodeOrigins()

    def switch(self, path: Path, results: Any = None) -> None:
        """The nodes since the last switch were made in the old path. The graph of ``results`` gets the notes."""
        now = next_sequence_nr()
        self.notes.paths |= dict.fromkeys(range(self.since, now), self.path)
        self.path, self.since = path, now
        with no_torch_function():
            for result in [results] if isinstance(results, Tensor) else tensors_in(results):
                # Changing a view in place replaces its node, but not that of its base.
                if (node := base_of(result).grad_fn or result.grad_fn) is not None:
                    node.metadata.setdefault(_KEY, {})[self.notes] = None  # type: ignore[attr-defined]
                    touched(node)
        if len(self.notes.paths) > _LONGEST and results is not None:
            self.notes = NodeOrigins()


class _NodeRecorder(Follower):
    """Module hooks tell it the module, and each torch call the line."""

    def __init__(self) -> None:
        super().__init__()
        self.running = _RunningModules()

    def enter(self, name: str, module: nn.Module, _args: Any) -> None:
        if not torch.compiler.is_compiling() and name:
            call = CalledModule(name, type(module).__name__, next(self.running.calls))
            self.running.switch((*self.running.path, call))

    def leave(self, name: str, _module: nn.Module, _args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling():
            path = self.running.path
            self.running.switch(path[:-1] if path and path[-1].name == name else path, output)

    def made(self, sequence_nrs: range, caller: FrameType, tensors: Any) -> None:
        self.running.notes.lines |= dict.fromkeys(sequence_nrs, self.line_at(caller))
        self.running.switch(self.running.path, tensors)


@contextlib.contextmanager
def record(model: Model) -> Iterator[None]:
    """Around a forward pass: its nodes then know their exact module, and the line that made them.

    ``model`` is a module, or a dict of names to modules. The hooks go when the block ends.

    >>> import splitlab as sl
    >>> model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    >>> with sl.record(model):
    ...     h = model(torch.ones(2))
    ...     loss = h.sum()
    >>> [(node.op, node.module, node.source) for node in sl.graph(loss).nodes[-2:]]
    [('TanhBackward0', '1', 'h = model(torch.ones(2))'), ('SumBackward0', None, 'loss = h.sum()')]
    """
    first_names = {module: name for name, module in reversed(list(named_modules(model)))}
    if not first_names:
        raise TypeError(f"record needs a module, or a dict of names to modules, and got {type(model).__name__}.")
    with contextlib.ExitStack() as hooks, _NodeRecorder() as recorder:
        hook_calls(((name, module) for module, name in first_names.items()), recorder.enter, recorder.leave, hooks)
        yield


def notes_in(nodes: list[Node]) -> NodeOrigins:
    """All that was recorded about ``nodes``. Nothing if several threads made them, since their numbers get mixed up."""
    metadata: list[Any] = [node.metadata for node in nodes]
    found = {notes: None for each in metadata for notes in each.get(_KEY, ())}
    merged = NodeOrigins()
    if len({notes.thread for notes in found}) == 1:
        for notes in found:
            # Of two recordings at once, each knows only its own modules.
            merged.paths |= {at: path for at, path in notes.paths.items() if len(path) >= len(merged.paths.get(at, ()))}
            merged.lines |= notes.lines
    return merged
