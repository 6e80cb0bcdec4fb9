"""Which nodes of a graph lie between the losses and the shared parameters, and whose they are."""

from collections.abc import Collection, Iterable

from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from ..core.internals.replay import reentrant_checkpoints
from ..core.walk import walk

Edge = tuple[Node, int]
SHARED = -1


def edge_of(tensor: Tensor) -> Edge:
    """The node that receives ``tensor``'s gradient, and which of the node's outputs ``tensor`` is."""
    return (tensor.grad_fn or get_gradient_edge(tensor).node), tensor.output_nr


class Routes:
    """``roots`` pair a node with its task, or with ``SHARED``; ``ends`` are the leaves of interest.

    ``owners`` lists, in backward order, each node that may lead to an end. Its owner is the one task whose gradient
    passes through it, or ``SHARED``. An end is always shared, and so is a reentrant checkpoint, since an end may be
    hidden inside it.
    """

    def __init__(self, roots: Iterable[tuple[Node, int]], ends: Collection[Node]) -> None:
        roots = list(roots)
        self.nodes = walk(node for node, _ in roots)
        self.reentrant = reentrant_checkpoints(self.nodes)
        stops = {*ends, *self.reentrant}

        # For each node on a route, its inputs that are on one too, by position.
        self.edges: dict[Node, dict[int, Edge]] = {}
        for node in self.nodes:
            if node in stops:
                self.edges[node] = {}
            for position, edge in enumerate(node.next_functions):
                if edge[0] in self.edges:
                    self.edges.setdefault(node, {})[position] = edge  # type: ignore[assignment]

        claims = dict.fromkeys(stops, SHARED)
        for node, owner in roots:
            claims[node] = owner if claims.get(node, owner) == owner else SHARED
        self.owners: dict[Node, int] = {}
        for node, onward in reversed(self.edges.items()):
            owner = self.owners[node] = claims[node]
            for source, _ in onward.values():
                claims[source] = owner if claims.get(source, owner) == owner else SHARED
