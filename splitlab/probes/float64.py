"""A float64 copy of a module or a function, as a plain map from real vectors to one real vector.

Apple's MPS has no float64, so whatever is on it is copied to the CPU.
"""

import contextlib
import copy
import functools
import gc
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from ..core.errors import SplitlabError
from ..core.internals.modes import OperatorMode
from ..core.nest import ATOMS, children, map_tensors, named_in, tensors_in
from ..core.streams import with_same_draws
from ..core.walk import walk
from .gradients import is_continuous

_WIDER = {
    **dict.fromkeys([torch.float16, torch.bfloat16, torch.float32], torch.float64),
    torch.complex64: torch.complex128,
}


class Subject(contextlib.ExitStack):
    """``leaves`` are the tensors to check, by name. Every run starts from the same buffers and random state.

    With ``wide=False`` the copy keeps its own types. While open, modules that ``fn`` closes over run on spare buffers,
    and the copy's original has the copy's parameters: a hook or a lambda in the copy may still refer to it.
    """

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], wide: bool) -> None:
        super().__init__()
        self.wide = wide
        owner = getattr(fn, "__self__", fn)
        self._original = owner if isinstance(owner, nn.Module) else nn.Module()
        self.module = _copy(self._original, wide)
        self._sources: dict[Tensor, Tensor] = dict(
            zip(self.module.parameters(), self._original.parameters(), strict=True)
        )
        if isinstance(owner, nn.Module):
            fn = self.module if owner is fn else fn.__func__.__get__(self.module)  # type: ignore[attr-defined]
        self.fn = fn
        self._buffers: dict[nn.Module, dict[str, Tensor]] = {}
        self._closure = not isinstance(owner, nn.Module)
        self._thread = threading.get_ident()

        marked = any(tensor.requires_grad for tensor in tensors_in((args, kwargs)))

        def copy_input(tensor: Tensor) -> Tensor:
            wanted = tensor.requires_grad if marked else is_continuous(tensor) and tensor.layout == torch.strided
            self._sources[own := _own(tensor, wide)] = tensor
            return own.requires_grad_(wanted)

        self.args, self.kwargs = map_tensors(copy_input, (args, kwargs))
        self.leaves: dict[str, Tensor] = {}
        for name, nest in [*zip(_argument_names(fn, len(args)), self.args, strict=True), *self.kwargs.items()]:
            self.leaves |= dict(named_in(nest, name))
        for name, parameter in self.module.named_parameters():
            self.leaves[f"self.{name}" if name in self.leaves else name] = parameter
        self.leaves = {name: leaf for name, leaf in self.leaves.items() if leaf.requires_grad and leaf.numel()}
        self.outputs: dict[str, Tensor] = {}
        self.draws_random_numbers = False

    def __enter__(self) -> Self:
        self.callback(self._set_buffers, lambda buffer: buffer)
        for module in self.module, self._original, *_modules_behind(self.fn):
            self._adopt(module)
        for part, twin in zip(self._original.modules(), self.module.modules(), strict=True):
            for name, parameter in twin.named_parameters(recurse=False, remove_duplicate=False):
                self.callback(setattr, part, name, getattr(part, name))
                setattr(part, name, parameter)
        if self._closure:
            self.enter_context(nn.modules.module.register_module_forward_pre_hook(self._adopt))
        return self

    def _adopt(self, module: nn.Module, _args: Any = None) -> None:
        if torch.compiler.is_compiling() or module in self._buffers or threading.get_ident() != self._thread:
            return
        for part in (part for part in module.modules() if part not in self._buffers):
            own = part.named_buffers(recurse=False)
            self._buffers[part] = {name: buffer for name, buffer in own if not nn.parameter.is_lazy(buffer)}
            for name, buffer in self._buffers[part].items():
                setattr(part, name, buffer.clone())

    def _set_buffers(self, make: Callable[[Tensor], Tensor]) -> None:
        for module, buffers in self._buffers.items():
            for name, buffer in buffers.items():
                setattr(module, name, make(buffer))

    def run(self) -> Tensor:
        """All outputs, as one vector."""
        self._set_buffers(functools.cache(Tensor.clone))  # A buffer that two modules share stays one tensor.
        args, kwargs = map_tensors(Tensor.clone, (self.args, self.kwargs))  # The function may work in place.
        with _in_float64() if self.wide else contextlib.nullcontext():
            result, drew = with_same_draws(lambda: self.fn(*args, **kwargs), self.leaves.values())
        self.draws_random_numbers |= drew
        self.outputs = {name: tensor for name, tensor in named_in(result, "output") if is_continuous(tensor)}
        if not any(tensor.numel() for tensor in self.outputs.values()):
            what = f"a {result.dtype} tensor of shape {tuple(result.shape)}" if isinstance(result, Tensor) else None
            raise TypeError(
                f"the function returned {what or f'a {type(result).__name__}'}, with no floating-point tensor entry to "
                "differentiate. Return a floating-point tensor, or a nest that holds one."
            )
        return torch.cat([flat(tensor).cpu().double() for tensor in self.outputs.values()])

    def refuse_closures(self, outputs: Tensor) -> None:
        """If ``fn`` uses a tensor in place of our copy of it, both derivatives are zero, and agree."""
        nodes = set(walk([outputs.grad_fn]))
        for name, leaf in self.leaves.items():
            source = self._sources[leaf]
            if get_gradient_edge(leaf).node in nodes or not source.requires_grad:
                continue
            if get_gradient_edge(source).node in nodes:
                raise SplitlabError(
                    f"the function closes over {name}, and never uses the copy that check_gradients varies. Have it "
                    "use its argument, or read a parameter from its module. To check a module, pass the module itself."
                )

    def backward(self, outputs: Tensor, weights: Tensor) -> dict[str, Tensor | None]:
        """The gradient of ``weights @ outputs`` for each leaf, as a vector; None where the graph doesn't reach it."""
        if not outputs.requires_grad:
            return dict.fromkeys(self.leaves)
        weights = weights.masked_fill(outputs.isneginf(), 0)  # A masked logit has no derivative.
        # A custom backward may close over a tensor on MPS, and function modes don't reach backward.
        moved = self.wide and any(tensor.is_mps for tensor in self._sources.values())
        with OperatorMode(_run_off_mps) if moved else contextlib.nullcontext():
            grads = torch.autograd.grad(outputs, list(self.leaves.values()), weights, allow_unused=True)
        return {name: None if g is None else flat(g).cpu() for name, g in zip(self.leaves, grads, strict=True)}

    def run_moved(self, directions: dict[str, Tensor], distance: float) -> Tensor:
        """The outputs with some leaves moved, each along its direction."""
        values = {name: flat(self.leaves[name].data) for name in directions}
        starts = {name: vector.clone() for name, vector in values.items()}
        try:
            for name, vector in values.items():
                vector.add_(directions[name].to(vector.device), alpha=distance)
            return self.run().detach()
        finally:
            for name, vector in values.items():
                vector.copy_(starts[name])


