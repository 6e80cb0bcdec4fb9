"""Which stage holds which of the model's tensors, and keeping the copies of a tensor equal."""

from collections import defaultdict
from collections.abc import Iterable
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from ...core.contents import checksum
from ...core.errors import SplitlabError
from ...core.internals.modules import buffer_table, parameter_tables
from ...core.internals.tensors import version_of
from ...core.interrupts import Interrupts
from ...core.text import listing
from .handles import Handle, Outcome, RemoteHandle
from .snapshots import detached
from .stage import Call
from .weights import add_grad, overwrite

SNAPSHOTS = "snapshots"


class Ledger:
    """Each tensor has one owner, whose optimizer updates it. A stage in another process that uses it has a copy.

    Stages in this process share the user's tensors, so at most one of them holds each.
    """

    def __init__(self, model: nn.Module, handles: list[Handle]) -> None:
        self.model, self.handles = model, handles
        self.parameters: dict[str, Tensor] = dict(model.named_parameters())
        self.tensors = self.parameters | dict(model.named_buffers())
        self.names = {id(tensor): name for name, tensor in self.tensors.items()}
        self.devices = {name: tensor.device for name, tensor in self.tensors.items()}
        self.holders: dict[str, list[Handle]] = {}
        """The owner, then the stages that have a copy."""
        self.copies: dict[tuple[Handle, Handle], list[str]] = defaultdict(list)
        """The tied parameters for each (owner, stage with a copy)."""
        self.away: dict[str, Tensor] = {}
        """What only workers hold, so that the user's tensor may be out of date."""
        self.shared: dict[str, Tensor] = {}
        """What any worker holds."""
        self.outdated = False
        self.lent = False
        """Whether the user's code may have used the shared tensors since the stages last did."""
        self._trainable: set[str] = set()  # The tied weights that have needed a gradient since the last update.
        self._versions: dict[str, int] = {}
        self._sums: dict[str, Any] = {}
        self._note_structure()

    def _note_structure(self) -> None:
        modules = list(self.model.modules())
        self._tables = [(table, list(table.values())) for module in modules for table in parameter_tables(module)]
        self.buffer_tables = [table for table in map(buffer_table, modules) if table]

    def distribute(self, needs: list[Iterable[Tensor]]) -> None:
        """Give each stage the tensors that it needs. This process owns a tied weight if it can, which saves a trip."""
        order = sorted(self.handles, key=lambda handle: isinstance(handle, RemoteHandle))
        for handle in order:
            self.provide(handle, needs[handle.index])
        self.provide(order[0], [tensor for name, tensor in self.parameters.items() if name not in self.holders])

    def provide(self, handle: Handle, tensors: Iterable[Tensor]) -> None:
        """Make sure that ``handle`` can use those of ``tensors`` that are the model's."""
        remote = isinstance(handle, RemoteHandle)
        missing = {
            name: tensor
            for tensor in tensors
            if (name := self.names.get(id(tensor))) is not None and name not in handle.held
            if remote or name in self.away or name not in self.holders
        }
        if not missing:
            return
        self.refresh(missing.keys() & self.away.keys())
        parameters = {name: tensor for name, tensor in missing.items() if name in self.parameters}
        buffers = {name: tensor for name, tensor in missing.items() if name not in parameters}
        handle.post(("hold", parameters, buffers), account=SNAPSHOTS).result()
        self.shared |= missing if remote else {}
        handle.held |= missing
        for name, tensor in missing.items():
            holders = self.holders.setdefault(name, [])
            holders.append(handle)
            if not remote:
                self.away.pop(name, None)
            elif len(holders) == 1:
                self.away[name] = tensor
            if len(holders) > 1 and name in parameters:
                self.copies[holders[0], handle].append(name)
            elif len(holders) > 1:
                for holder in holders:
                    holder.order(("watch", [name]))
        self.mark_current(missing)

    def refresh(self, names: Iterable[str]) -> None:
        """Bring these of the user's tensors up to date."""
        for name in names if self.outdated else ():
            overwrite(
                self.tensors[name], self.holders[name][0].post(("read", [name]), account=SNAPSHOTS).result()[name]
            )
            self.mark_current([name])

    def owned(self, handle: Handle) -> list[str]:
        return [name for name in self.tensors if name in handle.held and self.holders[name][0] is handle]

    def owned_parameters(self, handle: Handle) -> dict[str, Tensor]:
        return {name: self.parameters[name] for name in self.owned(handle) if name in self.parameters}

    def mark_current(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self.shared:
                self._versions[name] = version_of(self.tensors[name])
            if name in self.away or self.lent:
                self._sums[name] = checksum(self.tensors[name])

    def sum_tied_grads(self) -> None:
        for (owner, copy), names in self.copies.items():
            if grads := copy.post(("grads", names, True)).result():
                owner.order(("add_grads", grads))

    def spread_tied_weights(self) -> None:
        for (owner, copy), names in self.copies.items():
            if trainable := [name for name in names if name in self._trainable]:
                copy.order(("write", owner.post(("read", trainable)).result()))
                self.mark_current(trainable)
        self._trainable.clear()

    def check_structure(self) -> None:
        if all(len(table) == len(was) and all(map(is_, table.values(), was)) for table, was in self._tables):
            return
        now: dict[str, Any] = dict(self.model.named_parameters())
        if changed := sorted(
            n for n in now.keys() | self.parameters.keys() if now.get(n) is not self.parameters.get(n)
        ):
            raise SplitlabError(
                f"the model's parameters {listing(changed, 4)} were replaced, added or removed during training, so no "
                "optimizer has them. Close this, change the model, and open a new one."
            )
        self._note_structure()

    def send_edits(self, thorough: bool = False) -> list[str]:
        """Pass on what the user changed in place. Returns the edits that can't be: they began from outdated values.

        Finding an edit through ``.data`` means reading the tensors, which is needed only while they are lent.
        """
        read = self.shared if self.lent else self.away if thorough else ()
        edited = [name for name, version in self._versions.items() if version_of(self.tensors[name]) != version]
        edited += [name for name in read if checksum(self.tensors[name]) != self._sums[name]]
        doomed = [
            name
            for name in dict.fromkeys(edited)
            if self.outdated and name in self.away
            if self.holders[name][0].post(("checksums", [name])).result() != [self._sums[name]]
        ]
        for name in set(edited) - set(doomed):
            for holder in self.holders[name]:
                if isinstance(holder, RemoteHandle):
                    holder.order(("write", {name: self.tensors[name]}), account=SNAPSHOTS)
            self.mark_current([name])
        return doomed

    def fetch(self, also: list[str], optimizers: bool) -> list[dict[str, Any]]:
        """Put what the workers have trained into the user's tensors. Returns a copy of each optimizer's state."""
        asked: dict[Handle, Outcome] = {}
        for remote in self._remotes():
            names = [name for name in self.owned(remote) if name in self.away]
            calls: list[Call] = [("trained", names), ("read", [name for name in names if name in also])]
            if optimizers:
                calls += [*remote.tuning(), ("optimizer_state",)]
            asked[remote] = remote.post(*calls, account=SNAPSHOTS)
        with Interrupts(allowed=True):
            answers = {handle: outcome.results() for handle, outcome in asked.items()}
        for trained, read, *_ in answers.values():
            for name, value in (trained | read).items():
                if not _equal(self.tensors[name], value):  # A write would spoil the graphs that have saved it.
                    overwrite(self.tensors[name], value)
            self.mark_current(trained | read)
        self.outdated = False
        states = []
        for handle in self.handles:
            if optimizers and handle.optimizing:
                state = answers[handle][-1] if handle in answers else detached(handle.optimizing.state())
                states.append(state | detached(handle.optimizing.scheduler_state()))
        return states

    def lend(self, grads: bool) -> None:
        """Leave the tensors to the user's code. A gradient is a part here plus a part there, which now moves here."""
        if grads:
            self.sum_tied_grads()
            for remote in self._remotes():
                call = "grads", list(self.owned_parameters(remote)), True
                for name, grad in remote.post(call, account=SNAPSHOTS).result().items():
                    add_grad(self.parameters[name], grad)
        if not self.lent:
            self.lent = True
            self.mark_current(self.shared.keys() - self.away.keys())

    def take_back(self) -> None:
        """Move the gradients of the workers' parameters from here to them."""
        self.lent = False
        tied = {name: self.tensors[name] for names in self.copies.values() for name in names}
        self._trainable.update(name for name, t in tied.items() if t.requires_grad or t.grad is not None)
        found: dict[Handle, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in self.shared.items():
            if name in self.parameters and tensor.grad is not None and isinstance(self.holders[name][0], RemoteHandle):
                found[self.holders[name][0]][name], tensor.grad = tensor.grad, None
        for owner, grads in found.items():
            owner.order(("add_grads", grads), account=SNAPSHOTS)

    def _remotes(self) -> list[RemoteHandle]:
        return [handle for handle in self.handles if isinstance(handle, RemoteHandle)]

    def clear_stray_grads(self) -> None:
        """Those that a failed pass left on tensors that no stage here looks after."""
        for tensor in self.away.values():
            tensor.grad = None

    def check_no_gradient_is_stranded(self) -> None:
        names = [name for name, tensor in self.away.items() if tensor.grad is not None]
        if names or any(tensor.grad is not None for handle in self._remotes() for tensor in handle.strangers):
            raise SplitlabError(
                f"code in this process uses {listing(names, 4) or 'an attribute that a layer on a worker set'}, whose "
                "gradient can't get back to the worker from here. Return it from forward, or keep that layer here."
            )

    def return_to_devices(self) -> None:
        for name, device in self.devices.items():
            tensor = self.tensors[name]
            if tensor.is_leaf:
                tensor.grad = None
            if tensor.device != device:
                tensor.data = tensor.data.to(device)


def _equal(tensor: Tensor, value: Tensor) -> bool:
    alike = (tensor.dtype, tensor.device, tensor.layout) == (value.dtype, value.device, torch.strided)
    return alike and tensor.equal(value)
