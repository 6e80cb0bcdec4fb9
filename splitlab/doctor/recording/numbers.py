"""Gives their cuts back to numbers that have left torch, by ``.item()`` or NumPy, and come back into a graph."""

import math
from collections import Counter

import numpy as np
from torch import Tensor

from ...core.internals.norms import readable
from ..records import GraphCut, merged, names
from .dataflow import uses_of
from .operations import Op, Operations
from .sites import Expression, SourceSpan

_SUMS = names("add radd iadd sub rsub isub")
_WRAPPERS = names("tensor as_tensor Variable")
_PER_LINE = 16


class Numbers:
    """Watches the sums that make up a loss for a constant that used to be a tensor, as in `loss + other.item()`."""

    def __init__(self, operations: Operations) -> None:
        self.operations, self.lineage, self.sites = operations, operations.lineage, operations.sites
        self.runs: Counter[Expression] = Counter()  # Since the last backward.
        # For each run of an expression, what it last added, and the numbers that had left torch by then.
        self._last: dict[tuple[Expression, int], tuple[float, dict[GraphCut, float]]] = {}
        self._scalars: set[SourceSpan] = set()  # The sums and factors that put a loss together.
        self._added: set[GraphCut] = set()
        self._uses: dict[Expression, set[SourceSpan]] = {}
        operations.watch(_SUMS | _WRAPPERS | names("mul rmul"), self._scalar)

    def _scalar(self, op: Op) -> None:
        """A number in a loss's sum came through a cut if it changes, and the source or its value says so."""
        escaped, numbers = self.lineage.escaped, self.operations.numbers
        if not escaped or op.result.numel() != 1 or not (op.node or op.name in _WRAPPERS):
            return
        call = self.sites.call()
        self._scalars.update(call.spans)
        self.runs[call] += 1
        if self.runs[call] > _PER_LINE or (value := self._constant(op)) is None:
            return
        before, earlier = self._last.get((call, self.runs[call]), (value, {}))
        self._last[call, self.runs[call]] = value, {cut: numbers[cut] for cut in escaped}
        for cut, mask in escaped.items():
            if value == before or cut.how == "discrete" or cut.rejoined:
                continue
            scaled = value * earlier.get(cut, 0)
            proportional = scaled != 0 and math.isclose(scaled, before * numbers[cut], rel_tol=1e-6)
            if not proportional and self._uses_of(cut).isdisjoint(call.spans):
                continue
            if op.node:
                self._added.add(cut)
                op.node.entered, op.node.mask = merged(op.node.entered, {cut: mask}), -1
            else:
                self.lineage.crossed.set(op.result, {cut: mask})

    def _constant(self, op: Op) -> float | None:
        """The number without a history that ``op`` adds or wraps."""
        for value in op.args[:2] if op.name in _SUMS else [op.result] if op.name in _WRAPPERS else []:
            if isinstance(value, float | np.floating):
                return float(value)
            plain = isinstance(value, Tensor) and readable(value) and not (op.node and value.requires_grad)
            if plain and value.is_floating_point() and not self.lineage.crossed.get(value):
                return value.item()
        return None

    def _in_graph(self) -> set[SourceSpan]:
        return {span for call in self.sites.calls.values() if call.site.reached for span in call.spans}

    def _uses_of(self, cut: GraphCut) -> set[SourceSpan]:
        exits = self.operations.exits[cut]
        for call in exits - self._uses.keys():
            self._uses[call] = uses_of(call.spans, self._in_graph())
        return {span for call in exits for span in self._uses[call]}

    def settle(self, starved: int) -> None:
        """Fill in ``returns`` for the cuts that hide some of ``starved``. Reading source is too slow to do for all."""
        for cut, hidden in self.operations.escaped.items():
            if hidden & starved or cut in self._added:
                back = self._uses_of(cut) & self._in_graph()
                cut.returns = bool(back)
                # It goes into the graph elsewhere too, as the shift of a stable log-sum-exp does.
                cut.rejoined |= cut in self._added and bool(back - self._scalars)
