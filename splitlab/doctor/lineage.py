"""Where each value came from: which leaves lie behind a tensor, and which cuts it has crossed."""

import functools
import itertools
import operator
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.autograd.graph import Node

from ..core.internals.anatomy import birth, next_birth
from ..core.internals.observing import LeafNode, attach
from ..core.walk import walk
from .facts import CLEAN, Cut, Graph, How, Leaf, Stamp, Step, Taint, kind_of, merged, sources_of
from .identity import IdTable
from .sites import Site

# These have a graph, and a gradient of zero.
_FLAT: dict[str, How] = dict.fromkeys(["round", "floor", "ceil", "trunc", "fix", "sign"], "flat")
_FLAT["normal"] = "sample"
_REMEMBERED = 4096  # Records of parameters that have died.
_RESTING = 256  # A dead leaf's bit is reused after this many others, when the masks that have it are long gone.
_recordings = itertools.count()


class Alias(NamedTuple):
    """What a tensor shares its memory with: a leaf's values, or its gradient."""

    leaf: Leaf | None
    is_grad: bool = False
    untracked: bool = False


class Leaves(IdTable[Leaf]):
    """The record of every leaf."""

    def __init__(self) -> None:
        super().__init__()
        self._dead: list[Leaf] = []
        self._spare: deque[int] = deque()
        self._bits = (1 << index for index in itertools.count())

    def of(self, tensor: Tensor) -> Leaf:
        leaf = self.values.get(id(tensor))
        if leaf is None:
            bit = self._spare.popleft() if len(self._spare) > _RESTING else next(self._bits)
            lazy = nn.parameter.is_lazy(tensor) or tensor.is_nested
            shape = () if lazy else tuple(tensor.shape)
            stamp = Stamp(None, "", None, -1, CLEAN, CLEAN, mask=bit, slope=bit)
            leaf = self.set(tensor, Leaf(bit, weakref.ref(tensor), isinstance(tensor, nn.Parameter), shape, stamp))
        return leaf

    def dropped(self, leaf: Leaf) -> None:
        if (leaf.holder or (leaf.backwards and (leaf.is_parameter or leaf.name))) and len(self._dead) < _REMEMBERED:
            self._dead.append(leaf)
        else:
            self._spare.append(leaf.bit)

    def __iter__(self) -> Iterator[Leaf]:
        return iter(sorted([*self._dead, *self.values.copy().values()], key=lambda leaf: leaf.bit))

    def within(self, mask: int) -> list[Leaf]:
        return [leaf for leaf in self if leaf.bit & mask]


def union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)


def mask_of(leaves: Iterable[Leaf]) -> int:
    return union([leaf.bit for leaf in leaves])


class Lineage:
    """A tensor with a graph keeps its history in its node's stamp; one without, in ``taints``."""

    def __init__(self) -> None:
        self.leaves = Leaves()
        self.taints: IdTable[Taint] = IdTable()
        self.aliases: IdTable[Alias] = IdTable()
        self.escaped: Taint = {}  # What has become Python or NumPy numbers, and may have come back.
        self.step = Step(0)
        self.time = 0
        self.key = f"splitlab.diagnose.{next(_recordings)}"
        self._cuts: dict[tuple[Site, str], Cut] = {}
        self._first_node = next_birth()

    def stamp_of(self, tensor: Tensor) -> Stamp | None:
        try:
            node = tensor.grad_fn
        except RuntimeError:  # A view whose base has changed in a way that autograd forbids.
            return None
        return None if node is None else node.metadata.get(self.key)  # type: ignore[attr-defined]

    def history(self, tensor: Tensor) -> tuple[int, Taint]:
        """The leaves that a gradient from ``tensor`` would reach, and the cuts that hide others."""
        node = tensor.grad_fn
        if node is None:
            return self.leaves.of(tensor).bit if tensor.requires_grad else 0, self.taints.get(tensor) or {}
        stamp = self.stamp_of(tensor)
        if stamp is None or stamp.mask < 0:
            stamp = self.graph([node], whole=False).stamps[node]
        return stamp.mask, stamp.taint

    def cut(self, site: Site, how: How, op: str) -> Cut:
        cut = self._cuts.get((site, how)) or self._cuts.setdefault((site, how), Cut(site, how, op))
        cut.time = self.time
        return cut

    def sever(self, cut: Cut, sources: Iterable[Tensor]) -> Taint:
        """The taint of a value that ``cut`` has taken from ``sources``."""
        taint: Taint = {}
        for source in sources:
            mask, behind = self.history(source)
            taint = merged(merged(taint, behind), {cut: mask} if mask else {})
            if cut.how not in ("no_grad", "sample") and source.grad_fn is not None:
                self._link(cut, source.grad_fn)
        return taint

    def _link(self, cut: Cut, node: Node) -> None:
        # In `soft + (hard - soft).detach()` it is an operand of the source that rejoins the loss.
        operands = sources_of(node) if kind_of(node) == "Sub" else []
        for candidate in (node, *operands):
            stamp = candidate and candidate.metadata.get(self.key)  # type: ignore[attr-defined]
            if stamp and cut not in stamp.cuts:
                stamp.cuts += (cut,)
                cut.rejoined |= stamp.is_term

    def graph(self, roots: Iterable[Node | None], whole: bool = True) -> Graph:
        """The graph behind ``roots`` with every stamp filled in. Unless ``whole``, it ends where they already are."""
        key = self.key

        def known(node: Node) -> bool:
            return key in node.metadata and node.metadata[key].mask >= 0  # type: ignore[operator, index]

        graph = Graph({}, {})
        stamps = graph.stamps
        users: dict[Stamp, Stamp | None] = {}  # One call can make several nodes, and only the last has been stamped.
        order: list[Any] = walk(roots, None if whole else known)
        for node in order:
            if isinstance(node, LeafNode):
                tensor = node.variable
                leaf = self.leaves.of(tensor)
                leaf.stamp.taint = self.taints.values.get(id(tensor), CLEAN)
                graph.leaves[leaf], stamps[node] = tensor, leaf.stamp
                continue
            stamp = node.metadata.get(key)
            if stamp is None:
                stamp = Stamp(None, "", None, 0, CLEAN, CLEAN)
                attach(node, key, stamp)
                if birth(node) < self._first_node:
                    stamp.op = kind_of(node)
                else:
                    users[stamp] = None
            stamps[node] = stamp
            if stamp.mask < 0:
                mask, slope, taint = 0, 0, stamp.entered
                for edge in node.next_functions:
                    if source := stamps.get(edge[0]):
                        mask, slope = mask | source.mask, slope | source.slope
                        if source.taint:
                            taint = merged(taint, source.taint)
                        if source in users:
                            users[source] = users[source] or stamp
                if stamp.op in _FLAT and stamp.site:
                    slope, taint = 0, merged(taint, {self.cut(stamp.site, _FLAT[stamp.op], stamp.op): mask})
                stamp.mask, stamp.slope, stamp.taint = mask, slope, taint
        for stamp, user in reversed(users.items()):
            user = user or Stamp(None, "an operation", self.step, self.time, CLEAN, CLEAN)
            stamp.site, stamp.op, stamp.step, stamp.time = user.site, user.op, user.step, user.time
        return graph

    def close(self) -> None:
        for table in (self.leaves, self.taints, self.aliases):
            table.clear()
