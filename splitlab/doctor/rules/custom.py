"""A custom backward whose result doesn't depend on the incoming gradient."""

import dis
import inspect
from collections.abc import Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from ...core.internals.observing import function_of, readable, remove
from ..facts import Backward
from ..identity import IdTable
from ..operations import SECOND_IS_SHAPE, SHAPE_ONLY, operands, parse
from ..sites import Origin, Site, Sites
from .base import Rule

_LOOKS = 3


def _code(node: Node) -> CodeType | None:
    return getattr(inspect.unwrap(function_of(node).backward), "__code__", None)


def backward_site(sites: Sites, node: Node) -> Site | None:
    """The last line of a custom node's backward, if the user wrote it."""
    code = _code(node)
    if code is None or sites.origins[code.co_filename] is not Origin.USER:
        return None
    returns = [
        step.positions.lineno
        for step in dis.get_instructions(code)
        if step.opname.startswith("RETURN") and step.positions
    ]
    return sites.site(((code.co_filename, max(filter(None, returns), default=code.co_firstlineno)),))


class Dye(TorchFunctionMode):
    """Follows the incoming gradients through one run of a backward."""

    def __init__(self) -> None:
        super().__init__()
        self.dyed: IdTable[bool] = IdTable()
        self.lost = False  # Whether they went where they can't be followed.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name, in_place = parse(getattr(func, "__name__", ""))
        inputs = operands(args[:1] if name in SECOND_IS_SHAPE else (*args, *(kwargs or {}).values()))
        dyed = name not in SHAPE_ONLY and any(map(self.dyed.get, inputs))
        outputs = operands((result,))
        # A write may go through a view, into a tensor that is returned under another name.
        self.lost |= dyed and name != "get" and (not outputs or (in_place and not self.dyed.get(inputs[0])))
        for output in outputs:
            self.dyed.set(output, dyed or bool(self.dyed.get(output)))
        return result


class CustomBackward(Rule):
    def before_backward(self, backward: Backward) -> None:
        for node, stamp in backward.graph.stamps.items() if backward.count <= _LOOKS else ():
            if function_of(node) and (site := backward_site(self.recorder.sites, node)):
                self._watch(backward, node, site, stamp.mask)

    def _watch(self, backward: Backward, node: Node, site: Site, mask: int) -> None:
        dye, name, code = Dye(), function_of(node).__name__, _code(node)
        unmentioned = code is not None and _never_mentions_its_gradient(code)

        def before(incoming: Sequence[Tensor | None]) -> None:
            for grad in operands(incoming):
                dye.dyed.set(grad, True)
            dye.__enter__()

        def after(results: Sequence[Tensor | None], incoming: Sequence[Tensor | None]) -> None:
            remove(dye)
            grads = [
                grad for grad in operands(results) if readable(grad) and grad.layout is torch.strided and grad.any()
            ]
            # A result that no torch call made, or that is still as it was allocated, may come from a kernel.
            deaf = [grad for grad in grads if dye.dyed.get(grad) is False or (unmentioned and not dye.dyed.get(grad))]
            if len(deaf) < len(grads):  # Beside a proper result, a constant one injects an auxiliary loss.
                deaf = [grad for grad in deaf if not (grad == grad.flatten()[0]).all()]
            harmless = all((grad == 1).all() for grad in operands(incoming))
            if deaf and not dye.lost and not harmless:
                message = f"`{name}.backward` ignores the incoming gradient, so what it returns isn't the loss's."
                fix = "Multiply the local derivative by the incoming gradient, then confirm with `sl.check_gradients`."
                self.say("custom-backward", site, message, fix, self.leaves.within(mask))

        backward.hook(node, before, before=True)
        backward.hook(node, after)


def _never_mentions_its_gradient(code: CodeType) -> bool:
    loaded = str([step.argval for step in dis.get_instructions(code) if step.opname.startswith("LOAD")])
    return code.co_argcount > 1 and not any(repr(name) in loaded for name in code.co_varnames[1 : code.co_argcount])
