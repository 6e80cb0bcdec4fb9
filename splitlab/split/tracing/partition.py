"""A model and its cuts, which give the stages for each input."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ...core.errors import SplitlabError
from ...core.nest import tensors_in
from ...core.streams import read_streams, write_streams
from .chain import Chain
from .effects import Snapshot
from .ghost import Unforeseen
from .guard import Guard
from .names import cut_names
from .plan import Cut, Plan
from .rehearsal import updated
from .sandbox import Saved
from .stage import Stage, Whole


class Partition:
    """``model``, cut after each submodule in ``at``."""

    def __init__(self, model: nn.Module, at: str | Sequence[str]) -> None:
        self.model = model
        self.cuts = cut_names(model, at)
        self.count = len(self.cuts) + 1
        self.chain = Chain.of(model, self.cuts)
        self.whole = Whole(model, Plan([Cut(name) for name in self.cuts]))
        self.whole.apart, self.whole.forget = True, self.forget
        # A transformers decoder would send every earlier block's keys and values across the cut, for nothing.
        caches = hasattr(getattr(model, "config", None), "use_cache")
        takes_flag = caches and "use_cache" in inspect.signature(model.forward).parameters
        self.training_defaults = {"use_cache": False} if takes_flag else {}
        self._guard = Guard(model)
        self._layout: list[int] | None = None

    def stages(self, args: tuple[Any, ...], kwargs: dict[str, Any], afresh: bool = False) -> list[nn.Module]:
        """The stages for this input and the model as it stands.

        They are the same objects until one of them gains weights, as it does when a path through the model turns up
        that needs them there. ``afresh`` surveys the input even if it looks like earlier ones.
        """
        stages = self.current()
        if self.chain is not None:
            return stages
        whole, guard = self.whole, self._guard
        with whole.lock:
            key, sizes = guard.situation(args, kwargs, whole.plan.assigned)
            if afresh or not guard.covers(key, sizes) or guard.layout != self._layout:
                familiar = key in guard.ranges and not afresh
                self.follow(updated(whole.plan, self.model, args, kwargs, familiar))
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
        whole = self.whole
        before, whole.plan = list(map(_held, whole.stages)), plan
        if before:
            whole.arrange()
        if not before or (whole.apart and before != list(map(_held, whole.stages))):
            whole.stages = [Stage(whole, index) for index in range(self.count)]
            whole.arrange()

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """For a first stage that is called directly, perhaps on an input that the later ones couldn't take."""
        try:
            self.stages(args, kwargs)
        except SplitlabError:
            raise
        except Exception:  # It is the model's own, and the stage that it concerns raises it again.
            self._guard.add(*self._guard.situation(args, kwargs, self.whole.plan.assigned))

    def forget(self) -> None:
        """Look at the next input afresh."""
        self._guard.ranges.clear()

    @contextmanager
    def rewinding(self, kept: Any, devices: Iterable[torch.device] = ()) -> Iterator[None]:
        """Around a pass. If it takes a new path, in any process, :class:`Unforeseen` comes out and it can run again.

        The random streams, the model's attributes and the tensors in ``kept`` are then as before the pass. Bring the
        model's weights up to date, since the path may depend on them, and ask for each input's stages ``afresh``.
        """
        if self.chain is not None:
            yield
            return
        modules, streams = self.whole.modules.values(), read_streams(devices)
        saved = [Saved(tensor) for tensor in tensors_in(kept) if Saved.can_hold(tensor)]
        attributes = [(vars(module), dict(vars(module))) for module in modules]
        snapshot = Snapshot(modules) if self.whole.plan.effects else None  # It is too slow to take for every model.
        try:
            yield
        except SplitlabError as error:
            if not Unforeseen.is_behind(error):
                raise
            write_streams(streams)
            for tensor in saved:
                tensor.restore()
            if snapshot is not None:
                snapshot.restore()
            for table, before in attributes:
                table.clear()
                table.update(before)
            raise Unforeseen(*error.args) from error


def _held(stage: nn.Module) -> list[int]:
    return list(map(id, (*stage.parameters(), *stage.buffers())))
