"""The operations that get a closer look: losses, constants, broadcasts, dropout, and a descent step written by hand."""

import torch
from torch import Tensor, nn

from ...core.internals.modules import has_modes
from ...core.internals.nodes import shape_of
from ...core.internals.tensors import memory_of
from ...core.lines import Author
from ...core.stack import frames, locals_of
from ..records import Operand, names, union
from .identity import IdTable
from .operations import Op, Operations

_LOSSES = names(
    "mse_loss l1_loss smooth_l1_loss huber_loss poisson_nll_loss gaussian_nll_loss kl_div cross_entropy nll_loss "
    "binary_cross_entropy binary_cross_entropy_with_logits ctc_loss"
)
_RANDOM = names("dropout dropout1d dropout2d dropout3d alpha_dropout scaled_dot_product_attention batch_norm")


class Watchers:
    def __init__(self, operations: Operations) -> None:
        self.state, self.lineage = operations.state, operations.lineage
        self.columns: IdTable[int] = IdTable()  # When each was made from a vector.
        self.sums: IdTable[bool] = IdTable()
        operations.watch(names("softmax log_softmax"), self._softmax)
        operations.watch(names("unsqueeze getitem view reshape sum"), self._reshaped)
        operations.watch(names("add sub mul"), self._arithmetic)
        operations.watch(_LOSSES | {"sub"}, self._compared)
        operations.watch(_RANDOM, self._random)
        operations.watch(names("tensor zeros ones full add mul rmul div truediv mean to clone"), self._constant)

    def _constant(self, op: Op) -> None:
        if op.node is None and op.result.numel() == 1 and not self.lineage.crossed.get(op.result):
            origins = list(map(self.state.constant_at, op.inputs)) or [self.state.sites.here()]
            if origins[0] and all(origins):
                self.state.constants.set(op.result, origins[0])

    def _compared(self, op: Op) -> None:
        if op.node and len(op.inputs) > 1:
            op.node.aliased = memory_of(op.inputs[0]) == memory_of(op.inputs[1])
            is_early = self.state.history.backwards < 16 or not (op.node.site and op.node.site.reached)
            op.node.operands = list(map(self._operand, op.inputs[:2])) if is_early and op.name in _LOSSES else ()

    def _operand(self, tensor: Tensor) -> Operand:
        return Operand(shape_of(tensor) or (), self.lineage.record_of(tensor), bool(self.lineage.crossed.get(tensor)))

    def _softmax(self, op: Op) -> None:
        dim = op.kwargs.get("dim", op.args[1] if len(op.args) > 1 else None)
        if op.node and isinstance(dim, int) and op.result.dim():
            op.node.axis = dim % op.result.dim()

    def _reshaped(self, op: Op) -> None:
        if op.name == "sum":
            if op.result.dim():
                self.sums.set(op.result, True)
        elif op.result.dim() > op.inputs[0].dim() and not op.result.is_nested and op.result.shape[-1] == 1:
            self.columns.set(op.result, self.lineage.time)

    def _arithmetic(self, op: Op) -> None:
        if len(op.inputs) != 2:
            return
        first, second = op.inputs
        if op.name != "mul" and (cuts := self.lineage.crossed.get(second)):
            alias = self.lineage.aliases.get(first)
            leaf = alias.leaf if alias and not alias.is_grad else self.state.leaves.get(first)
            descends = leaf and any(cut.op == ".grad" and mask & leaf.bit for cut, mask in cuts.items())
            if leaf and descends and (leaf.is_parameter or op.name == "sub"):
                leaf.descent = leaf.descent or (self.state.sites.here(), leaf.backwards)
        if first.dim() != second.dim() and not op.result.is_nested:
            column, vector = (first, second) if first.dim() > second.dim() else (second, first)
            crosses = vector.dim() and column.shape == (*vector.shape, 1) and vector.shape[-1] > 1
            if crosses and not self._asks_for_pairs(op.name, column, vector):
                if op.node:
                    op.node.pairs = tuple(vector.shape)
                else:
                    self.state.history.pairs = self.state.sites.here(), len(vector)

    def _asks_for_pairs(self, name: str, column: Tensor, vector: Tensor) -> bool:
        """`a[:, None] - b` does, and so does the sum of squared norms in a distance matrix."""
        just_made = self.lineage.time - (self.columns.get(column) or -9) < 4
        just_made &= name != "sub" or column.requires_grad == vector.requires_grad  # Unless it is prediction - target.
        both_sums = self.sums.get(column) and self.sums.get(vector)
        return bool(just_made or both_sums or memory_of(column) == memory_of(vector))

    def _random(self, op: Op) -> None:
        if op.name == "batch_norm":
            active, weight = op.kwargs.get("training") and op.args[1] is not None, op.kwargs.get("weight")
            if active and torch.is_grad_enabled():
                if (leaf := self.state.leaves.get(weight)) and leaf.frozen and not leaf.backwards:
                    self.state.saw("frozen batch norm", leaf.frozen, op.name)
                return
        else:
            active = op.kwargs.get("dropout_p") or (op.kwargs.get("training") and op.kwargs.get("p"))
        if not active:
            return
        methods = (frame for frame in frames() if frame.f_code.co_name == "forward")
        modules = (owner for frame in methods if isinstance(owner := locals_of(frame).get("self"), nn.Module))
        layer = owner = next(modules, None)
        if owner is not None and has_modes(owner):
            owner = next(modules, None)
        if owner is not None and not owner.training:
            # A layer of the module's own that is in the other mode has been put there, as for Monte Carlo dropout.
            site = self.state.sites.here()
            if (layer is owner or layer not in list(owner.modules())) and site.author is Author.USER:
                self.state.saw("dropout in eval", site, op.name)
        elif not torch.is_grad_enabled() and self.state.grad_off and (cuts := self.lineage.crossed.get(op.result)):
            site = self.state.trains_without_grad or self.state.grad_off[0]
            self.state.saw("evaluation", site, op.name, union(cuts.values()))
