"""Moving weights. The user's own objects change place, so optimizers, hooks and ties go on referring to them.

What moves is a weight's memory, with every tensor that views it. If one of those can't follow, or views other memory
too, nothing moves.
"""

import functools
import gc
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..core.internals import storages
from ..core.internals.storages import PARAMETER_FLAG, no_torch_function, storage_of, view_count
from ..core.internals.tensors import hook_table
from ..core.interrupts import Interrupts
from ..core.strides import byte_range
from .calls import LOCK, Calls
from .crossing import Place, fetch_gradient
from .layout import ALIGNMENT, bytes_of, layout_of
from .tensor import RemoteTensor, handle_of, plain_class, plain_view, view_on
from .transfer import bring_home, can_travel, upload_bytes


class Mover:
    """Finds the other views of a storage by searching all of Python's objects, so use one mover for many weights."""

    def move(self, tensor: Tensor, place: Place) -> list[Tensor]:
        """Move a tensor of this process, and return all that have moved with it. None has if the list is empty."""
        if handle_of(tensor) or not _can_move(tensor):
            return []
        with LOCK, no_torch_function(), torch.inference_mode(False), torch.no_grad():
            storage = storage_of(tensor)
            if not (views := self._views_of(storage, tensor)):
                return []
            start, end = byte_range(tensor)
            values, padding = bytes_of(storage)[start:end], start % ALIGNMENT
            if isinstance(place, Calls):
                copy = upload_bytes(values, padding, place)
                copy.is_a_weight = True
                if len(views) > 1 and not storage.resizable():
                    copy.earlier_memory = storage  # One of the views may be lending it to an array that wasn't found.
            else:
                copy = storage_of(torch.empty(padding + len(values), dtype=torch.uint8, device=place))
                bytes_of(copy)[padding:] = values
            with Interrupts(allowed=False):
                for view in views:
                    offset = (byte_range(view)[0] - start + padding) // view.element_size()
                    _become(view, view_on(copy, layout_of(view), offset))
            return views

    def _views_of(self, storage: Any, tensor: Tensor) -> list[Tensor]:
        """Those that share memory with ``tensor``, itself included, if they can all move."""
        start, end = byte_range(tensor)
        refused = vars(storage).setdefault("stays_while", {})
        if refused.get(start) == view_count(storage):  # Don't search again at every pass.
            return []
        found = [tensor] if view_count(storage) == 1 else self._tensors[id(storage)] or [tensor]
        found = [view for view in found if storage_of(view) is storage]
        views = [
            view for view in found if view is tensor or (byte_range(view)[0] < end and start < byte_range(view)[1])
        ]
        # Memory that can't be resized may be NumPy's, or lent to it.
        may_be_shared = not storage.resizable() and (len(found) > 1 or not hasattr(storage, "made_here"))
        if (
            len(found) == view_count(storage)
            and all(_can_move(view) and start <= byte_range(view)[0] and byte_range(view)[1] <= end for view in views)
            and not (tensor.is_cpu and storage.is_shared())
            and not (may_be_shared and self._is_in_an_array(storage))
        ):
            return views
        refused[start] = view_count(storage)
        return []

    @functools.cached_property
    def _tensors(self) -> dict[int, list[Tensor]]:
        found = defaultdict(list)
        for thing in gc.get_objects():
            if issubclass(type(thing), Tensor) and can_travel(thing):
                try:
                    found[id(storage_of(thing))].append(thing)
                except (RuntimeError, NotImplementedError):  # Those that torch.func makes have no storage.
                    continue
        return found

    @functools.cached_property
    def _arrays(self) -> list[int]:
        return [array.ctypes.data for array in _all_arrays()]

    def _is_in_an_array(self, storage: Any) -> bool:
        start, size = storage.data_ptr(), storage.nbytes()
        return any(start <= address < start + size for address in self._arrays)


