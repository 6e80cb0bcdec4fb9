"""Plain stand-ins for lines, graph nodes, leaves and optimizers. The recorder fills them in, and rules read them.

A set of leaves is an ``int`` with one bit for each leaf, a *mask*: ``a & b`` is the leaves that two sets share.
"""

import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..core.lines import Author


@dataclass(eq=False, slots=True)
class Site:
    """A line of the user's code, reached through one chain of calls. There is one object for each."""

    file: str
    line: int
    caller: "Site | None" = None
    author: Author = Author.USER  # Of the code between this line and the operation. Of several, the highest.
    layer: "Site | None" = None  # Where the running layer was built, if an nn.Sequential is calling it.
    reached: bool = False  # Whether a backward has passed through a node made here.
    served: bool = False  # Whether an update has applied the gradients of a backward called here.

    def stack(self) -> list["Site"]:
        """This line and its callers, outermost first."""
        return [*(self.caller.stack() if self.caller else ()), self]

    def seen_from(self, other: "Site") -> "Site":
        """The line that leads here from the deepest function that also leads to ``other``."""
        for mine, theirs in zip(self.stack(), other.stack(), strict=False):
            if (mine.file, mine.line) != (theirs.file, theirs.line):
                return mine
        return self


class Earlier(NamedTuple):
    """A line that wasn't seen to run: the one that sets ``name``. If the source doesn't show it, ``stand_in``."""

    name: str
    stand_in: Site


How = Literal["detach", "copy", "assign", "discrete", "number", "no_grad", "sample", "function", "flat", "gradient"]


@dataclass(eq=False, slots=True)
class GraphCut:
    """A line at which values go on and gradients can't come back. Most are deliberate."""

    site: Site
    how: How
    op: str
    time: int = 0  # When it last ran. The clock ticks at each operation.
    rejoined: bool = False  # Whether what it cut off takes part in a backward all the same.
    returns: bool = False  # Whether its values become Python or NumPy numbers, and then come back into a graph.


Cuts = dict[GraphCut, int]  # For each cut that a value came through, the leaves behind it. Never changed once made.
UNCUT: Cuts = {}


def merged(first: Cuts, second: Cuts) -> Cuts:
    if not first or not second or first is second:
        return first or second
    return first | {cut: mask | first.get(cut, 0) for cut, mask in second.items()}


@dataclass(eq=False)
class TrainingStep:
    """The time between two updates. Only nodes refer to an old step, so it lives as long as any of its graph."""

    number: int


class Operand(NamedTuple):
    """A tensor that was given to an operation."""

    shape: tuple[int, ...]
    node: "RecordedNode | None"  # None if it has no graph.
    is_cut: bool  # Whether it has none because of a cut.


@dataclass(eq=False, slots=True)
class RecordedNode:
    """A node of the autograd graph. ``site`` is ``None`` for a leaf's, and for one made before the block."""

    site: Site | None
    op: str  # The call that made it, such as "cross_entropy".
    step: TrainingStep | None
    time: int
    entered: Cuts  # Of the operands that have no graph.
    cuts: Cuts  # All that entered here or behind.
    dims: int = -1  # Of the call's result; -1 for a node inside a call that makes several.
    uses: int = 0  # The leaves among its operands.
    mask: int = -1  # All the leaves behind it. Until the graph has been walked this is -1, and the next three unset.
    slope: int = 0  # Those that aren't behind a rounding.
    kind: str = ""  # "Mul" for a MulBackward0.
    sources: "Sequence[RecordedNode | None]" = ()  # Its next_functions.
    custom: Site | None = None  # The `return` of its backward, if the user wrote that.
    taken_by: tuple[GraphCut, ...] = ()  # The cuts that took its result.
    is_term: bool = False  # Whether it has been part of a loss's sum.
    was_loss: bool = False  # Whether a backward has begun at it.
    operands: Sequence[Operand] = ()  # Of a loss: its input and its target.
    axis: int | None = None  # Of a softmax.
    pairs: tuple[int, ...] = ()  # The shape that it broadcasts against `(*shape, 1)`, unless all pairs were wanted.
    aliased: bool = False  # Whether it compares two tensors that share their memory.
    stored: Site | None = None  # Where its result became a module's attribute.
    passed: Site | None = None  # The last backward through it.
    freed: Site | None = None  # The first that didn't retain the graph.

    @property
    def line(self) -> Site | None:
        """The line to show for it."""
        return self.custom or (self.site and (self.site.layer or self.site))


