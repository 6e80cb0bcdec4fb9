"""The rules. Each reads events, keeps what it needs, and says what it has found. None of them imports torch."""

from collections.abc import Callable
from typing import Any

from ..events import HANDLERS, History
from ..findings import Findings
from .base import Rule
from .cuts import CutGraph, DeadTerm
from .errors import Errors
from .gradients import Clipping, NeverCleared, WipedGradient
from .losses import Losses
from .memory import GrowingGraph
from .modules import Modules, NotFrozen
from .unapplied import NeverApplied
from .updates import LostUpdate
from .values import NonFiniteGradient, ZeroGradient

# Rules hear of the end in this order, and a later one leaves alone the weights that an earlier one has explained.
RULES: tuple[type[Rule], ...] = (
    Errors,
    Losses,
    CutGraph,
    NeverCleared,
    NonFiniteGradient,
    ZeroGradient,
    DeadTerm,
    NotFrozen,
    LostUpdate,
    NeverApplied,
    WipedGradient,
    Clipping,
    GrowingGraph,
    Modules,
)


def listeners(findings: Findings, history: History) -> dict[type, list[Callable[[Any], None]]]:
    """Start every rule, and list the methods that hear each type of event."""
    rules = [rule(findings, history) for rule in RULES]
    return {event: [getattr(rule, name) for rule in rules if hasattr(rule, name)] for event, name in HANDLERS.items()}
