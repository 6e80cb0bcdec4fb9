"""The sentences above a graph: what it holds, what its outputs share, and how it was folded."""

from collections import Counter
from collections.abc import Sequence

from ..core.text import format_bytes
from .boxes import counted
from .data import Node, Snapshot, bytes_of
from .fold import Group


def summary(snapshot: Snapshot) -> str:
    nodes = snapshot.nodes
    states = Counter(saved.state for node in nodes for saved in node.saved)
    size = ("at least " if any(node.opaque for node in nodes) else "") + format_bytes(bytes_of(nodes, parameters=False))
    text = f"{counted(len(nodes), 'node')}, {size} saved for backward"
    if parameters := bytes_of(nodes, parameters=True):
        text += f" (and {format_bytes(parameters)} of parameters)"
    return text + "".join(
        f", {counted(states[state], 'tensor')} {state}" for state in ("freed", "overwritten") if states[state]
    )


def sharing_notes(nodes: Sequence[Node]) -> list[str]:
    shared = [node for node in nodes if node.shared and node.kind == "operation"]
    if not shared:
        return []
    # Backward frees slots, and leaves alone what a Function keeps on ctx.
    states = {saved.state for node in shared for saved in node.saved if not saved.slot.startswith("ctx.")}
    start = f"The outputs share {counted(len(shared), 'operation')}"
    if "freed" in states:
        return [f"{start}. What was saved there is freed, so another backward through it fails."]
    if states or any(node.opaque for node in shared):
        return [f"{start}. The first backward frees what is saved there, unless it retains the graph."]
    return [f"{start}, with no saved tensors to free."]


def folding_notes(snapshot: Snapshot, groups: list[Group], depth: int | None, lists: bool) -> list[str]:
    ways, hints = [], ["fold=False shows every node."]
    if any(group.calls for group in groups):
        ways.append(f"by {snapshot.modules} module (depth={depth})")
        if snapshot.modules == "inferred":
            hints.append("sl.record(model) makes the modules exact.")
    if any(group.run is not None for group in groups):
        ways.append("by repetition")
        hints.insert(0, "Counts and bytes in a repetition are totals.")
    if any(not group.single and not group.calls for group in groups):
        ways.append("into stretches of operations")
    if lists and not ways:
        ways.append("where tensors are too many to list")
    if depth and not any(node.path for node in snapshot.nodes):
        hints.append("No modules are known: pass the model.")
    return [" ".join([f"Folded {' and '.join(ways)}." if ways else "Not folded.", *hints])] if ways or depth else []
