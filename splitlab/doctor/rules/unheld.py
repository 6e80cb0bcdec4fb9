"""A weight gets gradients, and no optimizer's step ever applies them."""

import functools
from collections import Counter
from collections.abc import Mapping

from torch import Tensor

from ..facts import Backward, Hidden, Holder, Leaf, Update
from ..lineage import mask_of
from ..sites import Site
from .base import Rule
from .intent import BORROWED, Trained
from .turns import Turns

_IDLE = "gets gradients and never changes"
_REGISTER = (
    "Use `nn.ModuleList`, `nn.ModuleDict` or `nn.ParameterList` for a container. Make a tensor an `nn.Parameter` "
    "last, after any `.to(...)` or arithmetic."
)


class Unheld(Rule):
    def start(self) -> None:
        self.idle: dict[Holder, tuple[int, int]] = {}  # Its latest steps with no gradient, and who got one instead.
        self.fresh = self.latest = 0
        self.turns = Turns()

    def refused(self, tensors: list[Tensor]) -> None:
        for leaf in self.leaves if not tensors else ():
            if leaf.hidden and not leaf.hidden.siblings:
                self._unregistered(leaf, leaf.hidden, "That leaves the optimizer with nothing.")

    def before_backward(self, backward: Backward) -> None:
        self.fresh, self.latest = self.fresh | backward.mask, backward.mask or self.latest
        self.turns.backward(backward)

    def cleared(self, mask: int, site: Site, replaced: bool) -> None:
        self.fresh |= mask if replaced else 0
        self.turns.cleared(mask)

    def before_update(self, update: Update) -> None:
        self.turns.update(update.fed)
        if update.holder:
            steps, others = self.idle.pop(update.holder, (0, 0))
            if not update.fed & self.fresh and len(self.idle) < 100:
                self.idle[update.holder] = steps + 1, others | self.latest
            self.fresh &= ~update.mask

    def finish(self, error: BaseException | None) -> None:
        stepped = [leaf for leaf in self.leaves if leaf.holder and leaf.holder.steps]
        held, skips = mask_of(stepped), bool(self.findings) or self.recorder.scales
        moving = [leaf for leaf in self.leaves if leaf.signal and (leaf.changed or leaf.bit & held)]
        trained_among = functools.cache(lambda mask: Trained([leaf for leaf in moving if leaf.bit & mask]))
        trained = trained_among(-1)
        idlers = [holder for holder, (steps, _) in self.idle.items() if steps >= min(2, holder.steps)]
        idlers = [holder for holder in idlers if not holder.mask & self.findings.explained]
        used_once = Counter((leaf.born, leaf.shape) for leaf in self.leaves if leaf.backwards == 1)
        for leaf in self.unexplained():
            if not leaf.signal or leaf.changed or leaf.bit & held or self.turns.may_be_waiting(leaf, held):
                continue
            partner = next((other.holder for other in stepped if other.bit & leaf.company), None)
            idler = next((holder for holder in idlers if self.idle[holder][1] & leaf.bit), None)
            if leaf.holder and leaf.holder.clears > 1 and leaf.backwards > 1 and not leaf.inspected:
                if not skips and not trained.set_apart(leaf):
                    self._never_stepped(leaf, leaf.holder)
            elif leaf.hidden and leaf.hidden.siblings & held and not trained.set_apart(leaf):
                self._unregistered(leaf, leaf.hidden, f"It {_IDLE}.")
            elif leaf.born and leaf.tensor() is None and leaf.backwards == 1 < used_once[leaf.born, leaf.shape]:
                if (partner or idler) and not leaf.copied and not leaf.inspected:
                    message = "This makes new weights at every step. They get a gradient and are thrown away untrained."
                    self._say(leaf, leaf.born, message, "Build them once, in `__init__`, before the optimizer.")
            elif idler and ((leaf.is_parameter and not partner) or leaf.shape in [own.shape for own in idler.leaves]):
                if not trained.set_apart(leaf, BORROWED):
                    self._wrong_tensors(leaf, idler)
            elif partner and leaf.backwards > 1:
                self._left_out(leaf, partner, trained_among(leaf.company))

    def _say(
        self, leaf: Leaf, site: Site | None, message: str, fix: str, related: Mapping[str, Site | None] | None = None
    ) -> None:
        """If the guilty line ran before the block, the backward stands in for it."""
        self.say("never-updated", site or leaf.last or self.recorder.sites.here(), message, fix, [leaf], related)

    def _unregistered(self, leaf: Leaf, hidden: Hidden, outcome: str) -> None:
        message = f"`{hidden.name}` isn't registered with its module, so `parameters()` leaves it out. {outcome}"
        self._say(leaf, hidden.site, message, _REGISTER)

    def _never_stepped(self, leaf: Leaf, holder: Holder) -> None:
        message = "These gradients are never applied: their optimizer's `step()` isn't called."
        self._say(leaf, None, message, "Call it after this line.", {"The optimizer is built at": holder.site})

    def _wrong_tensors(self, leaf: Leaf, holder: Holder) -> None:
        message = f"None of the optimizer's own tensors gets a gradient, while `{leaf.model or leaf}` {_IDLE}."
        fix = "Build the optimizer from the model that runs, after copying, loading or replacing anything."
        related = {"It steps at": holder.last, "The weights in use are made at": leaf.born}
        self._say(leaf, holder.site or holder.last, message, fix, related)
        self.findings.explained |= holder.mask

    def _left_out(self, leaf: Leaf, holder: Holder, trained: Trained) -> None:
        if leaf.model in trained.models and leaf.assigned and (holder.site is None or leaf.assigned[1] > holder.time):
            message = f"This is added or unfrozen after the optimizer was built, so it {_IDLE}."
            fix = "Build the optimizer afterwards, or call `optimizer.add_param_group`."
            self._say(leaf, leaf.assigned[0], message, fix, {"The optimizer is built at": holder.site})
        elif trained.leaves_out(leaf):
            return
        elif leaf.holder:
            self._never_stepped(leaf, leaf.holder)
        else:
            fix = "Give it to the optimizer. If it is meant to be frozen, call `requires_grad_(False)`."
            self._say(leaf, holder.site or holder.last, f"This optimizer doesn't hold `{leaf}`, which {_IDLE}.", fix)
