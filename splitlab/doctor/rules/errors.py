"""The cause of an error from autograd, an optimizer or DistributedDataParallel, and the backward that is wrong."""

import re

from ..events import Backward, End, Overwrite, Raised
from ..findings import ADVICE, Related, Where
from ..records import Earlier, Leaf, RecordedNode, Site, mask_of
from ..source import line_of
from .base import Rule
from .carried import carried_over, describe, entry_into
from .cuts import widest


class Errors(Rule):
    """An error shows where the damage is noticed. This goes back to the line that did it."""

    def on_end(self, end: End) -> None:
        for what, site, name, mask, saved in self.history.sightings:  # These two give wrong gradients and no error.
            if site and what == "ignored gradient":
                self.say("custom-backward.ignores", site, mask, name=name)
            elif site and what == "silent overwrite":
                self.say("overwritten.silently", site, mask, {"It is saved at": saved}, op=name)
        if not (raised := end.raised):
            return
        backward, message = raised.backward, raised.message
        if backward and raised.emptied and "through the graph a second time" in message:
            self._freed(raised, backward, raised.emptied[-1])
        elif backward and raised.overwrite:
            self._overwritten(raised, backward, raised.overwrite)
        elif backward and "not have been used in the graph" in message:
            self._unused_input(raised, backward, end.leaves)
        elif "Expected to have finished reduction" in message:
            self._unused_weights(raised, end.leaves, self.history.recent[0].mask if self.history.recent else 0)
        elif raised.missing and raised.missing[1].site and "NoneType" in message:
            self.say("never-updated.non-leaf", raised.missing[1].site, 0, {"It is read at": raised.missing[0]})
        elif not (
            raised.non_finite or "does not require grad and" in message or ("numpy()" in message and end.growths)
        ):
            self._by_its_message(raised)  # Those three are for other rules.

    def _by_its_message(self, raised: Raised) -> None:
        backward, node = raised.backward, raised.node
        key = next((key for key, entry in ADVICE.items() if re.search(entry.get("error", "$^"), raised.message)), "")
        blames = ADVICE[key]["blames"] if key else "node"
        if blames == "operand":
            results = [operand for operand in raised.operands if operand.kind != "Leaf"]
            node = next(iter(backward.roots if backward else results), None)
        elif blames == "checkpoint" and backward:
            node = next((node for node in backward.nodes[::-1] if node.kind == "CheckpointFunction"), None)
        elif blames == "call" or (backward and raised.site.line != backward.site.line):  # A hook or a custom backward.
            node = None
        if key or (backward and backward.roots):
            where, error = (node and (node.stored or node.line)) or raised.site, raised.message.partition("\n")[0][:200]
            key, related = key or "autograd-error.other", {"It fails at": raised.site}
            self.say(key, where, node.mask if node else 0, related, error=error)

    def _unused_input(self, raised: Raised, backward: Backward, leaves: list[Leaf]) -> None:
        unused = [operand for operand in raised.operands if operand not in backward.nodes]
        mask, related = mask_of(leaf for leaf in leaves if leaf.node in unused), {"It fails at": raised.site}
        copies = [leaf.born for leaf in leaves if leaf.copied and leaf.born and leaf.node in backward.nodes]
        if cuts := widest(backward.cuts, mask):
            self.blame("autograd-error.cut-input", cuts[0], mask, related)
        elif copies and mask:
            self.say("autograd-error.copied-input", copies[0], mask, related)
        elif unused and unused[0].site:
            self.say("autograd-error.new-input", unused[0].site, 0, related)
        else:
            self.say("autograd-error.unused-input", raised.site, mask)

    def _unused_weights(self, raised: Raised, leaves: list[Leaf], reached: int) -> None:
        models = {leaf.model for leaf in leaves if leaf.bit & reached} - {""}
        idle = [leaf for leaf in leaves if leaf.requires_grad and not leaf.bit & reached]
        unused = [leaf for leaf in idle if leaf.model in models]
        where: Where = raised.site
        for leaf in unused[:1]:
            where = next(reversed(leaf.uses), None) or leaf.born or Earlier(leaf.name.rpartition(".")[0], raised.site)
        self.say("autograd-error.unused-weights", where, mask_of(unused), {"It fails at": raised.site})

    def _freed(self, raised: Raised, backward: Backward, node: RecordedNode) -> None:
        related: Related = {"It is freed by": node.freed, "Backward fails at": backward.site}
        carried = carried_over(backward, node) if backward.previous or not node.freed else None
        if node.freed and not (carried and (carried.freed or carried is not backward.roots[0])):
            shared = entry_into(backward, {other for other in backward.nodes if other.freed}, node) or node
            name, made = describe(raised, backward, shared)
            related = {"The tensor is made at": made, "Backward fails at": backward.site}
            added = (user.site for user in backward.nodes if shared in user.sources and user.kind == "Add")
            if shared.was_loss and (site := next(added, None)):
                self.say("freed-graph.old-loss", site, shared.mask, {"It is freed by": node.freed})
            else:
                self.say("freed-graph.shared", node.freed, shared.mask, related, name=name)
            return
        name, made = describe(raised, backward, carried or node)
        line, behind = line_of(made) if isinstance(made, Site) else "", (carried or node).mask
        if any(
            leaf.optimizer and leaf.bit == behind and line.startswith(f"{leaf.name} = ") for leaf in backward.leaves
        ):
            self.say("never-updated.rebound", made, node.mask, related)
        else:
            self.say("freed-graph.carried", made, node.mask, related, name=name)

    def _overwritten(self, raised: Raised, backward: Backward, overwrite: Overwrite) -> None:
        node, write, leaf = overwrite
        later = [update for update in reversed(self.history.steps) if node and update.time >= node.time]
        step = next((update.site for update in later if leaf and update.fed & leaf.bit), None)
        saved, mask = (node.site, node.mask) if node else (None, 0)
        related = {"It is saved at": saved, "It changes at": step or write, "Backward fails at": backward.site}
        if step and node and backward.previous and (carried := carried_over(backward, node)):
            name, made = describe(raised, backward, carried)
            self.say("overwritten.carried", made, mask, related, name=name, leaf=leaf)
        elif step:
            self.say("overwritten.step", step, mask, related, leaf=leaf)
        elif write:
            saver = f"`{node.op}`" if node else "an earlier operation"
            self.say("overwritten.write", write.layer or write, mask, related, saver=saver)
        else:
            self.say("overwritten.unseen", saved or raised.site, mask, related)
