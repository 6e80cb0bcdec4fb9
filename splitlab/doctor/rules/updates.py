"""A step runs and has no effect: its rate has gone, rounding swallows it, or forward goes on using the old values."""

from collections import Counter
from dataclasses import dataclass, field

from ..events import Backward, End, Scheduled, Stepped, Update
from ..findings import Where
from ..records import Earlier, Leaf, Optimizer, Site, mask_of, names
from .base import Rule

_NO_RATE = 1e-8  # Below this, steps are lost in float32 too.
_BY_EPOCH = names("StepLR MultiStepLR ExponentialLR ReduceLROnPlateau")
_COPIES = names("ToCopy Clone Cat Stack Add Sub Mul Div Neg Repeat")  # These can run backward twice without an error.


@dataclass
class RateHistory:
    """One optimizer's rates and steps so far."""

    peak: float = 0
    rate: float = 0
    stalled: int = 0  # The latest steps with no rate to speak of.
    stalled_first: int = 0  # The same at the start.
    schedule: Site | None = None  # Where its scheduler is built.
    scheduler: Scheduled | None = None  # That one's latest step.
    scheduled: int = 0  # Its steps that came after a backward.
    looks: Counter[Leaf] = field(default_factory=Counter)  # How often a weight was measured with a gradient.
    moved: int = 0  # The weights that changed then, in more than a few elements.


class LostUpdate(Rule):
    """Follows each optimizer's rate, and samples of what its steps do to the weights."""

    def start(self) -> None:
        self.rates: dict[Optimizer, RateHistory] = {}
        self.stale: Counter[tuple[Where, bool, int]] = Counter()

    def _rates_of(self, optimizer: Optimizer) -> RateHistory:
        if optimizer not in self.rates and len(self.rates) < 1000:
            self.rates[optimizer] = RateHistory()
        return self.rates.get(optimizer) or RateHistory()

    def on_scheduled(self, event: Scheduled) -> None:
        rates = self._rates_of(event.optimizer)
        if event.built:
            rates.schedule = event.site
        else:
            rates.scheduler, rates.scheduled = event, rates.scheduled + bool(self.history.backwards)

    def on_update(self, update: Update) -> None:
        if update.optimizer and update.rate is not None and update.nonzero:
            rates = self._rates_of(update.optimizer)
            stalls = update.rate < _NO_RATE and (update.rate <= rates.rate or not rates.stalled)  # Not a warm-up.
            rates.stalled = rates.stalled + 1 if stalls else 0
            rates.peak, rates.rate = max(rates.peak, update.rate), update.rate
            rates.stalled_first = rates.stalled if rates.peak < _NO_RATE else rates.stalled_first

    def on_stepped(self, event: Stepped) -> None:
        rates = self._rates_of(event.update.optimizer) if event.update.optimizer else RateHistory()
        for leaf, change in event.changes.items():
            if leaf.bit & event.update.fresh and change.pushed and rates.rate >= rates.peak / 4:
                rates.looks[leaf] += 1
                rates.moved |= leaf.bit if change.moved > change.pushed // 16 else 0

    def on_backward(self, backward: Backward) -> None:
        """A copy of a weight that is older than the weight's last step has stale values."""
        leaves = backward.leaves if 1 < backward.count <= 4 else []
        stepped = {leaf.node: leaf.optimizer.last_time for leaf in leaves if leaf.optimizer}
        for user in backward.nodes if stepped else ():
            for node in filter(None, user.sources):
                step = next((stepped[source] for source in node.sources if source in stepped), -1)
                if node.kind in _COPIES and node.time <= step < user.time:
                    cached = node.kind == "ToCopy" and node.dims < 0 and self.history.autocast
                    self.stale[cached or node.site or user.site or backward.site, bool(cached), node.mask] += 1

    def on_end(self, end: End) -> None:
        for optimizer, rates in self.rates.items():
            if rates.scheduler and rates.scheduled > 1 and not optimizer.steps:
                self._only_scheduled(optimizer, rates.scheduler.site, end)
            elif optimizer.last and not optimizer.mask & self.findings.explained:
                self._judge(optimizer, rates, optimizer.last)
        once = Counter((one.site, one.mask) for one in self.rates if one.steps == 1 and one.kind != "SGD")
        for (site, mask), count in once.items():
            if site and count > 3:
                self.say("lost-update.no-memory", site, mask)
        for (where, cached, mask), count in self.stale.items():
            if count > 1 and (cached or not mask & self.findings.explained):
                self.say("stale-weights.autocast" if cached else "stale-weights.once", where, mask)
        parameters = mask_of(leaf for leaf in end.leaves if leaf.is_parameter)
        for leaf in self.unexplained(end.leaves):
            attacked = not leaf.is_parameter and leaf.company & parameters  # An input, perturbed against a model.
            if leaf.descent and not (leaf.optimizer or leaf.changed or attacked):
                site, backwards = leaf.descent
                if leaf.backwards > backwards or end.raised:
                    self.say("never-updated.descent", site, leaf.bit)

    def _only_scheduled(self, optimizer: Optimizer, site: Site, end: End) -> None:
        idle = mask_of(leaf for leaf in optimizer.leaves if leaf.signal and not leaf.stepped and not leaf.changed)
        if not idle and self.history.updates:
            self.say("lost-update.old-optimizer", self.rates[optimizer].schedule or site, 0, {"It steps at": site})
        elif idle and not self.history.updates and not self.history.scales:
            self.say("never-updated.only-scheduled", site, idle)

    def _judge(self, optimizer: Optimizer, rates: RateHistory, step: Site) -> None:
        built, related = optimizer.built(step, "learning_rate"), {"The optimizer steps at": step}
        stuck = mask_of(leaf for leaf, looks in rates.looks.items() if looks > 2) & ~rates.moved
        schedule: Where | None = rates.schedule or (Earlier("scheduler", step) if rates.scheduler else None)
        if built == Earlier("learning_rate", optimizer.site or step):  # A trainer has made both.
            schedule = Earlier("lr_scheduler_type", step) if rates.peak else None
        if rates.stalled_first > 2:
            self.say("never-updated.no-rate", schedule or built, optimizer.mask, related, steps=rates.stalled_first)
        elif rates.stalled > max(2, optimizer.steps // 5) and rates.rate < 1e-4 * rates.peak:
            where, last = schedule or Earlier("['lr']", step), rates.scheduler
            if last and last.scheduler in _BY_EPOCH and rates.scheduled > optimizer.steps / 2:
                where = last.site
            self.say("lost-update.collapse", where, optimizer.mask, {"Its schedule is at": schedule}, rates=rates)
        elif halves := [leaf for leaf in optimizer.leaves if leaf.bit & stuck and leaf.half]:
            self.say("lost-update.rounding", halves[0].halved or built, stuck, related, rate=rates.peak)
        elif stuck and not rates.moved:  # With one of torch's optimizers, they may have converged.
            self.say(
                "lost-update.no-effect", step if optimizer.is_custom else built, stuck, note=not optimizer.is_custom
            )
