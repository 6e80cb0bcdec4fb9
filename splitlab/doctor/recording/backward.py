"""Runs a call of ``backward`` or ``autograd.grad``, and describes its graph and what it did to the gradients."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.overrides import TorchFunctionMode

from ...core.internals.modes import remove_mode
from ...core.internals.norms import sizes_of
from ...core.internals.tensors import version_of
from ...core.lines import Author
from ..events import Backward, NonFinite, Term
from ..records import UNCUT, Leaf, RecordedNode, Site, mask_of, merged, names, union
from .custom import watch_custom
from .failures import Failures
from .hooks import RunningBackward
from .lineage import WalkedGraph
from .models import find_models
from .nans import STAYS_FINITE, Results
from .numbers import Numbers
from .operations import Operations, operands

_SUMS = names("Add Sub Rsub Stack Cat")
_PASSES = names("Neg Sum Mean View Squeeze Unsqueeze ToCopy Clone Alias")
_RUNS = 16  # What stops every path through a recurrence stops those through its last runs, so these are enough.


class Backwards:
    """Each call has three parts: ``_begin`` walks the graph and hooks it, torch runs, and ``_end`` measures."""

    def __init__(self, mode: TorchFunctionMode, operations: Operations, failures: Failures) -> None:
        self.mode, self.failures, self.state, self.lineage = mode, failures, operations.state, operations.lineage
        self.results, self.numbers = Results(operations), Numbers(operations)
        self._lines: dict[Site, tuple[int, int]] = {}  # How many each has run, and the time of the last.
        self._running: RunningBackward | None = None
        self._searches = 0

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        guard, accumulates = self.state.guard, func is not torch.autograd.grad
        if self._running:
            if accumulates:
                guard(self._join, self._running, args)
            return func(*args, **kwargs)
        running = self._running = guard(self._begin, accumulates, args, kwargs)
        if running is None:
            return func(*args, **kwargs)
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            inputs = [] if accumulates else args[1:2]
            running.event.non_finite = running.event.non_finite or guard(running.sums.first_bad)
            guard(self.failures.in_backward, error, running.event, running.graph, running.waiting, inputs)
            raise
        else:
            guard(self._end, running, result)
            return result
        finally:
            self._running = None
            for handle in running.handles:
                handle.remove()

    def _begin(self, accumulates: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> RunningBackward:
        state, lineage, site = self.state, self.lineage, self.state.sites.here()
        outputs, site.reached = operands(args[:1]), True
        edges = [edge.node for edge in args[0] if type(edge) is GradientEdge] if type(args[0]) in (tuple, list) else []
        grad_fns = [output.grad_fn for output in outputs if output.grad_fn] + edges
        graph = lineage.graph(grad_fns)
        count, previous = self._lines.get(site, (0, 0))
        self._lines[site] = count + 1, lineage.time
        roots = [graph.nodes[grad_fn] for grad_fn in grad_fns]
        retains = kwargs.get("create_graph") if kwargs.get("retain_graph") is None else kwargs["retain_graph"]
        event = Backward(site, count + 1, previous, accumulates, bool(retains), roots, [], UNCUT, lineage.escaped)
        for output in outputs:
            event.cuts = merged(event.cuts, lineage.history(output)[1])
            event.constant = state.constant_at(output)
        only = kwargs.get("inputs") if accumulates else args[1]
        if only is not None:
            wanted = set(map(id, operands(only.values() if isinstance(only, dict) else [only])))
            graph = WalkedGraph(
                graph.nodes, {leaf: tensor for leaf, tensor in graph.leaves.items() if id(tensor) in wanted}
            )
        given = operands((kwargs.get("gradient"), kwargs.get("grad_tensors"), kwargs.get("grad_outputs")))
        event.is_own_gradient = any(
            grad is output and not grad.dim() for grad, output in zip(given, outputs, strict=False)
        )
        if not given or (accumulates and outputs and all(output.dim() == 0 for output in outputs)):
            event.terms = list(_terms(roots))
        # A close look is slow. It is for the first passes, for ever rarer ones, and when a gradient has just died.
        is_due = count < 4 or (count + 1).bit_count() == 1 or 4 in [leaf.zeros for leaf in graph.leaves]
        if accumulates and is_due:
            event.flows = {}
        event.non_finite = self.results.take(outputs, graph)
        running = RunningBackward(state, event)
        self.numbers.runs.clear()
        self.failures.find_silent_overwrites(graph)
        self._add(running, graph)
        return running

    def _join(self, running: RunningBackward, args: tuple[Any, ...]) -> None:
        """A backward inside the running one, as a reentrant checkpoint's, counts as part of it."""
        nodes, leaves = self.lineage.graph([output.grad_fn for output in operands(args[:1])])
        # The other leaves are the checkpoint's detached inputs.
        self._add(running, WalkedGraph(nodes, {leaf: tensor for leaf, tensor in leaves.items() if leaf.is_parameter}))

    def _add(self, running: RunningBackward, graph: WalkedGraph) -> None:
        """Put ``graph`` into the event, note which gradients are there already, and hook its nodes."""
        event = running.event
        if event.accumulates:
            self._meet(graph.leaves)
            if old := {leaf: grad for leaf, tensor in graph.leaves.items() if (grad := tensor.grad) is not None}:
                event.added_to |= mask_of(leaf for leaf, size in sizes_of(old).items() if size != 0) & ~event.mask
            event.mask |= mask_of(graph.leaves)
        running.graph.nodes.update(graph.nodes)
        running.graph.leaves.update(graph.leaves)
        event.nodes[:0], event.leaves = graph.nodes.values(), list(running.graph.leaves)
        if event.flows is not None:
            self._look_closely(running, graph)
        for grad_fn, node in graph.nodes.items():
            may_be_masked = node.dims > 0 and node.kind == "MseLoss"  # Then a NaN among its targets is hidden.
            if node.site and (node.op not in STAYS_FINITE or node.custom or may_be_masked):
                running.watch_for_nan(grad_fn, node)
            if node.custom and event.count <= 3:
                watch_custom(running, grad_fn, node)
            elif node.kind == "CheckpointFunction":  # It runs a forward and a backward of its own.
                running.around(grad_fn, self._watch_inside, lambda *_: remove_mode(self.mode))
            elif event.count == 1 and (node.kind == "CompiledFunction" or "DifferentiableGraph" in grad_fn.name()):
                self.state.blind(node.site or event.site)

    def _watch_inside(self, incoming: Any) -> None:
        self.mode.__enter__()

    def _look_closely(self, running: RunningBackward, graph: WalkedGraph) -> None:
        """Measure the gradient at each node on the way to a weight that gets none, or at all if there are terms."""
        weights = [leaf for leaf in graph.leaves if leaf.is_parameter or leaf.optimizer]
        silent = mask_of(leaf for leaf in weights if leaf.zeros or not leaf.signal)
        wanted = -1 if len(running.event.terms) > 1 else silent
        runs: Counter[tuple[Site | None, str, int]] = Counter()
        for grad_fn, node in reversed(graph.nodes.items()) if wanted else ():
            if node.mask & wanted and node.kind not in ("Leaf", "T"):
                runs[run := (node.site, node.kind, node.mask)] += 1
                if runs[run] <= _RUNS:
                    running.watch_flow(grad_fn, node)

    def _meet(self, leaves: dict[Leaf, Tensor]) -> None:
        """Search for models when new parameters turn up: less and less often if they do so at every step."""
        if not self._searches or [leaf for leaf in leaves if not (leaf.backwards or leaf.name) and leaf.is_parameter]:
            self._searches += 1
            if self._searches <= 8 or self._searches.bit_count() == 1:
                find_models(self.state)

    def _end(self, running: RunningBackward, result: Any) -> None:
        state, history, event, site = self.state, self.state.history, running.event, running.event.site
        for node in event.nodes:
            node.passed = site
            if not event.retains:
                node.freed = node.freed or site
            if node.site:
                node.site.reached = True
        for root in event.roots:
            root.was_loss = True
        history.backwards += 1
        if event.accumulates:
            self._measure(running)
            history.recent.appendleft(event)
            event.due = event.kept = event.mask
            state.arrived, history.fresh = state.arrived | event.mask, history.fresh | event.mask
            state.step_is_open, self.lineage.escaped = True, UNCUT
        elif site.author is not Author.SPLITLAB:
            self._follow_gradients(running, operands(result.values() if isinstance(result, dict) else result))
        else:
            event.non_finite = None
        state.emit(event)
        history.pairs = None
        event.roots, event.nodes, event.terms, event.flows = [], [], [], None  # Or old steps would look alive.

    def _follow_gradients(self, running: RunningBackward, grads: list[Tensor]) -> None:
        """What ``autograd.grad`` returns is either cut off from the weights, or has a new graph made at this line."""
        event, lineage = running.event, self.lineage
        hidden = union(root.mask for root in event.roots)
        for leaf in event.leaves:
            leaf.inspected |= not leaf.is_parameter
        for grad in grads:
            if not grad.requires_grad:
                lineage.crossed.set(grad, {lineage.cut(event.site, "gradient", "autograd.grad"): hidden})
        maker = RecordedNode(event.site, "autograd.grad", lineage.step, lineage.time, UNCUT, UNCUT)
        lineage.graph([grad.grad_fn for grad in grads], whole=False, maker=maker)
        sizes = sizes_of(dict(enumerate(grads))).values() if event.count <= 4 else []
        event.vanishes = set(sizes) == {0} and any(node.op == maker.op for node in event.nodes)
        event.non_finite = None if math.isfinite(sum(sizes)) else event.non_finite or running.sums.first_bad()

    def _measure(self, running: RunningBackward) -> None:
        """Read the size of each leaf's gradient. If one isn't finite, work out where that began."""
        event, leaves = running.event, running.graph.leaves
        grads = {leaf: tensor.grad for leaf, tensor in leaves.items()}
        event.sizes = sizes_of(grads)
        for leaf, tensor in leaves.items():
            if not (leaf.changed or (leaf.optimizer and leaf.optimizer.steps)):
                leaf.version = leaf.version if leaf.backwards else version_of(tensor)
                leaf.changed = version_of(tensor) != leaf.version
            leaf.backwards, leaf.last = leaf.backwards + 1, event.site
            leaf.company |= event.mask
            size = event.sizes.get(leaf)
            if size == 0:
                leaf.zeros += 1
            elif grads[leaf] is not None:
                leaf.signal, leaf.zeros, leaf.unread = True, 0, size is None
        if event.flows is not None:
            event.flows = running.flows()
            matrices = {leaf: tensor for leaf, tensor in leaves.items() if leaf.zeros and len(leaf.shape) > 1}
            event.zero_weights = mask_of(leaf for leaf, size in sizes_of(matrices).items() if size == 0)
        spoilt = 0 if math.isfinite(sum(event.sizes.values())) else _non_finite(event.sizes)
        self.state.non_finite = self.state.non_finite & ~event.mask | spoilt
        if not spoilt:
            event.only_in_loss, event.non_finite = event.non_finite, None
        elif unset := _never_set(leaves):
            event.non_finite = NonFinite(event.site, "", "start", leaf=unset)
        elif event.non_finite and event.non_finite.where == "data":
            return
        elif _non_finite(sizes_of({leaf: tensor for leaf, tensor in leaves.items() if leaf.stepped})):
            event.non_finite = NonFinite(event.site, "step", "weights")
        else:
            user = next((node for node in reversed(event.nodes) if node.uses & spoilt), None)
            fallback = NonFinite((user and user.site) or event.site, user.op if user else "backward", "input")
            event.non_finite = event.non_finite or running.sums.first_bad() or fallback