@dataclass(eq=False, slots=True)
class Optimizer:
    """``site`` is ``None`` if it was built before the block."""

    site: Site | None
    time: int
    kind: str  # Its class.
    is_custom: bool  # Whether the user wrote that.
    name: str = "optimizer"
    leaves: list["Leaf"] = field(default_factory=list)
    mask: int = 0
    steps: int = 0
    last: Site | None = None  # The latest step.
    last_time: int = -1

    def built(self, stand_in: Site, setting: str = "optim") -> Site | Earlier:
        """The line that builds it. If a trainer does that, the line that gives the trainer ``setting``."""
        if self.site and self.last and self.site.author is Author.LIBRARY and self.site.line == self.last.line:
            return Earlier(setting, self.site)
        return self.site or Earlier(self.name, self.last or stand_in)


class Unregistered(NamedTuple):
    """A module's attribute that holds weights which ``parameters()`` doesn't list."""

    name: str
    site: Site | None
    siblings: int  # The leaves that the model does register.


@dataclass(eq=False, slots=True)
class Leaf:
    """A tensor that can have a ``.grad``. The record outlives the tensor."""

    bit: int
    node: RecordedNode
    is_parameter: bool
    shape: tuple[int, ...]
    requires_grad: bool
    half: bool  # Whether it is kept in 16 bits.
    alive: bool = True
    name: str = ""
    model: str = ""  # The name of the outermost module that registers it.
    layer: str = ""  # The class of the innermost.
    training: bool = True
    unregistered: Unregistered | None = None
    optimizer: Optimizer | None = None
    born: Site | None = None
    assigned: tuple[Site, int] | None = None  # Where and when it last joined a module, or was unfrozen.
    frozen: Site | None = None
    halved: Site | None = None  # Where it was last cast to 16 bits, or back.
    copied: bool = False  # Whether its values came from a checkpoint or from another tensor.
    origin: int = 0  # The leaves that its last new values came from.
    twins: int = 0  # The matrices that began the block with the same values as its layer's.
    written: Site | None = None  # The last line, other than an optimizer's step, that wrote to it.
    version: int = 0  # After that write, or at its first backward.
    changed: bool = False  # Since its first backward, other than by an optimizer, a clamp or a checkpoint.
    descent: tuple[Site, int] | None = None  # Where `leaf - rate * leaf.grad` first ran, and after how many passes.
    follows: bool = False  # Whether it is set from other weights, as a moving average is.
    uses: dict[Site, int] = field(default_factory=dict)  # How often each line has put it into a graph.
    upstream: int = 0  # The leaves behind the operations that use it.
    company: int = 0  # The leaves that have shared a backward with it.
    backwards: int = 0
    last: Site | None = None  # The latest backward.
    signal: bool = False  # Whether it has had a gradient other than zero.
    unread: bool = False  # Whether it has had one whose numbers can't be read, as on the meta device.
    zeros: int = 0  # For how many backward passes in a row its gradient has been zero.
    inspected: bool = False  # Whether the user or a library has read its gradient, or asked autograd.grad for it.
    given: bool = False  # Whether its gradient has come in some other way than through a graph that was seen.

    @property
    def stepped(self) -> bool:
        return self.optimizer is not None and self.optimizer.steps > 0

    def __str__(self) -> str:
        kind = "parameter" if self.is_parameter else "tensor"
        return self.name or ("the optimizer's" if self.optimizer else "a") + f" {kind} of shape {self.shape}"


def union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)


def mask_of(leaves: Iterable[Leaf]) -> int:
    return union([leaf.bit for leaf in leaves])


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())
