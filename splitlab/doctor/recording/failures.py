"""Collects the facts about an exception while its tensors and frames are still there."""

import re
import traceback
from typing import Any

from torch import Tensor, nn

from ...core.internals.nodes import sequence_nr
from ...core.internals.saved import hides_slots, overwritten, saved_slots
from ...core.internals.tensors import memory_of, version_of
from ...core.stack import locals_of
from ..events import Backward, Overwrite, Raised, Variable
from ..records import RecordedNode, Site
from .lineage import WalkedGraph
from .models import find_models
from .operations import Operations, operands
from .variables import search


class Failures:
    """A backward's error is described at once, since its graph is about to go. Any other waits for the block's end."""

    def __init__(self, operations: Operations) -> None:
        self.operations, self.state, self.lineage = operations, operations.state, operations.lineage
        self.in_last_backward: Raised | None = None
        self.missing: tuple[Site, RecordedNode] | None = None

    def grad_is_missing(self, tensor: Tensor) -> None:
        leaf = self.state.leaves.get(tensor)
        node = leaf.node if leaf else self.lineage.node_of(tensor)
        if node and (leaf.inspected if leaf else node.passed):
            self.missing = self.state.sites.here(), node

    def _operands(self, values: Any) -> list[RecordedNode]:
        tensors = operands(values)
        self.lineage.graph([tensor.grad_fn for tensor in tensors if self.lineage.node_of(tensor)], whole=False)
        return list(filter(None, map(self.lineage.record_of, tensors)))

    def in_backward(
        self, error: Exception, backward: Backward, graph: WalkedGraph, waiting: set[RecordedNode], inputs: Any
    ) -> None:
        """``waiting`` has those of the hooked nodes that haven't run, and ``inputs`` those of ``autograd.grad``."""
        find_models(self.state)
        site = self._innermost(error) or backward.site
        raised = self.in_last_backward = Raised(str(error), site, self._operands(inputs), backward)
        # The engine runs the youngest node first and frees it, so it failed at the youngest that is still whole.
        for grad_fn in sorted((fn for fn, node in graph.nodes.items() if node.kind != "Leaf"), key=sequence_nr):
            whole = not backward.retains and any(slot.state != "freed" for slot in saved_slots(grad_fn))
            raised.node = graph.nodes[grad_fn] if whole or graph.nodes[grad_fn] in waiting else raised.node
        raised.overwrite = self._overwrite(raised.message, graph)
        raised.emptied = [
            node
            for grad_fn, node in graph.nodes.items()
            if node.kind != "Leaf" and (node.freed or node.time == 0)  # This backward has freed others on its way.
            if hides_slots(grad_fn) or any(slot.state == "freed" for slot in saved_slots(grad_fn))
        ]
        used = {(type(source), index) for fn in graph.nodes for source, index in fn.next_functions if source}
        for found in search(self.state.sites):
            if found.holds(Tensor) and (node := self.lineage.node_of(found.value)):
                is_used = (type(found.value.grad_fn), found.value.output_nr) in used
                in_module = any(link.holds(nn.Module) for link in found.path())
                list_name = str(found.parent.key) if found.parent and found.parent.holds(list) else ""
                raised.variables.append(Variable(str(found), node, is_used, in_module, list_name))

    def at_end(self, error: BaseException | None) -> Raised | None:
        """The exception that ends the block, or else the last one of a backward, which the loop has caught."""
        last = self.in_last_backward
        if not isinstance(error, Exception) or (
            last and last.message in map(str, (error, error.__cause__, error.__context__))
        ):
            return last
        # The frame that raised still has the tensors that it was given.
        error = (
            error.__cause__ if isinstance(error.__cause__, RuntimeError) and error.__cause__.__traceback__ else error
        )
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if isinstance(error, ValueError):  # An optimizer may have been given no parameters.
            find_models(self.state, frame)
        site = self._innermost(error) or self.state.sites.start
        given = () if self.state.sites.is_users(frame.f_code) else locals_of(frame).values()
        return Raised(str(error), site, self._operands(given), missing=self.missing)

    def _innermost(self, error: Exception) -> Site | None:
        sites = self.state.sites
        lines = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        return next((sites.at(code, line) for code, line in reversed(lines) if sites.is_users(code)), None)

    def _overwrite(self, message: str, graph: WalkedGraph) -> Overwrite | None:
        versions = re.search(r"is at version (\d+); expected version (\d+)", message)
        if versions is None:
            return None
        now, expected = map(int, versions.groups())
        later = [write for write in self.operations.writes if write.version > expected]
        weights = {memory_of(tensor): leaf for leaf, tensor in self.state.leaves.tensors.items()}
        for grad_fn, node in reversed(graph.nodes.items()):
            for slot in saved_slots(grad_fn):
                in_a_list = slot.state == "live" and slot.name.startswith(("tensors", "indices"))
                if (in_a_list or overwritten(grad_fn, slot)) and version_of(slot.data) == now:
                    storage = memory_of(slot.data)
                    site = next((at.site for at in later if at.storage == storage and at.time >= node.time), None)
                    if site or storage in weights or not in_a_list:
                        return Overwrite(node, site, weights.get(storage))
        # Some nodes don't show what they saved. Then the version number has to single out the write.
        return Overwrite(None, next((write.site for write in reversed(later) if write.version == expected + 1), None))

    def find_silent_overwrites(self, graph: WalkedGraph) -> None:
        """A change through .data raises nothing, and backward uses the wrong values."""
        untracked, self.operations.untracked = self.operations.untracked, {}
        for grad_fn, node in graph.nodes.items() if untracked else ():
            for slot in saved_slots(grad_fn):
                write = untracked.get(memory_of(slot.data)) if slot.state == "live" else None
                if write and node.site and write.time > node.time:
                    self.state.saw("silent overwrite", write.site, node.op, node.mask, node.site)
