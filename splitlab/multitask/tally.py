"""What each task sent to the shared parameters, over one backward pass or several."""

import math
from collections import defaultdict

from .shares import Share, dense, norms, put


class Tally:
    """Tasks and parameters are numbers. Unless ``keep``, a gradient is dropped as soon as its norm is known."""

    def __init__(self, keep: bool = False) -> None:
        self.keep = keep
        self.reached: set[int] = set()
        self.grads: dict[int, dict[int, Share]] = defaultdict(dict)  # By parameter, then task.
        self._norms: dict[int, float] = defaultdict(float)

    def add(self, parameter: int, task: int, share: Share) -> None:
        self.reached.add(task)
        put(self.grads[parameter], task, dense(share) if self.keep else share)

    def settle(self, parameter: int) -> None:
        """The tasks that have reached ``parameter`` will send it nothing more in this pass."""
        if not self.keep:
            self._measure(parameter)

    def norms(self, tasks: int) -> list[float]:
        for parameter in sorted(self.grads):
            self._measure(parameter)
        return [self._norms[task] for task in range(tasks)]

    def _measure(self, parameter: int) -> None:
        if grads := self.grads.pop(parameter, None):
            for task, norm in zip(grads, norms(list(grads.values())), strict=True):
                self._norms[task] = math.hypot(self._norms[task], norm)