def flat(tensor: Tensor) -> Tensor:
    """A vector of real numbers, two for each complex entry. For a contiguous tensor it is a view."""
    dense = tensor.to_dense().resolve_conj()
    return (torch.view_as_real(dense) if dense.is_complex() else dense).flatten()


@contextlib.contextmanager
def _in_float64() -> Iterator[None]:
    with torch.device("cpu") if torch.get_default_device().type == "mps" else contextlib.nullcontext(), _Widen():
        yield


class _Widen(TorchFunctionMode):
    """Keeps code in float64 that casts with ``.float()``, makes float32 tensors or closes over them."""

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func in (Tensor.float, Tensor.half, Tensor.bfloat16):
            func = Tensor.double
        name = getattr(func, "__name__", "")
        written = name.startswith("__set") or (name.endswith("_") and not name.endswith("__"))
        args = (*args[:written], *map(_widen, args[written:]))
        return _widen(func(*args, **{key: _widen(value) for key, value in (kwargs or {}).items()}))


def _widen(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_widen, value))
    if isinstance(value, torch.dtype):
        return _WIDER.get(value, value)
    value = _off_mps(value)
    return value.to(_WIDER[value.dtype]) if isinstance(value, Tensor) and value.dtype in _WIDER else value


def _off_mps(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.cpu() if value.is_mps else value
    if isinstance(value, torch.device | str) and str(value) in ("mps", "mps:0"):
        return type(value)("cpu")
    return type(value)(map(_off_mps, value)) if type(value) in (list, tuple) else value


def _run_off_mps(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return operator(*_off_mps(args), **{key: _off_mps(value) for key, value in kwargs.items()})


def _own(tensor: Tensor, wide: bool) -> Tensor:
    data = _widen(tensor.detach()) if wide else tensor.detach()
    return data.clone(memory_format=torch.contiguous_format) if data.layout == torch.strided else data.clone()


def _copy(module: nn.Module, wide: bool) -> nn.Module:
    # deepcopy refuses a tensor that has a graph, such as a cached activation.
    held = (tensor for part in module.modules() for tensor in tensors_in(vars(part)) if not tensor.is_leaf)
    twin = copy.deepcopy(module, {id(tensor): tensor.detach().clone() for tensor in held})
    for name, tensor in [*twin.named_parameters(), *twin.named_buffers()]:
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} has no shape yet. Run the module once before you check it.")
        trainable = tensor.requires_grad
        tensor.detach_().data = _own(tensor, wide)  # A copied ScriptModule's weights have a graph to the original's.
        tensor.requires_grad_(trainable)
    return twin


def _modules_behind(value: Any, depth: int = 4) -> list[nn.Module]:
    """The modules that a function closes over. It may call their methods, which no hook would hear."""
    if isinstance(value, nn.Module):
        return [value]
    if inspect.isfunction(value):
        cells = gc.get_referents(*value.__closure__ or ())
        parts = [*cells, value.__defaults__, *map(value.__globals__.get, value.__code__.co_names)]
    elif isinstance(value, functools.partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    else:
        parts = [value.__self__, value.__func__] if inspect.ismethod(value) else list(children(value).values())
    holders = [part for part in parts if depth and type(part) not in ATOMS]
    return [module for holder in holders for module in _modules_behind(holder, depth - 1)]


def _argument_names(fn: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(fn.forward if isinstance(fn, nn.Module) else fn).parameters.values())
    except (TypeError, ValueError):  # torch's built-in functions have no signature.
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return (names + ["input" if count == 1 else f"input{index}" for index in range(len(names), count)])[:count]