def _all_arrays() -> Iterator[np.ndarray]:
    """The collector doesn't list arrays, so look into what it does list, and into the running functions."""
    things = gc.get_referents(*gc.get_objects())
    frame: Any = sys._getframe(1)
    while frame := frame.f_back:
        things += gc.get_referents(dict(frame.f_locals))
    while things:
        yield from (thing for thing in things if issubclass(type(thing), np.ndarray))
        things = gc.get_referents(*[t for t in things if type(t) in (dict, tuple) and not gc.is_tracked(t)])


def _can_move(tensor: Tensor) -> bool:
    plain = type(tensor).__torch_function__ is storages.DISABLED_TORCH_FUNCTION or type(tensor) is Tensor
    ordinary = plain and tensor.is_leaf and can_travel(tensor) and not nn.parameter.is_lazy(tensor)
    return ordinary and storages.can_swap(tensor)


def move_home(tensors: Iterable[Tensor], devices: dict[int, torch.device]) -> None:
    """Make ``tensors`` plain again. Each goes to the device that ``devices`` has for its id, or else to the CPU."""
    tensors = list(tensors)
    with LOCK, no_torch_function(), torch.inference_mode(False), torch.no_grad():
        bring_home(storage_of(tensor) for tensor in tensors if isinstance(tensor, RemoteTensor))
        copies: dict[int, tuple[Any, Any]] = {}
        grads = [(tensor, tensor.grad) for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
        with Interrupts(allowed=False):
            for tensor in filter(_can_move, tensors):
                storage, device = storage_of(tensor), devices.get(id(tensor), tensor.device)
                if id(storage) not in copies:
                    copies[id(storage)] = storage, storage_of(bytes_of(storage).to(device))
                if isinstance(tensor, RemoteTensor) or tensor.device != device:
                    _become(tensor, plain_view(tensor, copies[id(storage)][1]))
            for tensor, grad in grads:  # ``tensor.grad`` refers to what a gradient was before its change of class.
                tensor.grad = grad.to(tensor.device)


def _become(tensor: Tensor, data: Tensor) -> None:
    """``tensor.data = data``, even if only one of them is a RemoteTensor, which takes a change of class."""
    grad, tensor.grad = tensor.grad, None
    if isinstance(tensor, RemoteTensor) == isinstance(data, RemoteTensor):
        tensor.data = data
    else:
        _change_class(tensor, data)
    if grad is not None:
        tensor.grad = grad if grad.device == tensor.device else grad.to(tensor.device)


def _change_class(tensor: Tensor, data: Tensor) -> None:
    goes_away = isinstance(data, RemoteTensor)
    kind = _remote_class(type(tensor)) if goes_away else plain_class(tensor)
    is_parameter = isinstance(tensor, nn.Parameter)
    with storages.no_dispatch():
        earlier = storages.as_subclass(kind, data, tensor.requires_grad)
    storages.swap(tensor, earlier)
    vars(tensor).pop(PARAMETER_FLAG, None)
    if goes_away and is_parameter:
        setattr(tensor, PARAMETER_FLAG, True)
    for key in [key for key, hook in hook_table(tensor).items() if hook is fetch_gradient]:
        del hook_table(tensor)[key]
    if earlier.requires_grad:  # A graph that was built before the swap ends in `earlier`.
        earlier.register_post_accumulate_grad_hook(functools.partial(_pass_gradient_on, tensor))


def _pass_gradient_on(tensor: Tensor, earlier: Tensor) -> None:
    grad, earlier.grad = earlier.grad, None
    if grad is not None and tensor.requires_grad:
        tensor.backward(grad.to(tensor.device), create_graph=torch.is_grad_enabled())


@functools.cache
def _remote_class(kind: type[Tensor]) -> type[Tensor]:
    """The user's own subclass of Parameter stays one."""
    return RemoteTensor if kind in (Tensor, nn.Parameter) else type(kind.__name__, (RemoteTensor, kind), {})
