"""All that the recorder tells the rules. An event holds numbers, text and records, and never anything of torch's."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from .records import Cuts, Leaf, Optimizer, RecordedNode, Site

# For each node that got a gradient other than zero, whether it sent one to each of its sources. None is no gradient.
Flows = dict[RecordedNode, tuple[bool | None, ...]]


class Sighting(NamedTuple):
    """Something unusual in the operation or the module ``name``. Only the whole run shows whether it matters."""

    what: Literal[
        "dropped",  # The detail is whether the operation has an in-place form.
        "dropout in eval",
        "evaluation",
        "frozen batch norm",
        "ignored gradient",
        "old class",  # The detail is its name.
        "repeated layer",  # The detail is how often it is listed.
        "silent overwrite",  # The detail is the line that saved the tensor.
    ]
    site: Site | None
    name: str
    mask: int = 0
    detail: Any = None


class Switch(NamedTuple):
    """``train()`` or ``eval()`` has been called on a module. ``site`` is ``None`` if that was before the block."""

    site: Site | None
    training: bool
    layers: frozenset[int]  # Identifies its dropout and batch norm layers.
    mask: int
    time: int
    is_layer: bool  # Whether the module is itself one of those.


class Flag(NamedTuple):
    """Something like ``requires_grad`` has been set where it has no effect: on a module or an alias, or misspelt."""

    name: str
    site: Site | None
    value: bool
    leaves: list[Leaf]
    on_alias: bool = False


class Freeze(NamedTuple):
    """The user has set a leaf's ``requires_grad``, perhaps to what it was."""

    site: Site
    leaf: Leaf
    frozen: bool


class GradAccess(NamedTuple):
    """Something has been done with ``.grad``, or by a ``GradScaler``, between backward passes and updates."""

    action: Literal["read", "cleared", "replaced", "clipped", "scaled", "unscaled"]
    site: Site
    mask: int
    time: int
    limit: float = 0  # Of a clip, if known.


class Term(NamedTuple):
    """A part of a loss's sum. ``node`` is ``None`` for a constant."""

    node: RecordedNode | None
    slope: int  # The leaves that it sends a gradient to.
    cuts: Cuts


class NonFinite(NamedTuple):
    """Where the first NaN or infinity of a pass was: in a result, a gradient, or what an operation was given."""

    site: Site
    op: str
    where: Literal["forward", "data", "backward", "input", "weights", "start"]
    half: bool = False
    leaf: Leaf | None = None  # The weight that held it from the start.


@dataclass(eq=False, slots=True)
class Backward:
    """A call of ``backward`` or ``autograd.grad`` has run. Its nodes are taken out once the rules have seen it."""

    site: Site
    count: int  # How many this line has run, this one included.
    previous: int  # The time of the one before, or 0.
    accumulates: bool  # False for autograd.grad.
    retains: bool
    roots: list[RecordedNode]
    nodes: list[RecordedNode]  # In forward order.
    cuts: Cuts
    escaped: Cuts  # What became Python numbers or arrays during its forward.
    terms: list[Term] = field(default_factory=list)
    leaves: list[Leaf] = field(default_factory=list)
    mask: int = 0  # The leaves whose .grad it adds to.
    added_to: int = 0  # Those that had a gradient other than zero already.
    sizes: dict[Leaf, float] = field(default_factory=dict)  # Of each gradient afterwards.
    flows: Flows | None = None  # Only in the passes that get a close look.
    zero_weights: int = 0  # In those, the matrices that are all zeros and get no gradient.
    non_finite: NonFinite | None = None
    only_in_loss: NonFinite | None = None  # In its place, if the gradients are finite all the same.
    constant: Site | None = None  # Where the loss was made, if it is a number that never had a graph.
    is_own_gradient: bool = False  # As in `loss.backward(loss)`.
    vanishes: bool = False  # Whether autograd.grad has given only zeros, with create_graph=True.
    # What has become of its gradients since:
    due: int = 0  # The leaves that haven't had their update.
    kept: int = 0  # Those that haven't been cleared.
    wiped: GradAccess | None = None  # The latest clearing of any.
    used: bool = False  # Whether any were read or applied.


