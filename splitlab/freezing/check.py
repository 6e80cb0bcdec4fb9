"""Test that ``fn`` treats each row by itself, forward and backward.

A few rows run again, in a group of their own. If they give what their chunks gave, that is the end of it. If not, the
cause may be only dropout or rounding, and the experiment in ``core/rows.py`` decides.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..core.boundary import grad_sources
from ..core.errors import SplitlabError
from ..core.internals.compiling import eager_only
from ..core.internals.modes import FunctionWatcher, OperatorMode
from ..core.nest import tensors_in
from ..core.rows import ON_PLACE, Tolerance, find_dependence, is_a_choice
from ..core.streams import with_same_draws
from .backend import WHOLE_BATCH, BackEnd
from .chunks import RowGradients, cut_rows

# Powers of two change no rounding. These are large enough to meet any clipping, and negative as a GAN's are.
_WEIGHTS = torch.tensor([-256.0, -1024.0, -512.0, -256.0], device="cpu")
_CHANGE_BACKWARD = {
    *(Tensor.register_hook, Tensor.detach, Tensor.detach_, torch.detach, Tensor.item, Tensor.__float__),
    *(Tensor.data.__get__, Tensor.grad_fn.__get__),  # type: ignore[attr-defined, union-attr]
}
_WAY_OUT = f"Move that step out of fn; {WHOLE_BATCH} If it is only rounding, pass check=False."


class RowTrial:
    """A forward pass on a few of the ``candidates``, out of order, in a group whose size no chunk has."""

    def __init__(self, back_end: BackEnd, args: Any, candidates: Tensor, chunk_sizes: set[int]) -> None:
        self.back_end, self.args, count = back_end, args, len(candidates)
        size = 1 if count == 1 else min({2, 3, 4} - chunk_sizes)
        self.rows = candidates[[count - 1, 0, count // 2, count // 4][:size]]
        self.pair = self.rows[:2].flip(0)
        self.random = False  # Whether fn draws random numbers.
        self.changes_backward = False  # Whether it uses a hook or a detach, so that backward isn't the derivative.
        self.chooses = False  # Whether it may have a router.
        self.losses, drew = with_same_draws(lambda: self.losses_of(self.rows, self._watching), tensors_in(args))
        self.random |= drew

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """Compiled code runs eagerly here. Scripted code shows its operators, and no functions."""
        with eager_only(), FunctionWatcher(self._before_function), OperatorMode(self._run_operator):
            yield

    def _before_function(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.random |= kwargs.get("generator") is not None
        if func in _CHANGE_BACKWARD or not torch.is_grad_enabled():
            self.changes_backward |= bool(grad_sources(args))

    def _run_operator(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.chooses |= is_a_choice(operator, args)
        return operator(*args, **kwargs)

    def losses_of(self, rows: Tensor, watching: Callable[[], Any] = contextlib.nullcontext) -> Tensor:
        """It saves nothing for backward. ``no_grad`` would too, but then some layers take another path."""

        def run() -> Tensor:
            return self.back_end.run(cut_rows(self.args, rows).value, len(rows), watching()).detach().cpu()

        with contextlib.suppress(RuntimeError), torch.autograd.graph.saved_tensors_hooks(lambda _: None, _not_saved):
            return run()
        return run()  # This fn takes a gradient of its own. Any other error comes again.

    def gradients_of(self, arguments: Iterable[int], rows: Tensor) -> Tensor:
        """Each row's gradient for those ``arguments``, divided by the weight that its loss had in backward.

        Our own rows get large weights, and copies get 1 as the chunks did. So a backward that isn't linear shows too.
        """
        is_ours = rows is self.rows or rows is self.pair
        weights = _WEIGHTS[: len(rows)] if is_ours else torch.ones(len(rows), device="cpu")
        boundary = cut_rows(self.args, rows)
        losses, found = self.back_end.run(boundary.value, len(rows)), RowGradients(boundary.sources)
        found.add(slice(None), losses * weights.to(losses.device), boundary, torch.float16 in self.back_end.dtypes)
        grads = [found.grads.get(index, torch.zeros_like(boundary.sources[index])) for index in arguments]
        return _side_by_side(grads) / weights[:, None]

    def dependence(
        self,
        run: Callable[[Tensor], Tensor],
        found: Tensor,
        in_chunks: Tensor,
        sizes: list[int],
        same_size: Tolerance,
        any_size: Tolerance,
    ) -> str | None:
        """What ``run``'s result for a row depends on. Our rows gave ``found`` together, and ``in_chunks`` before."""
        if self.random:  # Then those two can't be compared, and the experiment needs a second size of its own.
            sizes = [*sizes, 2 * len(self.pair) - 1]
        elif not sizes and same_size.allows(found, in_chunks):
            return None
        # It gets a second run, since a layer such as TransformerEncoder takes another path while it is watched.
        elif not any_size.allows(found, in_chunks) and not any_size.allows(run(self.rows), in_chunks):
            return ON_PLACE
        return find_dependence(lambda rows: [run(rows)], self.pair, sizes, same_size, any_size)


