"""What users pass in: losses or heads by name or position, and the shared parameters."""

import math
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..core.errors import SplitlabError
from ..core.internals.tensors import is_sharded
from .routes import Edge, edge_of

Name = Hashable
Losses = Mapping[Any, Tensor | None] | Sequence[Tensor | None] | Tensor
Shared = nn.Module | Tensor | Iterable[nn.Module | Tensor]
_LISTS = (list, tuple, nn.ModuleList, Tensor)


class Loss(NamedTuple):
    """One task's loss. Its value is read once, since on another device each read is a wait."""

    tensor: Tensor
    value: float
    edge: Edge  # Where this task's own graph starts.


def by_name(values: Any, what: str) -> dict[Name, Any]:
    """A dict, a named tuple, a list or a vector as a dict. The names of the last two are their positions."""
    if isinstance(values, Tensor) and values.dim() != 1:
        raise TypeError(
            f"{what} is a tensor of shape {tuple(values.shape)}. Pass a dict, a list or a vector with an entry for "
            "each task, not their sum."
        )
    if hasattr(values, "_asdict"):
        values = values._asdict()
    if hasattr(values, "items"):
        named = dict(values.items())
    elif is_list(values):
        named = dict(enumerate(values))
    else:
        raise TypeError(f"{what} must be a dict or a list with an entry for each task, not a {type(values).__name__}.")
    if not named:
        raise ValueError(f"{what} is empty. Give an entry for each task.")
    return named


def is_list(values: Any) -> bool:
    return isinstance(values, _LISTS) and not hasattr(values, "_asdict")


def keyed(named: dict[Name, Any], as_list: bool) -> Any:
    return list(named.values()) if as_list else named


def read_losses(losses: Losses) -> dict[Name, Loss | None]:
    """Each task's loss, checked. None is a task that has no labels in this batch."""
    found = {name: read_loss(name, value) for name, value in by_name(losses, "losses").items()}
    if isinstance(losses, Tensor) and losses.grad_fn is not None and losses.grad_fn.name() == "StackBackward0":
        # Start each task behind the stack. From the stack itself, it would send zeros through all the other heads.
        for position, (node, number) in enumerate(losses.grad_fn.next_functions):
            loss: Any = found[position]
            found[position] = loss._replace(edge=(node, number)) if node else read_loss(position, loss.tensor.detach())
    return found


def read_loss(name: Name, loss: Any) -> Loss | None:
    """``loss``, or None for a task that has no labels in this batch: that is None, or a constant zero."""
    if not is_scalar_loss(name, loss):
        return None
    if not loss.requires_grad:
        check_paths({name: loss.item()})
        return None
    return Loss(loss, loss.item(), edge_of(loss))


def is_scalar_loss(name: Name, loss: Any) -> bool:
    """True for a float tensor with one entry, and False for None or the number 0. Anything else is an error."""
    if loss is None or (type(loss) in (int, float) and loss == 0):
        return False
    if not isinstance(loss, Tensor) or not loss.is_floating_point():
        what = f"a {loss.dtype} tensor" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise TypeError(f"the loss of task {name!r} is {what}. Pass the float tensor, or None if it has no labels now.")
    if loss.numel() != 1:
        raise ValueError(f"the loss of task {name!r} has shape {tuple(loss.shape)}. Make it a scalar, as with .mean().")
    return True


def check_sign(name: Name, loss: Loss | None, allow_negative: bool) -> None:
    if loss is not None and not allow_negative and -math.inf < loss.value < 0:
        raise ValueError(
            f"the loss of task {name!r} is negative ({loss.value:.4g}), so it has no training rate. Add a "
            "constant that keeps it positive, which changes no gradient, or pass alpha=0, which needs no rates."
        )


def check_paths(values: Mapping[Name, float], reached: Collection[Name] | None = None) -> None:
    """Refuse a loss that hasn't ``reached`` `shared`, unless it is a zero, such as ``0 * head.weight.sum()``.

    None is for losses that have no graph at all.
    """
    for name, value in values.items():
        if value == 0 or name in (reached or ()):
            continue
        if reached is not None and not reached:
            raise ValueError(
                f"the loss of task {name!r} has no path to `shared`, and neither has any other. If the model was "
                "rebuilt or copied, as by running its cell again, `shared` still belongs to the old one: take it from "
                "the new model, for a new GradNorm. Otherwise look for a detach() or no_grad after `shared`."
            )
        raise ValueError(
            f"the loss of task {name!r} has no path to `shared`. Look for a detach(), .item() or no_grad between them, "
            "or choose a `shared` that every task uses. For a task with no labels in this batch, pass None."
        )


def tensors_of(shared: Any) -> list[Tensor]:
    """The distinct tensors in a module, a tensor or several of them."""
    found: list[Tensor] = []
    for item in (
        [shared] if isinstance(shared, nn.Module | Tensor | str) or not isinstance(shared, Iterable) else shared
    ):
        if not isinstance(item, nn.Module | Tensor):
            raise TypeError(
                f"`shared` holds {item!r:.60}. Pass a module, a parameter or a list of them, such as trunk[-1]."
            )
        found += item.parameters() if isinstance(item, nn.Module) else [item]
    if not found:
        raise ValueError(f"`shared` has no parameters: {shared!r:.60}. Choose the last shared layer that has some.")
    if any(map(is_sharded, found)):
        raise SplitlabError(
            "`shared` is sharded, as by FSDP, tensor parallelism or DeepSpeed, so no rank has a task's whole gradient. "
            "Use DistributedDataParallel, or leave that layer unsharded."
        )
    return list({id(tensor): tensor for tensor in found}.values())


def trainable(tensors: list[Tensor]) -> dict[int, Tensor]:
    """Those that require a gradient, by position."""
    if not (found := {index: tensor for index, tensor in enumerate(tensors) if tensor.requires_grad}):
        raise ValueError("nothing in `shared` requires a gradient. Choose the last shared layer that isn't frozen.")
    return found
