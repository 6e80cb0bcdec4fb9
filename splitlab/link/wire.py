"""Values as a JSON header and raw buffers. Reading one runs no code."""

import dataclasses
import json
import math
import sys
from collections import Counter, OrderedDict, deque
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from ..core.contents import raw_bytes
from ..core.nest import ATOMS, children
from .codecs import Lossy, compress, expand
from .pickling import sent_classes

Encoded = tuple[bytes, list[memoryview]]
_SEQUENCES = {"list": list, "tuple": tuple, "set": set, "Size": torch.Size}
_MAPPINGS = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_TAGS: dict[Any, str] = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def encode(value: Any) -> Encoded:
    """The header, and buffers that still point into ``value``'s tensors."""
    encoder = _Encoder()
    return _to_json(encoder.encode(value)).encode(), encoder.buffers


def decode(header: bytes, body: memoryview) -> Any:
    """Rebuild a value, with every tensor on the CPU and in memory of its own."""
    return _Decoder(body).decode(json.loads(header))


class _Encoder:
    def __init__(self) -> None:
        self.buffers: list[memoryview] = []
        self.seen: dict[int, tuple[int, Tensor]] = {}

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if kind in ATOMS:
            return value
        if kind in _TAGS:
            items = [part for pair in value.items() for part in pair] if isinstance(value, dict) else value
            return [_TAGS[kind], *[item if type(item) in ATOMS else self.encode(item) for item in items]]
        if isinstance(value, Tensor):
            return self.tensor(value, None)
        if kind is Lossy:
            return self.tensor(*value)
        if kind is bytes:
            self.buffers.append(memoryview(value))
            return ["bytes", len(value)]
        if kind in (torch.dtype, torch.device):
            return [kind.__name__, str(value)]
        return self.unusual(value)

    def tensor(self, tensor: Tensor, codec: str | None) -> list[Any]:
        if id(tensor) in self.seen:
            return ["again", self.seen[id(tensor)][0]]
        self.seen[id(tensor)] = len(self.seen), tensor
        data = tensor.detach()
        if codec and (parts := compress(data, codec)):
            form = ["lossy", codec, *map(self.dense, parts)]
        elif data.is_sparse:
            data = data.coalesce()
            form = ["sparse", self.dense(data.indices()), self.dense(data.values())]
        else:
            return ["tensor", tensor.requires_grad, "dense", *self.dense(data)]
        return ["tensor", tensor.requires_grad, *form[:1], str(data.dtype), data.shape, *form[1:]]

    def dense(self, data: Tensor) -> list[Any]:
        order = None
        if not data.is_contiguous() and all(data.stride()):
            # Kernels are chosen by memory layout, so a transposed or channels-last tensor must arrive as one.
            order = sorted(range(data.dim()), key=data.stride, reverse=True)
            data = data.permute(order)
        self.buffers.append(raw_bytes(data.contiguous().cpu().resolve_conj().resolve_neg()))
        return [str(data.dtype), data.shape, order]

    def unusual(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            return self.encode(value.item())
        if isinstance(value, np.ndarray):
            return ["array", self.encode(torch.from_numpy(value.copy()))]
        if type(value) is deque:
            return ["deque", self.encode(list(value)), value.maxlen]
        if isinstance(value, slice):
            return ["slice", *map(self.encode, (value.start, value.stop, value.step))]
        if isinstance(value, complex):
            return ["complex", value.real, value.imag]
        if value is Ellipsis:
            return ["ellipsis"]
        if callable(value):
            return repr(value)
        if not isinstance(value, tuple | list | dict) and not hasattr(value, "__dict__") and not children(value):
            raise TypeError(
                f"a worker can't send back a {type(value).__name__}, since nothing that it sends is unpickled. "
                "Return tensors, numbers and text, in tuples, lists, dicts or dataclasses."
            )
        contents = list(value) if isinstance(value, tuple | list) else dict(children(value))
        return ["object", type(value).__module__, type(value).__name__, isinstance(value, dict), self.encode(contents)]


class _Decoder:
    def __init__(self, body: memoryview) -> None:
        self.body = body
        self.tensors: list[Tensor] = []

    def decode(self, node: Any) -> Any:
        if type(node) is not list:
            return node
        tag, *rest = node
        if tag == "tensor":
            requires_grad, form, *fields = rest
            self.tensors.append(self.dense(*fields) if form == "dense" else self.coded(form, *fields))
            return self.tensors[-1].requires_grad_() if requires_grad else self.tensors[-1]
        items = [self.decode(item) if type(item) is list else item for item in rest]
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](items)
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](dict(zip(items[::2], items[1::2], strict=True)))
        if tag == "again":
            return self.tensors[items[0]]
        if tag == "bytes":
            return bytes(self.take(*items))
        return _BUILDERS[tag](*items)

    def take(self, count: int) -> memoryview:
        if not 0 <= count <= len(self.body):
            raise ValueError(f"the header asks for {count} bytes, and {len(self.body)} are left")
        taken, self.body = self.body[:count], self.body[count:]
        return taken

    def dense(self, dtype: str, shape: list[int], order: list[int] | None) -> Tensor:
        content = self.take(math.prod(map(int, shape)) * _DTYPES[dtype].itemsize)
        tensor = torch.empty(shape, dtype=_DTYPES[dtype], device="cpu")
        if content:
            raw_bytes(tensor)[:] = content
        return tensor if order is None else tensor.movedim(list(range(len(order))), order).detach()

    def coded(self, form: str, dtype: str, shape: list[int], *parts: Any) -> Tensor:
        if form == "lossy":
            return expand([self.dense(*part) for part in parts[1:]], parts[0], shape, _DTYPES[dtype])
        indices, values = (self.dense(*part) for part in parts)
        return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True, is_coalesced=True)


def _object(module: str, name: str, is_dict: bool, contents: list[Any] | dict[Any, Any]) -> Any:
    """An instance of a record class that is already loaded here, or of a class that this side sent.

    Nothing is imported and no ``__init__`` runs. Any other object arrives as its bare contents.
    """
    kind: Any = sent_classes.get((module, name))
    if kind is None and module in sys.modules:
        found = vars(sys.modules[module]).get(name)
        if isinstance(found, type) and (dataclasses.is_dataclass(found) or issubclass(found, tuple | Distribution)):
            kind = None if hasattr(found, "__del__") else found
    if isinstance(contents, list):
        if kind is not None and hasattr(kind, "n_fields"):  # torch.return_types
            return kind(contents)
        return tuple.__new__(kind, contents) if kind is not None and issubclass(kind, tuple) else contents
    if kind is None:
        return contents if is_dict else SimpleNamespace(**contents)
    built = (dict if is_dict else object).__new__(kind)
    for key, value in contents.items():
        if is_dict:
            built[key] = value
        else:
            object.__setattr__(built, key, value)
    return built


_BUILDERS: dict[str, Any] = {
    "dtype": _DTYPES.__getitem__,
    "device": torch.device,
    "array": Tensor.numpy,
    "deque": deque,
    "slice": slice,
    "complex": complex,
    "ellipsis": lambda: Ellipsis,
    "object": _object,
}
