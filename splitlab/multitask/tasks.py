"""What users pass in: losses or heads by name or position, and the shared parameters."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

Name = Hashable
Losses = Mapping[Any, Tensor | None] | Sequence[Tensor | None]
Shared = nn.Module | Tensor | Iterable[nn.Module | Tensor]
_LISTS = (list, tuple, nn.ModuleList)


def by_name(values: Any, what: str) -> dict[Name, Any]:
    """A dict, a named tuple or a list as a dict. A list's names are its positions."""
    if hasattr(values, "_asdict"):
        values = values._asdict()
    if hasattr(values, "items"):
        named = dict(values.items())
    elif is_list(values):
        named = dict(enumerate(values))
    else:
        # A vector may as well be one task's loss for each row, so the caller must say that it isn't.
        cure = f" If each entry is a task's, pass list({what})." if isinstance(values, Tensor) and values.dim() else ""
        raise TypeError(
            f"{what} must be a dict or a list with an entry for each task, not a {type(values).__name__}.{cure}"
        )
    if not named:
        raise ValueError(f"{what} is empty. Give an entry for each task.")
    return named


def is_list(values: Any) -> bool:
    return isinstance(values, _LISTS) and not hasattr(values, "_asdict")


def keyed(named: dict[Name, Any], as_list: bool) -> Any:
    return list(named.values()) if as_list else named


def checked_loss(name: Name, loss: Any) -> Tensor | None:
    """``loss``, or None for a task that has no labels in this batch: that is None, or a constant zero."""
    if loss is None or (type(loss) in (int, float) and loss == 0):
        return None
    if not isinstance(loss, Tensor) or not loss.is_floating_point():
        what = f"a {loss.dtype} tensor" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise TypeError(f"the loss of task {name!r} is {what}. Pass the float tensor, or None if it has no labels now.")
    if loss.numel() != 1:
        raise ValueError(f"the loss of task {name!r} has shape {tuple(loss.shape)}. Make it a scalar, as with .mean().")
    if loss.requires_grad:
        return loss
    check_unlabelled(name, loss)
    return None


def check_unlabelled(name: Name, loss: Tensor) -> None:
    """``loss`` has no path to ``shared``, which is right only for a zero, such as ``0 * head.weight.sum()``."""
    if loss.item() != 0:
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
    return list({id(tensor): tensor for tensor in found}.values())


def trainable(tensors: list[Tensor]) -> list[Tensor]:
    if not (found := [tensor for tensor in tensors if tensor.requires_grad]):
        raise ValueError("nothing in `shared` requires a gradient. Choose the last shared layer that isn't frozen.")
    return found
