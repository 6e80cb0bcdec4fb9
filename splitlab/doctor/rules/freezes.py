"""An attempt to freeze a weight, or to unfreeze one, that doesn't hold."""

import itertools
from collections import Counter

from ..events import End, Flag, Freeze, Stepped, Update
from ..records import Earlier, Leaf, Site, mask_of
from .base import Rule


class NotFrozen(Rule):
    """A weight changes after an attempt to freeze it, or stays frozen after an attempt to unfreeze it."""

    def start(self) -> None:
        self.flags: dict[Leaf, Flag] = {}
        self.frozen_then: dict[Leaf, Site | None] = {}  # For a flag of True on a frozen leaf, where it was frozen.
        self.drifts: Counter[Site] = Counter()
        self.switched: dict[tuple[Site, bool], int] = {}  # What each line has frozen or thawed before any backward.

    def on_freeze(self, event: Freeze) -> None:
        if not self.history.backwards:
            key = event.site, event.frozen
            self.switched[key] = self.switched.get(key, 0) | event.leaf.bit

    def on_flag(self, flag: Flag) -> None:
        for leaf in flag.leaves:
            if flag.site or leaf not in self.flags:
                self.flags[leaf] = flag
            if flag.value and not leaf.requires_grad:
                self.frozen_then[leaf] = leaf.frozen

    def on_update(self, update: Update) -> None:
        for leaf, flag in self.flags.items() if update.optimizer else ():
            trains = leaf.signal and leaf.bit & update.fresh & ~self.findings.explained
            # If the module has frozen something, the attribute is an option of its own.
            if trains and not flag.value and all(other.requires_grad for other in flag.leaves):
                where, key = flag.site or Earlier(flag.name, update.site), "alias" if flag.on_alias else "flag"
                self.say(f"not-frozen.{key}", where, leaf.bit, {"They change at": update.site}, name=flag.name)

    def on_stepped(self, event: Stepped) -> None:
        update, last, attempts = event.update, next(iter(self.history.recent), None), {}
        for leaf, change in event.changes.items() if update.fresh else ():
            if change.moved and not leaf.bit & update.fresh:
                zeroed = last.wiped.site if last and last.wiped and leaf.bit & last.mask & update.arrived else None
                attempts[leaf] = zeroed if leaf.requires_grad else leaf.frozen
        self.drifts.update(set(filter(None, attempts.values())))
        for leaf, site in attempts.items():
            if site and self.drifts[site] > 1:
                self.say("not-frozen.momentum", site, leaf.bit, {"They change at": update.site})

    def on_end(self, end: End) -> None:
        for leaf, frozen in self.frozen_then.items():
            flag = self.flags[leaf]
            untouched = leaf.frozen is frozen and not any(other.backwards for other in flag.leaves)
            if flag.site and flag.value and untouched and self.history.updates:
                self.say("never-updated.flag", flag.site, leaf.bit, name=flag.name)
        self._find_undone_freezes(mask_of(leaf for leaf in end.leaves if leaf.stepped and leaf.signal))

    def _find_undone_freezes(self, trained: int) -> None:
        """To freeze much and then thaw a part is usual. To freeze a part and then thaw more than that undoes it."""
        for (first, first_freezes), (second, second_freezes) in itertools.combinations(self.switched, 2):
            if first_freezes and not second_freezes:
                frozen, thawed = self.switched[first, True], self.switched[second, False]
                if frozen != thawed and frozen & thawed & trained == frozen:
                    self.say("not-frozen.thawed", second, frozen, {"They are frozen at": first}, note=True)
