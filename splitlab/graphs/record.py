"""Note which module is running when each node is made.

Autograd numbers its nodes as it makes them, so it is enough to note the count as each module starts and ends.
"""

import bisect
import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import Node

from ..core.internals.anatomy import base_of, birth, next_birth, without_overrides
from ..core.internals.freeing import touched
from ..core.nest import tensors_in
from .data import Call, Path
from .hooks import Passing
from .names import Model, named_modules

_KEY = "splitlab.timelines"
_LONGEST = 10_000  # Then a fresh timeline starts, so that a block around a whole training run holds no more.


class _Timeline:
    """The calls that were open in one thread: ``paths[i]`` holds from node number ``starts[i]`` on."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.starts = [0]
        self.paths: list[Path] = [()]

    def switch(self, path: Path) -> None:
        self.starts.append(next_birth())
        self.paths.append(path)

    def at(self, number: int) -> Path:
        return self.paths[bisect.bisect_right(self.starts, number) - 1]


@contextlib.contextmanager
def record(model: Model) -> Iterator[None]:
    """Around a forward pass: its nodes then know their exact module, and ``graph`` folds by it.

    ``model`` is a module, or a dict of names to modules. The hooks go when the block ends.

    >>> import splitlab as sl
    >>> model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    >>> with sl.record(model):
    ...     loss = model(torch.ones(2)).sum()
    >>> [(node.op, node.module) for node in sl.graph(loss).nodes[-2:]]
    [('TanhBackward0', '1'), ('SumBackward0', None)]
    """
    names: dict[nn.Module, str] = {}
    for name, module in named_modules(model):
        names.setdefault(module, name)
    if not names:
        raise TypeError(f"record needs a module, or a dict of names to modules, and got {type(model).__name__}.")
    local = threading.local()

    def enter(module: nn.Module, _inputs: Any) -> None:
        if not torch.compiler.is_compiling() and names.get(module):
            line = getattr(local, "timeline", None)
            if line is None or (len(line.paths) > _LONGEST and not line.paths[-1]):
                line = local.timeline = _Timeline()
            line.switch((*line.paths[-1], Call(names[module], type(module).__name__, len(line.paths))))

    def leave(module: nn.Module, _inputs: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or (line := getattr(local, "timeline", None)) is None:
            return
        if line.paths[-1] and line.paths[-1][-1].name == names.get(module):
            line.switch(line.paths[-1][:-1])
        with without_overrides():
            # The timeline lives as long as the graph. It goes on a view's base too: changing a view replaces its node.
            for node in {each.grad_fn for result in tensors_in(output) for each in (result, base_of(result))}:
                if node is not None:
                    node.metadata.setdefault(_KEY, {})[line] = None  # type: ignore[attr-defined]
                    touched(node)

    with contextlib.ExitStack() as hooks:
        for module in names:
            if not isinstance(module, torch.jit.ScriptModule):  # Those refuse hooks.
                hooks.enter_context(module.register_forward_pre_hook(Passing(enter), prepend=True))
                hooks.enter_context(module.register_forward_hook(Passing(leave), always_call=True))
        yield


def recorded_paths(nodes: list[Node]) -> list[Path] | None:
    """Each node's module calls, or ``None`` if no recording can vouch for them."""
    lines = {line: None for node in nodes for line in node.metadata.get(_KEY, ())}  # type: ignore[attr-defined]
    if len({line.thread for line in lines}) != 1:  # Node numbers from several threads can't be told apart.
        return None
    paths: list[Path] = [()] * len(nodes)
    births = sorted((birth(node), index) for index, node in enumerate(nodes))
    for line in lines:
        first, last = (bisect.bisect_left(births, (line.starts[end], 0)) for end in (1, -1))
        for number, index in births[first:last]:
            paths[index] = max(paths[index], line.at(number), key=len)
    return paths
