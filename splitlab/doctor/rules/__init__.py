"""One rule a family of faults."""

from .abandoned import Abandoned
from .base import Rule
from .broadcast import Broadcast
from .clearing import NeverCleared, Wiped
from .constants import Constants
from .custom import CustomBackward
from .cut_graph import CutGraph
from .dead_term import DeadTerm
from .freed import FreedGraph
from .frozen import NotFrozen
from .growth import GrowingGraph
from .non_finite import NonFinite
from .overwritten import Overwritten
from .sampled import LostSample
from .stale import StaleTensor
from .unheld import Unheld
from .zero import ZeroGradient

# Rules finish in this order, and a later one leaves alone the parameters that an earlier one has explained.
RULES: tuple[type[Rule], ...] = (
    FreedGraph,
    Overwritten,
    NonFinite,
    Broadcast,
    CustomBackward,
    CutGraph,
    ZeroGradient,
    Constants,
    DeadTerm,
    LostSample,  # After DeadTerm, which marks the terms of the loss.
    NeverCleared,
    NotFrozen,
    StaleTensor,
    Unheld,
    Abandoned,
    Wiped,
    GrowingGraph,
)
