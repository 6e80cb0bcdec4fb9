"""Weights that change although the user tried to freeze them."""

from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...core.internals.observing import readable
from ..facts import ON_AN_ALIAS, Backward, Leaf, Update
from ..operations import names
from ..sites import Site
from .base import Rule

_FLAGS = names(
    "requires_grad require_grad required_grad requires_grads requires_grad_ requiresGrad requires_gard trainable"
)
_SAMPLE = 4096


class Flag(NamedTuple):
    name: str
    site: Site | None
    leaves: list[Leaf]


class NotFrozen(Rule):
    def start(self) -> None:
        self.flagged: dict[Leaf, Flag] = {}
        self.thawed: dict[Leaf, tuple[Flag, Site | None]] = {}  # The same slip the other way round.
        self.zeroed: list[tuple[int, Site]] = []
        self.fresh = 0
        self.samples: list[tuple[Leaf, Site, Tensor, Tensor]] = []
        self.drifts: Counter[Site] = Counter()

    def assigned(self, owner: Any, name: str, value: Any) -> None:
        if name == ON_AN_ALIAS or (name in _FLAGS and name in vars(owner)):
            for leaf in (leaves := self._leaves_of(owner)):
                if value is False:
                    self.flagged[leaf] = Flag(name, self.recorder.sites.here(), leaves)
                else:
                    self.flagged.pop(leaf, None)
                if value is True and (tensor := leaf.tensor()) is not None and not tensor.requires_grad:
                    self.thawed[leaf] = Flag(name, self.recorder.sites.here(), leaves), leaf.frozen

    def met(self, owner: Any, name: str) -> None:
        for flag in _FLAGS & vars(owner).keys():
            for leaf in (leaves := self._leaves_of(owner) if vars(owner)[flag] is False else []):
                self.flagged.setdefault(leaf, Flag(f"{name}.{flag}", None, leaves))

    def _leaves_of(self, owner: nn.Module | Tensor) -> list[Leaf]:
        return list(map(self.leaves.of, owner.parameters() if isinstance(owner, nn.Module) else [owner]))

    def after_backward(self, backward: Backward) -> None:
        self.zeroed, self.fresh = [], self.fresh | backward.mask

    def cleared(self, mask: int, site: Site, replaced: bool) -> None:
        if mask & self.fresh and not replaced:
            self.zeroed.append((mask & self.fresh, site))
        self.fresh &= ~mask

    def before_update(self, update: Update) -> None:
        others_train = self.fresh & update.mask
        suspicious = update.holder and (self.flagged or update.fed & ~self.fresh)
        for leaf, tensor in update.leaves.items() if suspicious else ():
            if not leaf.bit & update.fed or leaf.bit & self.findings.explained:
                continue
            if leaf in self.flagged and tensor.requires_grad and leaf.signal:
                self._misspelt(leaf, update.site)
            elif others_train and not leaf.bit & self.fresh and readable(tensor):
                zeroed = next((site for mask, site in self.zeroed if mask & leaf.bit), None)
                site = zeroed if tensor.requires_grad else leaf.frozen
                if site:
                    self.samples.append((leaf, site, tensor, _sample(tensor).clone()))
        self.fresh &= ~update.mask

    def after_update(self, update: Update) -> None:
        if not self.samples:
            return
        samples, self.samples = self.samples, []
        moved = [(leaf, site) for leaf, site, tensor, before in samples if not torch.equal(_sample(tensor), before)]
        self.drifts.update({site for _, site in moved})
        for leaf, site in moved:
            if self.drifts[site] > 1:
                message = "These weights go on changing: unless `.grad` is None, momentum and decay still apply."
                fix = "Call `requires_grad_(False)` and set their `.grad` to None, or take them out of the optimizer."
                self.say("not-frozen", site, message, fix, [leaf], {"They change at": update.site})

    def finish(self, error: BaseException | None) -> None:
        for leaf, (flag, frozen) in self.thawed.items():
            untouched = leaf.frozen is frozen and not any(other.backwards for other in flag.leaves)
            if flag.site and untouched and self.recorder.updates:
                message = f"`{flag.name} = True` only sets an attribute that PyTorch never reads. These stay frozen."
                self.say("never-updated", flag.site, message, "Call `.requires_grad_(True)`.", [leaf])

    def _misspelt(self, leaf: Leaf, step: Site) -> None:
        name, site, leaves = self.flagged[leaf]
        if any((tensor := other.tensor()) is not None and not tensor.requires_grad for other in leaves):
            return  # The module has frozen something, so the attribute is an option of its own.
        effect = "sets it on a detached alias" if name == ON_AN_ALIAS else "sets an attribute that PyTorch never reads"
        message = f"`{name} = False` only {effect}, so these weights go on training."
        fix = "Call `.requires_grad_(False)` on the module or the parameter."
        self.say("not-frozen", site or step, message, fix, [leaf], {"They change at": step})


def _sample(tensor: Tensor) -> Tensor:
    return tensor.detach().flatten()[:_SAMPLE]
