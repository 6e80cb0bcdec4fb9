"""Tensors that have a shape and no memory, and changing the memory or the class of a tensor that others refer to."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .names import C, PrivateNames

_Tensor, _Storage, _torch = map(PrivateNames, (Tensor, UntypedStorage, torch))

storage_of: Callable[[Tensor], Any] = Tensor.untyped_storage
"""The storage itself, whatever a subclass would answer. Its Python object, attributes included, lasts as long as it."""

without_memory: Any = _Tensor._make_wrapper_subclass
"""``(cls, shape, stride, offset, dtype=, device=)``: a tensor whose storage has a size, and nothing behind it."""

as_subclass: Any = _Tensor._make_subclass
no_dispatch: Any = C._DisableTorchDispatch
"""In this block, operators reach neither ``__torch_dispatch__`` nor a dispatch mode."""
no_torch_function: Any = C.DisableTorchFunction
"""In this block, tensor subclasses and function modes don't see what is called."""
inference_mode: Any = C._InferenceMode
DISABLED_TORCH_FUNCTION: Any = C._disabled_torch_function_impl
set_conj: Any = C._set_conj
set_neg: Any = C._set_neg

PARAMETER_FLAG = "_is_param"
"""With this attribute, an instance of any subclass of Tensor counts as an ``nn.Parameter``."""


def replace_memory(storage: UntypedStorage, donor: UntypedStorage) -> None:
    """Give ``storage``, and so every tensor that views it, the memory and the size of ``donor``, which is used up."""
    if torch.__version__.startswith("2.11."):
        _swap_fields(storage, donor)
        return
    if storage.nbytes() != donor.nbytes():
        _Storage._swap_data_ptr_(storage, UntypedStorage(0, device="cpu"))
    _Storage._swap_data_ptr_(storage, donor)


def _swap_fields(storage: UntypedStorage, donor: UntypedStorage) -> None:
    """torch 2.11, which Colab has, lacks ``_swap_data_ptr_``. This exchanges the same fields of ``c10::StorageImpl``.

    After a table of methods and a reference count come the data pointer (4 words), the size, flags and the allocator.
    """
    ours, theirs = ((ctypes.c_int64 * 7).from_address(each._cdata + 16) for each in (storage, donor))
    if (ours[4], theirs[4]) != (storage.nbytes(), donor.nbytes()):
        raise RuntimeError("this build of torch 2.11 lays storages out in an unknown way. Install torch 2.12 or later.")
    ours[:], theirs[:] = theirs[:], ours[:]  # type: ignore[assignment]


def view_count(storage: UntypedStorage) -> int:
    """How many tensors view ``storage``, those that only C++ holds included."""
    return C._storage_Use_Count(storage._cdata) - 1


def can_swap(tensor: Tensor) -> bool:
    """Not while C++ holds a weak reference to it, as a tracer does."""
    torch.clear_autocast_cache()  # That is one such holder.
    try:
        C._swap_tensor_impl(tensor, tensor)
    except RuntimeError:
        return False
    return True


def swap(tensor: Tensor, other: Tensor) -> None:
    """Exchange what two Python objects stand for, classes included. Attributes and hooks stay with the objects."""
    C._swap_tensor_impl(tensor, other)
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    # Autograd learns of a table of hooks when it is assigned. The earlier graphs must not run them a second time.
    for table in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(tensor, table)) is not None:
            setattr(tensor, table, hooks)
            setattr(other, table, type(hooks)())


def version_counter_of(tensor: Tensor) -> Tensor:
    """A tensor that counts the in-place changes of ``tensor``, and doesn't keep its memory."""
    counter = tensor.detach()
    with no_dispatch():
        empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device, layout=tensor.layout)
    Tensor.data.__set__(counter, empty)  # type: ignore[attr-defined]
    return counter


def before_data_is_assigned(callback: Callable[[Tensor, Tensor], None]) -> object:
    """Have ``a.data = b`` call ``callback(a, b)`` if either is a subclass, for as long as the result lives."""
    check: Any = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(_keys: object, a: Tensor, b: Tensor) -> bool:
        callback(a, b)
        return check.decompose(a, b)

    library = torch.library.Library("aten", "IMPL")
    library.impl("_has_compatible_shallow_copy_type", kernel, "PythonTLSSnapshot", with_keyset=True)
    return library


def copy_on_write(tensor: Tensor) -> Tensor:
    """A clone that shares the memory of ``tensor`` until one of them is changed."""
    return _torch._lazy_clone(tensor)


def become(stand_in: Tensor, real: Tensor) -> None:
    """Turn ``stand_in`` into ``real``, history included, for everybody who holds it. ``real`` is used up."""
    C._swap_tensor_impl(stand_in, real)
    stand_in.__class__, stand_in.__dict__ = type(real), vars(real)
