"""Looks at the numbers inside a pass: where a NaN begins, where a gradient vanishes, what a custom backward uses."""

import dis
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...core.internals.observing import dispatch_is_watched, function_of, magnitudes, norms, numbers, readable, remove
from ...core.internals.saved import saved_slots
from ..events import Backward, Flows, NonFinite
from ..records import RecordedNode, names
from .identity import IdTable
from .lineage import WalkedGraph
from .operations import SECOND_IS_SHAPE, SHAPE_ONLY, Op, Operations, operands, parse
from .state import State

Grads = Sequence[Tensor | None]

# From finite inputs these can give NaN or infinity.
_CAN_GIVE_NAN = names(
    "sqrt rsqrt pow std norm log log2 log10 log1p xlogy div truediv rdiv reciprocal acos asin atanh acosh arccos exp "
    "expm1 cosh sinh softmax log_softmax var mean cross_entropy nll_loss kl_div logit tan atan2 lgamma det logdet "
    "inverse logsumexp cosine_similarity multi_head_attention_forward ctc_loss normalize"
)
# With finite gradients coming in, these give finite ones. Watching only the rest keeps a step cheap.
STAYS_FINITE = names(
    "linear addmm matmul mm bmm conv1d conv2d conv3d batch_norm layer_norm embedding dropout max_pool2d relu gelu tanh "
    "sigmoid add sub neg sum mean view reshape flatten transpose permute getitem cat stack split chunk unbind expand "
    "clone contiguous squeeze unsqueeze gru lstm gru_cell lstm_cell cross_entropy nll_loss mse_loss"
)


class Sums:
    """The sums of tensors that may not be finite. They stay tensors until asked, so that no device is waited for."""

    def __init__(self) -> None:
        self.entries: list[tuple[NonFinite, Tensor]] = []

    def add(self, place: NonFinite, tensor: Tensor) -> None:
        self.entries.append((place, _sum(tensor)))
        if len(self.entries) > 512:
            self.entries = self._bad()[:1]

    def _bad(self) -> list[tuple[NonFinite, Tensor]]:
        values = numbers([total for _, total in self.entries])
        return [entry for entry, value in zip(self.entries, values, strict=True) if not math.isfinite(value)]

    def first_bad(self) -> NonFinite | None:
        return next((place for place, _ in self._bad()), None)


class Results:
    """The results of risky operations since the last backward."""

    def __init__(self, operations: Operations) -> None:
        self.sites, self.sums = operations.sites, Sums()
        operations.watch(_CAN_GIVE_NAN, self._add)

    def _add(self, op: Op) -> None:
        if readable(op.result) and not dispatch_is_watched():
            site = op.node.site if op.node and op.node.site else self.sites.here()
            self.sums.add(NonFinite(site.layer or site, op.name, "forward" if op.node else "data"), op.result)

    def take(self, outputs: list[Tensor], graph: WalkedGraph) -> NonFinite | None:
        """If ``outputs`` aren't finite, where that began."""
        sums, self.sums = self.sums, Sums()
        if math.isfinite(sum(numbers([_sum(output) for output in outputs if readable(output)]))):
            return None
        first = sums.first_bad()
        # If a layer has saved NaN before any operation made one, it came in with the data or the weights.
        for grad_fn, node in graph.nodes.items():
            if first and node.line is first.site and node.op == first.op:
                break
            saved = [slot.data for slot in saved_slots(grad_fn) if slot.state == "live" and "result" not in slot.name]
            if node.site and any(map(math.isnan, magnitudes(list(filter(readable, saved))))):
                return first if first and first.where == "data" else NonFinite(node.site, node.op, "input")
        return first


