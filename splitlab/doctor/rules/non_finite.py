"""The operation at which a gradient first turns NaN or infinite."""

import cmath
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.internals.observing import dispatch_is_watched, function_of, magnitudes, numbers, readable
from ...core.internals.saved import saved_slots
from ..facts import Backward, Op, Stamp, Update
from ..lineage import mask_of
from ..operations import names
from ..sites import Site
from .base import Rule
from .custom import backward_site

# With finite gradients coming in, these give finite ones. Watching only the rest keeps a step cheap.
_TAME = names(
    "linear addmm matmul mm bmm conv1d conv2d conv3d batch_norm layer_norm embedding dropout max_pool2d relu gelu tanh "
    "sigmoid add sub neg sum mean view reshape flatten transpose permute getitem cat stack split chunk unbind expand "
    "clone contiguous squeeze unsqueeze gru lstm gru_cell lstm_cell cross_entropy nll_loss mse_loss"
)
_AT_ZERO = "Keep its input away from zero, with `.clamp(min=1e-12)` or `+ eps` inside it."
_FIXES = {
    **dict.fromkeys(names("sqrt rsqrt pow std norm"), f"{_AT_ZERO} For a length, use `torch.linalg.vector_norm`."),
    **dict.fromkeys(names("log log2 log10 log1p xlogy"), f"Use `log_softmax` or `logsigmoid`. Otherwise: {_AT_ZERO}"),
    **dict.fromkeys(names("div truediv rdiv reciprocal"), "Keep the divisor away from zero, with `+ eps` or a clamp."),
    **dict.fromkeys(names("acos asin atanh acosh arccos"), "Clamp its input to just inside the domain, by 1e-6 or so."),
    **dict.fromkeys(names("exp expm1 cosh sinh"), "Clamp its input, or use `softplus`, `logsumexp` or `sigmoid`."),
    **dict.fromkeys(names("softmax log_softmax"), "Look for a row that is all -inf, and mask with a finite number."),
}
_GENERAL = "Check its inputs for NaN, for an empty selection and for overflow, and the learning rate."
_MASKED = " A `torch.where` or a mask afterwards doesn't help: 0 times NaN is NaN."


class Birth(NamedTuple):
    site: Site
    op: str
    when: str
    half: bool = False


