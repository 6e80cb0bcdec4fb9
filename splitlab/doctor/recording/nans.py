"""Finds the first NaN or infinity of a pass, by keeping the sum of each tensor that could be it."""

import math

import torch
from torch import Tensor

from ...core.internals.modes import dispatch_is_watched
from ...core.internals.norms import magnitudes, norms, numbers, readable
from ...core.internals.saved import saved_slots
from ..events import NonFinite
from ..records import names
from .lineage import WalkedGraph
from .operations import Op, Operations

# From finite inputs these can give NaN or infinity.
_CAN_GIVE_NAN = names(
    "sqrt rsqrt pow std norm log log2 log10 log1p xlogy div truediv rdiv reciprocal acos asin atanh acosh arccos exp "
    "expm1 cosh sinh softmax log_softmax var mean cross_entropy nll_loss kl_div logit tan atan2 lgamma det logdet "
    "inverse logsumexp cosine_similarity multi_head_attention_forward ctc_loss normalize"
)
# With finite gradients coming in, these give finite ones. Watching only the rest keeps a step cheap.
STAYS_FINITE = names(
    "linear addmm matmul mm bmm conv1d conv2d conv3d batch_norm layer_norm embedding dropout max_pool2d relu gelu tanh "
    "sigmoid add sub neg sum mean view reshape flatten transpose permute getitem cat stack split chunk unbind expand "
    "clone contiguous squeeze unsqueeze gru lstm gru_cell lstm_cell cross_entropy nll_loss mse_loss"
)


class Sums:
    """The sums of tensors that may not be finite. They stay tensors until asked, so that no device is waited for."""

    def __init__(self) -> None:
        self.entries: list[tuple[NonFinite, Tensor]] = []

    def add(self, place: NonFinite, tensor: Tensor) -> None:
        self.entries.append((place, _sum(tensor)))
        if len(self.entries) > 512:
            self.entries = self._bad()[:1]

    def _bad(self) -> list[tuple[NonFinite, Tensor]]:
        values = numbers([total for _, total in self.entries])
        return [entry for entry, value in zip(self.entries, values, strict=True) if not math.isfinite(value)]

    def first_bad(self) -> NonFinite | None:
        return next((place for place, _ in self._bad()), None)


class Results:
    """The results of risky operations since the last backward."""

    def __init__(self, operations: Operations) -> None:
        self.sites, self.sums = operations.sites, Sums()
        operations.watch(_CAN_GIVE_NAN, self._add)

    def _add(self, op: Op) -> None:
        if readable(op.result) and not dispatch_is_watched():
            site = op.node.site if op.node and op.node.site else self.sites.here()
            self.sums.add(NonFinite(site.layer or site, op.name, "forward" if op.node else "data"), op.result)

    def take(self, outputs: list[Tensor], graph: WalkedGraph) -> NonFinite | None:
        """If ``outputs`` aren't finite, where that began."""
        sums, self.sums = self.sums, Sums()
        if math.isfinite(sum(numbers([_sum(output) for output in outputs if readable(output)]))):
            return None
        first = sums.first_bad()
        # If a layer has saved NaN before any operation made one, it came in with the data or the weights.
        for grad_fn, node in graph.nodes.items():
            if first and node.line is first.site and node.op == first.op:
                break
            saved = [slot.data for slot in saved_slots(grad_fn) if slot.state == "live" and "result" not in slot.name]
            if node.site and any(map(math.isnan, magnitudes(list(filter(readable, saved))))):
                return first if first and first.where == "data" else NonFinite(node.site, node.op, "input")
        return first


def _sum(tensor: Tensor) -> Tensor:
    """A scalar that is finite if all of ``tensor`` is."""
    tensor = tensor.detach() if tensor.requires_grad else tensor
    if tensor.layout is not torch.strided or tensor.is_complex():
        return norms([tensor])[0]
    return tensor if tensor.dim() == 0 else tensor.sum(dtype=torch.float32 if tensor.element_size() < 4 else None)
