"""A gradient that is exactly zero, and the operation at which it becomes so."""

from collections import Counter
from typing import NamedTuple

from ...core.lines import Author
from ..events import Backward, End, Flows
from ..findings import fix_for
from ..records import RecordedNode, Site, mask_of, names
from .base import Rule

# These add gradients up, and a bias's can cancel by design: before a normalization, or in a critic.
_ADDERS = names("Add Sub Expand Repeat Mean Sum")
_BIAS = {"Addmm": 0, "Baddbmm": 0, "Convolution": 2, "NativeBatchNorm": 2, "CudnnBatchNorm": 2, "NativeLayerNorm": 2}
_LAYERS = names("Mm Addmm Bmm Mv Convolution")
_ACTIVATIONS = names("Relu Threshold Sigmoid Tanh Hardtanh")
_GATES = names("Relu Clamp ClampMin ClampMax Maximum Minimum Where MaskedFill Mul Index Hardtanh")


class Vanishing(NamedTuple):
    """A node that a gradient came into and didn't leave."""

    site: Site
    kind: str
    op: str
    mask: int
    on_scalar: bool
    zero_weights: int  # Among its operands.
    for_good: bool = False  # Whether it compares a value with itself, and not with a copy that is equal for now.


class ZeroGradient(Rule):
    """A weight or a term of the loss is connected to the graph, and its gradient is exactly zero all the same."""

    def start(self) -> None:
        self.vanishings: dict[Site, list[Vanishing]] = {}  # Of each line's last close look, in forward order.
        self.switches: set[tuple[str, Site]] = set()  # Where only some branches are multiplied by zero.
        self.idle_terms: Counter[tuple[Site | None, Vanishing]] = Counter()
        self.live_terms: set[Site | None] = set()
        self.derivatives: dict[Site, Site | None] = {}  # Second ones that are zero, and the activation's line.

    def on_backward(self, backward: Backward) -> None:
        bends = (node.line for node in backward.nodes if node.kind in ("Relu", "LeakyRelu", "PreluKernel", "Hardtanh"))
        by_input = backward.vanishes and not any(leaf.is_parameter for leaf in backward.leaves)
        if by_input and (bend := next(bends, None)):
            self.derivatives[backward.site] = bend
        if backward.flows is None:
            return
        vanishings = {
            node: vanishing
            for node, sent in backward.flows.items()
            if (vanishing := self._vanishing(backward, node, sent))
        }
        self.vanishings[backward.site] = [vanishings[node] for node in backward.nodes if node in vanishings]
        if len(backward.terms) > 1:
            self._find_idle_terms(backward, backward.flows, vanishings)

    def _vanishing(self, backward: Backward, node: RecordedNode, sent: tuple[bool | None, ...]) -> Vanishing | None:
        edges = [index for index, source in enumerate(node.sources) if source and index != _BIAS.get(node.kind)]
        # A layer whose input is constant zeros, such as a recurrent cell's first state, has nothing to learn yet.
        is_users = node.line and node.line.author < Author.SPLITLAB
        if not (node.line and is_users) or node.kind in _ADDERS or len(edges) <= (node.kind in _LAYERS):
            return None
        # With one result that isn't zero, a factor that starts at zero is learning, as LoRA's does.
        results = [sent[index] for index in edges]
        if not any(results) and (node.custom or False in results):
            kind, op = ("custom", f"{node.kind}.backward") if node.custom else (node.kind, node.op)
            return Vanishing(node.line, kind, op, node.mask, node.dims == 0, node.uses & backward.zero_weights)
        if node.op == "mul" and len(edges) == 1:
            self.switches.add((node.op, node.line))
        return None

    def _find_idle_terms(self, backward: Backward, flows: Flows, vanishings: dict[RecordedNode, Vanishing]) -> None:
        """A term is idle if every path from it ends where the gradient vanishes."""
        stops: dict[RecordedNode | None, RecordedNode | None] = dict(zip(vanishings, vanishings, strict=True))
        for node in backward.nodes:
            if node in flows and node not in stops:
                onward = [source for source, out in zip(node.sources, flows[node], strict=False) if out]
                if onward and all(source in stops for source in onward):
                    stops[node] = stops[onward[0]]
        moving, idle = mask_of(leaf for leaf in backward.leaves if leaf.stepped and leaf.signal), set()
        for term in filter(None, (term.node for term in backward.terms)):
            if not (stop := stops.get(term)):
                self.live_terms.add(term.site)
            elif stop.mask & moving:
                near = [far for source in filter(None, stop.sources) for far in (source, *source.sources) if far]
                if not any(other.kind in _GATES for other in [stop, *near]):  # As in a penalty that is satisfied.
                    for_good = any(map(_compares_with_itself, [stop, *near]))
                    idle.add((term.site, vanishings[stop]._replace(mask=0, for_good=for_good)))
        self.idle_terms.update(idle)

    def on_end(self, end: End) -> None:
        learning = [leaf for leaf in end.leaves if leaf.signal]
        by_hand = not any(leaf.optimizer for leaf in end.leaves)
        for leaf in self.unexplained(end.leaves):
            if leaf.signal or not leaf.last or not (leaf.optimizer or (by_hand and leaf.is_parameter)):
                continue
            # Of several paths, the one that brings a gradient nearest to the leaf.
            vanishing = next(
                (vanishing for vanishing in self.vanishings.get(leaf.last, ()) if vanishing.mask & leaf.bit), None
            )
            if vanishing:
                # A loss weight of zero, a penalty that isn't active yet, or an expert that isn't chosen, is a choice.
                weighted = vanishing.on_scalar and fix_for(vanishing.kind) != "cut.flat"
                chosen = weighted or (vanishing.op, vanishing.site) in self.switches
                self._report(vanishing, leaf.bit, end, note=chosen and bool(learning))
        dead = mask_of(leaf for leaf in self.unexplained(learning) if leaf.zeros > 4)
        # With no later layer that still learns, it is the loss that is satisfied.
        if any(not leaf.zeros and leaf.upstream & dead for leaf in learning):
            for vanishing in (vanishing for vanishings in self.vanishings.values() for vanishing in vanishings):
                if vanishing.kind in _ACTIVATIONS and not vanishing.mask & ~dead:
                    self.say("zero-gradient.died", vanishing.site, vanishing.mask, op=vanishing.op)
        for (term, vanishing), count in self.idle_terms.items():
            if count > 1 and term not in self.live_terms and not self.findings.kinds:
                fix = fix_for(vanishing.kind) or "zero-gradient.vanishes"
                note = not (fix.endswith("size-one") or (fix.endswith("itself") and vanishing.for_good))
                self.say("dead-term.zero", vanishing.site, note=note, op=vanishing.op, fix=fix)
        for site, bend in self.derivatives.items():
            self.say("dead-term.second-derivative", site, related={"The activation is at": bend})

    def _report(self, vanishing: Vanishing, mask: int, end: End, note: bool) -> None:
        fix = fix_for(vanishing.kind)
        zeros = [leaf for leaf in end.leaves if leaf.bit & vanishing.zero_weights and fix == "zero-gradient.product"]
        if zeros:
            start = zeros[-1].written or zeros[-1].born or vanishing.site
            self.say("zero-gradient.start", start, mask, {"The gradient vanishes at": vanishing.site}, note)
        else:
            self.say("zero-gradient.vanishes", vanishing.site, mask, note=note, op=vanishing.op, fix=fix)


def _compares_with_itself(node: RecordedNode) -> bool:
    """Whether its two operands share their memory, or are computed from the same weights."""
    masks = [source.mask for source in node.sources if source]
    return node.aliased or (len(masks) == 2 and masks[0] == masks[1])
