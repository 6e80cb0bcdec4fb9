"""Runs a call of ``backward`` or ``autograd.grad`` between the rules' looks at it."""

import functools
from typing import TYPE_CHECKING, Any

import torch

from ..core.internals.observing import function_of, magnitudes, readable
from ..core.internals.tensors import version_of
from .facts import CLEAN, Backward, Graph, Leaf, Taint, merged
from .lineage import mask_of
from .operations import operands
from .sites import Origin

if TYPE_CHECKING:
    from .recorder import Recorder


def run_backward(recorder: "Recorder", func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    handles: list[Any] = []
    backward = recorder.guard(_prepare, recorder, func is not torch.autograd.grad, args, kwargs, handles)
    if backward is None:
        return func(*args, **kwargs)
    try:
        result = func(*args, **kwargs)
    except Exception as error:
        recorder.guard(recorder.emit, "failed", backward, error)
        raise
    else:
        recorder.guard(_conclude, recorder, backward, result)
        return result
    finally:
        for handle in handles:
            handle.remove()
        backward.outputs, backward.graph, backward.hooks = [], Graph({}, {}), []


def _prepare(
    recorder: "Recorder", accumulates: bool, args: tuple[Any, ...], kwargs: dict[str, Any], handles: list[Any]
) -> Backward:
    lineage, site = recorder.lineage, recorder.sites.here()
    outputs, site.reached = operands(args[:1]), True
    graph = lineage.graph(output.grad_fn for output in outputs)
    taint: Taint = {}
    for output in outputs:
        node = output.grad_fn
        taint = merged(taint, graph.stamps[node].taint if node else lineage.history(output)[1])
        if node is None and output.requires_grad:
            graph.leaves[lineage.leaves.of(output)] = output
    only = kwargs.get("inputs")
    if only is not None:
        wanted = set(map(id, operands(only.values() if isinstance(only, dict) else [only])))
        graph.leaves = {leaf: tensor for leaf, tensor in graph.leaves.items() if id(tensor) in wanted}
    mask = mask_of(graph.leaves) if accumulates else 0
    if accumulates:
        recorder.meet(graph.leaves, mask)
    count, previous = recorder.backwards.get(site, (0, 0))
    recorder.backwards[site] = count + 1, lineage.time
    given = operands((kwargs.get("gradient"), kwargs.get("grad_tensors"), kwargs.get("grad_outputs")))
    retains = kwargs.get("create_graph") if kwargs.get("retain_graph") is None else kwargs["retain_graph"]
    backward = Backward(
        site, count + 1, previous, outputs, graph, accumulates, bool(retains), not given, mask, taint, lineage.escaped
    )
    if backward.count == 1:
        _name_blind_spots(recorder, backward)
    recorder.emit("before_backward", backward)
    for node, callback, before in backward.hooks:
        register = node.register_prehook if before else node.register_hook
        handles.append(register(functools.partial(recorder.guard, callback)))
    return backward


def _name_blind_spots(recorder: "Recorder", backward: Backward) -> None:
    for node, stamp in backward.graph.stamps.items():
        name = getattr(function_of(node), "__name__", None) or node.name()
        if name == "CompiledFunction" or "DifferentiableGraph" in name:
            recorder.blind(stamp.site or backward.site)


def _conclude(recorder: "Recorder", backward: Backward, result: Any) -> None:
    lineage, site = recorder.lineage, backward.site
    for stamp in backward.graph.stamps.values():
        stamp.passed = site
        if not backward.retains:
            stamp.freed = stamp.freed or site
        if stamp.site:
            stamp.site.reached = True
    managed = site.origin is Origin.SPLITLAB
    if backward.accumulates:
        _measure(backward, managed)
        recorder.step_is_open = True
        lineage.escaped = CLEAN
    elif not managed:
        taint = {lineage.cut(site, "gradient", "autograd.grad"): mask_of(backward.graph.leaves)}
        for grad in operands(result.values() if isinstance(result, dict) else result):
            if not grad.requires_grad:
                lineage.taints.set(grad, taint)
    recorder.emit("after_backward", backward)


def _measure(backward: Backward, managed: bool) -> None:
    grads: dict[Leaf, Any] = {}
    for leaf, tensor in backward.graph.leaves.items():
        if not (leaf.changed or (leaf.holder and leaf.holder.steps)):
            leaf.version = leaf.version if leaf.backwards else version_of(tensor)
            leaf.changed = version_of(tensor) != leaf.version
        leaf.backwards, leaf.last = leaf.backwards + 1, backward.site
        leaf.company |= backward.mask
        leaf.managed |= managed
        grad = tensor.grad
        if readable(grad):
            grads[leaf] = grad
        elif grad is not None:
            leaf.signal = True
    backward.sizes = dict(zip(grads, magnitudes(list(grads.values())), strict=True))
    for leaf, size in backward.sizes.items():
        if size != 0:
            leaf.signal = True
