"""A tensor whose memory is on a worker."""

import copy
import enum
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..core.internals import storages
from ..core.internals.compiling import never_compiled
from ..core.internals.storages import PARAMETER_FLAG, storage_of, without_memory
from .layout import Layout, layout_of, offset_of, view_of

if TYPE_CHECKING:
    from .calls import Calls


class Origin(enum.IntEnum):
    """Where a storage's values come from. A result has the highest origin of its operands."""

    OTHER = 0
    OUTPUT = 1
    """From the output of a model whose last stage is on the worker. The labels may join it there."""
    KEPT = 2
    """From ``run(keep=True)``. It is somebody's data, and is fetched only when it is read."""


class Handle(weakref.ref):
    """The worker's name for a storage. It is also a weak reference to it, whose callback has the worker free it.

    The storage carries the handle, and not the tensor, so a view costs nothing and sees every write to its base.
    """

    __slots__ = ("calls", "early", "fetched", "id", "origin", "writes")
    calls: "Calls"
    id: int
    origin: int
    writes: int
    """How often the storage has been written to. Unlike a version counter, it sees ``.data`` too."""
    early: tuple[Any, Callable[[], list[Tensor]]]
    """A loss whose value has been asked for ahead: which view of the storage at which ``writes``, and its answer."""
    fetched: tuple[int, Callable[[], Any]]
    """The latest copy of the whole storage, weakly, and ``writes`` at that time."""


def handle_of(tensor: Tensor) -> Handle | None:
    """None for a tensor whose memory is in this process."""
    return storage_of(tensor).handle if isinstance(tensor, RemoteTensor) else None


def new_tensor(calls: "Calls", id: int, layout: Layout, offset: int = 0, *, origin: int = 0) -> Tensor:
    """A tensor that stands for storage ``id`` of a worker."""
    dtype, shape, stride, conj, neg = layout
    tensor = without_memory(RemoteTensor, shape, stride, offset, dtype=dtype, device=_CPU)
    if conj or neg:
        storages.set_conj(tensor, conj)
        storages.set_neg(tensor, neg)
    storage = storage_of(tensor)
    # The callback is list.append, since Python code in a finalizer would swallow Ctrl-C.
    handle = Handle(storage, calls.unused.append)
    handle.calls, handle.id, handle.origin, handle.writes = calls, id, origin, 0
    storage.handle = calls.handles[id] = handle
    return tensor


def plain_view(tensor: Tensor, storage: Any = None) -> Tensor:
    """A plain tensor that reads its own storage, which must be here, or ``storage`` as ``tensor`` does."""
    with storages.no_dispatch(), storages.no_torch_function():
        return view_of(storage_of(tensor) if storage is None else storage, layout_of(tensor), offset_of(tensor))


def view_on(storage: Any, layout: Layout, offset: int) -> Tensor:
    """A tensor on ``storage``, wherever that is. It has a version counter of its own, even in inference mode."""
    if torch.is_inference_mode_enabled():
        with storages.inference_mode(False):
            return view_on(storage, layout, offset)
    with storages.no_dispatch(), storages.no_torch_function():
        view = view_of(storage, layout, offset)
        return storages.as_subclass(RemoteTensor, view) if storage.handle else view


def zeros_on(calls: "Calls", like: Tensor) -> Tensor:
    """Zeros on a worker, in place of new zeros of this process. Those that Python is likely to read stay here."""
    if (
        not (transfer.can_travel(like) and like.is_cpu and like.dim() and like.is_floating_point())
        or like.requires_grad
    ):
        return like
    id = next(calls.ids)
    calls.add(("zeros", id, like.numel(), like.dtype))
    return new_tensor(calls, id, layout_of(like))


def _needs_memory(name: str) -> Callable[..., Any]:
    """A method that hands out the memory itself. The storage comes home first, so that both see each other's writes."""

    @never_compiled
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        transfer.bring_home([storage_of(self)])
        return getattr(plain_view(self).requires_grad_(self.requires_grad), name)(*args, **kwargs)

    return method


