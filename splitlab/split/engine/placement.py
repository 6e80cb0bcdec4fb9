"""A model whose stages are in different places, kept at one consistent step whatever goes wrong."""

import contextlib
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ...core.errors import SplitlabError
from ...core.interrupts import Interrupts
from ...core.text import listing
from ...link.client import Worker
from ...link.errors import WorkerLost
from . import snapshots
from .ambient import STREAMS, derive_seed
from .handles import Handle, Outcome, RemoteHandle
from .hosted import HostedStage
from .ledger import SNAPSHOTS, Ledger
from .optimizing import MakeOptimizer, MakeScheduler, share_of
from .timeline import Timeline

Place = torch.device | Worker


class Placement:
    """Stages get their tensors at the first pass, since where a model can be cut may depend on its input."""

    ledger_type: ClassVar[type[Ledger]] = Ledger

    def __init__(
        self,
        kind: str,
        model: nn.Module,
        places: Sequence[Place],
        optimizer: MakeOptimizer | None,
        scheduler: MakeScheduler | None,
        *,
        snapshot_share: float,
        compress: str | None = None,
        open_ends: bool = False,
    ) -> None:
        self.kind, self.model, self.places = kind, model, places
        self.optimizer, self.scheduler = optimizer, scheduler
        self.snapshot_share, self.compress = snapshot_share, compress
        self.open_ends = open_ends
        """Whether the model's own inputs and outputs are cuts too, and so are compressed."""
        self.handles: list[Handle] = []
        self.remotes: list[RemoteHandle] = []
        self.ledger = self.ledger_type(model, [])
        self.steps = 0
        self.passes = 0
        """Since the last update."""
        self.has_grads = False
        self.snapshot: dict[str, Any] | None = None
        self.ended: SplitlabError | None = None
        self.timeline = Timeline([])
        self._snapshot_due = 0.0
        self._attempts = itertools.count()
        self._proven = False
        self._graded: list[Tensor] = []

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Around every use: no half-done bookkeeping on an interrupt, and no half-trained model on a lost worker."""
        if self.ended:
            raise type(self.ended)(*self.ended.args)
        with Interrupts(allowed=False):
            try:
                yield
            except WorkerLost as error:
                if self.ended:
                    raise
                done = self.steps
                self.restore(self.snapshot)
                self.ended = WorkerLost(
                    f"{error} The model is left at step {self.steps} of the {done} that ran. To go on, pass this "
                    f"{self.kind}'s state, which holds the optimizers' too, to a new one on another worker."
                )
                raise type(self.ended)(*self.ended.args) from None

    def prepare(self, modules: Sequence[nn.Module]) -> None:
        """Before a pass: place the stages if this is the first, and catch up with what the user has changed."""
        if self.handles:
            self.ledger.check_structure()
            if self.ledger.send_edits():
                self.sync()
        else:
            try:
                self._place(modules)
            except BaseException:
                self._unplace()
                raise
        self.passes += 1
        self.ledger.outdated |= self.model.training or any(module.training for module in modules)

    def _place(self, modules: Sequence[nn.Module]) -> None:
        if any(map(nn.parameter.is_lazy, self.model.parameters())):
            raise ValueError("this model has lazy layers whose sizes aren't known yet. Run one batch through it first.")
        end = self.compress if self.open_ends else None
        codecs = list(itertools.pairwise([end, *[self.compress] * (len(self.places) - 1), end]))
        self.handles = [self._make_handle(index, place, codecs[index]) for index, place in enumerate(self.places)]
        self.remotes = [handle for handle in self.handles if isinstance(handle, RemoteHandle)]
        self.ledger = self.ledger_type(self.model, self.handles)
        self.model.zero_grad()
        saved = self.snapshot["stages"] if self.snapshot else []
        start = time.perf_counter()
        if self.remotes:
            self.snapshot = snapshots.capture(self.kind, self.model, self.steps, saved)
        with Interrupts(allowed=True):
            self.ledger.distribute([[*module.parameters(), *module.buffers()] for module in modules])
            # With an optimizer's state, a snapshot is up to three times what has just been sent.
            self._schedule_snapshot(3 * (time.perf_counter() - start))
            made = []
            for handle in reversed(self.handles) if self.optimizer else ():
                names = [name for name in self.ledger.owned(handle) if name in self.ledger.parameters]
                trainable = {name: self.ledger.parameters[name].requires_grad for name in names}
                call = ("optimize", trainable, self.optimizer, self.scheduler, share_of(saved, names))
                made.append(handle.post(call, account=SNAPSHOTS))
            for outcome in made:
                outcome.result()

    def _make_handle(self, index: int, place: Place, codecs: tuple[Any, Any]) -> Handle:
        return RemoteHandle(index, place, codecs, HostedStage) if isinstance(place, Worker) else Handle(index, place)

    def _unplace(self) -> None:
        self.ledger.return_to_devices()
        self.handles, self.remotes = [], []
        self.ledger, self.has_grads, self._proven = self.ledger_type(self.model, []), False, False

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
        elif module is not handle.module:
            named = dict(module.named_parameters()) | dict(module.named_buffers())
            ledger.provide(handle, named.values())
            handle.stage.use(module, {name: tensor for name, tensor in named.items() if tensor.device != handle.device})
        handle.module = module

    def seed(self, handle: Handle, own_streams: bool) -> None:
        """A worker that runs at the same time as this process can't share its random streams, nor can a GPU."""
        if isinstance(handle, RemoteHandle) and (own_streams or handle.device.type != "cpu"):
            handle.ahead.append(
                ("seed", derive_seed(self.steps, self.passes, handle.index), STREAMS if own_streams else [])
            )

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """Work that may be interrupted."""
        try:
            with Interrupts(allowed=True):
                yield
            self.confirm()
        except BaseException:
            for handle in self.handles:
                handle.abandon()
            raise

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """A forward and backward pass that adds its gradients to the earlier ones, or leaves no trace."""
        attempt, ledger = next(self._attempts), self.ledger
        self.check_grads()
        self.new_timeline()
        buffers = [(table, dict(table)) for table in ledger.buffer_tables]
        self.ledger.clear_shown_grads()
        for handle in self.handles:
            handle.begin(attempt)
        try:
            with self.computing():
                yield
                ledger.check_no_gradient_is_stranded()
        except BaseException:
            for table, earlier in buffers:
                table.update(earlier)
            self.tell("undo", attempt)
            raise
        if self.has_grads:
            self.tell("keep")
        self.has_grads = True
        here = (
            tensor
            for handle in self.handles
            if handle not in self.remotes
            for tensor in handle.stage.parameters.values()
        )
        self._graded = [tensor for tensor in here if tensor.grad is not None] if self.remotes else []

    def check_grads(self) -> None:
        if self.has_grads and self._graded and all(tensor.grad is None for tensor in self._graded):
            raise SplitlabError(
                "the gradients in this process were cleared, as by model.zero_grad(), but a worker still has its own. "
                f"Call this {self.kind}'s zero_grad(), which clears both."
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

    def zero_grad(self) -> None:
        self.tell("zero_grad")
        self.ledger.clear_shown_grads()
        self.has_grads = False

    def clip_grad_norm_(self, max_norm: float, norm_type: float) -> Tensor:
        self.ledger.sum_tied_grads()
        norms = {name: norm for found in self.ask("norms", norm_type) for name, norm in found.items()}
        ordered = [norms[name].cpu() for name in self.ledger.parameters if name in norms]
        total = torch.linalg.vector_norm(torch.stack(ordered), norm_type) if ordered else torch.tensor(0.0)
        self.tell("clip", max_norm, total)
        return total

    def update(self, schedule: bool) -> None:
        """Step every optimizer. Workers aren't waited for, except the first time, when most mistakes show."""
        self.confirm(interruptible=False)  # A step that stopped here would leave its gradients to be counted twice.
        self.ledger.sum_tied_grads()
        for remote in self.remotes:
            seed = ("seed", derive_seed(self.steps, -1, remote.index), ["torch"])
            remote.order(seed, ("update", schedule))
        with self._all_or_none():
            for handle in self.handles:
                if handle not in self.remotes:
                    handle.order(("update", schedule))
        self.ledger.spread_tied_weights()
        self.ledger.clear_shown_grads()
        self.steps, self.passes, self.has_grads, self.ledger.outdated = self.steps + 1, 0, False, True
        if not self._proven:
            self.confirm()
            self._proven = True
        if self.remotes and time.perf_counter() > self._snapshot_due:
            self.sync()

    def confirm(self, interruptible: bool = True) -> None:
        """Wait for the work that was ordered without waiting."""
        with self._all_or_none(), Interrupts(allowed=interruptible):
            for handle in self.handles:
                handle.confirm()

    @contextlib.contextmanager
    def _all_or_none(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.remotes and not isinstance(error, WorkerLost):
                self.restore(self.snapshot)
                error.add_note(f"Other stages may have made this update, so all have gone back to step {self.steps}.")
            raise

    def sync(self, grads: bool = False) -> dict[str, Any]:
        """Bring the user's model up to date, and take a snapshot."""
        if not self.handles:
            return snapshots.capture(
                self.kind, self.model, self.steps, self.snapshot["stages"] if self.snapshot else []
            )
        self.confirm()
        start = time.perf_counter()
        doomed = self.ledger.send_edits(thorough=True)
        if grads and self.has_grads:
            self.ledger.sum_tied_grads()
        stages = self.ledger.fetch(doomed, grads and self.has_grads)
        self.snapshot = snapshots.capture(self.kind, self.model, self.steps, stages)
        self._schedule_snapshot(time.perf_counter() - start)
        if doomed:
            raise SplitlabError(
                f"{listing(doomed, 4)} were changed here while a worker held newer values, which have now replaced "
                "that change. Make it again: a change that follows sync() reaches the worker."
            )
        return self.snapshot

    def _schedule_snapshot(self, cost: float) -> None:
        self._snapshot_due = time.perf_counter() + (cost / self.snapshot_share if self.snapshot_share else float("inf"))

    def restore(self, state: dict[str, Any] | None) -> None:
        """Go back to ``state``. The next pass places the stages again."""
        self._unplace()
        if state is not None:
            self.model.load_state_dict(state["model"])
            self.snapshot, self.steps, self.passes = state, state["steps"], 0

    def state_dict(self) -> dict[str, Any]:
        if self.ended and self.snapshot:
            return snapshots.detached(self.snapshot)
        with self.guard():
            return snapshots.detached(self.sync())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        snapshots.check_fits(state, self.kind, self.model)
        with self.guard():
            self.restore(snapshots.detached(state))

    def close(self) -> None:
        if self.ended:
            return
        with self.guard():
            try:
                self.snapshot = self.sync()
            except KeyboardInterrupt as interrupt:
                self.restore(self.snapshot)
                interrupt.add_note(f"The worker's weights didn't arrive, so the model is left at step {self.steps}.")
                raise
            finally:
                self._unplace()
                self.ended = SplitlabError(
                    f"this {self.kind} is closed, and the model holds its weights. Open a new one."
                )
