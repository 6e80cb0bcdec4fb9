"""A loss computed from the wrong thing: probabilities for logits, all pairs of rows, or a result that was dropped."""

from ...core.lines import Author
from ..events import Backward, End
from ..records import RecordedNode, Site, names
from .base import Rule

_RESHAPES = names("view reshape flatten squeeze unsqueeze permute transpose contiguous float to getitem clone")
_PASSED_ON = _RESHAPES | names("cat stack mean clamp")
# What each loss wants, and the operations whose results are something else.
_WANTS = {
    **dict.fromkeys(["cross_entropy", "binary_cross_entropy_with_logits"], ("logits", names("softmax sigmoid relu"))),
    **dict.fromkeys(["log_softmax", "sigmoid"], ("logits", names("softmax sigmoid"))),
    **dict.fromkeys(["nll_loss", "kl_div", "ctc_loss"], ("log-probabilities", names("softmax sigmoid linear"))),
}
_HALVES = {("nll_loss", "log_softmax"), ("binary_cross_entropy", "sigmoid")}  # A loss with logits, in two parts.
_LINEAR = names("Add Sub Rsub Div Neg Mean Sum")
_ELEMENTWISE = _LINEAR | names("Mul Pow Abs Sqrt Minimum Maximum Where MseLoss SmoothL1Loss HuberLoss")
_KEEPS_VALUES = _RESHAPES | names("detach cpu cuda double half long type t expand requires_grad")
_ALTERS = names("where normalize softmax log_softmax dropout relu gelu silu leaky_relu maximum minimum pad flip roll")


class Losses(Rule):
    """Checks what each loss is given: the operation that made its input, and the two shapes."""

    def on_backward(self, backward: Backward) -> None:
        if backward.is_own_gradient:
            self.say("loss-input.own-gradient", backward.site, backward.mask)
        if backward.count <= 16:  # A line's first passes are enough.
            for loss in {node.site: node for node in backward.nodes if node.operands}.values():
                self._check_shapes(loss, loss.site or backward.site, backward)
                self._check_input(loss, loss.site or backward.site, backward)
            if backward.terms and any(node.pairs for node in backward.nodes):
                self._check_pairs(backward)

    def _check_input(self, loss: RecordedNode, site: Site, backward: Backward) -> None:
        input, target = loss.operands
        op, maker = loss.op, _maker(input.node)
        inner = _maker(maker.sources[0]) if maker and (op, maker.op) in _HALVES else None
        if maker and inner and inner.op in ("softmax", "sigmoid"):
            op, maker = maker.op, inner
        wanted, wrong = _WANTS.get(op, ("", frozenset()))
        # `nll_loss` also serves to pick each row's entry, for a loss that is then written by hand.
        negated = any(node.op == "neg" and loss in node.sources for node in backward.nodes)
        if maker and maker.line and maker.op in wrong and not (op == "nll_loss" and (loss.dims > 0 or negated)):
            where = site if maker.op == "linear" else maker.line
            related = {"It is made at": maker.line, "The loss is at": site}
            self.say(f"loss-input.{wanted}", where, maker.mask, related, maker.op == "relu", loss=op, op=maker.op)
        elif (
            maker
            and maker.line
            and op == "nll_loss"
            and len(input.shape) == 2
            and maker.axis == 0
            and maker is input.node
        ):
            self.say("loss-input.batch", maker.line, maker.mask)
        elif op.endswith(("entropy", "logits")) and target.node and not (maker or input.is_cut):
            self.say("loss-input.swapped", site, loss.mask, loss=op)

    def _check_shapes(self, loss: RecordedNode, site: Site, backward: Backward) -> None:
        narrow, wide = sorted((operand.shape for operand in loss.operands), key=len)
        if loss.op in _WANTS and loss.op != "kl_div":
            return
        if narrow and wide == (*narrow, 1) and narrow[-1] > 1:
            self._all_pairs(site, narrow, loss)
        elif self.history.pairs and wide != narrow:
            made, rows = self.history.pairs
            if (rows, rows) in (wide, narrow) and {wide, narrow} <= {(rows, rows), (rows, 1), (rows,)}:
                self._all_pairs(made, (rows,), loss)

    def _check_pairs(self, backward: Backward) -> None:
        """Only if all the pairs go straight into the average: a kernel or a ranking loss does more with them."""
        # Averaging the sums or differences themselves is harmless, so note if they are squared or multiplied first.
        direct: dict[RecordedNode | None, bool] = dict.fromkeys(backward.roots, False)
        for node in reversed(backward.nodes):
            if node in direct and node.kind in _ELEMENTWISE and not (node.kind in ("Mean", "Sum") and node.dims > 0):
                mixed = direct[node] or (node.dims != 0 and node.kind not in _LINEAR) or node.kind.endswith("Loss")
                direct |= dict.fromkeys(node.sources, mixed)
                if mixed and node.site and node.pairs:
                    self._all_pairs(node.site, node.pairs, node)

    def _all_pairs(self, site: Site, shape: tuple[int, ...], node: RecordedNode) -> None:
        if site.author is Author.USER and node.mask & ~self.findings.explained:
            self.say("broadcast-loss.pairs", site, node.mask, column=(*shape, 1), vector=shape)

    def on_end(self, end: End) -> None:
        for what, site, op, _, has_in_place_form in self.history.sightings if self.history.backwards else ():
            if what == "dropped" and site and (has_in_place_form or op in _ALTERS | _KEEPS_VALUES):
                self.say("dropped-result.dropped", site, note=op in _KEEPS_VALUES, op=op)


def _maker(node: RecordedNode | None) -> RecordedNode | None:
    """The operation that gave a tensor its kind of values."""
    while node and node.op in _PASSED_ON and node.sources:
        node = node.sources[0]
    return node
