"""Where an operator runs when one of its operands is a RemoteTensor.

A view runs nowhere. Most operators find all their operands on one worker, and run there. For the rest there is one
slow way that is always right: copy the operands to one place, run it there, and copy back what it wrote.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..core.internals import storages
from ..core.internals.operators import aten, tree_map_only
from ..core.internals.storages import as_subclass, no_dispatch, storage_of
from ..core.internals.tensors import base_of, version_of
from ..core.nest import map_operands, operands_in
from . import crossing, transfer
from .calls import LOCK, Calls
from .current_stage import stages
from .layout import layout_of, offset_of
from .plans import Call, Elsewhere, RemoteOperator, resize
from .randomness import can_draw_on, share_draw
from .tensor import Origin, RemoteTensor, handle_of, plain_view

_operators: dict[int, tuple[Any, RemoteOperator]] = {}


def run(function: Any, args: Any, kwargs: Any) -> Any:
    way, operator = _operators.get(id(function)) or _learn(function)
    return way(operator, args, kwargs or {})


def operator_of(function: Any) -> RemoteOperator:
    return (_operators.get(id(function)) or _learn(function))[1]


def _learn(function: Any) -> tuple[Any, RemoteOperator]:
    operator = RemoteOperator(function)
    return _operators.setdefault(id(function), (_way_for(operator), operator))


def _way_for(operator: RemoteOperator) -> Any:
    if operator.is_composite:  # Autograd takes these apart, but under inference_mode they arrive whole.
        return lambda operator, args, kwargs: operator.decompose(*args, **kwargs)
    if not operator.is_aten:
        return _with_real_memory
    if operator.runs_only_here:
        return _here
    if operator.is_view:
        return _view
    compares_layouts = operator.function in (aten.is_same_size.default, aten.is_set_to.default)
    if compares_layouts or (operator.is_inplace_view and not operator.resizes):
        return _on_metadata
    return _compute


def _view(operator: RemoteOperator, args: Any, kwargs: Any) -> Any:
    if torch.is_inference_mode_enabled() != args[0].is_inference():  # A view is of its base's kind in either mode.
        with storages.inference_mode(args[0].is_inference()):
            return _view(operator, args, kwargs)
    with no_dispatch():
        view = operator.kernel(*args, **kwargs)
        if isinstance(view, Tensor):
            return as_subclass(RemoteTensor, view)
        return [as_subclass(RemoteTensor, part) for part in view]


def _on_metadata(operator: RemoteOperator, args: Any, kwargs: Any) -> Any:
    """Such as ``t_``, and ``set_``, after which a plain tensor may view a storage that was a worker's."""
    if operator.writes and not isinstance(args[0], RemoteTensor):
        transfer.bring_home(map(storage_of, operands_in(args)))
    with no_dispatch():
        return operator.function(*args, **kwargs)


def _with_real_memory(operator: RemoteOperator, args: Any, kwargs: Any) -> Any:
    """An extension's operator may keep or change its operands without saying so."""
    remote = [tensor for tensor in operands_in([*args, *kwargs.values()]) if handle_of(tensor)]
    transfer.bring_home(map(storage_of, remote))
    return _here(operator, args, kwargs)


def _compute(operator: RemoteOperator, args: Any, kwargs: Any) -> Any:
    with LOCK:
        if kwargs and not _suit_a_worker(kwargs):
            return _here(operator, args, kwargs)
        try:
            call = Call(operator, args, kwargs)
        except Elsewhere:
            return _mixed(operator, args, kwargs)
        if operator.is_random and not can_draw_on(call.calls, operator, args, kwargs):
            return _here(operator, args, kwargs)
        if operator.writes:
            _count_writes(operator, args, kwargs)
        return call.send(share_draw(call.calls, operator, args, kwargs) if operator.is_random else None)


def _suit_a_worker(kwargs: dict[str, Any]) -> bool:
    return (
        kwargs.get("device") in (None, crossing.CPU)
        and kwargs.get("layout") in (None, torch.strided)
        and not kwargs.get("pin_memory")
        and kwargs.get("generator") is None
    )


def _count_writes(operator: RemoteOperator, args: Any, kwargs: Any) -> None:
    written = written_by(operator, args, kwargs)
    for tensor in written:
        storage_of(tensor).handle.writes += 1
    if operator.is_foreach:  # Their kernels count versions themselves, so autograd doesn't.
        torch.autograd.graph.increment_version([tensor for tensor in written if not tensor.is_inference()])


def _mixed(operator: RemoteOperator, args: Any, kwargs: Any) -> Any:
    """The operands are in different places."""
    if operator.is_foreach and len(groups := _groups_by_place(args[0])) > 1:
        return _list_by_list(operator, args, kwargs, groups)
    operands = operands_in([*args, *kwargs.values()])
    written = written_by(operator, args, kwargs)
    calls = _choose_worker(operands, written)
    if calls is None:
        # Writing the result back would show the worker what it is not to see. A weight belongs there all the same.
        transfer.bring_home(storage_of(tensor) for tensor in written if not _stays_put(tensor))
        return _here(operator, args, kwargs)
    away = {id(tensor): tensor for tensor in operands if crossing.place_of(tensor) is not calls}
    for tensor in away.values():
        crossing.fetch_its_gradient(tensor)
    upload = transfer.upload if written else _upload_once
    copies = {key: upload(tensor, calls) for key, tensor in away.items()}
    if torch.is_grad_enabled() and not written:
        # Backward may need them again, as it does a loss's labels. So they last as long as the activations they meet.
        for activation in (t for t in operands if id(t) not in copies and base_of(t).grad_fn is not None):
            storage_of(activation).keeps_alive = copies
    result = _compute(operator, *map_operands(lambda tensor: copies.get(id(tensor), tensor), args, kwargs))
    return _write_back(result, written, copies)


