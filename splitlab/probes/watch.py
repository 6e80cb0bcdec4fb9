"""See the gradients that backward computes and drops."""

import functools
import itertools
import weakref
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..core.internals.arrivals import has_values, in_backward, in_evaluation, on_gradient
from ..core.internals.observing import in_transform
from ..core.nest import named_in, tensors_in
from ..graphs.hooks import Passing
from .gradients import Gradients, Kind, Row, all_finite, entries, is_continuous, one_line


def watch(target: Any = None, /, *, live: bool = False, **named: Any) -> "Watch":
    """Collect the gradients of tensors, and of a module's parameters and each of its submodules' outputs.

    Submodules' outputs are seen if the forward pass runs inside the block. ``live=True`` prints each gradient as it
    arrives. Watching starts with this call, so at a debugger's prompt it needs no ``with``; ``close()`` ends it.

    >>> w = torch.tensor([1.0, 2.0], requires_grad=True)
    >>> h, unused = w * 3, w + 1
    >>> with watch(h=h, unused=unused) as grads:
    ...     h.square().sum().backward()
    >>> grads["h"]
    tensor([ 6., 12.])
    >>> grads
    gradient of  shape  min  max  mean  norm
    h            (2,)     6   12     9  13.4
    unused       (2,)     -    -     -     -  never arrived
    """
    if not isinstance(live, bool):
        raise TypeError(f"live must be True or False, not a {type(live).__name__}. Watch it under another name.")
    if isinstance(target, dict):
        target, named = None, {str(name): value for name, value in target.items()} | named
    targets = named if target is None else {"": target} | named
    if not targets:
        raise TypeError("there is nothing to watch. Pass a module, or tensors by name: watch(model, h=h).")
    for name, value in targets.items():
        if not isinstance(value, nn.Module) and not tensors_in(value):
            what = name or "the first argument"
            raise TypeError(f"{what} is a {type(value).__name__}. Pass a module, a tensor or a nest of tensors.")
    return Watch(targets, live)


@dataclass
class _Calls:
    """One module's calls since the latest backward. Each call has its rows, by their place in the output."""

    name: str
    rows: list[dict[str, Row]] = field(default_factory=list)
    arrivals: int = 0  # The watch's count at the latest call.
    with_grad: bool = False
    recomputed: bool = False  # Whether a reentrant checkpoint has run it again.


