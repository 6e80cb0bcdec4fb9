"""Values can't be followed through Python or NumPy. These are the signs that some that left have come back."""

import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor, nn

from .facts import Cut
from .identity import IdTable

_OPERATORS = ("add", "sub", "mul", "div", "truediv", "pow")
_ARITHMETIC = {side + name for side in ("", "r", "i") for name in _OPERATORS} | {"setitem", "lerp"}
_CONSTRUCTORS = frozenset({"tensor", "as_tensor", "asarray", "new_tensor", "full"})
_TRIALS = 16  # Backward passes.
_MOST = 256  # Of each kind of crossing in one forward, which may be a whole evaluation.


def _few() -> deque[Any]:
    return deque(maxlen=_MOST)


@dataclass(slots=True)
class Crossings:
    """What has left torch during one forward, and the floats that have come in afterwards. Keys are masks."""

    left: int = 0
    floats_out: dict[int, deque[object]] = field(default_factory=dict)
    floats_in: dict[int, deque[float]] = field(default_factory=dict)
    rebuilt: int = 0
    strangers: deque[tuple[weakref.ref[Tensor], int]] = field(default_factory=_few)

    def returned(self, later: "Crossings") -> int:
        """The leaves whose numbers seem to have come back, judged once the next forward has run."""
        back = self.rebuilt
        for stranger, mask in self.strangers:
            back |= mask if stranger() is None else 0  # One that lives on is part of the data.
        for mask, floats in self.floats_in.items():
            is_setting = floats == later.floats_in.get(mask) and self.floats_out[mask] != later.floats_out.get(mask)
            back |= 0 if is_setting else mask
        return back


class Border:
    """Watches a few steps, once it seems that some weights' values may reach the loss only from outside torch."""

    def __init__(self) -> None:
        self.returned = self.missed = self._trials = 0
        self._known: IdTable[bool] = IdTable()
        self._before, self._now = Crossings(), Crossings()

    def left(self, mask: int, value: object) -> None:
        self._now.left |= mask
        if mask and isinstance(value, float | list):
            self._now.floats_out.setdefault(mask, _few()).append(value)

    def saw(self, name: str, args: tuple[Any, ...], inputs: list[Tensor], outputs: list[Tensor]) -> None:
        now = self._now
        # `from_numpy` and `torch.Tensor(...)` are unseen: their results turn up as operands that nothing has made.
        for tensor in inputs if now.left else ():
            if not self._known.get(tensor) and _may_be_new(tensor):
                now.strangers.append((weakref.ref(tensor), now.left))
        for tensor in (*inputs, *outputs):
            self._known.set(tensor, True)
        if name in _CONSTRUCTORS and not inputs and outputs[0].is_floating_point():
            now.rebuilt |= now.left
        for arg in args if name in _ARITHMETIC else ():
            if isinstance(arg, np.floating | np.ndarray):
                now.rebuilt |= now.left
            elif isinstance(arg, float):
                for mask in now.floats_out:
                    now.floats_in.setdefault(mask, _few()).append(arg)

    def backward(self) -> bool:
        """Judge the forward before this one, and say whether to go on watching."""
        if self._now.left:
            back = self._before.returned(self._now)
            self.returned, self.missed = self.returned | back, self.missed | (self._before.left & ~back)
            self._before, self._now = self._now, Crossings()
        self._trials += 1
        return self._trials < _TRIALS

    def close(self) -> None:
        self._known.clear()


def _may_be_new(tensor: Tensor) -> bool:
    """A loader's workers send their batches in shared memory."""
    return (
        tensor.is_floating_point()
        and tensor.grad_fn is None
        and not isinstance(tensor, nn.Parameter)
        and not (tensor.is_cpu and not tensor.is_sparse and tensor.is_shared())
    )


@dataclass(slots=True)
class Line:
    """Whether one number is a linear function of another, step after step."""

    points: list[tuple[float, float]] = field(default_factory=list)
    fits: bool | None = None  # Unknown until a third point.

    def add(self, x: float, y: float) -> None:
        if self.fits is False or (x, y) in self.points:
            return
        if len(self.points) < 2:
            self.fits = False if any(x == a or y == b for a, b in self.points) else None
            self.points.append((x, y))
            return
        (x0, y0), (x1, y1) = self.points
        along = (x - x0) / (x1 - x0)
        rounding = 1e-6 * max(abs(y0), abs(y1), abs(y)) * (1 + abs(along))
        self.fits = abs(y0 + along * (y1 - y0) - y) <= rounding


class Constant:
    """A graphless number that one operation adds at every step."""

    def __init__(self) -> None:
        self._value: float | None = None
        self._steady = False  # Whether it has stayed the same from one step to the next.
        self._lines: dict[Cut, tuple[Line, Line]] = {}

    def source(self, value: float, cuts: list[Cut], numbers: dict[Cut, tuple[float, float]]) -> Cut | None:
        """Which of ``cuts``, latest first, it comes from: a float that it tracks, or else an array that just left."""
        before, self._value = self._value, value
        self._steady |= value == before
        floats = [cut for cut in cuts if cut in numbers]
        for cut in floats:
            for line, number in zip(self._lines.setdefault(cut, (Line(), Line())), numbers[cut], strict=True):
                line.add(number, value)
        return next((cut for cut in [*floats, cuts[0]] if before is not None and self.follows(cut)), None)

    def follows(self, cut: Cut) -> bool:
        return any(line.fits for line in self._lines[cut]) if cut in self._lines else not self._steady
