"""The ways to cut a graph, in plain words, and which cut to blame."""

from ..facts import Backward, Cut, Leaf, Taint
from ..findings import Findings
from ..sites import Origin

SMOOTH = "Use a smooth stand-in, or the straight-through form `x + (hard - x).detach()`."
_EXPLANATIONS = {
    "detach": (
        "`.{op}` hands on the values without their graph",
        "Use the tensor itself here. Detach only what you log or keep, and don't set `requires_grad` on the result.",
    ),
    "copy": (
        "`{op}` makes a new tensor with the same values and no graph",
        "Keep the original tensor. Join several with `torch.stack` or `torch.cat`, and convert with `.to(...)`.",
    ),
    "assign": (
        "computed values are written into a weight, which keeps no graph of how they were made",
        "Pass the computed weight to `F.linear` and the like, or use `torch.func.functional_call`.",
    ),
    "discrete": (
        "`{op}` gives integers or booleans, which carry no gradient",
        "Train on the soft values, or use `F.gumbel_softmax(hard=True)` or `hard + (soft - soft.detach())`.",
    ),
    "number": (
        "a tensor becomes plain Python or NumPy numbers here, which have no graph",
        "Do this part with torch operations on the tensor itself. Use `.item()` only for logging.",
    ),
    "no_grad": (
        "gradients are switched off here, so what runs under it records no graph",
        "Run that part with gradients on. To freeze it, call `requires_grad_(False)`.",
    ),
    "sample": (
        "a draw of `sample` or `torch.normal` sends no gradient to its distribution",
        "Draw with `rsample`, or write `mean + std * torch.randn_like(std)`.",
    ),
    "function": (
        "this runs inside a reentrant checkpoint or custom Function, none of whose inputs requires a gradient",
        "Pass `use_reentrant=False` to `checkpoint`, or pass the weights to `apply` as inputs.",
    ),
    "flat": (
        "`{op}` is flat almost everywhere, so the gradient through it is zero",
        SMOOTH,
    ),
    "gradient": (
        "`{op}` gives a gradient that has no graph of its own",
        "Compute it with `torch.autograd.grad(..., create_graph=True)`.",
    ),
}


def explain(cut: Cut) -> tuple[str, str]:
    """What the cut does, as a clause, and the way out."""
    cause, fix = _EXPLANATIONS[cut.how]
    return cause.format(op=cut.op), fix


def blame(findings: Findings, cut: Cut, leaf: Leaf, backward: Backward) -> None:
    """Report that ``cut`` keeps the gradient of ``backward`` from ``leaf``."""
    heirs = (new for new in backward.sizes if new.shape == leaf.shape and not new.is_parameter and not new.holder)
    if not leaf.is_parameter and any(heirs):
        message = "This makes a new tensor, which gets the gradient. The optimizer still holds the old one."
        fix = "Change the tensor in place under `torch.no_grad()`, as in `z.clamp_(0, 1)`."
        findings.add("never-updated", cut.site, message, fix, [leaf])
    else:
        cause, fix = explain(cut)
        findings.add("cut-graph", cut.site, f"No gradient gets back past this line: {cause}.", fix, [leaf])


def widest(taint: Taint, mask: int) -> list[Cut]:
    """The cuts that hide some of ``mask``: first the one that hides most, then the latest."""
    cuts = [cut for cut in taint if taint[cut] & mask and cut.how != "gradient" and cut.site.origin < Origin.SPLITLAB]
    return sorted(cuts, key=lambda cut: ((taint[cut] & mask).bit_count(), cut.time), reverse=True)