@dataclass(eq=False, slots=True)
class Update:
    """An optimizer's step is about to run or, with no ``optimizer``, a weight has been updated by hand."""

    site: Site
    time: int
    optimizer: Optimizer | None
    leaves: list[Leaf]
    mask: int
    fed: int  # The leaves that have a .grad.
    arrived: int = 0  # Those that a backward has reached since their last update.
    fresh: int = 0  # Those of them that haven't been cleared since.
    nonzero: int = 0  # The fresh ones, and any other whose gradient isn't zero.
    non_finite: int = 0
    rate: float | None = None  # The largest of its groups'.


class Change(NamedTuple):
    """What a step did to a sample of one weight's elements."""

    pushed: float  # How many had a gradient other than zero.
    moved: float
    spoilt: float  # How many became NaN or infinite.


class Stepped(NamedTuple):
    """A step has run. Only the weights on which it may not do what its rate says are measured."""

    update: Update
    changes: dict[Leaf, Change]


class Scheduled(NamedTuple):
    """A scheduler has been built, or has stepped."""

    site: Site
    optimizer: Optimizer
    scheduler: str  # Its class.
    built: bool


class Overwrite(NamedTuple):
    """A tensor that ``node`` saved has changed: at ``site``, or by a step if it is ``leaf``."""

    node: RecordedNode | None
    site: Site | None
    leaf: Leaf | None = None


class Variable(NamedTuple):
    """A variable or attribute that holds a tensor with a graph."""

    name: str
    node: RecordedNode
    is_used: bool  # Whether the failed graph uses this one of its operation's results.
    in_module: bool
    list_name: str


@dataclass(eq=False, slots=True)
class Raised:
    """An exception, at the innermost line of the user's. The rest is filled in as far as it applies."""

    message: str
    site: Site
    operands: list[RecordedNode] = field(default_factory=list)  # Of the failed call; for autograd.grad, its inputs.
    backward: Backward | None = None
    node: RecordedNode | None = None  # At which that failed.
    emptied: list[RecordedNode] = field(default_factory=list)  # By an earlier backward, of their saved tensors.
    overwrite: Overwrite | None = None
    variables: list[Variable] = field(default_factory=list)
    non_finite: NonFinite | None = None  # If it complains of NaN, the first in the forward before it.
    missing: tuple[Site, RecordedNode] | None = None  # The last tensor whose .grad was read and was None, and where.


@dataclass(eq=False, slots=True)
class Growth:
    """A container of graph tensors from one line, or one tensor whose graph runs through many passes."""

    name: str
    made: Site
    size: int
    spent: bool  # Whether its graphs had been backpropagated. If not, a later backward may yet want them.
    retained: Site | None
    line: Site | None = None  # Where it was seen to grow.
    is_total: bool = False
    across_steps: bool = False
    window: bool = False  # Whether its oldest graph went while newer ones stayed.
    outlives: bool = False  # Whether it is still there when the block ends.


class End(NamedTuple):
    """The block has ended."""

    site: Site
    leaves: list[Leaf]
    raised: Raised | None
    growths: list[Growth]


@dataclass(eq=False, slots=True)
class History:
    """The run so far. The recorder keeps it up to date, and a rule can read it at any event."""

    backwards: int = 0
    updates: int = 0
    recent: deque[Backward] = field(default_factory=lambda: deque(maxlen=16))  # That added to .grad, newest first.
    steps: deque[Update] = field(default_factory=lambda: deque(maxlen=16))  # Newest first.
    # The optimizers whose latest steps had no gradient: how many such steps, and the backward before the last.
    idle: dict[Optimizer, tuple[int, Backward | None]] = field(default_factory=dict)
    fresh: int = 0  # The leaves whose gradients wait for a step.
    scales: bool = False  # Whether a GradScaler is at work, which skips the steps that overflow.
    evaluated: int = 0  # When a layer last ran with gradients off.
    autocast: Site | None = None  # The latest outermost autocast block.
    pairs: tuple[Site, int] | None = None  # Where this forward has broadcast N rows to N by N, with no graph.
    sightings: dict[Sighting, None] = field(default_factory=dict)  # A set, in order.


# A rule hears an event through the method of this name.
HANDLERS = {
    Backward: "on_backward",
    End: "on_end",
    Flag: "on_flag",
    Freeze: "on_freeze",
    GradAccess: "on_grad_access",
    Scheduled: "on_scheduled",
    Stepped: "on_stepped",
    Switch: "on_switch",
    Update: "on_update",
}
