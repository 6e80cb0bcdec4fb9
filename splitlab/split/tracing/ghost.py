"""Stand-ins for the tensors that stay in another stage."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...core.errors import SplitlabError
from ...core.nest import map_tensors

_ASKS = "shape size dim ndim ndimension numel nelement __len__ dtype device is_cuda is_cpu is_floating_point is_complex"
_COPIES_FORM = "zeros_like ones_like full_like empty_like new new_zeros new_ones new_full new_empty new_tensor"
_FORM_OF_FIRST = frozenset(f"{_ASKS} {_COPIES_FORM}".split())
_FORM_OF_SECOND = frozenset({"to", "type_as", "view_as", "reshape_as", "expand_as"})

running = threading.local()
"""``running.device`` is where this thread's stage got its input."""


class Unforeseen(SplitlabError):
    """The model took a path that no survey has seen."""

    _CAUSE = "The model took a path that it hadn't taken when it was cut"

    @classmethod
    def since(cls, what: str) -> "Unforeseen":
        return cls(
            f"{what}. {cls._CAUSE}, through a branch on data, on chance or on a Python value. Call it again with this "
            "input, and the stages take that path into account. If it happens again, cut elsewhere."
        )

    @classmethod
    def is_behind(cls, error: object) -> bool:
        """Whether ``error`` is one of these, or the report of one from another process."""
        return cls._CAUSE in str(error)


def operation_name(func: Callable[..., Any]) -> str:
    name = getattr(func, "__name__", "operation")
    return func.__self__.__name__ if name == "__get__" and hasattr(func.__self__, "__name__") else name  # type: ignore[attr-defined]


def form_only(operation: str, args: tuple[Any, ...]) -> Any:
    """The argument, if any, of which ``operation`` reads no more than shape, dtype and device."""
    position = 0 if operation in _FORM_OF_FIRST else 1 if operation in _FORM_OF_SECOND else len(args)
    return args[position] if position < len(args) else None


class Ghost(Tensor):
    """A tensor without data. It may know its ``form``, which is its shape and dtype; any other use is refused."""

    label = "a tensor"
    form: tuple[tuple[int, ...], torch.dtype] | None = None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        operation = operation_name(func)
        asked = form_only(operation, args)

        def stand_in(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, Ghost):
                return tensor
            if tensor is not asked or tensor.form is None:
                raise Unforeseen.since(f"{operation} needs {tensor.label}, which this stage doesn't have")
            shape, dtype = tensor.form
            return torch.empty((), dtype=dtype, device=getattr(running, "device", None)).expand(shape)

        if operation == "__repr__":
            return f"<{args[0].label}, in another stage>"
        args, kwargs = map_tensors(stand_in, (args, kwargs or {}))
        return func(*args, **kwargs)


def ghost(label: str, form: tuple[tuple[int, ...], torch.dtype] | None = None) -> Ghost:
    made = Ghost()
    made.label, made.form = label, form
    return made


class _Opaque:
    def _refuse(self, *_: Any) -> Any:
        raise SplitlabError(f"a {type(self).__name__} is used, and only tensors and plain values cross a cut")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Python and its libraries probe for these.
            raise AttributeError(name)
        self._refuse()

    __bool__ = __eq__ = _refuse


def opaque(kind: str) -> object:
    """Stands for a value that can't cross a cut, such as a hook's handle. It can be held, but not used."""
    return _opaque_class(kind)()


@functools.lru_cache(64)
def _opaque_class(kind: str) -> type:
    return type(f"{kind} from an earlier stage", (_Opaque,), {})
