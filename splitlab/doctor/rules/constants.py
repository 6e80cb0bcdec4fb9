"""A plain number in the loss's sum that has come out of a graph. It gets its cut back here, for DeadTerm to judge."""

import math
from collections import Counter

import numpy as np
from torch import Tensor

from ...core.internals.observing import readable
from ..facts import Backward, Cut, Op, merged
from ..operations import names
from ..sites import Call
from .base import Rule

_SUMS = names("add radd iadd sub rsub isub")
_WRAPPERS = names("tensor as_tensor Variable")
_PER_LINE = 16


class Constants(Rule):
    ops = _SUMS | _WRAPPERS | names("mul rmul")

    def start(self) -> None:
        self.runs: Counter[Call] = Counter()  # Since the last backward.
        self.last: dict[tuple[Call, int], tuple[float, dict[Cut, float]]] = {}  # What it added, and what had left.
        self.scalars: set[Call] = set()  # The sums and factors that put a loss together.
        self.added: set[Cut] = set()

    def op(self, op: Op) -> None:
        escaped = self.lineage.escaped
        if not escaped or op.result.numel() != 1 or not (op.stamp or op.name in _WRAPPERS):
            return
        self.scalars.add(call := self.recorder.sites.call())
        value = self._constant(op)
        self.runs[call] += 1
        if value is None or self.runs[call] > _PER_LINE:
            return
        before, numbers = self.last.get((call, self.runs[call]), (value, {}))
        self.last[call, self.runs[call]] = value, {cut: cut.number for cut in escaped}
        for cut, mask in escaped.items():
            if value == before or cut.how == "discrete" or cut.rejoined:
                continue
            scaled = value * numbers.get(cut, 0)
            proportional = scaled != 0 and math.isclose(scaled, before * cut.number, rel_tol=1e-6)
            if not proportional and self.recorder.flow.uses(cut).isdisjoint(call.spans):
                continue
            if op.stamp:
                self.added.add(cut)
                op.stamp.entered, op.stamp.mask = merged(op.stamp.entered, {cut: mask}), -1
            else:
                self.lineage.taints.set(op.result, {cut: mask})

    def _constant(self, op: Op) -> float | None:
        """The number without a history that ``op`` adds or wraps."""
        for value in op.args[:2] if op.name in _SUMS else [op.result] if op.name in _WRAPPERS else []:
            if isinstance(value, float | np.floating):
                return float(value)
            plain = isinstance(value, Tensor) and readable(value) and not (op.stamp and value.requires_grad)
            if plain and value.is_floating_point() and not self.lineage.taints.get(value):
                return value.item()
        return None

    def before_backward(self, backward: Backward) -> None:
        self.runs.clear()

    def finish(self, error: BaseException | None) -> None:
        scalars = {span for call in self.scalars for span in call.spans}
        for cut in self.added:
            # It goes into the graph elsewhere too, as the shift of a stable log-sum-exp does.
            cut.rejoined |= bool(self.recorder.flow.returns(cut) - scalars)
