"""What each task sent to the shared parameters in one backward pass."""

import math
from collections import defaultdict

from .shares import Share, dense, norm, put
from .tasks import Name


class Tally:
    """Parameters are numbers. Unless ``keep``, a gradient is dropped as soon as its norm is known."""

    def __init__(self, keep: bool = False) -> None:
        self.keep = keep
        self.reached: set[Name] = set()
        self.grads: dict[int, dict[Name, Share]] = defaultdict(dict)  # By parameter, then task.
        self._norms: dict[Name, float] = {}

    def add(self, parameter: int, task: Name, share: Share) -> None:
        self.reached.add(task)
        put(self.grads[parameter], task, dense(share) if self.keep else share)

    def settle(self, parameter: int) -> None:
        """The tasks that have reached ``parameter`` will send it nothing more."""
        if not self.keep:
            for task, share in self.grads.pop(parameter, {}).items():
                self._norms[task] = math.hypot(self._norms.get(task, 0.0), norm(share))

    def norms(self) -> dict[Name, float]:
        for parameter in sorted(self.grads):
            self.settle(parameter)
        return self._norms
