"""The events that a rule can listen to."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..facts import Backward, Leaf, Op, Update, Write
from ..sites import Site

if TYPE_CHECKING:
    from ..recorder import Recorder


class Rule:
    """Override the events that you need, and call ``self.say``. A rule changes nothing and keeps no graph alive."""

    ops: frozenset[str] = frozenset()  # The plain names of the operations that `op` is called for.

    def __init__(self, recorder: "Recorder") -> None:
        self.recorder = recorder
        self.lineage = recorder.lineage
        self.leaves = recorder.lineage.leaves
        self.findings = recorder.findings
        self.say = recorder.findings.add
        self.start()

    def start(self) -> None:
        """The block has begun: set up what the rule remembers."""

    def op(self, op: Op) -> None:
        """One of ``ops`` has run."""

    def repeated(self, site: Site, count: int) -> None:
        """A line has used the same weights 3, 24 or 192 times, and no backward has reached it."""

    def write(self, write: Write) -> None:
        """A tensor has been changed in place."""

    def assigned(self, owner: Any, name: str, value: Any) -> None:
        """An attribute of a module or of a parameter has been set."""

    def met(self, owner: Any, name: str) -> None:
        """The census has come across a module or a parameter."""

    def refused(self, tensors: list[Tensor]) -> None:
        """An optimizer has refused to take these, or has been given nothing."""

    def before_backward(self, backward: Backward) -> None:
        """Its graph is still whole. This is the time for ``backward.hook``."""

    def after_backward(self, backward: Backward) -> None:
        """It has succeeded, and ``backward.sizes`` is filled in."""

    def failed(self, backward: Backward, error: Exception) -> None:
        """It has raised."""

    def read(self, tensor: Tensor, leaf: Leaf | None, present: bool) -> None:
        """Code outside torch has looked at a ``.grad``."""

    def cleared(self, mask: int, site: Site, replaced: bool) -> None:
        """Gradients have been cleared, or ``replaced`` with other values."""

    def before_update(self, update: Update) -> None:
        """Gradients are about to be used."""

    def after_update(self, update: Update) -> None:
        """An optimizer's step has returned."""

    def step_ended(self) -> None:
        """The first update after a backward is about to run."""

    def finish(self, error: BaseException | None) -> None:
        """The block has ended."""

    def unexplained(self) -> list[Leaf]:
        """The leaves that have no finding yet, and that none of splitlab's own helpers looks after."""
        return [leaf for leaf in self.leaves if not leaf.bit & self.findings.explained and not leaf.managed]
