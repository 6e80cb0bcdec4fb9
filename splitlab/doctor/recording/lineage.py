"""Where each value came from: which leaves lie behind a tensor, and which cuts it has crossed."""

import functools
import itertools
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...core.internals.nodes import LeafNode, attach, function_of, next_sequence_nr, sequence_nr
from ...core.walk import walk
from ..records import UNCUT, Cuts, GraphCut, How, Leaf, RecordedNode, Site, TrainingStep, merged
from .identity import IdTable
from .sites import Sites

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
    untracked: bool = False  # Made by .data, so that autograd doesn't notice a write.


class WalkedGraph(NamedTuple):
    """Autograd's nodes in forward order with their records, and the leaves' records with their tensors."""

    nodes: dict[Any, RecordedNode]
    leaves: dict[Leaf, Tensor]


class Leaves(IdTable[Leaf]):
    """The record of every leaf."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: weakref.WeakValueDictionary[Leaf, Tensor] = weakref.WeakValueDictionary()
        self._dead: list[Leaf] = []
        self._spare: deque[int] = deque()
        self._bits = (1 << index for index in itertools.count())

    def of(self, tensor: Tensor) -> Leaf:
        leaf = self.values.get(id(tensor))
        if leaf is None:
            bit = self._spare.popleft() if len(self._spare) > _RESTING else next(self._bits)
            shape = () if nn.parameter.is_lazy(tensor) or tensor.is_nested else tuple(tensor.shape)
            node = RecordedNode(None, "", None, -1, UNCUT, UNCUT, mask=bit, slope=bit, kind="Leaf")
            is_parameter, is_half = isinstance(tensor, nn.Parameter), tensor.dtype.itemsize < 4
            leaf = self.set(tensor, Leaf(bit, node, is_parameter, shape, tensor.requires_grad, is_half))
            self.tensors[leaf] = tensor
        return leaf

    def dropped(self, leaf: Leaf) -> None:
        leaf.alive = False
        if (leaf.optimizer or (leaf.backwards and (leaf.is_parameter or leaf.name))) and len(self._dead) < _REMEMBERED:
            self._dead.append(leaf)
        else:
            self._spare.append(leaf.bit)

    def __iter__(self) -> Iterator[Leaf]:
        return iter(sorted([*self._dead, *self.values.copy().values()], key=lambda leaf: leaf.bit))


class Lineage:
    """A tensor with a graph keeps its history in its node's ``metadata``; one without, in ``crossed``."""

    def __init__(self, sites: Sites) -> None:
        self.sites = sites
        self.leaves = Leaves()
        self.crossed: IdTable[Cuts] = IdTable()
        self.aliases: IdTable[Alias] = IdTable()
        self.escaped = UNCUT  # What has become Python or NumPy numbers, and may have come back.
        self.step = TrainingStep(0)
        self.time = 0
        self.key = f"splitlab.diagnose.{next(_recordings)}"
        self._cuts: dict[tuple[Site, str], GraphCut] = {}
        self._first_node = next_sequence_nr()

    def node_of(self, tensor: Tensor) -> RecordedNode | None:
        try:
            grad_fn: Any = tensor.grad_fn
        except RuntimeError:  # A view whose base has changed in a way that autograd forbids.
            return None
        return None if grad_fn is None else grad_fn.metadata.get(self.key)

    def record_of(self, tensor: Tensor) -> RecordedNode | None:
        """The node at which a gradient for ``tensor`` arrives, also if it is a leaf."""
        return self.leaves.of(tensor).node if tensor.is_leaf and tensor.requires_grad else self.node_of(tensor)

    def adopt(self, tensor: Tensor) -> None:
        """``Function.apply`` is no torch call. Its result tells where it ran, by the cuts of the forward inside it."""
        inside = [cut for cut in self.crossed.values[id(tensor)] if cut.how == "function"]
        grad_fn: Any = tensor.grad_fn if inside else None
        if function_of(grad_fn) and self.key not in grad_fn.metadata:
            cut = max(inside, key=lambda cut: cut.time)
            attach(grad_fn, self.key, RecordedNode(cut.site, "", self.step, cut.time, UNCUT, UNCUT))

    def history(self, tensor: Tensor) -> tuple[int, Cuts]:
        """The leaves that a gradient from ``tensor`` would reach, and the cuts that hide others."""
        grad_fn = tensor.grad_fn
        if grad_fn is None:
            return self.leaves.of(tensor).bit if tensor.requires_grad else 0, self.crossed.get(tensor) or UNCUT
        node = self.node_of(tensor)
        if node is None or node.mask < 0:
            node = self.graph([grad_fn], whole=False).nodes[grad_fn]
        return node.mask, node.cuts

    def cut(self, site: Site, how: How, op: str) -> GraphCut:
        cut = self._cuts.get((site, how)) or self._cuts.setdefault((site, how), GraphCut(site, how, op))
        cut.time = self.time
        return cut

    def sever(self, cut: GraphCut, sources: Iterable[Tensor]) -> Cuts:
        """The history of a value that ``cut`` has taken from ``sources``."""
        cuts = UNCUT
        for source in sources:
            mask, behind = self.history(source)
            cuts = merged(merged(cuts, behind), {cut: mask} if mask else UNCUT)
            if cut.how not in ("no_grad", "sample") and (node := self.node_of(source)):
                # In `soft + (hard - soft).detach()` it is an operand of the source that rejoins the loss.
                for taken in (node, *node.sources) if node.kind == "Sub" else (node,):
                    if taken and taken.kind != "Leaf" and cut not in taken.taken_by:
                        taken.taken_by += (cut,)
                        cut.rejoined |= taken.is_term
        return cuts

    def graph(self, roots: Iterable[Any], whole: bool = True, maker: RecordedNode | None = None) -> WalkedGraph:
        """The graph behind ``roots`` with every record filled in. Unless ``whole``, it ends where they already are.

        One call can make several nodes, and only the last has a record. The others take after the node that uses
        them, or after ``maker``.
        """
        key, graph = self.key, WalkedGraph({}, {})
        nodes, leaves = graph
        users: dict[RecordedNode, RecordedNode | None] = {}

        def known(grad_fn: Any) -> bool:
            return key in grad_fn.metadata and grad_fn.metadata[key].mask >= 0

        order: list[Any] = walk(roots, None if whole else known)
        for grad_fn in order:
            if isinstance(grad_fn, LeafNode):
                tensor = grad_fn.variable
                leaf = self.leaves.of(tensor)
                leaf.node.cuts = self.crossed.values.get(id(tensor), UNCUT)
                leaves[leaf], nodes[grad_fn] = tensor, leaf.node
                continue
            node = grad_fn.metadata.get(key)
            if node is None:
                attach(grad_fn, key, node := RecordedNode(None, "", None, 0, UNCUT, UNCUT))
                if sequence_nr(grad_fn) >= self._first_node:
                    users[node] = None
            nodes[grad_fn] = node
            if node.mask >= 0:
                continue
            sources, mask, slope, cuts = [], 0, 0, node.entered
            for edge in grad_fn.next_functions:
                sources.append(source := nodes.get(edge[0]))
                if source:
                    mask, slope = mask | source.mask, slope | source.slope
                    if source.cuts:
                        cuts = merged(cuts, source.cuts)
                    if source in users:
                        users[source] = users[source] or node
            if node.op in _FLAT and node.site:
                slope, cuts = 0, merged(cuts, {self.cut(node.site, _FLAT[node.op], node.op): mask})
            node.sources, node.mask, node.slope, node.cuts = sources, mask, slope, cuts
            node.kind, function = _kind_of(grad_fn.__class__)
            node.op = node.op or node.kind
            if function:
                node.custom = self.sites.last_line([function.backward], "RETURN")
        for node, user in reversed(users.items()):
            user = user or maker or RecordedNode(None, node.op, self.step, self.time, UNCUT, UNCUT)
            node.site, node.op, node.step, node.time = user.site, user.op, user.step, user.time
        return graph


@functools.lru_cache(maxsize=1024)
def _kind_of(node_type: Any) -> tuple[str, Any]:
    """``"Mul"`` for ``MulBackward0``, and the ``Function`` if it is a custom one's."""
    return node_type.__name__.partition("Backward")[0], function_of(node_type)
