"""The first device: it runs forward, says what the graph was, and never runs backward."""

import functools
from typing import Any

import torch
from torch import Tensor

from ...core.collector import collector_paused
from ...core.contents import checksum
from ...core.errors import SplitlabError
from ...core.nest import distinct_tensors, map_tensors
from ..engine.attributes import baseline, fingerprint
from ..engine.hosted import HostedStage
from .changes import Copies
from .outline import first_difference
from .parcels import wrap
from .recording import Recording
from .side import Side


class Front(Side):
    def __init__(self, device: torch.device, *codecs: Any) -> None:
        super().__init__(device, *codecs)
        self.leaves: list[Tensor] = []
        """Those of the latest graph that are neither parameters nor inputs."""
        self._sums: dict[str, Any] = {}
        """The checksums of the weights as the twin has them."""
        self._told: Copies[str] = Copies()
        self._lines: list[str] = []
        self._witness, self._secretive = True, False

    def configure(self, sends_saved: bool, portable: bool) -> None:
        self.sends_saved, self.portable = sends_saved, portable

    def begin(self, attempt: int) -> None:
        super().begin(attempt)
        self._earlier_sums = dict(self._sums)

    def undo(self, attempt: int) -> None:
        if attempt == self._attempt:
            self._sums, self._told = self._earlier_sums, Copies()
        super().undo(attempt)

    def forward(self, key: int | None, args: Any, kwargs: dict[str, Any], *_: Any) -> Any:
        if key is None:
            return super().forward(key, args, kwargs)
        # Only the finished graph tells whether the twin needs this pass's starting point, and forward may change it.
        inputs = distinct_tensors(args)
        self._edits = map_tensors(Tensor.clone, self.edits())
        self._origin: dict[str, Any] = {
            "inputs": map_tensors(Tensor.clone, wrap(inputs, {})),
            "needs_grad": [tensor.requires_grad for tensor in inputs],
            "chance": self.read_chance(),
            "settings": {"keep": self.sends_saved, "witness": self._witness, "portable": self.portable},
        }
        self._recording = Recording()
        self._recording.run(functools.partial(super().forward, key, args, kwargs), **self._origin["settings"])
        return None

    @collector_paused()
    def report(self, key: int) -> dict[str, Any]:
        """What the twin needs if it has this graph. The graph is freed."""
        loss, boundary, outline = self.take_graph(key, self._recording)
        boundary.check_aliases()
        if names := [name for name, parameter in self.parameters.items() if parameter.grad is not None]:
            raise SplitlabError(
                f"forward or the loss calls backward(), which gave {names[0]!r} a gradient on the first device, where "
                "no optimizer is. Use torch.autograd.grad there, or add that term to the loss."
            )
        self.leaves = outline.strangers
        obstacle = outline.obstacle if self.sends_saved else "send='inputs'"
        self._secretive |= outline.secretive
        self._witness = self._secretive
        change = first_difference(outline.lines, self._lines) if self._lines else None
        self._lines = outline.lines
        self._origin |= {
            "lines": outline.lines,
            "leaves": outline.leaves,
            "code": outline.code,
            "obstacle": obstacle,
            "device": self.device.type,
            "loss": loss.item(),
            "draws": self.draws_since(self._origin["chance"]),
        }
        report = {
            "loss": loss.detach(),
            "key": outline.key,
            "obstacle": obstacle,
            "change": change and change[0].partition(" of ")[0],
            "edits": (self._edits, self.edits()),
        }
        if not obstacle:
            plan, pieces = wrap([kept.intact() for kept in outline.kept], self.parameters)
            report |= {"pieces": pieces, "saved": (plan, [n.item() for n in outline.numbers], outline.notes)}
        return report

    def origin(self) -> dict[str, Any]:
        """What the twin needs to run the latest pass itself, and to check that it came out the same."""
        earlier = {name: copy for name, (_, copy) in zip(self.buffers, self._earlier_buffers, strict=True)}
        return self._origin | {"buffers": self._told.refresh(earlier)}

    def hold(self, parameters: dict[str, Tensor], buffers: dict[str, Tensor]) -> None:
        super().hold(parameters, buffers)
        self._sums |= {name: _summary(self.parameters[name]) for name in parameters}

    def write(self, values: dict[str, Tensor]) -> None:
        for name, value in values.items():
            super().write({name: value})
            if name in self._sums:
                self._sums[name] = _summary(self.parameters[name])  # At once, while it is in the cache.

    def edits(self) -> dict[str, Tensor]:
        """The weights that have been changed here, as by clipping or a moving average, since the twin last heard."""
        earlier, self._sums = self._sums, {name: _summary(tensor) for name, tensor in self.parameters.items()}
        return self.read([name for name, now in self._sums.items() if now != earlier[name]])


class HostedFront(Front, HostedStage):
    def forward(self, key: int | None, args: Any, kwargs: dict[str, Any], *_: Any) -> Any:
        ours = {*self.attributes.held, *map(id, self.attributes.modules)}
        before = baseline(self.module.loss, ours, into_modules=True)
        output = super().forward(key, args, kwargs)
        if fingerprint(self.module.loss, ours, into_modules=True) != before:
            raise SplitlabError(
                "the loss changes a variable outside itself. On a worker that is a copy, which you would never see. "
                "Use the loss that step() returns, or make the first device one of this process."
            )
        return output

    def report(self, key: int) -> dict[str, Any]:
        report = super().report(key)
        if lost := [leaf for leaf in self.leaves if any(leaf is stranger for stranger in self.strangers)]:
            raise SplitlabError(
                f"the loss uses a tensor of shape {tuple(lost[0].shape)} that needs a gradient, and is neither a "
                "parameter of the model nor an input, so its gradient would be lost on the worker. Pass it in x or y, "
                "or register it as a parameter."
            )
        return report


def _summary(weight: Tensor) -> Any:
    """A transposed weight has the same bytes."""
    return checksum(weight), weight.layout == torch.strided and weight.stride()
