"""Making a stage in each place, and giving it its tensors, its optimizer and its code."""

import itertools
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import nn

from ...core.errors import SplitlabError
from ...core.interrupts import Interrupts
from ...core.streams import SEEDERS, derive_seed
from ...link.client import Worker
from .handles import Handle, Outcome, RemoteHandle
from .hosted import HostedStage
from .ledger import SNAPSHOTS, Ledger
from .optimizing import MakeOptimizer, MakeScheduler, Optimizing, share_of
from .timeline import Timeline

Place = torch.device | Worker


class Staging:
    ledger_type: ClassVar[type[Ledger]] = Ledger

    def __init__(
        self,
        model: nn.Module,
        places: Sequence[Place],
        optimizer: MakeOptimizer | None,
        scheduler: MakeScheduler | None,
        compress: str | None,
        open_ends: bool,
    ) -> None:
        self.model, self.places = model, places
        self.optimizer, self.scheduler = optimizer, scheduler
        self.compress, self.open_ends = compress, open_ends
        """With ``open_ends``, the model's own inputs and outputs are cuts too, and so are compressed."""
        self.handles: list[Handle] = []
        self.remotes: list[RemoteHandle] = []
        self.ledger = self.ledger_type(model, [])
        self.timeline = Timeline([])
        self.steps = 0
        self.passes = 0
        """Since the last update."""

    def _make_stages(self, modules: Sequence[nn.Module]) -> None:
        end = self.compress if self.open_ends else None
        codecs = list(itertools.pairwise([end, *[self.compress] * (len(self.places) - 1), end]))
        self.handles = [self._make_handle(index, place, codecs[index]) for index, place in enumerate(self.places)]
        self.remotes = [handle for handle in self.handles if isinstance(handle, RemoteHandle)]
        self.ledger = self.ledger_type(self.model, self.handles)
        with Interrupts(allowed=True):
            self.ledger.distribute([[*module.parameters(), *module.buffers()] for module in modules])

    def _make_handle(self, index: int, place: Place, codecs: tuple[Any, Any]) -> Handle:
        return RemoteHandle(index, place, codecs, HostedStage) if isinstance(place, Worker) else Handle(index, place)

    def _make_optimizers(self, saved: list[dict[str, Any]]) -> None:
        """Each stage has an optimizer here. A worker's holds only the settings, for the schedulers and the user."""
        if self.optimizer is None:
            return
        owned, made = {handle: self.ledger.owned_parameters(handle) for handle in self.handles}, {}
        for remote in self.remotes:
            trainable = {name: parameter.requires_grad for name, parameter in owned[remote].items()}
            call = ("optimize", trainable, self.optimizer, share_of(saved, list(trainable)))
            made[remote] = remote.post(*remote.tagging(), call, account=SNAPSHOTS)
        # Interrupts wait here: the first optimizer imports much of torch, and half an import can't be repeated.
        for handle, named in owned.items():
            share = share_of(saved, [] if handle in made else list(named))
            handle.optimizing = Optimizing.of(named, self.optimizer, self.scheduler, share)
            handle.stage.optimizing = handle.optimizing
        with Interrupts(allowed=True):
            for remote, outcome in made.items():
                if outcome.result() != (remote.optimizing and remote.optimizing.groups):
                    raise SplitlabError(
                        "the optimizer function chose other parameter groups on a worker, which has copies of the "
                        "parameters. Choose by name, shape or attribute, and not by id() or `is`."
                    )
                if remote.optimizing:
                    remote.optimizing.keep_only_settings()

    def schedule(self, *args: Any) -> None:
        for handle in self.handles:
            if handle.optimizing and handle.optimizing.scheduler:
                handle.optimizing.scheduler.step(*args)

    def _drop_stages(self) -> None:
        self.ledger.return_to_devices()
        self.handles, self.remotes, self.ledger = [], [], self.ledger_type(self.model, [])

    def equip(self, handle: Handle, module: nn.Module) -> None:
        """Have ``handle`` run ``module``, as it stands now."""
        ledger = self.ledger
        if isinstance(handle, RemoteHandle):
            packed = handle.pack(module)
            if handle.is_news("module", packed, ledger.names):
                ledger.provide(handle, packed.outside)
                outside = [ledger.names.get(id(tensor), tensor) for tensor in packed.outside]
                trainable = {name: t.requires_grad for name, t in handle.held.items() if name in ledger.parameters}
                handle.ahead.append(("load", packed.code, outside, trainable))
            handle.ahead += handle.tagging()
        elif module is not handle.module:
            named = dict(module.named_parameters()) | dict(module.named_buffers())
            ledger.provide(handle, named.values())
            handle.stage.use(module, {name: tensor for name, tensor in named.items() if tensor.device != handle.device})
        handle.module = module

    def seed(self, handle: Handle, own_streams: bool) -> None:
        """A worker that runs at the same time as this process can't share its random streams, nor can a GPU."""
        if isinstance(handle, RemoteHandle) and (own_streams or handle.device.type != "cpu"):
            handle.ahead.append(
                ("seed", derive_seed(self.steps, self.passes, handle.index), list(SEEDERS) if own_streams else [])
            )

    def new_timeline(self) -> None:
        labels = [f"worker ({p.device})" if isinstance(p, Worker) else f"here ({p})" for p in self.places]
        self.timeline = Timeline(labels)
        for handle in self.handles:
            handle.timeline = self.timeline

    def tell(self, *call: Any) -> None:
        for handle in self.handles:
            handle.order(call)

    def ask(self, *call: Any) -> list[Any]:
        """Each stage's result. Workers are asked first, so that all work at once."""
        outcomes: dict[Handle, Outcome] = {handle: handle.post(call) for handle in self.remotes}
        return [outcome.result() for outcome in [outcomes.get(handle) or handle.post(call) for handle in self.handles]]
