"""The rules. Each reads events, keeps what it needs, and says what it has found. None of them imports torch.

Start with ``Clipping`` in ``gradients.py``, which is short, and then ``CutGraph`` in ``cuts.py``.
"""

from collections.abc import Callable
from typing import Any

from ..events import HANDLERS, History
from ..findings import Findings
from .base import Rule
from .cuts import CutGraph
from .errors import Errors
from .freezes import NotFrozen
from .gradients import Clipping, NeverCleared, WipedGradient
from .losses import Losses
from .memory import GrowingGraph
from .modules import Modules
from .non_finite import NonFiniteGradient
from .terms import DeadTerm
from .unapplied import NeverApplied
from .updates import LostUpdate
from .zeros import ZeroGradient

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
