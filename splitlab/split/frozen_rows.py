"""Take a batch apart by rows, and test that a function treats each row on its own."""

import contextlib
import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.boundary import Boundary
from ..core.errors import SplitlabError
from ..core.nest import map_tensors, tensors_in
from ..core.streams import with_same_draws
from .frozen_backend import WHOLE_BATCH, BackEnd


def count_rows(args: tuple[Any, ...]) -> int:
    """The length that all tensors in ``args`` share."""
    first = next((tensor for tensor in tensors_in(args[0]) if tensor.dim()), None)
    if first is None:
        raise TypeError(f"z is a {type(args[0]).__name__} with no rows. Pass the front's output for a batch.")
    rows = len(first)
    for number, arg in enumerate(args):
        name = f"argument {number} after z" if number else "z"
        tensors = tensors_in(arg)
        if not tensors and isinstance(arg, list | tuple | np.ndarray) and np.iterable(arg) and len(arg) == rows:
            raise TypeError(
                f"{name} is a {type(arg).__name__} with an item for each row, but only tensors are split into chunks. "
                "Pass a tensor, or pass torch.arange(len(z)) and look the items up inside fn."
            )
        for tensor in tensors:
            if tensor.shape[:1] != (rows,) and (tensor.dim() or tensor.requires_grad):
                raise ValueError(
                    f"{name} has a tensor of shape {tuple(tensor.shape)}, but z has {rows} rows. The batch must be "
                    "the first dimension. For a tensor t that all rows share, pass t.expand(len(z), *t.shape)."
                )
    return rows


def take_rows(args: tuple[Any, ...], rows: Tensor) -> Boundary:
    """A new graph from copies of those rows, since the function may work in place. A scalar is every row's."""

    @functools.cache  # A tensor that is passed twice stays one tensor.
    def take(tensor: Tensor) -> Tensor:
        if not tensor.dim():
            return tensor.clone()
        return tensor.detach()[rows].requires_grad_(tensor.requires_grad and torch.is_grad_enabled())

    return Boundary(map_tensors(take, args), copy=False)


def check_rows_are_independent(back_end: BackEnd, args: tuple[Any, ...], losses: Tensor, chunk_size: int) -> None:
    """Run a few rows again, in other company and in a group of another size. Their losses must stay the same."""
    if len(losses) < 2:
        return
    rows = torch.tensor([len(losses) - 1, 0, len(losses) // 2][: 3 if chunk_size == 2 else 2])

    def run(rows: Tensor) -> tuple[Tensor, bool]:
        return with_same_draws(lambda: _values(back_end, args, rows), [losses, *tensors_in(args)])

    # Kernels round differently at another batch size. CUDA's float32 kernels may use ten bits, as float16 does.
    eps = max((torch.finfo(dtype).eps for dtype in back_end.dtypes), default=torch.finfo(torch.bfloat16).eps)
    rounding = 1e-3 if eps < 1e-6 and losses.is_cpu else 0.1
    expected = losses.cpu().double()
    size = float(expected.abs().nan_to_num(0, 0).max())
    again, random = run(rows)
    shifts = (again - expected[rows]).abs().nan_to_num(0)
    worst = int(shifts.argmax())
    if shifts[worst] <= 1e-5 * size:
        return

    # At one batch size, and with the same random numbers, even half precision and dropout repeat themselves.
    row, first = int(rows[worst]), float(again[worst])
    alone = float(run(rows[worst].repeat(len(rows)))[0][worst])
    if abs(alone - first) > rounding / 100 * size:
        cause, second = "the other rows", alone
    elif not random and shifts[worst] > rounding * size + 8 * eps:
        cause, second = "the other rows, their number or its position", float(expected[row])
    else:
        return
    if float(run(rows)[0][worst]) == first:  # Otherwise it has a randomness of its own, which proves nothing.
        raise SplitlabError(
            f"the loss of row {row} depends on {cause}: it was {first:.6g} in one group of rows and {second:.6g} in "
            "another, so chunks would change the result. Look in fn for a mean, softmax or len() over the batch, or a "
            f"layer without batch_first. Move that step out of fn; {WHOLE_BATCH} "
            "If it is only rounding, pass check=False."
        )


def _values(back_end: BackEnd, args: tuple[Any, ...], rows: Tensor) -> Tensor:
    """The losses of ``rows``, with nothing saved for backward. Under no_grad some layers would take another path."""

    def run() -> Tensor:
        return back_end.run(take_rows(args, rows).value, len(rows)).detach().cpu().double()

    def dropped(_: None) -> Tensor:
        raise RuntimeError("nothing was saved")

    # A function that takes a gradient of its own fails here, and runs again with its saved tensors.
    with contextlib.suppress(RuntimeError), torch.autograd.graph.saved_tensors_hooks(lambda _: None, dropped):
        return run()
    return run()
