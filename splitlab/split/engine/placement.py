"""Passes and updates on a model whose stages are in different places. Each is all or nothing."""

import contextlib
import itertools
import time
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from ...core.interrupts import Interrupts
from ...core.streams import derive_seed
from .custody import Custody

_attempts = itertools.count()


class Placement(Custody):
    def prepare(self, modules: Sequence[nn.Module]) -> None:
        """Before a pass: place the stages if this is the first, and catch up with what the user has changed."""
        if self.handles:
            self.ledger.check_structure()
        else:
            try:
                with torch.inference_mode(False):
                    self._place(modules)
            except BaseException:
                self._unplace()
                raise
        self.take_back()
        self.passes += 1
        self.ledger.outdated |= self.model.training or any(module.training for module in modules)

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
        attempt, ledger = next(_attempts), self.ledger
        self.new_timeline()
        buffers = [(table, dict(table)) for table in ledger.buffer_tables]
        for handle in self.handles:
            handle.begin(attempt)
        try:
            with self.computing():
                yield
                ledger.check_no_gradient_is_stranded()
        except BaseException:
            for table, earlier in buffers:
                table.update(earlier)
            ledger.clear_stray_grads()
            self.tell("undo", attempt)
            raise
        if self.has_grads:
            self.tell("keep")
        self.has_grads = True

    def zero_grad(self) -> None:
        self.tell("zero_grad")
        self.model.zero_grad()
        self.has_grads = False

    def clip_grad_norm_(self, max_norm: float, norm_type: float) -> Tensor:
        if not self.handles:
            return nn.utils.clip_grad_norm_(self.model.parameters(), max_norm, norm_type)
        self.take_back()
        self.ledger.sum_tied_grads()
        norms = {name: norm for found in self.ask("norms", norm_type) for name, norm in found.items()}
        ordered = [norms[name].cpu() for name in self.ledger.parameters if name in norms]
        total = torch.linalg.vector_norm(torch.stack(ordered), norm_type) if ordered else torch.tensor(0.0)
        self.tell("clip", max_norm, total)
        return total

    def update(self, schedule: bool) -> None:
        """Step every optimizer. Workers aren't waited for, except the first time, when most mistakes show."""
        self.confirm(interruptible=False)  # A step that stopped here would leave its gradients to be counted twice.
        for remote in self.remotes:
            if remote.optimizing:
                remote.optimizing.check_only_settings_changed()
        self.ledger.sum_tied_grads()
        for remote in self.remotes:
            seed = ("seed", derive_seed(self.steps, -1, remote.index), ["torch"])
            remote.order(*remote.tuning(), seed, ("update",))
        with self._all_or_none():
            for handle in self.handles:
                if handle not in self.remotes:
                    handle.order(("update",))
                if schedule and handle.optimizing:
                    handle.optimizing.schedule_after_update()
        self.ledger.spread_tied_weights()
        self.steps, self.passes, self.has_grads, self.ledger.outdated = self.steps + 1, 0, False, True
        if not self._proven:
            self.confirm()
            self._proven = True
        if self.remotes and time.perf_counter() > self._snapshot_due:
            self.sync()
