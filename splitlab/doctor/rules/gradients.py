"""What happens to gradients between backward and the step: they are used twice, cleared unused, or clipped amiss."""

from collections import Counter

from ...core.lines import Author
from ..events import Backward, End, GradAccess, Update
from ..records import Leaf, Site, mask_of
from .base import Rule


class NeverCleared(Rule):
    """A backward adds to a gradient that a step has used already, or that another network's loss has left."""

    def start(self) -> None:
        self.spent = 0  # Gradients that an update has used.
        self.strays: dict[Site, int] = {}  # Those that a backward left on its way to other weights.
        self.piled: dict[Site, tuple[int, Site | None]] = {}
        self.read = 0  # Those that the user has read since their last backward.
        self.reread: Counter[tuple[Site, Leaf]] = Counter()
        self.reported = 0

    def on_grad_access(self, event: GradAccess) -> None:
        if event.action in ("cleared", "replaced"):
            self.spent &= ~event.mask
            self._forget(event.mask)
        elif event.action == "read" and event.site.author is Author.USER and event.mask > 0:
            self.read |= event.mask

    def _forget(self, mask: int) -> None:
        if self.strays or self.piled:
            self.strays = {site: left for site, stray in self.strays.items() if (left := stray & ~mask)}
            self.piled = {site: (old & ~mask, by) for site, (old, by) in self.piled.items() if old & ~mask}

    def on_backward(self, backward: Backward) -> None:
        if not backward.accumulates:
            return
        for by, suspects in [(None, self.spent), *self.strays.items()] if backward.added_to else ():
            mask = suspects & backward.added_to
            # A head that several encoders share collects from each of them on purpose.
            theirs = {None, *(leaf.optimizer for leaf in backward.leaves if leaf.bit & mask)}
            only_theirs = all(leaf.optimizer in theirs for leaf in backward.leaves)
            if mask and (by is None or (by is not backward.site and only_theirs)):
                self.piled.setdefault(backward.site, (mask, by))
                if by:  # They pile up at the first of several backward passes, and the clearing belongs there.
                    self.strays[by] &= ~mask
        for leaf in backward.leaves if self.read & backward.added_to else ():
            if leaf.bit & self.read & backward.added_to and not (leaf.is_parameter or leaf.optimizer):
                self.reread[backward.site, leaf] += len(self.reread) < 1000
        self.spent, self.read = self.spent & ~backward.mask, self.read & ~backward.mask

    def on_update(self, update: Update) -> None:
        for site, (mask, by) in reversed(self.piled.items()):
            mask &= update.fed & ~self.reported
            self.reported |= mask
            if mask:
                related = {"They are left by": by, "They are used at": update.site}
                self.say("never-cleared.stray" if by else "never-cleared.used", site, mask, related)
        self._forget(update.mask)
        self.spent |= update.fed
        if (last := next(iter(self.history.recent), None)) and last.mask & update.fed and last.mask & ~update.mask:
            passed = mask_of(leaf for leaf in last.leaves if leaf.upstream & update.fed and not leaf.bit & update.mask)
            self.strays[last.site] = passed & ~self.spent

    def on_end(self, end: End) -> None:
        for (site, leaf), count in self.reread.items():
            if count > 1 and not leaf.bit & self.findings.explained:
                self.say("never-cleared.read", site, leaf.bit, name=leaf)


class WipedGradient(Rule):
    """Before most steps, a backward's gradients are cleared without having been used."""

    def start(self) -> None:
        self.score: Counter[Site] = Counter()
        self.losses: dict[Site, tuple[Site, GradAccess, Update, bool]] = {}

    def on_update(self, update: Update) -> None:
        due = [backward for backward in self.history.recent if backward.due & update.mask]
        if not due or update.optimizer is None:
            return
        starved = not update.nonzero and not any(backward.kept & update.mask for backward in due)
        lost = [backward for backward in due if starved or not (backward.used or backward.kept)]
        if 2 * len(lost) >= len(due) and lost[0].wiped:  # Fewer may be the leftovers of an epoch.
            self.losses[update.site] = lost[0].site, lost[0].wiped, update, starved
            self.score[update.site] += 2 if starved or lost[0].site is due[0].site else 1
        else:
            self.score[update.site] -= 2

    def on_end(self, end: End) -> None:
        reached = mask_of(leaf for leaf in end.leaves if leaf.backwards)
        for step, (backward, wiped, update, starved) in sorted(self.losses.items(), key=lambda item: not item[1][-1]):
            # Throwing a batch away now and then is a choice. After another fault, an unused backward is a consequence.
            if self.score[step] < 2 or (self.findings.kinds and not starved):
                continue
            related = {"They are computed at": backward, "And cleared at": wiped.site, "The step is at": step}
            if starved and update.time > wiped.time + 1:  # A forward has run since.
                self.say("wiped-gradient.step-first", step, update.mask & reached, related)
            else:
                self.say(f"wiped-gradient.{'all' if starved else 'some'}", wiped.site, update.mask & reached, related)


class Clipping(Rule):
    """Clipping and unscaling have an effect only between a backward and its step, and unscaling comes first."""

    def start(self) -> None:
        self.scaled: Site | None = None  # Where they were scaled, until they are unscaled.
        self.clips: dict[Site, int] = {}  # The leaves that each line has been given.
        self.effective: set[Site] = set()
        self.too_early: Site | None = None

    def on_grad_access(self, event: GradAccess) -> None:
        if event.action == "clipped":
            self.clips[event.site] = self.clips.get(event.site, 0) | event.mask
            if event.mask & self.history.fresh:
                self.effective.add(event.site)
                # A limit of thousands has been multiplied by the scale.
                self.too_early = event.site if self.scaled and event.limit < 1000 else None
        elif event.action == "scaled":
            self.scaled = event.site
        # Who reads them may unscale by hand.
        elif event.action == "unscaled" or (event.action == "read" and event.site.author is Author.USER):
            if event.action == "unscaled" and self.too_early:
                self.say("clipping.scaled", self.too_early, self.history.fresh)
            self.scaled = self.too_early = None

    def on_update(self, update: Update) -> None:
        if self.scaled and update.fresh and update.optimizer and update.site.author is Author.USER:
            self.say("clipping.never-unscaled", update.site, update.fresh, {"They are scaled at": self.scaled})

    def on_end(self, end: End) -> None:
        trained = mask_of(leaf for leaf in end.leaves if leaf.stepped and leaf.backwards > 1)
        for site, mask in self.clips.items():
            if site not in self.effective and mask & trained and not self.findings.kinds:
                self.say("clipping.misplaced", site, mask & trained)
