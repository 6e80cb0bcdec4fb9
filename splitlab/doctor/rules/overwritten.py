"""A tensor that was saved for backward has been changed in place."""

import re
from collections import deque
from typing import NamedTuple

from torch.autograd.graph import Node

from ...core.internals.anatomy import memory_of
from ...core.internals.saved import overwritten, saved_slots
from ...core.internals.tensors import version_of
from ..facts import Backward, Update, Write
from ..sites import Origin, Site
from .base import Rule
from .freed import CARRIED_FIX, carried_over, describe

_OUT_OF_PLACE = "Make a new tensor: `x = x + y`, `inplace=False`, `torch.where` or `torch.stack`, or `.clone()` first."
_STEP_LATER = (
    "Run every backward before this step, or run the forward again after it. Detach what shouldn't be trained."
)


class Change(NamedTuple):
    address: int | None
    version: int
    time: int
    site: Site


class Overwritten(Rule):
    def start(self) -> None:
        self.changes: deque[Change] = deque(maxlen=1024)
        self.untracked: dict[int | None, Change] = {}
        self.steps: deque[tuple[int, int, Site]] = deque(maxlen=16)

    def write(self, write: Write) -> None:
        tensor = write.tensor
        change = Change(memory_of(tensor), version_of(tensor), self.lineage.time, write.site)
        if not write.untracked:
            self.changes.append(change)
        elif len(self.untracked) < 1024 and write.site.origin is Origin.USER and not write.leaf:
            self.untracked[change.address] = change

    def before_update(self, update: Update) -> None:
        self.steps.append((update.fed, self.lineage.time, update.site))

    def before_backward(self, backward: Backward) -> None:
        """A change through .data raises nothing, and backward uses the wrong values."""
        untracked, self.untracked = self.untracked, {}
        for node, stamp in backward.graph.stamps.items() if untracked else ():
            for slot in saved_slots(node):
                change = untracked.get(memory_of(slot.data)) if slot.state == "live" else None
                if change and stamp.site and change.time > stamp.time:
                    message = (
                        f"This changes a tensor that `{stamp.op}` saved for backward. Through `.data` PyTorch doesn't "
                        "notice, and the gradient is wrong."
                    )
                    leaves = self.leaves.within(stamp.mask)
                    self.say("overwritten", change.site, message, _OUT_OF_PLACE, leaves, {"It is saved at": stamp.site})

    def failed(self, backward: Backward, error: Exception) -> None:
        versions = re.search(r"is at version (\d+); expected version (\d+)", str(error))
        if versions is None:
            return
        now, expected = map(int, versions.groups())
        later = [change for change in self.changes if change.version > expected]
        for node in reversed(backward.graph.stamps):
            for slot in saved_slots(node):
                in_a_list = slot.state == "live" and slot.name.startswith(("tensors", "indices"))
                spoilt = (in_a_list or overwritten(node, slot)) and version_of(slot.data) == now
                if spoilt and self._blame(backward, node, memory_of(slot.data), later):
                    return
        # Some nodes don't show what they saved. Then the version number has to single out the change.
        if last := [change.site for change in later if change.version == expected + 1][-1:]:
            message = "This changes in place a tensor that an earlier operation saved for backward."
            self.say("overwritten", last[0], message, _OUT_OF_PLACE, related={"Backward fails at": backward.site})

    def _blame(self, backward: Backward, node: Node, address: int | None, later: list[Change]) -> bool:
        stamp = backward.graph.stamps[node]
        write = next((c.site for c in later if c.address == address and c.time >= stamp.time), None)
        leaf = next(
            (leaf for leaf in self.leaves if (t := leaf.tensor()) is not None and memory_of(t) == address), None
        )
        step = next((site for fed, time, site in self.steps if leaf and fed & leaf.bit and time >= stamp.time), None)
        related = {"It is saved at": stamp.site, "It changes at": step or write, "Backward fails at": backward.site}
        if step and backward.previous and (carrier := carried_over(backward, node)):
            name, site = describe(self, backward, carrier)
            message = f"The graph behind {name} is carried over into a later step. `{leaf}`, saved in it, has changed."
            fix = f"{CARRIED_FIX} Then `retain_graph=True` can go."
        elif step:
            site, fix = step, _STEP_LATER
            message = f"This step changes `{leaf}` in place, and a later backward needs its old values."
        elif write:
            site, fix = write.layer or write, _OUT_OF_PLACE
            message = f"This changes in place a tensor that `{stamp.op}` saved for backward."
        else:
            return False
        self.say("overwritten", site, message, fix, self.leaves.within(stamp.mask), related)
        return True