class Watch(Gradients):
    """The hooks behind :func:`watch`."""

    def __init__(self, targets: dict[str, Any], live: bool) -> None:
        super().__init__()
        self._live = live
        self._arrivals = 0
        self._modules: list[_Calls] = []
        self._lazy: list[tuple[Row, Tensor]] = []  # Parameters that have no shape yet.
        self._handles: list[RemovableHandle] = []
        for name, value in targets.items():
            if not isinstance(value, nn.Module):
                for path, tensor in named_in(value, name or "tensor"):
                    self._add(path, "tensor", tensor)
        for prefix, model in targets.items():
            if isinstance(model, nn.Module):
                self._add_model(prefix, model)

    def close(self) -> None:
        """Remove every hook. What has arrived stays readable."""
        for row in self._rows.values():
            row.unhook()
        while self._handles:
            self._handles.pop().remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _add_model(self, prefix: str, model: nn.Module) -> None:
        for name, parameter in model.named_parameters(prefix):
            row = self._add(name, "parameter", parameter)
            if nn.parameter.is_lazy(parameter):
                self._lazy.append((row, parameter))
        for name, module in model.named_modules(prefix=prefix):
            if not isinstance(module, torch.jit.ScriptModule):  # It takes no hooks.
                self._modules.append(_Calls(name or type(module).__name__))
                hook = Passing(functools.partial(self._called, self._modules[-1]))
                self._handles.append(module.register_forward_hook(hook))

    def _add(self, name: str, kind: Kind, tensor: Tensor) -> Row:
        names = itertools.chain([name], (f"{name}#{number}" for number in itertools.count(2)))
        name = next(name for name in names if name not in self._rows)
        row = self._rows[name] = Row(name, kind, (), tensor.requires_grad)
        if not nn.parameter.is_lazy(tensor):
            self._listen(row, tensor)
        return row

    def _listen(self, row: Row, tensor: Tensor) -> None:
        row.shape = () if tensor.is_nested else tuple(tensor.shape)
        leaf = weakref.ref(tensor) if tensor.is_leaf else None
        hear = functools.partial(self._arrive, row, leaf)
        if tensor.requires_grad:
            row.handles += on_gradient(tensor, hear)
        elif row.kind == "parameter" and is_continuous(tensor) and not tensor.is_inference():
            # It may be thawed inside the block. It takes a hook only while thawed, and then keeps it.
            row.handles += on_gradient(tensor.requires_grad_(True), hear)
            tensor.requires_grad_(False)

    def _called(self, calls: _Calls, _module: nn.Module, _args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and in_transform():
            return  # These outputs are stand-ins, whose gradients can't be read.
        waiting, self._lazy = self._lazy, []
        for row, parameter in waiting:
            if nn.parameter.is_lazy(parameter):
                self._lazy.append((row, parameter))
            else:
                self._listen(row, parameter)
        outputs = {path: tensor for path, tensor in named_in(output) if is_continuous(tensor)}
        if in_backward():
            # A reentrant checkpoint's first run had no graph: the gradient comes to the recomputed output.
            for path, tensor in outputs.items():
                first = next((rows[path] for rows in calls.rows if path in rows), None)
                if tensor.requires_grad and first and not calls.with_grad:
                    first.handles += on_gradient(tensor, functools.partial(self._arrive_recomputed, calls, path))
                    calls.recomputed = True
            return
        if (calls.with_grad and not torch.is_grad_enabled()) or (calls.recomputed and in_evaluation()):
            return  # An evaluation leaves the training step's rows as they are.
        if (calls.arrivals, calls.with_grad) != (self._arrivals, torch.is_grad_enabled()):
            for row in (row for rows in calls.rows for row in rows.values()):
                self._rows.pop(row.name).unhook()
            calls.rows, calls.arrivals, calls.with_grad = [], self._arrivals, torch.is_grad_enabled()
        name = f"{calls.name}#{len(calls.rows) + 1}" if calls.rows else calls.name
        calls.rows.append({path: self._add(name + path, "output", tensor) for path, tensor in outputs.items()})

    def _arrive_recomputed(self, calls: _Calls, path: str, grad: Tensor | None) -> None:
        waiting = (rows[path] for rows in reversed(calls.rows) if path in rows and not rows[path].arrived)
        if row := next(waiting, None):
            self._arrive(row, None, grad)

    def _arrive(self, row: Row, leaf: "weakref.ref[Tensor] | None", grad: Tensor | None) -> None:
        self._arrivals += 1
        row.arrived = True
        if grad is None or not has_values(grad):
            row.grad = grad
        else:
            grad = grad.float() if grad.itemsize == 1 else grad  # float8 has no arithmetic.
            # Gradients add up as they do in .grad, and zero_grad starts a leaf's afresh.
            if row.grad is None or (leaf and _cleared(leaf())):
                row.grad = grad.clone()
            else:  # A dense tensor must come first in a sum.
                row.grad = row.grad + grad if row.grad.layout == torch.strided else grad + row.grad
            if self.first_nonfinite is None and not all_finite(grad):
                self.first_nonfinite = row.name
        if self._live:
            print(one_line(replace(row, grad=grad)), flush=True)

    def _hints(self) -> list[str]:
        hints = super()._hints()
        if not self._arrivals:
            hints.append("No gradient has arrived: backward must run while the watch is open.")
        if self._modules and not any(calls.rows for calls in self._modules):
            hints.append("To see each submodule's output too, run the forward pass inside the block.")
        return hints


def _cleared(leaf: Tensor | None) -> bool:
    return leaf is not None and (leaf.grad is None or not entries(leaf.grad).any())