def _needs_values(name: str) -> Callable[..., Any]:
    @never_compiled
    def method(self: Tensor) -> Any:
        return getattr(transfer.fetch(self), name)()

    return method


class RemoteTensor(Tensor):
    """It says that it is on the CPU, so that code which moves its inputs to the model's device leaves them alone.

    Once its storage has come home it has no handle, and computes as a plain tensor does.
    """

    __torch_function__ = storages.DISABLED_TORCH_FUNCTION

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return dispatch.run(function, args, kwargs)

    @property
    def worker(self) -> str | None:
        """The name of the worker that has its memory."""
        handle = handle_of(self)
        return str(handle.calls) if handle else None

    # The rest are the methods that would read memory without calling an operator.

    numpy = _needs_memory("numpy")
    data_ptr = _needs_memory("data_ptr")
    untyped_storage = _needs_memory("untyped_storage")
    __dlpack__ = _needs_memory("__dlpack__")
    item = _needs_values("item")
    tolist = _needs_values("tolist")
    # `torch.tensor([loss, loss])` calls these with dispatch turned off.
    __float__ = _needs_values("__float__")
    __int__ = _needs_values("__int__")
    __index__ = _needs_values("__index__")
    __complex__ = _needs_values("__complex__")
    __bool__ = _needs_values("__bool__")

    @never_compiled
    def cpu(self, memory_format: torch.memory_format = torch.preserve_format) -> Tensor:
        """A copy in this process, as from a GPU."""
        return crossing.cross(self, _CPU).to(memory_format=memory_format)

    def backward(self, *args: Any, **kwargs: Any) -> None:
        """A loop reads its loss next. Asked for now, it comes with a gradient, and doesn't wait for the update."""
        if self.numel() == 1:
            transfer.ask_early(self)
        super().backward(*args, **kwargs)

    def __format__(self, spec: str) -> str:
        return format(transfer.fetch(self), spec) if self.dim() == 0 else object.__format__(self, spec)

    def __repr__(self) -> str:  # type: ignore[override]
        handle = handle_of(self)
        details = [f"on {handle.calls}"] if handle else []
        if self.requires_grad:
            details.append(f"grad_fn=<{type(self.grad_fn).__name__}>" if self.grad_fn else "requires_grad=True")
        if handle and (handle.calls.connection.lost or self.numel() > _MOST_PRINTED):
            values = f"tensor(..., size={tuple(self.shape)}"
        else:
            values = repr(transfer.fetch(self)).removesuffix(")")
        return ", ".join([values, *details]) + ")"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self.is_leaf:
            return super().__deepcopy__(memo)  # PyTorch's own refusal.
        plain = self._as_plain()
        plain.grad = self.grad
        return copy.deepcopy(plain, memo)

    def _as_plain(self) -> Tensor:
        """What this would be with no worker, on a copy of its storage. Tensors that share one share the copy."""
        view = plain_view(self, transfer.shared_copy(storage_of(self)))
        plain = storages.as_subclass(plain_class(self), view, self.requires_grad)
        vars(plain).update({name: value for name, value in vars(self).items() if name != PARAMETER_FLAG})
        return plain


def plain_class(tensor: Tensor) -> type[Tensor]:
    """The class that a RemoteTensor would have with no worker."""
    if type(tensor) is RemoteTensor:
        return nn.Parameter if isinstance(tensor, nn.Parameter) else Tensor
    return type(tensor).__bases__[1]


def _before_data_is_assigned(tensor: Tensor, data: Tensor) -> None:
    """After ``plain.data = remote``, kernels would read the storage with no dispatch in between."""
    if isinstance(data, RemoteTensor) and not isinstance(tensor, RemoteTensor):
        transfer.bring_home([storage_of(data)])


_registration = storages.before_data_is_assigned(_before_data_is_assigned)
_CPU = torch.device("cpu")
_MOST_PRINTED = 1 << 22

# After `remote.data = plain`, a RemoteTensor views a storage that has never been given a handle.
torch.UntypedStorage.handle = None  # type: ignore[attr-defined]

from . import crossing, dispatch, transfer  # noqa: E402  # They make RemoteTensors, so the class must come first.
