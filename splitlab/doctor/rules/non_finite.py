"""A gradient that is NaN or infinite, and the operation at which it becomes so."""

import math
from collections import deque

from ..events import Backward, End, NonFinite, Stepped, Update
from ..findings import fix_for
from ..records import Earlier, mask_of
from .base import Rule


class NonFiniteGradient(Rule):
    """Reports the first NaN or infinity that reaches a step. One that is skipped or cleaned away does no harm."""

    def start(self) -> None:
        self.pending: tuple[NonFinite, int] | None = None  # Where it began, and the leaves that it has reached.
        self.in_loss: NonFinite | None = None
        self.clean = self.spoilt = 0  # How many backward passes gave finite gradients, and how many didn't.
        self.sizes: deque[float] = deque(maxlen=64)  # Of the whole gradient, in the latest finite passes.

    def on_backward(self, backward: Backward) -> None:
        if backward.non_finite:
            bad = mask_of(leaf for leaf, size in backward.sizes.items() if not math.isfinite(size))
            self.spoilt, self.pending = self.spoilt + 1, self.pending or (backward.non_finite, bad)
        elif backward.accumulates:
            self.clean, self.pending = self.clean + 1, None
            self.in_loss = self.in_loss or backward.only_in_loss
            self.sizes.append(sum(backward.sizes.values()))

    def on_update(self, update: Update) -> None:
        if self.pending and not self.history.scales:
            if update.non_finite:
                self._report(*self.pending)
            elif update.fed & self.pending[1]:  # The user has cleaned them.
                self.clean, self.pending = self.clean + 1, None

    def on_stepped(self, event: Stepped) -> None:
        if spoilt := mask_of(leaf for leaf, change in event.changes.items() if change.spoilt):
            self._report(NonFinite(event.update.site, "step", "weights"), spoilt)

    def on_end(self, end: End) -> None:
        start, mask = self.pending or (end.raised and end.raised.non_finite, 0)
        if start and (not self.clean or end.raised):
            # A GradScaler skips the steps that overflow. That is healthy unless it can never stop doing so.
            overflows = start.half or start.op == "softmax" or not fix_for(start.op)
            if not self.history.scales or (not overflows and self.spoilt > 1):
                self._report(start, mask)
        quiet = self.history.scales or "non-finite" in self.findings.kinds
        if (start := self.in_loss) and start.where == "forward" and not quiet:
            self.say("non-finite.loss", start.site, op=start.op, fix=fix_for(start.op))

    def _report(self, start: NonFinite, mask: int) -> None:
        last, sizes = next(iter(self.history.steps), None), list(filter(None, self.sizes))
        if "non-finite" in self.findings.kinds or (last and mask & self.findings.explained):  # It follows from that.
            return
        diverges = sizes and sizes[-1] > max(1e4 * min(sizes), 1e5) and (start.op == "pow" or not fix_for(start.op))
        if leaf := start.leaf:
            self.say("non-finite.start", leaf.written or leaf.born or Earlier(leaf.name, start.site), mask, name=leaf)
        elif last and (diverges or start.where == "weights"):
            where = last.optimizer.built(last.site, "learning_rate") if last.optimizer else last.site
            key, related = "non-finite.diverges" if diverges else "non-finite.weights", {"It steps at": last.site}
            self.say(key, where, mask, related, first=min(sizes, default=0), last=max(sizes, default=0))
        else:
            key = "non-finite.forward" if start.where == "data" else f"non-finite.{start.where}"
            self.say(key, start.site, mask, op=start.op, fix=fix_for(start.op) if start.where != "input" else "")
