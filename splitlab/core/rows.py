"""The experiment that asks whether a function treats each row of a batch by itself.

Micro-batches and ``frozen_loss`` run a batch in parts, which is exact only if it does. Then row ``a`` has one result,
whatever is beside it::

    f([a, b])                  the results to compare with
    f([a, a]), f([b, b])       the same size and place, with other values beside it
    f([a, a, a, a, a, ...])    another size, and every place

The first comparison finds a mean or a softmax over the batch. The second finds a division by ``len(x)``, and a layer
that has room for only so many rows: copies of one row all go to the same expert of a mixture.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .noise import fixed_noise
from .streams import with_same_draws

ON_VALUES = "the other rows"
ON_PLACE = "the other rows, their number or its position"
_PICKS = re.compile(r"aten::(arg(max|min|sort)|topk|sort|(max|min)\.dim|multinomial)")


class Tolerance(NamedTuple):
    """What rounding may do to a row: change it by ``relative`` times the norm of the largest, plus ``absolute``."""

    relative: float
    absolute: float = 0.0

    def allows(self, found: Tensor, expected: Tensor) -> bool:
        limit = self.relative * _largest_row(_numbers(expected)) + self.absolute
        return found.shape == expected.shape and not _largest_row(_numbers(found) - _numbers(expected)) > limit


def _numbers(result: Tensor) -> Tensor:
    return result.to_dense().to(torch.promote_types(result.dtype, torch.float32))


def _largest_row(rows: Tensor) -> float:
    """Entries that aren't finite tell nothing, so they count as 0."""
    return float(rows.nan_to_num(0, 0, 0).reshape(len(rows), -1).norm(dim=1).max()) if rows.numel() else 0.0


def find_dependence(
    run: Callable[[Tensor], list[Tensor]], rows: Tensor, sizes: Iterable[int], same_size: Tolerance, any_size: Tolerance
) -> str | None:
    """What a row's result depends on besides that row, or None. It uses up no random numbers.

    ``run(indices)`` gives the results for those rows of the batch. It is tried on ``rows``, and on each number of
    copies in ``sizes``. Kernels round differently at another batch size, which is why there are two tolerances.

    >>> x, rounding = torch.arange(8.0), Tolerance(1e-5)
    >>> for f in (torch.sin, lambda x: x - x.mean(), lambda x: x / len(x)):
    ...     print(find_dependence(lambda rows: [f(x[rows])], torch.tensor([1, 7]), [8], rounding, rounding))
    None
    the other rows
    the other rows, their number or its position
    """

    def results(indices: Tensor) -> list[Tensor]:
        with fixed_noise():
            return with_same_draws(lambda: run(indices), [])[0]

    together, count = results(rows), len(rows)
    among_copies = [
        [result.tensor_split(count)[place] for result in results(row.repeat(count))] for place, row in enumerate(rows)
    ]
    joined = [torch.cat(pieces) for pieces in zip(*among_copies, strict=True)]
    if not all(map(same_size.allows, joined, together)):
        return ON_VALUES
    for size in sizes:
        expected = (torch.cat([piece] * size) for piece in among_copies[0])
        if not all(map(any_size.allows, results(rows[0].repeat(size)), expected)):
            return ON_PLACE
    return None


def is_a_choice(operator: Any, args: tuple[Any, ...]) -> bool:
    """Whether this ATen call picks among real numbers, or counts off rows, as a mixture of experts' router does.

    An expert may have a fixed capacity, which a few rows don't reach. So a function that makes such a call has to be
    tried at the size of the whole batch, however dear that is.
    """
    name = operator.name()
    if name == "aten::cumsum":
        return args[1] % max(1, args[0].dim()) == 0
    return name == "aten::nonzero" or (bool(_PICKS.match(name)) and args[0].is_floating_point())
