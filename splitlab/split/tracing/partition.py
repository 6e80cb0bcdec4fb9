"""A model and its cuts, which give the stages for each input."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from ...core.errors import SplitlabError
from .chain import Chain
from .names import cut_names


class Partition:
    """``model``, cut after each submodule in ``at``."""

    def __init__(self, model: nn.Module, at: str | Sequence[str]) -> None:
        self.model = model
        self.cuts = cut_names(model, at)
        self.count = len(self.cuts) + 1
        self._chain = Chain.of(model, self.cuts)

    def stages(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[nn.Module]:
        """The stages for this input and the model as it stands: the same objects for as long as they are valid."""
        if self._chain is not None and not self._chain.current():
            self._chain = Chain.of(self.model, cut_names(self.model, self.cuts))
        if self._chain is None:
            raise SplitlabError("only an nn.Sequential can be cut.")
        return list(self._chain.stages)

    def forget(self) -> None:
        """Look at the next input afresh. Call it when a stage has raised."""
