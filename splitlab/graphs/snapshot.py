"""Read a live autograd graph into plain data, changing nothing."""

import functools
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node as LiveNode

from ..core.internals.nodes import LeafNode, results_of, sequence_nr, shape_of
from ..core.internals.saved import hides_slots
from ..core.text import listing
from ..core.walk import walk
from .data import MOST_OWNERS, GraphData, Node, Output, grouped
from .infer import inferred_paths
from .names import Model, named_outputs, named_tensors
from .record import notes_in
from .saved import SavedReader, device_name


def take_snapshot(nest: Any, model: Model) -> GraphData:
    """The graph behind the tensors in ``nest``. ``model`` supplies names."""
    named = list(named_tensors(model))
    aliases = {key: [name for name, _ in same] for key, same in grouped(named, lambda pair: id(pair[1])).items()}
    given = [(name or aliases.get(id(tensor), ["output"])[0], tensor) for name, tensor in named_outputs(nest)]
    if not given:
        raise TypeError(
            f"there is no tensor in this {type(nest).__name__}. Pass a result such as the loss itself, not "
            "loss.item() or the model; a tuple, list or dict of results works too."
        )
    live, inputs = in_forward_order([tensor.grad_fn for _, tensor in given])
    position = {node: index for index, node in enumerate(live)}
    outputs = tuple(Output(name, position[t.grad_fn], shape_of(t)) for name, t in given if t.grad_fn is not None)
    used = {edge for node in live for edge in node.next_functions} | {(t.grad_fn, t.output_nr) for _, t in given}

    leaves = {index: cast(Any, node).variable for index, node in enumerate(live) if type(node) is LeafNode}
    leaf_names = {index: aliases.get(id(leaf), []) for index, leaf in leaves.items()}
    names = {position[t.grad_fn]: name for name, t in reversed(named) if t.grad_fn in position}
    names |= {index: found[0] for index, found in leaf_names.items() if found}
    reader = SavedReader([*named, *((None, leaf) for leaf in leaves.values())])
    notes, with_source = notes_in(live), functools.cache(lambda line: line and line.with_source())

    nodes: list[Node] = []
    for index, (node, owners) in enumerate(zip(live, _owners(inputs, outputs), strict=True)):
        leaf, results = leaves.get(index), results_of(node, used)
        nodes.append(
            Node(
                op=node.name().removeprefix("torch::autograd::"),
                kind="operation" if leaf is None else "parameter" if isinstance(leaf, nn.Parameter) else "leaf",
                name=names.get(index),
                shapes=tuple([result.shape for result in results]),
                dtype=str(results[0].dtype).removeprefix("torch."),
                device=_device(node, results[0].device, [nodes[source].device for source in inputs[index]]),
                inputs=inputs[index],
                saved=tuple(reader.saved_by(node)),
                opaque=hides_slots(node),
                outputs=owners,
                has_grad=leaf is not None and leaf.grad is not None,
                path=notes.paths.get(sequence_nr(node), ()),
                origin=with_source(notes.lines.get(sequence_nr(node))),
            )
        )
    recorded = bool(notes.paths)
    if not any(node.path for node in nodes) and (paths := inferred_paths(nodes, leaf_names, model)):
        nodes, recorded = [node._replace(path=paths.get(index, ())) for index, node in enumerate(nodes)], False
    return GraphData(tuple(nodes), outputs, recorded, _what_is_missing(given, named, nodes))


def in_forward_order(roots: list[LiveNode | None]) -> tuple[list[LiveNode], list[tuple[int, ...]]]:
    """The nodes as forward made them, each leaf just before its first use, and the positions of their inputs."""
    walked = walk(roots)
    sources = {node: [source for source, _ in node.next_functions if source is not None] for node in walked}
    time: dict[LiveNode, int] = {}
    for node, feeding in sources.items():
        if type(node) is not LeafNode:
            # Threads count separately, so a node's own number can be lower than its input's.
            time[node] = max([sequence_nr(node), *(time.get(source, 0) for source in feeding)])
    position: dict[LiveNode, int] = {}
    for node in sorted(time, key=time.__getitem__):
        for item in (*sources[node], node):
            position.setdefault(item, len(position))
    return list(position), [tuple(position[source] for source in sources[node]) for node in position]


def _device(node: Any, device: torch.device, of_inputs: list[str]) -> str:
    """A worker's tensors say that they are on the CPU, so a node is on the worker that its inputs came from."""
    if hasattr(node, "variable"):
        return device_name(node.variable)
    if node.name() == "CrossingBackward":
        return str(node.place)
    workers = [name for name in of_inputs if name.startswith("worker")]
    return workers[0] if device.type == "cpu" and workers and "cpu" not in of_inputs else str(device)


def _owners(inputs: list[tuple[int, ...]], outputs: tuple[Output, ...]) -> list[tuple[str, ...]]:
    """For each node, the first few outputs that depend on it."""
    owners: list[tuple[str, ...]] = [()] * len(inputs)
    for output in outputs:
        stack, seen = [output.node], {output.node}
        while stack:
            if len(owners[index := stack.pop()]) < MOST_OWNERS:  # Otherwise all that it came from is full too.
                owners[index] += (output.name,)
                stack += set(inputs[index]) - seen
                seen.update(inputs[index])
    return owners


def _what_is_missing(
    given: list[tuple[str, Tensor]], named: list[tuple[str, Tensor]], nodes: list[Node]
) -> tuple[str, ...]:
    reasons = grouped((pair for pair in given if pair[1].grad_fn is None), lambda pair: _why_no_graph(pair[1], named))
    notes = [f"No graph behind {listing((name for name, _ in pairs), 3)}: {why}." for why, pairs in reasons.items()]
    if hidden := sorted({node.op for node in nodes if node.opaque}):
        notes.append(f"PyTorch doesn't show what {listing(hidden, 3)} saved, so that is not counted.")
    return tuple(notes)


def _why_no_graph(tensor: Tensor, named: list[tuple[str, Tensor]]) -> str:
    parameters = [item for _, item in named if isinstance(item, nn.Parameter)]
    if tensor.requires_grad:
        return "it is a leaf, where a graph starts. Pass a result that was computed from it"
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return f"its dtype is {tensor.dtype}, and only floating-point and complex tensors carry gradients"
    if tensor.is_inference():
        return "it was made under torch.inference_mode(), which records nothing"
    if parameters and not any(parameter.requires_grad for parameter in parameters):
        return "every parameter of the model has requires_grad=False"
    if not torch.is_grad_enabled():
        return "gradients are switched off here, as they are under torch.no_grad()"
    return "it was detached, or made under torch.no_grad(), or nothing that it came from requires a gradient"
