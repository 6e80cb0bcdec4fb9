"""A model and its cuts, which give the stages for each input."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from ...core.errors import SplitlabError
from .chain import Chain
from .guard import Guard
from .names import cut_names
from .plan import Cut, Plan
from .rehearsal import updated
from .stage import Stage, Whole


class Partition:
    """``model``, cut after each submodule in ``at``."""

    def __init__(self, model: nn.Module, at: str | Sequence[str]) -> None:
        self.model = model
        self.cuts = cut_names(model, at)
        self.count = len(self.cuts) + 1
        self.chain = Chain.of(model, self.cuts)
        self.whole = Whole(model, Plan([Cut(name) for name in self.cuts]))
        self.whole.forget = self.forget
        self._guard = Guard(model)
        self._layout: list[int] | None = None

    def stages(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[nn.Module]:
        """The stages for this input and the model as it stands.

        They are the same objects for as long as they are valid. One of them gains parameters when a path through
        the model turns up that needs them there.
        """
        stages = self.current()
        if self.chain is not None:
            return stages
        whole, guard = self.whole, self._guard
        with whole.lock:
            key, sizes = guard.situation(args, kwargs, whole.plan.assigned)
            if not guard.covers(key, sizes) or guard.layout != self._layout:
                self.follow(updated(whole.plan, self.model, args, kwargs, familiar=key in guard.ranges))
                guard.add(*guard.situation(args, kwargs, whole.plan.assigned))
                self._layout = guard.layout
        return list(whole.stages)

    def current(self) -> list[nn.Module]:
        """The stages for the inputs seen so far."""
        if self.chain is not None and not self.chain.current():
            self.chain = Chain.of(self.model, cut_names(self.model, self.cuts))
        return list((self.chain or self.whole).stages)

    def follow(self, plan: Plan) -> None:
        """Take ``plan`` for the stages. It may come from a partition of the same model in another process."""
        self.whole.plan = plan
        for index in range(len(self.whole.stages), self.count):
            Stage(self.whole, index)
        self.whole.arrange()

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """For a first stage that is called directly, perhaps on an input that the later ones couldn't take."""
        try:
            self.stages(args, kwargs)
        except SplitlabError:
            raise
        except Exception:  # It is the model's own, and the stage that it concerns raises it again.
            self._guard.add(*self._guard.situation(args, kwargs, self.whole.plan.assigned))

    def forget(self) -> None:
        """Look at the next input afresh. Call it when a stage in another process has raised."""
        self._guard.ranges.clear()
