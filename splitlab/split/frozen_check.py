"""Test by experiment that a function treats each row on its own, forward and backward."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..core.boundary import grad_sources
from ..core.errors import SplitlabError
from ..core.nest import tensors_in
from ..core.streams import with_same_draws
from .frozen_backend import WHOLE_BATCH, BackEnd
from .frozen_rows import RowGradients, cut_rows

# Powers of two change no rounding. These are large enough to meet any clipping, and negative as a GAN's are.
_WEIGHTS = torch.tensor([-256.0, -1024.0, -512.0, -256.0])
_STEERING = {Tensor.register_hook, Tensor.detach, Tensor.detach_, torch.detach, Tensor.item, Tensor.__float__}
_STEERING |= {Tensor.data.__get__, Tensor.grad_fn.__get__}  # type: ignore[attr-defined, union-attr]


def check_rows(back_end: BackEnd, args: Any, losses: Tensor, gradients: RowGradients, sizes: set[int]) -> None:
    """Run a few rows again, in other company and in a group of none of the chunks' ``sizes``. Nothing may change."""
    count = len(losses)
    group = 1 if count == 1 else min({2, 3, 4} - sizes)
    rows = torch.tensor([count - 1, 0, count // 2, count // 4][:group])
    steering = _Steering()
    fault = _loss_fault(back_end, args, rows, losses, steering if gradients.grads and not back_end.opaque else None)
    if fault:  # Make sure without the mode, under which attention leaves a fast path that pads differently.
        fault = _loss_fault(back_end, args, rows, losses, None)
    # Backward is the true derivative unless something steers it. Only then is it worth the memory of several rows.
    if not fault and gradients.grads and (back_end.opaque or steering.seen):
        fault = _gradient_fault(back_end, args, rows, gradients)
    if fault:
        raise SplitlabError(
            f"{fault} Move that step out of fn; {WHOLE_BATCH} If it is only rounding, pass check=False."
        )


class _Steering(TorchFunctionMode):
    """Notices a hook, a detach or a ``no_grad`` on a tensor that needs a gradient."""

    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling() and (func in _STEERING or not torch.is_grad_enabled()):
            self.seen |= bool(grad_sources(args))
        return func(*args, **(kwargs or {}))


def _loss_fault(back_end: BackEnd, args: Any, rows: Tensor, losses: Tensor, mode: _Steering | None) -> str | None:
    def run(rows: Tensor) -> tuple[Tensor, bool]:
        return with_same_draws(lambda: _values(back_end, args, rows, mode), [losses, *tensors_in(args)])

    rounding = 1e-3 if back_end.eps < 1e-6 and losses.is_cpu else 0.1  # CUDA's float32 kernels may use ten bits.
    expected = losses.cpu().double()
    size = float(expected.abs().nan_to_num(0, 0).max())
    again, random = run(rows)
    shifts = (again - expected[rows]).abs().nan_to_num(0)
    worst = int(shifts.argmax())
    if shifts[worst] <= 1e-5 * size:
        return None

    # Kernels round differently at another batch size. At one size, even half precision and dropout repeat themselves.
    row, first = int(rows[worst]), float(again[worst])
    alone = float(run(rows[worst].repeat(len(rows)))[0][worst])
    if abs(alone - first) > rounding / 100 * size:
        cause, second = "the other rows", alone
    elif not random and shifts[worst] > rounding * size + 8 * back_end.eps:
        cause, second = "the other rows, their number or its position", float(expected[row])
    else:
        return None
    if float(run(rows)[0][worst]) != first:
        return None  # It has a randomness of its own, which proves nothing.
    return (
        f"the loss of row {row} depends on {cause}: it was {first:.6g} in one group of rows and {second:.6g} in "
        "another, so chunks would change the result. Look in fn for a mean, softmax or len() over the batch, or a "
        "layer without batch_first."
    )


def _values(back_end: BackEnd, args: Any, rows: Tensor, mode: _Steering | None) -> Tensor:
    """The losses of ``rows``, with nothing saved for backward. Under no_grad some layers would take another path."""

    def run() -> Tensor:
        return back_end.run(cut_rows(args, rows).value, len(rows), mode).detach().cpu().double()

    def dropped(_: None) -> Tensor:
        raise RuntimeError("nothing was saved")

    # A function that takes a gradient of its own fails here, and runs again with its saved tensors.
    with contextlib.suppress(RuntimeError), torch.autograd.graph.saved_tensors_hooks(lambda _: None, dropped):
        return run()
    return run()


def _gradient_fault(back_end: BackEnd, args: Any, rows: Tensor, gradients: RowGradients) -> str | None:
    """Whatever weights the losses get later, a row's gradient must be its own weight times the stored one."""

    def flat(grads: list[Tensor]) -> Tensor:
        return torch.cat([grad.reshape(len(grad), -1).cpu() for grad in grads], dim=1)

    def measure(rows: Tensor, weights: Tensor) -> Tensor:
        boundary = cut_rows(args, rows)
        losses, found = back_end.run(boundary.value, len(rows)), RowGradients(boundary.sources)
        found.add(slice(None), losses * weights.to(losses.device), boundary, torch.float16 in back_end.dtypes)
        grads = [found.grads.get(index, torch.zeros_like(boundary.sources[index])) for index in gradients.grads]
        return flat(grads) / weights[:, None]

    def run(rows: Tensor, weights: Tensor) -> tuple[Tensor, bool]:
        return with_same_draws(lambda: measure(rows, weights), tensors_in(args))

    stored, weights = flat([grad[rows] for grad in gradients.grads.values()]), _WEIGHTS[: len(rows)]
    weighted, random = run(rows, weights)
    sizes = torch.maximum(stored.norm(dim=1), weighted.norm(dim=1))
    precise = back_end.eps < 1e-6
    rounding = (1e-4 if precise and tensors_in(args)[0].is_cpu else 0.02) * sizes.max()
    shifts = (weighted - stored).norm(dim=1)
    worst = int(shifts.argmax())
    if not shifts[worst] > rounding:  # What isn't finite tells nothing.
        return None

    def shift_in(rows: Tensor, weights: Tensor) -> Tensor:
        return (run(rows, weights)[0] - weighted)[worst].norm()

    # At another batch size, rounding may switch a ReLU and so change much of one row's gradient, but hardly of all.
    by_number = precise and not random and (shifts > 0.15 * sizes + 8 * back_end.eps).all()
    if not (by_number or shift_in(rows[worst].repeat(len(rows)), torch.ones(len(rows))) > rounding):
        return None
    if shift_in(rows, weights) > rounding / 2:
        return None  # It has a randomness of its own.
    return (
        f"the gradient of row {int(rows[worst])} changes with the other rows, their number or the losses' weights, so "
        "chunks would change it. Look in fn for a hook, an autograd.Function or a detach() that mixes, clips or "
        "normalizes gradients."
    )
