"""A tensor's private fields: its version, its base, its memory, its hooks, and what kind of tensor it is."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from .names import C


def version_of(tensor: Tensor) -> int:
    """A counter that every in-place change of ``tensor``, or of a view of it, advances. Inference tensors have none."""
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: Tensor, version: int) -> None:
    """Only for a tensor that again has the values that it had at ``version``."""
    if not tensor.is_inference():
        C._autograd._unsafe_set_version_counter((tensor,), (version,))


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that ``tensor`` is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def memory_of(tensor: Tensor) -> int:
    """A number that two living tensors have in common if they are views of the same memory."""
    return Tensor.untyped_storage(tensor)._cdata if C._has_storage(tensor) else id(tensor)


def storages_of(tensor: Tensor) -> dict[int, int]:
    """The bytes of each block of memory that ``tensor`` keeps alive, by its :func:`memory_of`."""
    if hasattr(tensor, "__tensor_flatten__"):
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    elif C._functorch.is_functorch_wrapped_tensor(tensor):
        parts = [C._functorch.get_unwrapped(tensor)]
    elif tensor.is_sparse:
        parts = [tensor._indices(), tensor._values()]
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = [(plain := tensor.detach()).values(), plain.crow_indices(), plain.col_indices()]
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        parts = [(plain := tensor.detach()).values(), plain.ccol_indices(), plain.row_indices()]
    elif tensor.is_mkldnn:
        return {tensor._cdata: tensor.numel() * tensor.element_size()}
    else:
        storage = Tensor.untyped_storage(tensor)  # A subclass's own method may fetch a copy.
        return {storage._cdata: storage.nbytes()}
    return {key: size for part in parts if isinstance(part, Tensor) for key, size in storages_of(part).items()}


def gradient_hooks(tensor: Tensor) -> tuple[list[Any], list[Any]] | None:
    """Those of ``register_hook`` and of ``register_post_accumulate_grad_hook``, or None if there are none."""
    tables: Any = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return (list((tables[0] or {}).values()), list((tables[1] or {}).values())) if any(tables) else None


def hook_table(tensor: Tensor) -> dict[int, Callable[..., Any]]:
    """The hooks that ``register_hook`` has added."""
    return tensor._backward_hooks or {}  # type: ignore[return-value]


def is_zero_tensor(tensor: Tensor) -> bool:
    """Forward mode stands in for zeros with tensors that have no memory."""
    return tensor._is_zerotensor()


def is_legacy_batched(tensor: Tensor) -> bool:
    """Whether it is one of the gradients of ``is_grads_batched=True``, which have no storage."""
    return C._functorch.is_legacy_batchedtensor(tensor)


def is_batched(grad: Tensor) -> bool:
    """Whether it stands for many gradients at once, as under ``vmap`` or ``jacobian(vectorize=True)``."""
    functorch = C._functorch
    while functorch.is_gradtrackingtensor(grad):
        grad = functorch.get_unwrapped(grad)
    return functorch.is_batchedtensor(grad) or functorch.is_legacy_batchedtensor(grad)


def has_values(tensor: Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


def is_sharded(parameter: torch.Tensor) -> bool:
    """Whether FSDP, tensor parallelism or DeepSpeed's ZeRO 3 has spread ``parameter`` over the ranks."""
    return any(hasattr(parameter, mark) for mark in ("device_mesh", "_fsdp_flattened", "_is_flat_param", "ds_id"))
