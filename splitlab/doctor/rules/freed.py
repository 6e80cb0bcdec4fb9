"""A backward that runs into a graph which an earlier one has freed."""

import linecache
import re

from torch import Tensor, nn
from torch.autograd.graph import Node

from ...core.internals.saved import hides_slots, saved_slots
from ...core.walk import walk
from ..facts import Backward, sources_of
from ..scope import search
from ..sites import Site
from .base import Rule

CARRIED_FIX = "Detach it before the next step uses it (`h = h.detach()`), or compute it afresh inside the loop."
_STORES = ("setitem", "copy", "index_copy", "index_put")
_SHARED_FIX = (
    "If this loss shouldn't train what made that tensor, detach the tensor in it. Otherwise add the losses and call "
    "backward once, or pass `retain_graph=True` here."
)


class FreedGraph(Rule):
    def failed(self, backward: Backward, error: Exception) -> None:
        if "backward through the graph a second time" not in str(error):
            return
        stamps = backward.graph.stamps
        # The failed backward has freed nodes too, on its way.
        old = [node for node, stamp in stamps.items() if stamp.freed or stamp.time == 0]
        empty = [node for node in old if hides_slots(node) or any(slot.state == "freed" for slot in saved_slots(node))]
        if not empty:
            return
        node, freed = empty[-1], stamps[empty[-1]].freed
        related = {"It is freed by": freed, "Backward fails at": backward.site}
        carrier = carried_over(backward, node) if backward.previous or not freed else None
        if freed is None or (carrier and (stamps[carrier].freed or carrier is not backward.outputs[0].grad_fn)):
            name, made = describe(self, backward, carrier or node)
            message = f"The graph behind {name} is carried over into a later step, after a backward has freed it."
            fix = f"{CARRIED_FIX} If a list collects such tensors for the loss, empty it after each update."
            self.say("freed-graph", made, message, fix, self.leaves.within(stamps[node].mask), related)
        else:
            shared = _entry(backward, {other for other, stamp in stamps.items() if stamp.freed}, node) or node
            name, made = describe(self, backward, shared)
            message = f"This backward frees the graph behind {name}, and a later backward needs it again."
            leaves = self.leaves.within(stamps[shared].mask)
            self.say("freed-graph", freed, message, _SHARED_FIX, leaves, {"The tensor is made at": made} | related)


def carried_over(backward: Backward, towards: Node) -> Node | None:
    """On the way to ``towards``, the first node that is older than this line's previous backward."""
    old = {node for node, stamp in backward.graph.stamps.items() if stamp.time <= backward.previous}
    return _entry(backward, old, towards)


def _entry(backward: Backward, old: set[Node], towards: Node) -> Node | None:
    leading = {towards}
    for node in backward.graph.stamps:
        if not leading.isdisjoint(sources_of(node)):
            leading.add(node)
    met = walk([output.grad_fn for output in backward.outputs], stop=old.__contains__)
    return max(old.intersection(met, leading), key=lambda node: backward.graph.stamps[node].time, default=None)


def describe(rule: Rule, backward: Backward, carrier: Node) -> tuple[str, Site]:
    """A name for the carrier's tensor, and the line at which to detach it."""
    stamps, stamp = backward.graph.stamps, backward.graph.stamps[carrier]
    slots = {slot for node in stamps for source, slot in node.next_functions if source is carrier}
    candidates = []
    for found in search(rule.recorder.sites):
        other = rule.lineage.stamp_of(found.value) if found.holds(Tensor) else None
        # The variable may already hold this step's tensor, which the same line has made.
        if other and (other is stamp or (stamp.site and other.site is stamp.site and other.op == stamp.op)):
            unlike = (
                other is not stamp,
                found.value.grad_fn.name() != carrier.name(),
                found.value.output_nr not in slots,
            )
            candidates.append((unlike, found))
    best = min(candidates, key=lambda candidate: candidate[0])[1] if candidates else None
    users = [stamps[node] for node in stamps if carrier in sources_of(node)]
    if stamp.site is None or all(user.op in _STORES for user in users or [stamp]):
        return f"`{best}`" if best else "a tensor used here", next((u.site for u in users if u.site), backward.site)
    in_module = best and any(link.holds(nn.Module) for link in best.path())
    made = stamp.stored or (stamp.site if in_module else stamp.site.seen_from(backward.site))
    if best and best.parent and best.parent.holds(list):
        # A helper that fills the list says more than the line that calls it.
        filling = re.compile(rf"\b{re.escape(str(best.parent.key))}\.append\b")
        made = next((at for at in stamp.site.stack() if filling.search(linecache.getline(at.file, at.line))), made)
    return f"`{best}`" if best else "a tensor made here", made
