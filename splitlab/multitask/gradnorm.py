"""GradNorm: loss weights that adapt until the tasks pull on the shared layers about equally."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..core.autocast import without_autocast
from ..core.state import check_stamp, stamp
from ..core.text import listing
from .balance import Balance, checked_number, positive_by_name
from .heads import Head, backward_by_head
from .history import Record
from .once import backward_once
from .tally import Tally
from .tasks import Losses, Name, Shared, by_name, checked_loss, is_list, tensors_of, trainable
from .window import Window, names_on_all_ranks, ranks

if TYPE_CHECKING:
    from ..core.style import Plot

_VERSION = 1


class GradNorm:
    """Balance several losses by their gradient norms at ``shared``: a module, a parameter, or several.

    The larger ``alpha``, the more weight goes to a task whose loss falls slowly; 0 just evens out the norms. ``lr``
    is about the share by which a weight moves in an update. ``weights`` are the ones to start from, and
    ``first_losses`` stand in for the measured ones; both are keyed like the losses. Under ``torch.distributed`` the
    ranks of ``group`` (all by default, none if False) update together.

    >>> import splitlab as sl
    >>> trunk = torch.nn.Linear(3, 4)
    >>> gradnorm = sl.GradNorm(trunk)
    >>> features = trunk(torch.randn(8, 3))
    >>> total = gradnorm.backward({"quiet": features.square().mean(), "loud": 100 * features.abs().mean()})
    >>> gradnorm
    GradNorm(alpha=1.5, updates=1, weights={'quiet': 1.025, 'loud': 0.975})
    """

    def __init__(
        self,
        shared: Shared,
        alpha: float = 1.5,
        *,
        lr: float = 0.025,
        weights: Mapping[Any, float] | Sequence[float] | None = None,
        first_losses: Mapping[Any, float] | Sequence[float] | None = None,
        group: Any = None,
    ) -> None:
        self._shared = shared if isinstance(shared, torch.nn.Module) else tensors_of(shared)
        if not all(tensor.is_leaf for tensor in tensors_of(self._shared)):
            raise ValueError("`shared` holds an activation, which lasts one step. Pass the layer that makes it.")
        self.alpha = checked_number("alpha", alpha, most=50)
        self.lr = checked_number("lr", lr, most=10)
        if not (group is None or group is False or hasattr(group, "rank")):
            raise TypeError(f"group is {group!r:.60}. Pass a process group, None for all ranks, or False for none.")
        self.group = group
        self.skipped = 0
        self._first_losses = positive_by_name(first_losses, "first_losses")
        start = positive_by_name(weights, "weights")
        self._balance = Balance.starting(start, self._first_losses, is_list(weights)) if start else Balance()
        self._window: Window | None = None

    def backward(self, losses: Losses, *, update: bool = True, scaler: Any = None) -> Tensor:
        """Backpropagate the weighted sum of ``losses``, then update the weights. Returns that sum, detached.

        A loss of None is a task with no labels in this batch. While accumulating gradients, pass ``update=False`` for
        all but the last micro-batch. With a ``GradScaler``, pass it here and leave the losses unscaled.
        """
        balance, given = self._match(losses, "losses")
        present = {name: loss for name, value in given.items() if (loss := self._checked(name, value)) is not None}
        weights = balance.weights
        self._step(balance, partial(backward_once, present), update, scaler)
        total = sum([weights[name] * loss.item() for name, loss in present.items()])
        return next(iter(present.values())).new_tensor(total) if present else torch.zeros(())

    def backward_heads(
        self,
        features: Any,
        heads: Mapping[Any, Head | None] | Sequence[Head | None],
        *,
        update: bool = True,
        scaler: Any = None,
    ) -> Any:
        """Like :meth:`backward`, with only one head's graph in memory at a time. Returns the losses, detached.

        ``features`` is the trunk's output, a tensor or a nest of them. Each head is a callable that takes
        ``features`` and returns its task's loss, or None.
        """
        balance, given = self._match(heads, "heads")
        for name, head in given.items():
            if not callable(head):
                raise TypeError(
                    f"the head of task {name!r} is a {type(head).__name__}. Pass a callable from the features to the "
                    "loss, or pass finished losses to GradNorm.backward."
                )

        def run(name: Name, features: Any) -> Tensor | None:
            return self._checked(name, given[name](features))

        calls = {name: partial(run, name) for name in given}
        return balance.keyed(self._step(balance, partial(backward_by_head, features, calls), update, scaler))

    def _step(self, balance: Balance, backward: Callable[..., Any], update: bool, scaler: Any) -> dict[Name, Tensor]:
        """Run ``backward``, and only if that goes well change anything here."""
        shared, group = tensors_of(self._shared), ranks(self.group)
        if not (scaler is None or hasattr(scaler, "scale")):
            raise TypeError(f"scaler is {scaler!r:.60}. Pass a torch.amp.GradScaler, or None.")
        scale = 1.0 if scaler is None else scaler.scale(torch.ones((), device=shared[0].device)).item()
        factors = {name: task.weight * scale for name, task in balance.tasks.items()}
        tally = Tally(keep=not update or self._window is not None or group is not None)
        losses = backward(factors, trainable(shared), tally)
        self._balance = balance

        # A loss of exactly zero is what a mask with no labels gives, and no rate can be measured against it.
        values = {name: value for name, loss in losses.items() if (value := loss.item())}
        with torch.no_grad(), without_autocast():
            if tally.keep:
                self._window = self._window or Window()
                self._window.add(values, factors, tally, shared)
                if not update:
                    return losses
                (values, norms), self._window = self._window.close(list(factors), group), None
            else:
                norms = {name: norm / factors[name] for name, norm in tally.norms().items()}
        if broken := balance.update(values, norms, self.alpha, self.lr):
            self.skipped += 1
            # A GradScaler lets gradients overflow on purpose, now and then.
            if scale == 1 or not all(map(math.isfinite, values.values())):
                warnings.warn(
                    f"the loss or gradient of task {listing(map(repr, broken))} isn't finite, so GradNorm's weights "
                    "stay as they are. For a task with no labels in this batch, pass None.",
                    RuntimeWarning,
                    stacklevel=3,
                )
        return losses

    def _match(self, values: Any, what: str) -> tuple[Balance, dict[Name, Any]]:
        """The balance, new on the first call, and those of ``values`` that aren't None, in its order."""
        given, balance = by_name(values, what), self._balance
        if not balance.tasks:
            group = ranks(self.group)
            names = list(given) if group is None else names_on_all_ranks(list(given), group)
            balance = Balance.starting(dict.fromkeys(names, 1.0), self._first_losses, is_list(values))
        balance.check_names(given, is_list(values))
        return balance, {name: given[name] for name in balance.tasks if given.get(name) is not None}

    def _checked(self, name: Name, loss: Any) -> Tensor | None:
        loss = checked_loss(name, loss)
        if loss is not None and self.alpha and -math.inf < loss.item() < 0:
            raise ValueError(
                f"the loss of task {name!r} is negative ({loss.item():.4g}), so it has no training rate. Add a "
                "constant that keeps it positive, which changes no gradient, or pass alpha=0, which needs no rates."
            )
        return loss

    @property
    def weights(self) -> Any:
        """The weights of the next backward pass, as floats keyed like the losses. They sum to the number of tasks."""
        return self._balance.keyed(self._balance.weights)

    @property
    def history(self) -> list[Record]:
        """At most 1,000 evenly spaced updates, the latest last. All fields but ``step`` are keyed like the losses."""
        return list(self._balance.history.records)

    def plot(self) -> "Plot":
        """The weights, the weighted gradient norms and the training rates so far."""
        return self._balance.history.plot(list(self._balance.tasks))

    def state_dict(self) -> dict[str, Any]:
        """All that a resumed run needs, micro-batches since the last update included."""
        return stamp("GradNorm", _VERSION) | {
            "alpha": self.alpha,
            "lr": self.lr,
            "skipped": self.skipped,
            "first_losses": dict(self._first_losses),
            "balance": self._balance.state(),
            "window": self._window and self._window.state(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from ``state``, with its ``alpha`` and ``lr``. A state that doesn't fit changes nothing."""
        check_stamp(state, "GradNorm", _VERSION)
        try:
            balance = Balance.restored(state["balance"])
            window = state["window"] and Window.restored(state["window"], tensors_of(self._shared))
            rest = state["alpha"], state["lr"], state["skipped"], dict(state["first_losses"])
        except KeyError as error:
            raise ValueError(
                f"this GradNorm state has no {error} entry. Pass all that state_dict() returned."
            ) from None
        self._balance, self._window = balance, window
        self.alpha, self.lr, self.skipped, self._first_losses = rest

    def __repr__(self) -> str:
        weights = self._balance.keyed({name: float(f"{value:.4g}") for name, value in self._balance.weights.items()})
        return f"GradNorm(alpha={self.alpha:g}, updates={self._balance.updates}, weights={weights})"
