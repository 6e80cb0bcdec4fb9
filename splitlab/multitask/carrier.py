"""Each task's gradient at the shared parameters, from one ordinary backward pass.

While a node serves one task, the gradient that flows through it is that task's. Where tasks meet, autograd adds
their gradients up, so a hook notes each task's share first. From there to the shared parameters, each node is run on
every share just before autograd runs it on their sum and frees it. Autograd's own gradients are never touched.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from ..core.errors import SplitlabError
from ..core.internals.replay import Grads, Recomputation, hook_first, running_pass
from .ledger import Ledger, tensor_hooks_explain, through_hooks
from .routes import SHARED, Edge, Routes, edge_of
from .shares import Passage, Share, dense, passage, put
from .tally import Tally
from .tasks import Name

Shares = dict[Name, dict[int, Share]]  # By task, then by the node's output number.

_NODE_HOOK = (
    "a hook on a module or a node changes the gradient at {}, between the heads and `shared`, and can't be run once a "
    "task. Make that change with Tensor.register_hook or an autograd.Function."
)
_NO_SHARES = (
    "a hook changes the gradient at {}, between the features and `shared`, when the heads' shares of it are gone. "
    "Use GradNorm.backward(losses), or make that change with an autograd.Function."
)
_INNER_PASS = (
    "an autograd.Function runs a backward pass of its own that reaches {}, where the tasks can't be told apart. If it "
    "is a checkpoint, use torch.utils.checkpoint; otherwise choose a `shared` that lies after it."
)


class Carrier:
    """Carries shares from ``roots``, each a node and its owner, to ``ends``: leaves, each with its receiver."""

    def __init__(self, roots: Sequence[tuple[Node, Name]], ends: dict[Node, Callable[[Shares], None]]) -> None:
        self.routes = Routes(roots, ends)
        self.ends = ends
        self.ledger = Ledger()
        self._inbox: dict[Node, Shares] = defaultdict(partial(defaultdict, dict))
        self._pass: int | None = None
        self._inner_passes = 0
        self._inputs: set[Node] = set()  # The leaves that stand for a checkpoint's inputs.
        self._refusals: list[str] = []

    @classmethod
    def tallying(cls, parameters: Sequence[Tensor], tally: Tally, roots: Sequence[tuple[Node, Name]]) -> "Carrier":
        """A carrier that hands what reaches ``parameters`` to ``tally``."""

        def receive(parameter: int, shares: Shares) -> None:
            for task, share in shares.items():
                tally.add(parameter, task, share[0])
            if once:
                tally.settle(parameter)

        carrier = cls(roots, {edge_of(tensor)[0]: partial(receive, index) for index, tensor in enumerate(parameters)})
        once = not carrier.routes.reentrant  # Each inner pass may bring a parameter more.
        return carrier

    def deliver(self, edge: Edge, task: Name, share: Share) -> None:
        if self.routes.owners.get(edge[0]) is SHARED:
            put(self._inbox[edge[0]][task], edge[1], share)

    def carry(self, node: Node, backward: Passage | None = None) -> None:
        """Move the shares that wait at ``node`` one step on."""
        if not (shares := self._inbox.pop(node, None)):
            return
        if node in self.ends:
            self.ends[node](shares)
            return
        onward = self.routes.edges[node]
        backward = backward or passage(node, onward)
        for task in list(shares):
            for position, share in backward(shares.pop(task)).items():
                source, number = onward[position]
                put(self._inbox[source][task], number, share)

    @contextlib.contextmanager
    def following(self, mute: bool = False) -> Iterator[None]:
        """Follow the backward pass that runs inside this block. With ``mute``, it changes no ``.grad``."""
        owners = self.routes.owners
        handles: list[Any] = []
        with contextlib.ExitStack() as stack:
            stack.callback(lambda: [handle.remove() for handle in handles])
            for node, onward in self.routes.edges.items():
                if (owner := owners[node]) is SHARED:
                    handles.append(node.register_prehook(partial(self._before, node)))
                    if onward:
                        handles.append(hook_first(node, partial(self._after, owner, onward)))
                elif meeting := {at: edge for at, edge in onward.items() if owners[edge[0]] is SHARED}:
                    handles.append(node.register_hook(partial(self._after, owner, meeting)))
            for node in self.routes.reentrant:
                handles += self._follow_inside(node, stack.enter_context(contextlib.ExitStack()), mute)
            if mute:
                # Not only leaves keep what they are given: a cut does too.
                sinks = [node for node in self.routes.nodes if node not in owners or hasattr(node, "variable")]
                handles += [node.register_prehook(self._mute) for node in sinks if node not in self._inputs]
            yield

    def check(self) -> None:
        """Refuse if the shares can't be trusted. That waits until now, so that the backward pass is complete."""
        if self._refusals:
            raise SplitlabError(f"the tasks' gradient norms can't be found: {self._refusals[0]}")

    def _ours(self) -> bool:
        """Whether the pass that fired a hook is the one that we follow, and not one inside it."""
        if self._pass is None:
            self._pass = running_pass()
        return self._pass == running_pass()

    def _mute(self, grads: Grads) -> Grads | None:
        return (None,) * len(grads) if self._ours() else None

    def _after(self, owner: Name, edges: dict[int, Edge], results: Grads, _: Grads) -> None:
        if self._ours():
            for position, edge in edges.items():
                if (grad := results[position]) is not None:
                    self.ledger.note(edge, grad)
                    if owner is not SHARED:
                        put(self._inbox[edge[0]][owner], edge[1], grad)

    def _before(self, node: Node, grads: Grads) -> None:
        if self._ours():
            self.arrive(node, grads)
        elif not self._inner_passes:
            self._refusals.append(_INNER_PASS.format(node.name()))

    def arrive(self, node: Node, grads: Grads) -> None:
        """Autograd has brought ``grads`` to ``node``. If a hook changed them, change each share too; then move on."""
        for number, grad in enumerate(grads):
            edge = node, number
            if grad is None or (sent := self.ledger.sum_if_changed(edge, grad)) is None:
                continue
            holders = [shares for shares in self._inbox[node].values() if number in shares]
            if len(holders) == 1:
                holders[0][number] = grad
            elif holders and tensor_hooks_explain(edge, sent, grad):
                for shares in holders:
                    shares[number] = through_hooks(edge, dense(shares[number]))
            else:
                self._refusals.append((_NODE_HOOK if holders else _NO_SHARES).format(node.name()))
        if node not in self.routes.reentrant:
            self.carry(node)

    def _follow_inside(self, node: Node, stack: contextlib.ExitStack, mute: bool) -> list[Any]:
        """A reentrant checkpoint builds its graph anew and runs a pass of its own: follow that with another carrier."""
        arrived: list[Tensor | None] = []

        def send_on(edge: Edge, shares: Shares) -> None:
            for task, share in shares.items():
                self.deliver(edge, task, share[0])

        def start(inputs: list[Tensor], outputs: Sequence[Any]) -> None:
            pairs: Any = zip(inputs, node.next_functions, strict=True)
            exits = {edge_of(leaf)[0]: partial(send_on, edge) for leaf, edge in pairs if leaf.requires_grad}
            roots = {n: edge_of(out) for n, out in enumerate(outputs) if getattr(out, "requires_grad", False)}
            inner = Carrier([(root, SHARED) for root, _ in roots.values()], {**self.ends, **exits})
            inner._inputs, inner._refusals = {*self._inputs, *exits}, self._refusals
            shares = self._inbox.pop(node, {})
            for number, edge in roots.items():
                if (grad := arrived[number]) is not None:
                    inner.ledger.note(edge, grad)
                for task in (task for task in shares if number in shares[task]):
                    inner.deliver(edge, task, shares[task][number])
            arrived.clear()
            self._inner_passes += 1
            stack.enter_context(inner.following(mute))

        def finish(*_: Grads) -> None:
            self._inner_passes -= 1
            stack.close()

        return [node.register_prehook(arrived.extend), Recomputation(node, start), node.register_hook(finish)]
