"""Hearing that a tensor is about to be used, whoever uses it."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

_FORM = "shape size dim ndim numel nelement __len__ dtype device layout element_size nbytes is_floating_point"
_FLAGS = "is_cuda is_cpu is_meta is_sparse is_complex is_leaf grad_fn requires_grad requires_grad_ __hash__"
_READS_NOTHING = frozenset(f"{_FORM} {_FLAGS} register_hook register_post_accumulate_grad_hook".split())


class BeforeUse:
    """While tensors are armed, ``notice`` runs before anything reads or writes their values or their ``.grad``.

    It is told whether only ``.grad`` is wanted, and has to disarm them otherwise. An armed tensor is the same object
    with another class.
    """

    def __init__(self, notice: Callable[[bool], None]) -> None:
        self.notice = notice
        self._classes: dict[type, type] = {}
        self._armed: list[tuple[Tensor, type]] = []

    def arm(self, tensors: Iterable[Tensor]) -> None:
        self._armed = [(tensor, type(tensor)) for tensor in tensors]
        for tensor, kind in self._armed:
            if kind not in self._classes:
                self._classes[kind] = type(kind.__name__, (_Armed, kind), {"_watch": self, "__slots__": ()})
            tensor.__class__ = self._classes[kind]

    def disarm(self) -> None:
        for tensor, kind in self._armed:
            tensor.__class__ = kind
        self._armed = []


class _Armed:
    __slots__ = ()
    _watch: BeforeUse

    @classmethod
    @torch._disable_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        is_property = func.__name__ in ("__get__", "__set__", "__delete__")
        name = getattr(func.__self__, "__name__", "") if is_property else func.__name__
        if name not in _READS_NOTHING:
            cls._watch.notice(name == "grad")
        if not cls._watch._armed:
            return func(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    # A Parameter's own versions of these would give the copy this class.

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        self._watch.notice(False)
        return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._watch.notice(False)
        return self.__reduce_ex__(protocol)
