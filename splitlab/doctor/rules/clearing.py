"""Gradients that are used twice, mixed with another loss's, or cleared before they are used."""

from collections import Counter
from dataclasses import dataclass

from torch import Tensor

from ...core.internals.observing import magnitudes, readable
from ..facts import Backward, Leaf, Update
from ..lineage import mask_of
from ..sites import Origin, Site
from .base import Rule


def has_gradient(tensor: Tensor) -> bool:
    """Gradients can be cleared in ways that no event shows, so look before accusing."""
    return tensor.grad is not None and readable(tensor.grad) and magnitudes([tensor.grad]) != [0]


class NeverCleared(Rule):
    def start(self) -> None:
        self.spent = 0  # Gradients that an update has used.
        self.strays: dict[Site, int] = {}  # Those that a backward left on its way to other weights.
        self.piled: dict[Site, tuple[int, Site | None]] = {}
        self.last: Backward | None = None
        self.reported = 0

    def cleared(self, mask: int, site: Site, replaced: bool) -> None:
        self.spent &= ~mask
        self._forget(mask)

    def _forget(self, mask: int) -> None:
        if self.strays or self.piled:
            self.strays = {site: left for site, stray in self.strays.items() if (left := stray & ~mask)}
            self.piled = {site: (old & ~mask, by) for site, (old, by) in self.piled.items() if old & ~mask}

    def before_backward(self, backward: Backward) -> None:
        if not backward.accumulates:
            return
        self.last = backward
        for by, suspects in [(None, self.spent), *self.strays.items()]:
            if suspects & backward.mask and by is not backward.site:
                old = {leaf: tensor for leaf, tensor in backward.graph.leaves.items() if leaf.bit & suspects}
                if by and not self._only_theirs(backward, old):
                    continue
                if mask := mask_of(leaf for leaf, tensor in old.items() if has_gradient(tensor)):
                    self.piled.setdefault(backward.site, (mask, by))
        self.spent &= ~backward.mask

    def _only_theirs(self, backward: Backward, leaves: dict[Leaf, Tensor]) -> bool:
        """A head that several encoders share collects from each of them on purpose."""
        holders = {leaf.holder for leaf in leaves}
        return all(leaf.holder in holders or leaf.holder is None for leaf in backward.graph.leaves)

    def before_update(self, update: Update) -> None:
        for site, (mask, by) in reversed(self.piled.items()):
            mask &= update.fed & ~self.reported
            self.reported |= mask
            leaves = [leaf for leaf in update.leaves if leaf.bit & mask and not leaf.managed]
            if leaves and by is None:
                message = "This backward adds to gradients that a step has already used, so they are applied again."
                fix = "Call `zero_grad()` on these weights' optimizer once for every step."
                self.say("never-cleared", site, message, fix, leaves, {"They are used at": update.site})
            elif leaves:
                message = "This backward adds to gradients left by another network's loss, and the step applies both."
                fix = "Call `zero_grad()` on these weights' optimizer just before their own backward."
                related = {"They are left by": by, "And used at": update.site}
                self.say("never-cleared", site, message, fix, leaves, related)
        self._forget(update.mask)
        self.spent |= update.fed
        if (last := self.last) and last.mask & update.fed and last.mask & ~update.mask:
            passed = mask_of(leaf for leaf in last.sizes if leaf.upstream & update.fed and not leaf.bit & update.mask)
            self.strays[last.site] = passed & ~self.spent


@dataclass(slots=True)
class Delivery:
    """What has become of one backward's gradients."""

    site: Site
    due: int  # Leaves whose optimizer hasn't stepped since.
    left: int  # Those that haven't been cleared.
    used: bool = False
    wiped_at: Site | None = None
    forward_since: bool = False


class Wiped(Rule):
    def start(self) -> None:
        self.deliveries: list[Delivery] = []
        self.cleared_at = 0
        self.score: Counter[Site] = Counter()
        self.losses: dict[Site, tuple[Delivery, int, bool]] = {}

    def after_backward(self, backward: Backward) -> None:
        if backward.accumulates and backward.site.origin is not Origin.SPLITLAB:
            self.deliveries = [*self.deliveries[-15:], Delivery(backward.site, backward.mask, backward.mask)]

    def read(self, tensor: Tensor, leaf: Leaf | None, present: bool) -> None:
        for delivery in self.deliveries if present else ():
            delivery.used |= leaf is None or bool(delivery.left & leaf.bit)

    def cleared(self, mask: int, site: Site, replaced: bool) -> None:
        for delivery in self.deliveries:
            if delivery.left & mask:
                delivery.left &= ~mask
                delivery.used |= replaced
                delivery.wiped_at, self.cleared_at = site, self.lineage.time

    def before_update(self, update: Update) -> None:
        due = [delivery for delivery in self.deliveries if delivery.due & update.mask]
        if not due or update.holder is None:
            return
        starved = not any(delivery.left & update.mask for delivery in due)
        starved = starved and not any(map(has_gradient, update.leaves.values()))
        lost = [delivery for delivery in due if starved or not (delivery.used or delivery.left)]
        if 2 * len(lost) >= len(due) and lost[-1].wiped_at:  # Fewer may be the leftovers of an epoch.
            lost[-1].forward_since = self.lineage.time > self.cleared_at + 1
            self.losses[update.site] = lost[-1], update.mask, starved
            self.score[update.site] += 2 if starved or lost[-1].site is due[-1].site else 1
        else:
            self.score[update.site] -= 2
        for delivery in due:
            delivery.used |= bool(delivery.left & update.mask)
            delivery.due &= ~update.mask
        self.deliveries = [delivery for delivery in self.deliveries if delivery.due]

    def finish(self, error: BaseException | None) -> None:
        # Throwing a batch away now and then is a choice. Doing so before most steps is not.
        for step, (delivery, mask, starved) in sorted(self.losses.items(), key=lambda item: not item[1][-1]):
            # After another fault, a backward that nothing uses is a consequence.
            if self.score[step] < 2 or delivery.wiped_at is None or (self.findings and not starved):
                continue
            site, leaves = delivery.wiped_at, [leaf for leaf in self.leaves.within(mask) if leaf.backwards]
            related = {"They are computed at": delivery.site, "And cleared at": site, "The step is at": step}
            if starved and delivery.forward_since:
                site, message = step, "This step runs before the backward, just after the gradients have been cleared."
            elif starved:
                message = "This clears the gradients between backward and the step, which then has nothing to apply."
            else:
                message = "This clears a backward's gradients before any step has used them: only the last one counts."
            fix = "Keep this order: `zero_grad()`, every backward, `step()`."
            self.say("wiped-gradient", site, message, fix, leaves, related)
