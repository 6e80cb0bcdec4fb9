"""A network is fed a random draw that has lost its graph, as in a VAE without the reparameterization trick.

Another term, such as the KL divergence, still trains the weights behind the draw, so none of them goes without.
"""

from ..facts import Backward, Cut
from ..sites import Origin
from .base import Rule
from .cuts import explain

_LOOKS = 4


class LostSample(Rule):
    def start(self) -> None:
        self.lost: dict[Cut, tuple[int, int]] = {}  # The leaves behind each, and those that its backward reaches.
        self.scored: set[Cut] = set()  # Draws that meet their distribution again, as in `log_prob`.

    def before_backward(self, backward: Backward) -> None:
        for cut, hidden in backward.taint.items() if backward.count <= _LOOKS else ():
            if cut.how == "sample" and cut.site.origin is Origin.USER:
                after = [stamp for stamp in backward.graph.stamps.values() if cut in stamp.taint]
                if any(stamp.slope & hidden and not stamp.is_term for stamp in after):
                    self.scored.add(cut)
                elif any(stamp.uses for stamp in after):
                    self.lost[cut] = hidden, backward.mask

    def finish(self, error: BaseException | None) -> None:
        for cut, (hidden, reached) in self.lost.items():
            leaves = [leaf for leaf in self.unexplained() if leaf.bit & hidden and leaf.holder]
            if leaves and cut not in self.scored and all(leaf.bit & reached for leaf in leaves):
                cause, fix = explain(cut)
                message = f"The part of the loss that is computed from this draw doesn't train these weights: {cause}."
                self.say("dead-term", cut.site, message, fix, leaves)
