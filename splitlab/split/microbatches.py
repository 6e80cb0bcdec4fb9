"""Dividing a batch into micro-batches, and refusing where that would change the result."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

from ..core.autocast import without_autocast
from ..core.contents import checksum
from ..core.errors import SplitlabError
from ..core.internals.compiling import eager_only
from ..core.internals.modes import FunctionWatcher, OperatorMode
from ..core.internals.modules import uses_batch_statistics
from ..core.internals.nodes import sequence_nr
from ..core.internals.operators import written_arguments
from ..core.internals.tensors import gradient_hooks, memory_of
from ..core.nest import map_tensors, tensors_in
from ..core.rows import Tolerance, find_dependence, is_a_choice
from ..core.streams import python_streams, streams_kept
from ..core.text import listing
from ..core.walk import walk
from ..remote.crossing import device_behind, place_of
from ..remote.transfer import fetch

_WAY_OUT = "Use microbatches=1."
_LARGE = 2**24  # Entries. The experiment takes less than the batch, if its inputs and outputs have more.


def checked_count(microbatches: object) -> int:
    if not isinstance(microbatches, int) or microbatches < 1:
        raise ValueError(f"microbatches={microbatches!r} must be a whole number, 1 or more.")
    return microbatches


def row_count(inputs: Any) -> int:
    """The batch size: the first dimension of the first input."""
    return next((len(tensor) for tensor in tensors_in(inputs) if tensor.dim()), 1)


def take_rows(inputs: Any, rows: Any) -> Any:
    """Those ``rows`` of each input that has the batch's size. They are copies: a first layer may work in place."""
    size = row_count(inputs)
    taken = {id(tensor): _rows_of(tensor, rows) for tensor in tensors_in(inputs) if tensor.shape[:1] == (size,)}
    return map_tensors(lambda tensor: taken.get(id(tensor), tensor), inputs)


def _rows_of(tensor: Tensor, rows: Any) -> Tensor:
    if tensor.layout is torch.strided:
        return tensor[rows].clone()
    return tensor.to_sparse_coo().index_select(0, torch.arange(len(tensor))[rows]).to_sparse(layout=tensor.layout)