def _non_finite(sizes: dict[Leaf, float]) -> int:
    return mask_of(leaf for leaf, size in sizes.items() if not math.isfinite(size))


def _never_set(leaves: dict[Leaf, Tensor]) -> Leaf | None:
    """A weight that holds NaN or garbage before any update. Infinity is left alone, since masks use it."""
    sizes = sizes_of({leaf: tensor for leaf, tensor in leaves.items() if leaf.is_parameter and not leaf.stepped})
    return next((leaf for leaf, size in sizes.items() if not (leaf.changed or size < 1e18 or size == math.inf)), None)


def _terms(roots: list[RecordedNode]) -> Iterator[Term]:
    """Take the loss apart at its sums and constant factors."""
    stack: list[tuple[RecordedNode | None, bool]] = [(root, True) for root in roots]
    seen = set()
    while stack:
        node, unweighted = stack.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        node.is_term = True
        for cut in node.taken_by:
            cut.rejoined = True
        kind, sources = node.kind, node.sources
        scales = (kind == "Mul" and (None in sources or len(sources) == 1)) or (kind == "Div" and not any(sources[1:]))
        if kind not in _SUMS and kind not in _PASSES and not scales:
            yield Term(node, node.slope, node.cuts)
            continue
        if node.entered:
            # A baseline inside a weighted sum, or the constant of a straight-through form, is meant to be there.
            added = kind in _SUMS and (node.dims == 0 or (node.dims == 1 and unweighted))
            yield Term(None, 0 if added else node.slope, node.entered)
        stack += [(source, unweighted and not (scales and node.entered)) for source in sources]
