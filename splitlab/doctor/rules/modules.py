"""How a model is built and set: the wrong mode, a repeated layer, an outdated class."""

from collections import Counter

from ..events import Backward, End, Switch, Update
from ..records import Earlier, Site, mask_of, union
from ..source import is_multiplied, line_of
from .base import Rule, words

_SHARED = {"shared", "share", "tied", "tie"}


class Modules(Rule):
    """Training goes on in eval mode, or something unusual in a module turns out to matter."""

    def start(self) -> None:
        self.in_eval: dict[int, Switch] = {}  # For each dropout or batch norm layer, the call that put it there.
        self.repeated: set[Site | None] = set()  # The lines that call eval() again with no train() between.
        self.trained: dict[Site | None, int] = {}  # By optimizer's line, the weights updated in training mode.
        self.slips: Counter[tuple[Site | None, int, bool]] = Counter()  # Updates in eval mode, and if by mistake.
        self.in_losses: set[Site] = set()  # The cuts whose values reach a loss.

    def on_switch(self, event: Switch) -> None:
        earlier = [self.in_eval.pop(layer) for layer in event.layers & self.in_eval.keys()]
        if not event.training:
            self.repeated.update(one.site for one in earlier if one.site is event.site)
            self.in_eval |= dict.fromkeys(event.layers, earlier[0] if earlier and not event.site else event)

    def on_backward(self, backward: Backward) -> None:
        self.in_losses.update([cut.site for cut in backward.cuts])

    def on_update(self, update: Update) -> None:
        switches = [one for one in set(self.in_eval.values()) if one.mask & update.fresh and not one.is_layer]
        built = update.optimizer.site if update.optimizer else None
        trained, evaluated = self.trained.get(built, 0), self.history.evaluated
        for site, _, _, mask, time, _ in switches:
            # Training in eval mode can be a choice. Two signs that the call was for a validation make it a slip.
            slip = (time < evaluated) + bool(mask & trained) + (site in self.repeated) > 1 and site is not None
            if slip or not update.fresh & ~mask:
                self.slips[site, mask & update.fresh, slip] += 1
        self.trained[built] = trained | (update.fresh & ~union([one.mask for one in switches]))

    def on_end(self, end: End) -> None:
        for (site, mask, slip), count in self.slips.items():
            call = next((f"{leaf.model}.eval()" for leaf in end.leaves if leaf.bit & mask), "")
            if count > 1:
                self.say("wrong-mode.left-in-eval", site or Earlier(call, end.site), mask, note=not slip)
        trained = union(self.trained.values())
        unregistered = any(leaf.unregistered and leaf.bit & self.findings.explained for leaf in end.leaves)
        used = mask_of(leaf for leaf in end.leaves if leaf.backwards)
        for what, site, name, mask, detail in self.history.sightings:
            where, line = site or Earlier(name, end.site), line_of(site) if site else ""
            if what == "dropout in eval" and not unregistered:  # eval() can't reach such layers either.
                self.say("wrong-mode.dropout", where, note="training=True" in line)
            elif what == "frozen batch norm" and self.history.updates:
                self.say("not-frozen.statistics", where, note=True)
            elif what == "evaluation" and mask & trained and site not in self.in_losses:
                self.say("wrong-mode.evaluation", where, note=True, op=name)
            elif what == "old class" and mask & used:
                self.say("old-class.outdated", where, note=True, name=name, kind=detail)
            elif what == "repeated layer" and mask & used and not words(f"{name} {line}") & _SHARED:
                self.say("repeated-layer.listed", where, mask, note=not is_multiplied(where), name=name, count=detail)
