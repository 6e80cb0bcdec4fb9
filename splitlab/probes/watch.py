"""See the gradients that backward computes and drops."""

import contextlib
import fnmatch
import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.nn.modules.lazy import LazyModuleMixin

from ..core.errors import did_you_mean
from ..core.internals.arrivals import ArrivedGrad, on_gradient
from ..core.internals.nodes import shape_of
from ..core.internals.tensors import has_values
from ..core.nest import named_in, tensors_in
from ..core.text import listing
from ..graphs.hooks import hook_calls
from ..graphs.labels import counted
from .gradients import Kind, Stats, Watched, all_finite, is_continuous
from .outputs import ModuleOutputs, unused_name
from .table import one_line, table_lines

if TYPE_CHECKING:
    from ..core.style import Plot


def watch(
    target: Any = None, /, *, only: str | Iterable[str] | None = None, live: bool = False, **named: Any
) -> "Watch":
    """Collect the gradients of tensors, and of a module's parameters and each of its submodules' outputs.

    Submodules' outputs are seen if the forward pass runs inside the block. ``only`` picks submodules and parameters by
    a glob such as ``"*.lora_*"``, or by several. ``live=True`` prints each gradient as it arrives. Watching starts with
    this call, so at a debugger's prompt it needs no ``with``; ``close()`` ends it.

    >>> import torch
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
    models = [(prefix, model) for prefix, model in targets.items() if isinstance(model, nn.Module)]
    tensors = [pair for name, value in targets.items() for pair in named_in(value, name or "tensor")]
    parameters = [pair for prefix, model in models for pair in model.named_parameters(prefix)]
    modules = [
        (name or type(m).__name__, m) for prefix, model in models for name, m in model.named_modules(prefix=prefix)
    ]
    picked = _matching(only, [name for name, _ in (*modules, *parameters)])

    result = Watch(live)
    for name, tensor in tensors:
        result._add_tensor(name, "tensor", tensor)
    for name, parameter in parameters:
        if name in picked:
            result._add_tensor(name, "parameter", parameter)
    result._add_modules(modules, picked, [model for _, model in models])
    return result


def _matching(only: str | Iterable[str] | None, names: list[str]) -> set[str]:
    """The names that ``only`` picks."""
    if only is None:
        return set(names)
    globs = list(only) if isinstance(only, Iterable) and not isinstance(only, str | Tensor) else [only]
    if not globs or not all(isinstance(glob, str) for glob in globs):
        raise TypeError("only must be a glob such as '*.lora_*', or a list of them. Watch a tensor under another name.")
    if not names:
        raise TypeError("only picks among a module's submodules and parameters, and no module was passed.")
    picked: set[str] = set()
    for glob in map(str, globs):
        if not (found := [name for name in names if name == glob or fnmatch.fnmatchcase(name, glob)]):
            hint = f" Did you mean '*{glob}*'?" if any(glob in name for name in names) else did_you_mean(glob, names)
            raise ValueError(f"only={glob!r} matches no whole name.{hint} The names are {listing(names, 8)}.")
        picked.update(found)
    return picked


class Watch(Mapping[str, Tensor | None]):
    """Each watched name's gradient, or None if none arrived, or only a batched one."""

    def __init__(self, live: bool) -> None:
        self._live = live
        self._lasting: dict[str, Watched] = {}  # Tensors and parameters, which are the same in each step.
        self._outputs = ModuleOutputs(self._arrive)
        self._first_nonfinite: Watched | None = None
        self._hooks = contextlib.ExitStack()
        self._lazy: list[tuple[Watched, Tensor]] = []  # Parameters that have no shape yet.
        self._frozen: list[Watched] = []

    def close(self) -> None:
        """Remove every hook. What has arrived stays readable."""
        self._hooks.close()
        self._outputs.unhook()
        self._note_thawed()
        self._frozen.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getitem__(self, name: str) -> Tensor | None:
        if name not in self._rows:
            hints = "".join(f" {hint}" for hint in self._hints())
            raise KeyError(f"{name!r} is not watched.{did_you_mean(name, self)} Watched: {listing(self)}.{hints}")
        return self._rows[name].grad

    def __iter__(self) -> Iterator[str]:
        return (name for name, row in self._rows.items() if not row.left_out)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, name: object) -> bool:
        return name in self._rows and not self._rows[str(name)].left_out

    @property
    def stats(self) -> dict[str, Stats]:
        """The table's figures, by name."""
        return {name: self._rows[name].stats() for name in self}

    @property
    def never_arrived(self) -> list[str]:
        """The names that got no gradient."""
        return [name for name in self if not self._rows[name].arrived]

    @property
    def left_out(self) -> list[str]:
        """The parameters and outputs that don't require a gradient."""
        return [name for name, row in self._rows.items() if row.left_out]

    @property
    def first_nonfinite(self) -> str | None:
        """The name at which a NaN or inf first arrived, in any step."""
        return self._first_nonfinite.name if self._rows and self._first_nonfinite else None  # _rows settles the names.

    def plot(self, ax: Any = None) -> "Plot":
        """The gradient's flow: each norm on a log scale, in the order of the forward pass.

        Outputs and parameters get a panel each, or share ``ax`` if you pass one. In a deep stack, each part of a
        block gets a short line of its own, from the first block to the last.
        """
        from .plots import plot_flow

        return plot_flow(self.stats, ax)

    def table(self, fold: bool = True) -> str:
        """What ``print`` shows. In a long table, repeated blocks share a line, unless ``fold`` is false."""
        return "\n".join(table_lines(self.stats, fold) + self._hints())

    __repr__ = table

    def _hints(self) -> list[str]:
        """Sentences for the foot of the table."""
        outputs, shown = self._outputs, self._outputs.shown()
        kinds = Counter(row.kind for row in self._rows.values() if row.left_out)
        counts = " and ".join(counted(count, kind) for kind, count in kinds.items())
        visible = set(self._rows.values())
        missed = [each for each in outputs.latest.values() if each.with_grad and not each.reached]
        hints = {
            f"The first NaN or inf arrived at {self.first_nonfinite}.": self.first_nonfinite,
            f"Left out, since requires_grad is False: {counts}. Their names are in left_out.": counts,
            "No gradient has arrived: backward must run while the watch is open.": not outputs.now,
            "To see each submodule's output too, run the forward pass inside the block.": outputs.wanted and not shown,
            "A forward pass that no backward reached is left out. If it is an evaluation, use no_grad.": any(
                row not in visible for each in missed for _, row in each.outputs
            ),
        }
        return [hint for hint, applies in hints.items() if applies]

    @functools.cached_property
    def _rows(self) -> dict[str, Watched]:
        """Tensors, then outputs, then parameters, those that are left out too. A call or a gradient resets it."""
        self._note_thawed()
        tensors = {name: row for name, row in self._lasting.items() if row.kind == "tensor"}
        return tensors | self._outputs.rows(taken=self._lasting) | self._lasting

    def _note_thawed(self) -> None:
        for row in self._frozen:
            row.requires_grad |= getattr(row.leaf(), "requires_grad", False)

    def _add_tensor(self, name: str, kind: Kind, tensor: Tensor) -> None:
        row = Watched(unused_name((name, ""), 1, self._lasting), kind, tensor)
        self._lasting[row.name] = row
        self._hook(row, tensor)

    def _hook(self, row: Watched, tensor: Tensor) -> None:
        if nn.parameter.is_lazy(tensor):
            self._lazy.append((row, tensor))
        elif (
            row.kind == "parameter" and not tensor.requires_grad and is_continuous(tensor) and not tensor.is_inference()
        ):
            # It may be thawed inside the block. It takes a hook only while thawed, and then keeps it.
            self._hook(row, tensor.requires_grad_(True))
            tensor.requires_grad_(False)
            self._frozen.append(row)
        elif tensor.requires_grad:
            row.shape = shape_of(tensor) or ()
            for handle in on_gradient(tensor, functools.partial(self._arrive, row)):
                self._hooks.enter_context(handle)

    def _add_modules(self, modules: list[tuple[str, nn.Module]], picked: set[str], roots: list[nn.Module]) -> None:
        self._outputs.wanted = {name for name, m in modules if name in picked and not isinstance(m, ScriptModule)}
        hooked = [(name, m) for name, m in modules if name in picked or m in roots or isinstance(m, LazyModuleMixin)]
        hook_calls(hooked, self._outputs.enter, self._leave, self._hooks)

    def _leave(self, *call: Any) -> None:
        vars(self).pop("_rows", None)
        self._outputs.leave(*call)
        waiting, self._lazy = self._lazy, []
        for row, parameter in waiting:
            self._hook(row, parameter)

    def _arrive(self, row: Watched, arrival: ArrivedGrad) -> None:
        vars(self).pop("_rows", None)
        self._outputs.now += 1
        grad, row.via_base = arrival
        grad = grad.float() if grad is not None and grad.itemsize == 1 else grad  # float8 has no arithmetic.
        row.add(grad)
        if self._first_nonfinite is None and grad is not None and has_values(grad) and not all_finite(grad):
            self._first_nonfinite = row
        if self._live:
            print(one_line(row.name, row.stats_of(grad)), flush=True)
