"""Tells an optimizer whose turn hasn't come, like a generator's while its critic warms up, from a forgotten one."""

from ..facts import Backward, Leaf, sources_of
from ..lineage import union
from ..sites import Site


class Turns:
    def __init__(self) -> None:
        self._reached: dict[Site, int] = {}
        self._unused: dict[Site, int] = {}  # For a backward that has served no update yet, what is left of it.
        self._served: set[Site] = set()
        self._behind: dict[int, int] = {}  # For each layer's leaves, those behind its first use.
        self._compared = 0  # The leaves whose results a layer sees beside other data, as a critic does.

    def backward(self, backward: Backward) -> None:
        if not backward.accumulates:
            return
        site, graph = backward.site, backward.graph
        self._reached[site] = self._reached.get(site, 0) | backward.mask
        if site not in self._served:
            self._unused[site] = backward.mask
        for node, stamp in graph.stamps.items() if backward.count <= 2 else ():
            if stamp.uses:
                self._compared |= self._behind.setdefault(stamp.uses, stamp.mask) ^ stamp.mask
            if stamp.op == "cat" and None in sources_of(node):
                self._compared |= stamp.mask

    def cleared(self, mask: int) -> None:
        for site in self._unused:
            self._unused[site] &= ~mask

    def update(self, fed: int) -> None:
        self._served.update(site for site, left in self._unused.items() if left & fed)
        self._unused.clear()

    def may_be_waiting(self, leaf: Leaf, stepped: int) -> bool:
        """Whether ``leaf`` has an optimizer of its own, and only feeds weights whose optimizers step."""
        if not leaf.holder or not leaf.company & stepped or leaf.upstream & stepped:
            return False
        own = union(mask for site, mask in self._reached.items() if site not in self._served)
        return leaf.holder.clears < 2 or bool(leaf.bit & self._compared & ~own)
