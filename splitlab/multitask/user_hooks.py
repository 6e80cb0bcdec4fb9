"""Users' hooks between the heads and ``shared``. A node doesn't list its tensors' hooks, so compare the gradients."""

from collections.abc import Container
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from ..core.gradients import add
from ..core.internals.node_hooks import RetainGradBypass, moved_first
from ..core.internals.replay import Grads
from ..core.internals.tensors import version_of
from ..core.streams import with_same_draws
from ..core.unwatched import unwatched
from .nodes import Parts, agree
from .products import as_tensor
from .routes import Edge

_NODE_HOOK = (
    "a hook on a module or a node changes the gradient at {}, between the heads and `shared`, and can't be run once a "
    "task. Make that change with Tensor.register_hook or an autograd.Function."
)
_TOO_LATE = (
    "a hook changes the gradient at {}, between the features and `shared`, when each head's own gradient is gone. "
    "Use GradNorm.backward(losses), or make that change with an autograd.Function."
)
_RANDOM_HOOK = (
    "a hook at {} gives another result each time that it runs, so the tasks can't meet what the model's gradient met. "
    "Draw random numbers in an autograd.Function, or add noise to `.grad` after backward."
)


class UserHooks:
    """Has each task's gradient meet the hooks that changed the model's. Where it can't, it adds to ``refusals``."""

    def __init__(self, other_terms: bool, refusals: list[str]) -> None:
        self.other_terms, self.refusals = other_terms, refusals
        self.sent, self.bypass = SentGrads(), RetainGradBypass()

    def repeat(self, edge: Edge, parts: Parts, sent: Tensor, arrived: Any) -> None:
        """Another gradient has ``arrived`` than was ``sent``. If a tensor's hook did that, it runs on each part too."""
        name = edge[0].name()
        if len(parts) == 1 and (not self.other_terms or next(iter(parts.values())) is arrived):
            # The whole gradient is one task's.
            parts.update(dict.fromkeys(parts, arrived))
        elif not parts and not self.other_terms:
            self.refusals.append(_TOO_LATE.format(name))
        elif parts:
            once, drew = with_same_draws(partial(self._through_hooks, edge, sent), [sent])
            unchanged = sent is not arrived and same(sent, once)
            if unchanged and self.other_terms:  # There is no such hook: another term has joined.
                return
            if drew or unchanged or not agree(once, self._through_hooks(edge, sent)):
                self.refusals.append(_RANDOM_HOOK.format(name))
            else:
                parts.update({task: self._through_hooks(edge, as_tensor(part)) for task, part in parts.items()})

    def _through_hooks(self, edge: Edge, grad: Tensor) -> Tensor:
        """``grad`` after the hooks of the tensor that ``edge`` stands for: a backward pass from there to there."""
        self.bypass.cover(edge[0])
        there = [GradientEdge(*edge)]
        with unwatched():
            (result,) = torch.autograd.grad(there, there, [grad.clone()], retain_graph=True)
        return self.bypass.take(edge, result)

    def refuse_changes(self, node: Node, unless_in: Container[Node]) -> list[Any]:
        """The hooks of a module or a node can't be run again. Look at the gradients before and after them."""
        seen = SentGrads()

        def before(grads: Grads, *_: Grads) -> None:
            for number, grad in enumerate(grads):
                if grad is not None:
                    seen.note((node, number), grad)

        def after(grads: Grads, *_: Grads) -> None:
            changes = [seen.sum_if_changed((node, number), grad) for number, grad in enumerate(grads)]
            if node not in unless_in and any(change is not None for change in changes):
                self.refusals.append(_NODE_HOOK.format(node.name()))

        kinds = node.register_prehook, node.register_hook
        return [handle for register in kinds for handle in (moved_first(register(before)), register(after))]


class SentGrads:
    """What has been sent along each edge, to compare with what arrives."""

    def __init__(self) -> None:
        self._sent: dict[Edge, tuple[Any, int | None]] = {}  # One gradient and its version, or our own sum of more.

    def note(self, edge: Edge, grad: Tensor) -> None:
        if edge in self._sent:  # Added in autograd's order, so that the sum has the same bits.
            total, version = self._sent[edge]
            self._sent[edge] = add(total, grad, in_place=version is None), None
        else:
            self._sent[edge] = grad, version_of(grad)

    def sum_if_changed(self, edge: Edge, arrived: Tensor | None) -> Tensor | None:
        """The sum of what was sent along ``edge``, if something else has ``arrived``."""
        total, version = self._sent.pop(edge, (None, None))
        if total is None or arrived is None:
            return None
        changed_in_place = version is not None and version_of(total) != version
        return total if changed_in_place or not same(total, arrived) else None


def same(expected: Tensor, found: Tensor) -> bool:
    """Equal, but for the order in which several devices' gradients are added. An overflow tells nothing."""
    if expected is found:
        return True
    expected, found = expected.to_dense(), found.to_dense()
    if torch.equal(expected, found):
        return True
    error, size = (expected - found).abs().max(), expected.abs().max()
    return not size.isfinite() or bool(error <= 4 * torch.finfo(size.dtype).eps * size)