class NonFinite(Rule):
    ops = frozenset(_FIXES) | names(
        "var mean cross_entropy nll_loss kl_div logit tan atan2 lgamma det logdet inverse logsumexp cosine_similarity "
        "multi_head_attention_forward"
    )

    def start(self) -> None:
        self.forward: list[tuple[Birth, Tensor]] = []  # Sums are kept as tensors, so an accelerator isn't waited for.
        self.first: Birth | None = None
        self.sums: list[tuple[Birth, Tensor]] = []
        self.loss_is_finite = True
        self.pending: tuple[Birth, int] | None = None
        self.clean = self.spoilt = 0
        self.done = False

    def op(self, op: Op) -> None:
        if not self.done and not self.first and readable(op.result) and not dispatch_is_watched():
            site = op.stamp.site if op.stamp and op.stamp.site else self.recorder.sites.here()
            birth = Birth(site.layer or site, op.name, "forward" if op.stamp else "data")
            self.forward.append((birth, _total(op.result)))
            if len(self.forward) > 512:
                self.first, self.forward = _first_bad(self.forward), []

    def before_backward(self, backward: Backward) -> None:
        forward, self.forward, self.sums = self.forward, [], []
        if self.done:
            return
        losses = [(_total(out) if out.dim() else out).item() for out in backward.outputs if readable(out)]
        self.loss_is_finite = cmath.isfinite(sum(losses))
        if not self.loss_is_finite:
            self.first = self._bad_input(backward, self.first or _first_bad(forward))
        for node, stamp in backward.graph.stamps.items():
            if stamp.site and (stamp.op not in _TAME or (stamp.dims < 0 and function_of(node))):
                own = function_of(node) and backward_site(self.recorder.sites, node)
                birth = Birth(own or stamp.site.layer or stamp.site, node.name() if own else stamp.op, "backward")
                backward.hook(node, functools.partial(self._look, birth))

    def _bad_input(self, backward: Backward, first: Birth | None) -> Birth | None:
        """If a layer has saved NaN before any operation made one, it came in with the data or the weights."""
        for node, stamp in backward.graph.stamps.items():
            if stamp.site and first and (stamp.site.layer or stamp.site) is first.site and stamp.op == first.op:
                return first
            saved = [slot.data for slot in saved_slots(node) if slot.state == "live" and "result" not in slot.name]
            if stamp.site and any(map(math.isnan, magnitudes(list(filter(readable, saved))))):
                return first if first and first.when == "data" else Birth(stamp.site, stamp.op, "input")
        return first

    def _look(self, birth: Birth, results: Sequence[Tensor | None], incoming: Sequence[Tensor | None]) -> None:
        for grad in results:
            if grad is not None and readable(grad):
                self.sums.append((birth._replace(half=True) if grad.dtype is torch.float16 else birth, _total(grad)))

    def after_backward(self, backward: Backward) -> None:
        first, sums, self.first, self.sums = self.first, self.sums, None, []
        if not backward.accumulates or self.done:
            return
        if math.isfinite(sum(backward.sizes.values())):
            self.clean, self.pending = self.clean + 1, None
            return
        self.spoilt += 1
        if self.pending is None:
            bad = [leaf for leaf, size in backward.sizes.items() if not math.isfinite(size)]
            users = [stamp for stamp in backward.graph.stamps.values() if stamp.uses & mask_of(bad)]
            birth = (None if self.loss_is_finite else first) or _first_bad(sums) or _at(users, backward.site)
            self.pending = birth, mask_of(bad)

    def before_update(self, update: Update) -> None:
        if self.pending and not self.done and not self.recorder.scales:
            grads = [tensor.grad for leaf, tensor in update.leaves.items() if leaf.bit & self.pending[1]]
            if not all(map(math.isfinite, magnitudes([grad for grad in grads if grad is not None and readable(grad)]))):
                self._report(*self.pending)
            elif grads:  # The user has cleaned them.
                self.clean, self.pending = self.clean + 1, None

    def finish(self, error: BaseException | None) -> None:
        # A GradScaler skips the steps that overflow. That is healthy unless it can never stop doing so.
        if self.pending and not self.done and (not self.clean or error):
            birth = self.pending[0]
            no_overflow = birth.op in _FIXES and birth.op != "softmax" and not birth.half
            if not self.recorder.scales or (no_overflow and self.spoilt > 1):
                self._report(*self.pending)

    def _report(self, birth: Birth, mask: int) -> None:
        self.done, fix = True, _FIXES.get(birth.op, _GENERAL)
        if birth.when == "backward":
            message, fix = f"The gradient first turns NaN or infinite in the backward of `{birth.op}`.", fix + _MASKED
        elif birth.when in ("forward", "data"):
            message = f"`{birth.op}` gives NaN or infinity in the forward pass, and the loss and the gradients follow."
        else:
            message = f"The gradient turns NaN or infinite at `{birth.op}`, whose inputs are already so, or too large."
            fix = _GENERAL
        self.say("non-finite", birth.site, message, fix, self.leaves.within(mask))


def _at(users: list[Stamp], fallback: Site) -> Birth:
    return Birth(users[-1].site or fallback, users[-1].op, "input") if users else Birth(fallback, "backward", "input")


def _total(tensor: Tensor) -> Tensor:
    tensor = tensor.detach() if tensor.requires_grad else tensor
    if tensor.layout is not torch.strided or tensor.is_complex():
        return torch.tensor(magnitudes([tensor])[0])
    return tensor if tensor.dim() == 0 else tensor.sum(dtype=torch.float32 if tensor.element_size() < 4 else None)


def _first_bad(sums: list[tuple[Birth, Tensor]]) -> Birth | None:
    values = numbers([total for _, total in sums])
    return next((birth for (birth, _), value in zip(sums, values, strict=True) if not math.isfinite(value)), None)
