"""The one walk over an autograd graph."""

from collections.abc import Callable, Iterable

from torch.autograd.graph import Node

from .internals.freeing import make_safe_to_free


def walk(roots: Iterable[Node | None], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """Every node that ``roots`` reach, once each, and each after all the nodes that feed it.

    That is a valid forward order; reversed, it is a valid backward order. A node for which ``stop`` is true is
    listed, but not looked behind. The walk keeps its own stack, so a graph of any depth is fine.

    >>> import torch
    >>> h = torch.ones(1, requires_grad=True).exp()
    >>> [node.name() for node in walk([(h * h).grad_fn])]
    ['torch::autograd::AccumulateGrad', 'ExpBackward0', 'MulBackward0']
    """
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in roots if root is not None][::-1]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if stop is None or not stop(node):
                for source, _ in reversed(node.next_functions):
                    if source is not None and source not in seen:
                        stack.append((source, False))
    make_safe_to_free(order)
    return order