def _divide(inputs: Any, count: int) -> list[Any]:
    """Up to ``count`` parts, whose sizes differ by one row at most."""
    size = row_count(inputs) if count > 1 else 1
    count = min(count, size)
    if count <= 1:
        return [inputs]
    return [take_rows(inputs, slice(size * part // count, size * (part + 1) // count)) for part in range(count)]


def refuse_gradient_hooks(model: nn.Module) -> None:
    """For where each micro-batch has a backward pass of its own."""
    if any(map(gradient_hooks, model.parameters())):
        raise SplitlabError(f"a parameter's gradient hook would see each micro-batch's gradient alone. {_WAY_OUT}")


def refuse_what_bypasses_the_join(loss: Tensor, model: nn.Module, forward: range, joins: set[Any]) -> None:
    """``forward`` has the numbers of the micro-batches' nodes, which the loss should reach only through ``joins``."""
    if any(sequence_nr(node) in forward for node in walk([loss.grad_fn], stop=joins.__contains__)):
        raise SplitlabError(
            "the loss reads a tensor that a layer kept during forward, such as self.kl, which is the last "
            f"micro-batch's alone. Return it from the model, with a row for each sample. {_WAY_OUT}"
        )
    hooked = any(map(gradient_hooks, model.parameters()))
    if hooked and any(node.name() == "CheckpointFunctionBackward" for node in walk([loss.grad_fn])):
        refuse_gradient_hooks(model)  # A reentrant checkpoint runs a backward pass of its own.


class RowCheck:
    """Micro-batches are exact only if the model treats each row by itself. This tries it, with ``core/rows.py``."""

    def __init__(self, model: nn.Module, batchnorm: str) -> None:
        if batchnorm not in ("exact", "per_microbatch"):
            raise ValueError(f"batchnorm={batchnorm!r} is unknown. Use 'exact' or 'per_microbatch'.")
        self.model, self.batchnorm = model, batchnorm
        self._answers: dict[Any, tuple[int, int, bool | None]] = {}

    def refuse_batchnorm(self) -> None:
        names = [name for name, module in self.model.named_modules() if uses_batch_statistics(module)]
        if names and self.batchnorm == "exact":
            raise SplitlabError(
                f"BatchNorm (in {listing(map(repr, names), 3)}) would take its statistics from each micro-batch and "
                "not from the batch, which changes the result. Use microbatches=1, put those layers in eval mode, or "
                "ask for that with batchnorm='per_microbatch'."
            )

    def divide(self, inputs: Any, count: int) -> list[Any]:
        """The micro-batches. A batch that the model can't take in parts stays whole, which is exact."""
        parts = _divide(inputs, count)
        return parts if len(parts) == 1 or self._is_divisible(inputs, row_count(parts[0])) else [inputs]

    def _is_divisible(self, inputs: Any, part_size: int) -> bool:
        """The answer is kept, until a module changes its mode, or a batch has more rows or twice the entries."""
        size, tensors = row_count(inputs), tensors_in(inputs)
        layout = tuple(tensor.shape[:1] == (size,) for tensor in tensors)
        modes = tuple((id(module), module.training) for module in self.model.modules())
        key, entries = (layout, tuple(inputs[1]), modes), sum(tensor.numel() for tensor in tensors)
        tried_size, tried_entries, divisible = self._answers.get(key, (0, 0, None))
        if size > tried_size or entries >= 2 * tried_entries:
            self.refuse_batchnorm()
            with streams_kept(weight.device for weight in self.model.parameters()), torch.no_grad(), without_autocast():
                divisible = _try_rows(_Twin(self.model), inputs, part_size)
            if divisible is not None:
                self._answers[key] = max(size, tried_size), max(entries, tried_entries), divisible
        return divisible is not False


def _try_rows(twin: "_Twin", inputs: Any, part_size: int) -> bool | None:
    """Whether the model takes part of a batch. None if the rows were all alike, so that mixing wouldn't show."""

    def run(indices: Tensor) -> list[Tensor]:
        return twin.run(take_rows(inputs, indices))

    size, streams = row_count(inputs), python_streams()
    rows = torch.linspace(0, size - 1, min(size, 4), device="cpu").long()
    try:
        outputs = run(rows)
        if any(output.dim() == 0 for output in outputs):
            raise SplitlabError(
                "the model's output holds a number for the whole batch, such as the out.loss that labels= gives, and "
                "those of micro-batches can't be joined exactly. Compute it in loss= from the logits, or use "
                "microbatches=1."
            )
        row_entries = sum(tensor.numel() for tensor in tensors_in([outputs, take_rows(inputs, rows)])) // len(rows)
        most = size if twin.chooses else max(len(rows) + 1, _LARGE // max(1, row_entries))
        # Noise from outside torch repeats only in a batch of the same size.
        any_size = twin.rounding if python_streams() == streams else Tolerance(math.inf)
        cause = find_dependence(run, rows, {min(size, most), min(part_size, most)}, twin.rounding, any_size)
    except SplitlabError:
        raise
    except Exception:  # An input only looks batched, as a square mask does when the sizes happen to agree.
        return False
    if cause:
        raise SplitlabError(
            f"a row of this model's output depends on {cause}, or the batch isn't the first dimension of its inputs "
            "and outputs, so micro-batches would change the result. Look for a mean, softmax or len() over the batch, "
            f"or experts of limited capacity. {_WAY_OUT}"
        )
    return any(not output[:1].expand_as(output).equal(output) for output in outputs) or None


class _Twin:
    """A copy of a model to experiment on. It may not fit in this process, so the two share their weights."""

    def __init__(self, model: nn.Module) -> None:
        weights = list(model.parameters())
        devices = {weight.device for weight in weights}
        self.device = devices.pop() if len(devices) == 1 else torch.device("cpu")
        shared: dict[int, Any] = {id(weight): weight.to(self.device) for weight in weights}
        for weight in weights:
            if weight.requires_grad and not weight.any():  # A gate that starts closed would hide mixing.
                shared[id(weight)] = nn.Parameter(torch.full_like(weight, 0.1, device=self.device))
        for module in model.modules():  # deepcopy refuses a tensor that has a graph.
            shared |= {id(t): t.detach().clone() for t in tensors_in(vars(module)) if not t.is_leaf}
        self.model = copy.deepcopy(model, shared).to(self.device)
        for module in filter(uses_batch_statistics, self.model.modules()):  # The user has allowed these.
            module.forward = Tensor.clone  # type: ignore[method-assign]

        eps = max((torch.finfo(weight.dtype).eps for weight in weights if weight.is_floating_point()), default=1e-7)
        # Half of the digits. A GPU's convolutions round to about three by default.
        on_cpus = all(device_behind(place_of(weight)).type == "cpu" for weight in weights)
        self.rounding = Tolerance(max(eps**0.5, 0 if on_cpus else 5e-3))
        self.chooses = False
        self._weights = {memory_of(weight): name for name, weight in self.model.named_parameters()}
        self._buffers = self._buffer_checksums()

    def run(self, inputs: Any) -> list[Tensor]:
        args, kwargs = map_tensors(lambda tensor: tensor.to(self.device), inputs)
        with eager_only(), FunctionWatcher(self._before_function), OperatorMode(self._run_operator):
            output = self.model(*args, **kwargs)
        _refuse_updates([name for name, now in self._buffer_checksums().items() if self._buffers.get(name, now) != now])
        return tensors_in(output)

    def _buffer_checksums(self) -> dict[str, Any]:
        return {name: checksum(fetch(buffer)) for name, buffer in self.model.named_buffers()}

    def _before_function(self, func: Any, args: Any, _kwargs: Any) -> None:
        # `layer.to(dtype)` assigns each weight to itself if it has that dtype already.
        if func == Tensor.data.__set__ and args[1] is not args[0]:  # type: ignore[attr-defined]
            self._protect_weights(args[:1])

    def _run_operator(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.chooses |= is_a_choice(operator, args)
        self._protect_weights(written_arguments(operator, args, kwargs))
        return operator(*args, **kwargs)

    def _protect_weights(self, written: Any) -> None:
        _refuse_updates([self._weights[key] for key in map(memory_of, tensors_in(written)) if key in self._weights])


def _refuse_updates(names: list[str]) -> None:
    if names:
        raise SplitlabError(
            f"forward updates {listing(names, 3)}, which would happen once for each micro-batch. {_WAY_OUT}"
        )
