"""The two halves of every cut: start a new graph from some tensors, and continue backward in the old one.

    leaf = h.detach().requires_grad_()      # Boundary
    back(leaf).backward()
    h.backward(leaf.grad)                   # continue_backward

Real models need three things more. Several tensors cross, in tuples and dicts. The next layer may work in place, so it
gets a copy, and not the leaf itself. And the gradient is kept as it arrives, which ``leaf.grad`` would rearrange.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .errors import SplitlabError
from .gradients import add
from .internals.tensors import memory_of, version_of
from .nest import distinct_tensors, map_tensors
from .strides import byte_range, span


class Boundary:
    """Copies of a nest's tensors that start a new graph, and the gradients that reach them.

    ``sources`` are the distinct tensors that require a gradient, ``leaves`` stand for them in the new graph, and
    ``grads[i]`` is what has arrived for ``sources[i]``, or None. ``copy=False`` is for tensors that nothing else holds.
    """

    def __init__(self, nest: Any, device: torch.device | str | None = None, copy: bool = True) -> None:
        self.sources: list[Tensor] = []
        self.leaves: list[Tensor] = []
        self.grads: list[Tensor | None] = []
        entered: dict[int, tuple[Tensor, Tensor]] = {}

        def enter(source: Tensor) -> Tensor:
            if id(source) not in entered:
                value = source.detach().to(device)
                if copy and value.device == source.device:
                    value = _copy(value)
                if source.requires_grad:
                    self.leaves.append(value.requires_grad_())
                    value = _CollectGrad.apply(value, self.grads, len(self.grads))
                    self.sources.append(source)
                    self.grads.append(None)
                entered[id(source)] = source, value
            return entered[id(source)][1]

        self.value = map_tensors(enter, nest)
        shared = {id(tensor) for tensor in overlapping([source for source, _ in entered.values()])}
        self._aliased = [(value, version_of(value)) for key, (_, value) in entered.items() if key in shared]

    def check_aliases(self) -> None:
        """Refuse if the far side changed, in place, a tensor that was a view of another one."""
        if any(version_of(value) != version for value, version in self._aliased):
            raise SplitlabError(
                "two tensors that cross the cut share memory, and one was changed in place after it. Uncut, the other "
                "would change too. Make that operation out of place, or take the view after the cut."
            )

    def take_grads(self) -> list[Tensor | None]:
        """The gradients so far. What arrives later starts from nothing."""
        self.check_aliases()
        grads, self.grads[:] = list(self.grads), [None] * len(self.grads)
        return grads


def continue_backward(
    sources: Sequence[Tensor],
    grads: Sequence[Tensor | None],
    retain_graph: bool = False,
    inputs: Sequence[Tensor] | None = None,
) -> None:
    """Backpropagate ``grads[i]`` from ``sources[i]``, all in one pass. None stands for an unused tensor."""
    used = [(source, grad) for source, grad in zip(sources, grads, strict=True) if grad is not None]
    if used:
        moved = [grad.to(source.device) for source, grad in used]
        torch.autograd.backward([source for source, _ in used], moved, retain_graph, inputs=inputs)


class _CollectGrad(torch.autograd.Function):
    """Stands between a leaf and its users, since autograd forbids an in-place operation on a leaf.

    It also keeps the gradient in the memory layout that it arrives in, where ``leaf.grad`` would rearrange it: the
    layout decides the order of later sums, and so their last bits.
    """

    @staticmethod
    def forward(ctx: Any, leaf: Tensor, grads: list[Tensor | None], index: int) -> Tensor:
        ctx.grads, ctx.index = grads, index
        ctx.set_materialize_grads(False)
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, None, None]:
        if grad is not None:
            earlier = ctx.grads[ctx.index]
            ctx.grads[ctx.index] = _copy(grad) if earlier is None else add(earlier, grad)
        return None, None, None


def grad_sources(nest: Any) -> list[Tensor]:
    """The tensors of ``nest`` that a :class:`Boundary` would list as its ``sources``."""
    return [tensor for tensor in distinct_tensors(nest) if tensor.requires_grad]


def overlapping(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Those of the distinct ``tensors`` that may share an element with another."""
    if len(tensors) < 2:
        return []
    by_storage: dict[int, list[tuple[int, int, Tensor]]] = {}
    for tensor in tensors:
        if tensor.layout == torch.strided and tensor.numel():
            by_storage.setdefault(memory_of(tensor), []).append((*byte_range(tensor), tensor))
    found: dict[int, Tensor] = {}
    for views in by_storage.values():
        reach, holder = 0, None
        for start, end, tensor in sorted(views, key=lambda view: view[0]):
            if holder is not None and start < reach:
                found |= {id(holder): holder, id(tensor): tensor}
            if end > reach:
                reach, holder = end, tensor
    return list(found.values())


def _copy(tensor: Tensor) -> Tensor:
    """A copy with the same strides, which ``clone`` keeps only for a tensor without gaps or repeats."""
    if tensor.layout != torch.strided or tensor.requires_grad or tensor.is_contiguous():
        return tensor.clone()
    memory = tensor.as_strided((span(tensor.shape, tensor.stride()),), (1,))
    return memory.clone().as_strided(tensor.shape, tensor.stride()).detach()