def _not_saved(_: None) -> Tensor:
    raise RuntimeError("nothing was saved")


def _side_by_side(grads: list[Tensor]) -> Tensor:
    return torch.cat([grad.reshape(len(grad), -1).cpu() for grad in grads], dim=1)


def check_rows(
    back_end: BackEnd, args: Any, losses: Tensor, gradients: RowGradients, chunk_sizes: set[int], trial: RowTrial | None
) -> None:
    """Refuse if a row's loss or gradient changes with the rows beside it. An earlier ``trial`` is used if it fits."""
    losses = losses.cpu().nan_to_num(0, 0, 0)
    # A row with no labels has a loss of 0 whatever it is divided by, and so would show nothing.
    candidates = (losses == 0).int().argsort(stable=True)[: max(2, int(losses.count_nonzero()))]
    if trial is None or len(trial.rows) in chunk_sizes or not torch.isin(trial.rows, candidates).all():
        trial = RowTrial(back_end, args, candidates, chunk_sizes)

    precise, largest = back_end.eps < 1e-6, float(losses.abs().max())
    exact = precise and tensors_in(args)[0].is_cpu  # CUDA's float32 may use ten bits.
    share = 1e-3 if exact else 0.1
    # A small loss is often a difference of large numbers, and has their rounding, unless noise is what made it small.
    least = 8 * back_end.eps * min(1, float(trial.losses.abs().max()) / (largest or 1))
    scale = 0 if trial.random else largest
    tolerances = Tolerance(share / 100, share / 100 * scale), Tolerance(share, share * scale + least)
    whole_batch = [len(losses)] if trial.chooses else []
    if cause := trial.dependence(trial.losses_of, trial.losses, losses[trial.rows], whole_batch, *tolerances):
        raise SplitlabError(
            f"a row's loss depends on {cause}, so chunks would change the result. Look in fn for a mean, softmax or "
            "len() over the batch, a layer without batch_first, or experts of limited capacity. Noise that torch "
            f"doesn't draw looks the same: draw it outside fn, and pass it after z. {_WAY_OUT}"
        )

    # Backward is the true derivative unless something changes it. Only then is it worth the memory of several rows.
    if gradients.grads and (back_end.opaque or trial.changes_backward):
        run = functools.partial(trial.gradients_of, gradients.grads)
        stored = _side_by_side([grad[trial.rows] for grad in gradients.grads.values()])
        # At another batch size, rounding may switch a ReLU, and so change much of a row's gradient.
        tolerances = Tolerance(1e-4 if exact else 0.02), Tolerance(0.15 if precise else math.inf, least)
        found, trial.random = (stored, True) if trial.random else with_same_draws(lambda: run(trial.rows), [])
        if trial.dependence(run, found, stored, [], *tolerances):
            raise SplitlabError(
                "a row's gradient changes with the other rows, their number or the losses' weights, so chunks would "
                "change it. Look in fn for a hook, an autograd.Function or a detach() that mixes, clips or normalizes "
                f"gradients. {_WAY_OUT}"
            )
