"""Names for outputs, tensors and modules."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from ..core.internals.compiling import COMPILED_CHILD
from ..core.nest import named_in

Model = nn.Module | Mapping[str, nn.Module | Tensor] | None


def named_outputs(nest: Any) -> Iterator[tuple[str, Tensor]]:
    """The tensors in ``nest``, with short names such as ``losses.depth`` or ``output[0]``. A bare tensor has none."""

    def step(name: str, _container: Any, key: Any) -> str:
        return f"{name or 'output'}[{key}]" if isinstance(key, int) else _join(name, str(key))

    return named_in(nest, step=step)


def _entries(model: Model) -> Mapping[str, nn.Module | Tensor]:
    entries = {"": model} if isinstance(model, nn.Module) else {} if model is None else model
    if not isinstance(entries, Mapping):
        raise TypeError(
            f"model is a {type(model).__name__}. Pass a module, or a dict of names to modules or tensors. "
            "Several outputs go together in the first argument: graph([a, b])."
        )
    for name, value in entries.items():
        if not isinstance(value, nn.Module | Tensor):
            raise TypeError(f"model[{name!r}] is a {type(value).__name__}. Each value must be a module or a tensor.")
    return {str(name): value for name, value in entries.items()}


def named_modules(model: Model) -> Iterator[tuple[str, nn.Module]]:
    """Every module under each of its names. A bare model's own name is empty."""
    for prefix, value in _entries(model).items():
        if isinstance(value, nn.Module):
            for name, module in value.named_modules(remove_duplicate=False):
                yield _join(prefix, *(part for part in name.split(".") if part != COMPILED_CHILD)), module


def named_tensors(model: Model) -> Iterator[tuple[str, Tensor]]:
    """The tensors given by name, then every parameter and buffer under each of its names."""
    yield from ((name, value) for name, value in _entries(model).items() if isinstance(value, Tensor))
    for prefix, module in named_modules(model):
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if not nn.parameter.is_lazy(tensor):
                yield _join(prefix, name), tensor


def _join(*parts: str) -> str:
    return ".".join(filter(None, parts))
