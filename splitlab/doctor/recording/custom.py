"""Finds out whether a custom backward's results depend on its incoming gradient."""

import dis
import inspect
from typing import Any

from torch.overrides import TorchFunctionMode

from ...core.internals.modes import remove_mode
from ...core.internals.nodes import function_of
from ...core.internals.norms import readable
from ..records import RecordedNode
from .hooks import Grads, RunningBackward
from .identity import IdTable
from .operations import SECOND_IS_SHAPE, SHAPE_ONLY, operands, parse


def watch_custom(running: RunningBackward, grad_fn: Any, node: RecordedNode) -> None:
    """Hook a custom ``Function``'s node, and report a sighting if one of its results ignores the gradient."""
    tracer, code = _GradientTracer(), inspect.unwrap(function_of(grad_fn).backward).__code__
    loaded = str([step.argval for step in dis.get_instructions(code) if step.opname.startswith("LOAD")])
    arguments = code.co_varnames[1 : code.co_argcount]
    unmentioned = bool(arguments) and not any(repr(name) in loaded for name in arguments)

    def before(incoming: Grads) -> None:
        for grad in operands(incoming):
            tracer.depends.set(grad, True)
        tracer.__enter__()

    def after(results: Grads, incoming: Grads) -> None:
        remove_mode(tracer)
        grads = [grad for grad in operands(results) if readable(grad) and not grad.is_sparse and grad.any()]
        # A result that no torch call made may come from a kernel, which can't be followed.
        ignoring = [grad for grad in grads if tracer.depends.get(grad) in ((False, None) if unmentioned else (False,))]
        if len(ignoring) < len(grads):  # Beside a proper result, a constant one injects an auxiliary loss.
            ignoring = [grad for grad in ignoring if not (grad == grad.flatten()[0]).all()]
        if ignoring and not tracer.lost and not all((grad == 1).all() for grad in operands(incoming)):
            running.state.saw("ignored gradient", node.custom, node.kind, node.mask)

    running.around(grad_fn, before, after)


class _GradientTracer(TorchFunctionMode):
    """Follows the incoming gradients through one run of a backward."""

    def __init__(self) -> None:
        super().__init__()
        self.depends: IdTable[bool] = IdTable()
        self.lost = False  # Whether they went where they can't be followed.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name, in_place = parse(getattr(func, "__name__", ""))
        inputs = operands(args[:1] if name in SECOND_IS_SHAPE else (*args, *(kwargs or {}).values()))
        depends = name not in SHAPE_ONLY and any(map(self.depends.get, inputs))
        outputs = operands((result,))
        # A write may go through a view, into a tensor that is returned under another name.
        self.lost |= depends and name != "get" and (not outputs or (in_place and not self.depends.get(inputs[0])))
        for output in outputs:
            self.depends.set(output, depends or bool(self.depends.get(output)))
        return result
