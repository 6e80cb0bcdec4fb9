"""Keep a very deep graph safe to free after Python has looked at it.

From torch 2.13 on, a node that has had a Python object is freed by recursion, so dropping a walked graph tens of
thousands of nodes deep crashes the process. A node that holds its inputs in a ``_Later`` hands them to a loop.
"""

import random
import threading
from collections.abc import Sequence

from torch.autograd.graph import Node

_SAFE_DEPTH = 500
_KEY = "splitlab.inputs"
_chance = random.Random(0).random


class _Later:
    thread = threading.local()

    def __init__(self, inputs: object) -> None:
        self.inputs = inputs

    def __del__(self) -> None:
        queue = vars(self.thread).setdefault("queue", [])
        queue.append(vars(self).pop("inputs"))
        if not getattr(self.thread, "draining", False):
            self.thread.draining = True
            try:
                while queue:
                    queue.pop()
            finally:
                self.thread.draining = False


def break_path_at(node: Node) -> None:
    """Have ``node``'s inputs freed by a loop. It holds them anyway, so nothing lives any longer for this."""
    node.metadata[_KEY] = _Later(node.next_functions)  # type: ignore[index]


def touched(node: Node) -> None:
    """Call this for a node that Python has looked at while its graph may still grow.

    No walk tells how deep that graph will be, so long paths are broken at random. One of 2,000 such nodes stays whole
    with a chance of 1 in 10**13.
    """
    if _chance() < 1 / 64:
        break_path_at(node)


def make_safe_to_free(order: Sequence[Node]) -> None:
    """Break every long path through ``order``, which lists each node after those that feed it."""
    if len(order) <= _SAFE_DEPTH:
        return
    depths: dict[Node | None, int] = {}
    for node in order:
        # The longest unbroken path that ends here.
        depth = 1 + max([depths.get(source, 0) for source, _ in node.next_functions], default=0)
        if depth == _SAFE_DEPTH:
            break_path_at(node)
        depths[node] = depth % _SAFE_DEPTH