class RunningBackward:
    """A backward pass and its hooks. A reentrant checkpoint's inner backward adds its graph to the outer one's."""

    def __init__(self, state: State, event: Backward) -> None:
        self.state, self.event, self.graph, self.sums = state, event, WalkedGraph({}, {}), Sums()
        self.handles: list[Any] = []
        self.waiting: set[RecordedNode] = set()  # Those watched for NaN that haven't run yet.
        # For each node, how many gradients go in and out, and which of them exist.
        self._flows: list[tuple[RecordedNode, int, int, list[int]]] = []
        self._norms: list[Tensor] = []

    def around(self, grad_fn: Any, before: Callable[..., None] | None, after: Callable[..., None]) -> None:
        if before:
            self.handles.append(grad_fn.register_prehook(lambda incoming: self.state.guard(before, incoming)))
        self.handles.append(grad_fn.register_hook(lambda results, incoming: self.state.guard(after, results, incoming)))

    def watch_for_nan(self, grad_fn: Any, node: RecordedNode) -> None:
        self.waiting.add(node)
        self.around(grad_fn, None, lambda results, _: self._add_sums(node, results))

    def _add_sums(self, node: RecordedNode, results: Grads) -> None:
        self.waiting.discard(node)
        op = f"{node.kind}.backward" if node.custom else node.op
        for grad in results:
            if node.line and grad is not None and readable(grad):
                self.sums.add(NonFinite(node.line, op, "backward", grad.dtype is torch.float16), grad)

    def watch_flow(self, grad_fn: Any, node: RecordedNode) -> None:
        def after(results: Grads, incoming: Grads) -> None:
            grads = {at: grad for at, grad in enumerate((*incoming, *results)) if grad is not None and grad.numel()}
            if grads and all(map(readable, grads.values())):
                self._flows.append((node, len(incoming), len(results), list(grads)))
                self._norms += norms(list(grads.values()))

        self.around(grad_fn, None, after)

    def flows(self) -> Flows:
        values, flows = iter(numbers(self._norms)), {}
        for node, inputs, outputs, present in self._flows:
            nonzero = {at: next(values) != 0 for at in present}
            flags = tuple(map(nonzero.get, range(inputs + outputs)))
            if any(flags[:inputs]):
                flows[node] = flags[inputs:]
        return flows

    def watch_custom(self, grad_fn: Any, node: RecordedNode) -> None:
        """Find out whether a custom backward's results depend on its incoming gradient."""
        tracer, code = _GradientTracer(), inspect.unwrap(function_of(grad_fn).backward).__code__
        loaded = str([step.argval for step in dis.get_instructions(code) if step.opname.startswith("LOAD")])
        arguments = code.co_varnames[1 : code.co_argcount]
        unmentioned = bool(arguments) and not any(repr(name) in loaded for name in arguments)

        def before(incoming: Grads) -> None:
            for grad in operands(incoming):
                tracer.depends.set(grad, True)
            tracer.__enter__()

        def after(results: Grads, incoming: Grads) -> None:
            remove(tracer)
            grads = [grad for grad in operands(results) if readable(grad) and not grad.is_sparse and grad.any()]
            # A result that no torch call made may come from a kernel, which can't be followed.
            ignoring = [
                grad for grad in grads if tracer.depends.get(grad) in ((False, None) if unmentioned else (False,))
            ]
            if len(ignoring) < len(grads):  # Beside a proper result, a constant one injects an auxiliary loss.
                ignoring = [grad for grad in ignoring if not (grad == grad.flatten()[0]).all()]
            if ignoring and not tracer.lost and not all((grad == 1).all() for grad in operands(incoming)):
                self.state.saw("ignored gradient", node.custom, node.kind, node.mask)

        self.around(grad_fn, before, after)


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


def _sum(tensor: Tensor) -> Tensor:
    """A scalar that is finite if all of ``tensor`` is."""
    tensor = tensor.detach() if tensor.requires_grad else tensor
    if tensor.layout is not torch.strided or tensor.is_complex():
        return norms([tensor])[0]
    return tensor if tensor.dim() == 0 else tensor.sum(dtype=torch.float32 if tensor.element_size() < 4 else None)
