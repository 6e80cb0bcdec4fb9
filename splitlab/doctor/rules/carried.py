"""Finds the tensor through which a loss leads back into an earlier step's graph.

::

    h = cell(x, h)      step 1 makes nodes, and its backward frees them
    h = cell(x, h)      step 2 makes new ones, which lead into the old ones through `h`: that is the tensor to detach
"""

from ..events import Backward, Raised
from ..findings import Where
from ..records import Earlier, RecordedNode, mask_of, union
from ..source import line_of


def carried_over(backward: Backward, towards: RecordedNode) -> RecordedNode | None:
    """On the way to ``towards``, the first node that is older than this line's previous backward.

    There is none if that was the same step: an optimizer's turn is still to come, and either the weights haven't run
    again or it was another optimizer's turn.
    """
    old = {node for node in backward.nodes if node.time <= backward.previous}
    trained = mask_of(leaf for leaf in backward.leaves if leaf.backwards)
    waiting = mask_of(
        leaf for leaf in backward.leaves if leaf.optimizer and leaf.optimizer.last_time < backward.previous
    )
    stepped = mask_of(leaf for leaf in backward.leaves if leaf.optimizer) & ~waiting
    ran_again = union(node.uses & trained for node in backward.nodes if node not in old)
    was_anothers_turn = waiting & towards.mask and not ran_again & ~stepped
    if backward.previous and waiting and (not ran_again or was_anothers_turn):
        return None
    return entry_into(backward, old, towards)


def entry_into(backward: Backward, old: set[RecordedNode], towards: RecordedNode) -> RecordedNode | None:
    """The youngest of the ``old`` nodes that the loss reaches through newer ones, and that leads to ``towards``."""
    leading: set[RecordedNode | None] = {towards}
    met: set[RecordedNode | None] = set(backward.roots)
    for node in backward.nodes:
        if not leading.isdisjoint(node.sources):
            leading.add(node)
    for node in reversed(backward.nodes):
        if node in met and node not in old:
            met.update(node.sources)
    return max(old.intersection(met, leading), key=lambda node: node.time, default=None)


def describe(raised: Raised, backward: Backward, carried: RecordedNode) -> tuple[str, Where]:
    """A name for the tensor that is carried over, and the line at which to detach it."""
    site = carried.site
    # The variable may already hold this step's tensor, which the same line has made.
    alike = [
        v for v in raised.variables if v.node is carried or (site and (v.node.site, v.node.op) == (site, carried.op))
    ]
    best = min(alike, key=lambda v: (v.node is not carried, v.node.kind != carried.kind, not v.is_used), default=None)
    users = [node for node in backward.nodes if carried in node.sources]
    use = next((user.site for user in users if user.site), backward.site)
    if site is None:
        return (f"`{best.name}`", Earlier(best.name, use)) if best else ("a tensor used here", use)
    if all(user.op in ("setitem", "copy", "index_copy", "index_put") for user in users or [carried]):
        return f"`{best.name}`" if best else "a tensor used here", use
    made = carried.stored or (site if best and best.in_module else site.seen_from(backward.site))
    if best and best.list_name:  # A helper that fills the list says more than the line that calls it.
        made = next((at for at in site.stack() if f"{best.list_name}.append" in line_of(at)), made)
    return f"`{best.name}`" if best else "a tensor made here", made
