"""What the recorder knows, and hands to the rules. A set of leaves is an ``int`` with one bit a leaf: a *mask*."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor
from torch.autograd.graph import Node

from .sites import Call, Site

ON_AN_ALIAS = ".data.requires_grad"  # How `assigned` hears of that, or of the same on an entry of `state_dict()`.
How = Literal["detach", "copy", "assign", "discrete", "number", "no_grad", "sample", "function", "flat", "gradient"]


@dataclass(eq=False, slots=True)
class Cut:
    """A line at which values go on and gradients can't come back. Most are deliberate."""

    site: Site
    how: How
    op: str
    time: int = 0  # When it last ran.
    rejoined: bool = False  # Whether what it cut off takes part in a backward all the same.
    exits: set[Call] = field(default_factory=set)  # Where those values have become Python or NumPy numbers.
    number: float = 0  # The last of those, if it was a single float.


Taint = dict[Cut, int]  # For each cut that a value came through, the leaves behind it. Never changed once made.
CLEAN: Taint = {}


def merged(first: Taint, second: Taint) -> Taint:
    if not first or not second or first is second:
        return first or second
    return first | {cut: mask | first.get(cut, 0) for cut, mask in second.items()}


def kind_of(node: Node) -> str:
    """``"Mul"`` for a ``MulBackward0``."""
    return node.name().partition("Backward")[0]


def sources_of(node: Node) -> list[Node | None]:
    return [source for source, _ in node.next_functions]


@dataclass(eq=False)
class Step:
    """The time between two updates. Only stamps refer to an old step, so it lives as long as any of its graph."""

    number: int


@dataclass(eq=False, slots=True)
class Stamp:
    """What a graph node carries in its ``metadata``. ``site`` is ``None`` if it was made before the block."""

    site: Site | None
    op: str
    step: Step | None
    time: int
    entered: Taint  # Of the operands that have no graph.
    taint: Taint  # Everything that entered here or behind; complete once `mask` is set.
    dims: int = -1  # Of the operation's result; -1 for a node inside an operation.
    uses: int = 0  # The leaves among its operands.
    mask: int = -1  # All the leaves behind it; -1 until asked for.
    slope: int = 0  # Those that aren't behind a rounding.
    cuts: tuple[Cut, ...] = ()  # The cuts that took its result.
    is_term: bool = False  # Whether it has been part of a loss's sum.
    stored: Site | None = None  # Where its result became a module's attribute.
    passed: Site | None = None  # The last backward through it.
    freed: Site | None = None  # The first that didn't retain the graph.


@dataclass(eq=False, slots=True)
class Holder:
    """An optimizer. ``site`` is ``None`` if it was built before the block."""

    site: Site | None
    time: int
    leaves: list["Leaf"] = field(default_factory=list)
    mask: int = 0
    steps: int = 0
    last: Site | None = None  # The latest of them.
    clears: int = 0
    moved: bool = False  # Whether a step has been seen to change a weight.


class Hidden(NamedTuple):
    """A module's attribute that holds weights without registering them."""

    name: str
    site: Site | None
    siblings: int  # The leaves that the module does register.


@dataclass(eq=False, slots=True)
class Leaf:
    """A tensor that can have a ``.grad``. The record outlives the tensor."""

    bit: int
    tensor: "weakref.ref[Tensor]"
    is_parameter: bool
    shape: tuple[int, ...]
    stamp: Stamp  # Stands in for that of its graph node.
    name: str = ""
    model: str = ""  # The name of the outermost module that registers it.
    layer: str = ""  # The class of the innermost.
    training: bool = True
    hidden: Hidden | None = None
    born: Site | None = None
    assigned: tuple[Site, int] | None = None  # Where and when it last joined a module, or was unfrozen.
    copied: bool = False  # Whether its values came from a checkpoint or from another tensor.
    twins: int = 0  # A mask of the matrices that began the block with the same values as its layer's.
    written: Site | None = None  # The last line, other than an optimizer's step, that wrote to it.
    frozen: Site | None = None
    holder: Holder | None = None
    managed: bool = False  # Whether one of splitlab's helpers looks after it.
    uses: dict[Site, int] = field(default_factory=dict)  # How often each line has put it into a graph.
    upstream: int = 0  # The leaves behind the operations that use it.
    company: int = 0  # The leaves that have shared a backward with it.
    backwards: int = 0
    last: Site | None = None  # The latest of them.
    signal: bool = False  # Whether it has had a gradient other than zero.
    version: int = 0  # At its first backward.
    changed: bool = False  # Since then, other than by a clamp or a checkpoint.
    follows: bool = False  # Whether it is set from other weights, as a moving average is.
    inspected: bool = False  # Whether code outside torch has read its gradient.
    given: bool = False  # Whether its gradient has come in some other way than through a graph that was seen.

    def __str__(self) -> str:
        kind = "parameter" if self.is_parameter else "tensor"
        return self.name or ("the optimizer's" if self.holder else "a") + f" {kind} of shape {self.shape}"


@dataclass(eq=False, slots=True)
class Op:
    """A finished operation. ``stamp`` is ``None`` if its result has no graph."""

    name: str
    args: tuple[Any, ...]
    inputs: list[Tensor]
    result: Tensor
    stamp: Stamp | None


@dataclass(eq=False, slots=True)
class Write:
    """An in-place change. ``leaf`` is set if ``tensor`` is a leaf or shares its memory."""

    tensor: Tensor
    site: Site
    leaf: Leaf | None
    untracked: bool  # Through .data, which autograd doesn't notice.


@dataclass(eq=False, slots=True)
class Graph:
    """Nodes in forward order, with their stamps. Rules must not keep one."""

    stamps: dict[Node, Stamp]
    leaves: dict[Leaf, Tensor]


@dataclass(eq=False, slots=True)
class Backward:
    """A call of ``backward`` or ``autograd.grad``. Its tensors and graph are dropped once it has run."""

    site: Site
    count: int  # How many this line has run, this one included.
    previous: int  # The time of the one before, or 0.
    outputs: list[Tensor]
    graph: Graph
    accumulates: bool
    retains: bool
    is_loss: bool  # Whether it starts from scalars, with no gradient handed in.
    mask: int  # The leaves whose .grad it adds to.
    taint: Taint
    escaped: Taint  # What became Python numbers or arrays during its forward.
    sizes: dict[Leaf, float] = field(default_factory=dict)  # Of each gradient afterwards.
    hooks: list[tuple[Node, Callable[..., None], bool]] = field(default_factory=list)

    def hook(self, node: Node, callback: Callable[..., None], before: bool = False) -> None:
        """In this backward, call ``callback(results, incoming)`` after ``node``, or ``callback(incoming)`` before."""
        self.hooks.append((node, callback, before))


@dataclass(eq=False, slots=True)
class Update:
    """An optimizer's step that is about to run, or, with no ``holder``, an update written by hand."""

    site: Site
    holder: Holder | None
    optimizer: Any
    leaves: dict[Leaf, Tensor]
    mask: int
    fed: int  # The leaves that have a .grad.