def _upload_once(tensor: Tensor, calls: Calls) -> Tensor:
    """A copy to read only: the earlier one, if the worker still has that and ``tensor`` hasn't changed."""
    view = weakref.ref(storage_of(tensor)), layout_of(tensor), offset_of(tensor)
    key = view, version_of(tensor), transfer.fingerprint(tensor)
    if (copy := calls.uploaded.get(key)) is None:
        copy = calls.uploaded[key] = transfer.upload(tensor, calls)
    return copy


def _stays_put(tensor: Tensor) -> bool:
    handle = handle_of(tensor)
    return not handle or handle.origin > Origin.OTHER or hasattr(storage_of(tensor), "is_a_weight")


def _choose_worker(operands: list[Tensor], written: list[Tensor]) -> Calls | None:
    """None stands for this process. Nothing is sent to a worker that it has no business seeing, such as labels."""
    if not all(map(transfer.can_travel, operands)):
        return None
    if written:
        if not (handle := handle_of(written[0])):
            return None
        only_numbers = not any(tensor.dim() for tensor in operands if not handle_of(tensor))
        in_its_stage = stages.place_of_this_call() is handle.calls
        return handle.calls if only_numbers or in_its_stage or _stays_put(written[0]) else None
    remote = [(tensor, handle) for tensor in operands if (handle := handle_of(tensor))]
    if not remote:
        return None
    local = [tensor for tensor in operands if not handle_of(tensor)]
    first, handle = max(remote, key=lambda pair: (pair[1].origin, pair[0].dim() > 0))
    if not any(tensor.dim() for tensor in operands):
        return None
    if first.dim() and not any(tensor.dim() for tensor in local):
        return handle.calls
    stage = stages.place_of_this_call()
    if stage is handle.calls or (stage is None and handle.origin > Origin.OTHER):
        return handle.calls
    for tensor in local:
        crossing.fetch_its_gradient(tensor)
    return None


def _here(operator: RemoteOperator, args: Any, kwargs: Any) -> Any:
    """Fetch, run in this process, and write back."""
    with LOCK:
        operands = {id(t): t for t in operands_in([*args, *kwargs.values()]) if isinstance(t, RemoteTensor)}
        away = {key: tensor for key, tensor in operands.items() if handle_of(tensor)}
        copies = dict(zip(away, transfer.start_fetch(list(away.values()))(), strict=True))
        copies |= {key: plain_view(tensor) for key, tensor in operands.items() if key not in away}
        local_args, local_kwargs = map_operands(lambda tensor: copies.get(id(tensor), tensor), args, kwargs)
        result = operator.function(*local_args, **local_kwargs)
        written = written_by(operator, args, kwargs)
        if operator.is_foreach:
            torch.autograd.graph.increment_version([t for t in written if id(t) in copies and not t.is_inference()])
        return _write_back(result, written, copies)


def _write_back(result: Any, written: list[Tensor], copies: dict[int, Tensor]) -> Any:
    """Copy to each ``written`` tensor what was written to its copy, and return it in place of that copy."""
    originals = {}
    for tensor in written:
        if (copy := copies.get(id(tensor))) is None:
            continue
        originals[id(copy)] = tensor
        if isinstance(tensor, RemoteTensor) and storage_of(tensor) is storage_of(copy):
            resize(tensor, layout_of(copy), offset_of(copy))
            continue
        if tensor.shape != copy.shape:
            aten.resize_(tensor, copy.shape)
        aten.copy_(tensor, copy)
    return tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result) if originals else result


def _groups_by_place(tensors: Iterable[Tensor]) -> list[list[int]]:
    groups: dict[Calls | None, list[int]] = {}
    for index, tensor in enumerate(tensors if isinstance(tensors, list | tuple) else ()):
        handle = handle_of(tensor)
        groups.setdefault(handle.calls if handle else None, []).append(index)
    return list(groups.values())


def _list_by_list(operator: RemoteOperator, args: Any, kwargs: Any, groups: list[list[int]]) -> Any:
    """A ``foreach`` operator treats each tensor of a list by itself, so each place can do its own."""
    count = len(args[0])
    if operator.has_out or ("scalars" in operator.arguments and operator.arguments["scalars"] == "Tensor"):
        return _here(operator, args, kwargs)
    results: dict[int, Tensor] = {}
    for group in groups:
        part = [[arg[i] for i in group] if isinstance(arg, list | tuple) and len(arg) == count else arg for arg in args]
        results.update(zip(group, operator.function(*part, **kwargs) or (), strict=False))
    return [results[index] for index in range(count)] if operator.returns else None


def written_by(operator: RemoteOperator, args: Any, kwargs: Any) -> list[Tensor]:
    return operands_in([args[index] if index < len(args) else kwargs.get(name) for index, name in operator.writes])
