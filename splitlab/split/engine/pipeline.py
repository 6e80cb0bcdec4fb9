"""Passing micro-batches through the stages so that the stages work at the same time."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from .handles import Handle, Outcome, RemoteHandle


def flow(handles: Sequence[Handle], items: list[Outcome], send: Callable[[Handle, int, Any], Outcome]) -> list[Outcome]:
    """Take each item through ``handles`` in turn, by ``send(handle, item number, value)``. The last isn't waited for.

    Handing work to a worker or a GPU takes no time, so that comes first. Then this process computes, earliest stage
    first, which keeps the others fed.
    """
    queues = [deque(items), *(deque() for _ in handles)]
    sent = [0] * len(handles)
    order = sorted(
        range(len(handles)), key=lambda i: not isinstance(handles[i], RemoteHandle) and handles[i].device.type == "cpu"
    )
    while waiting := [hop for hop in order if queues[hop]]:
        hop = waiting[0] if len(waiting) == 1 else waiting[_first_done([queues[hop][0] for hop in waiting])]
        queues[hop + 1].append(send(handles[hop], sent[hop], queues[hop].popleft().result()))
        sent[hop] += 1
    return list(queues[-1])


def _first_done(outcomes: list[Outcome]) -> int:
    connections = list({outcome.reply.connection for outcome in outcomes if outcome.reply and not outcome.done()})
    for connection in connections:
        connection.collect()
    while not any(outcome.done() for outcome in outcomes):
        connections[0].wait(*connections[1:])
    return next(index for index, outcome in enumerate(outcomes) if outcome.done())
