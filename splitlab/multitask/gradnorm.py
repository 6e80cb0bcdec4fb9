"""GradNorm: loss weights that adapt until the tasks pull on the shared layers about equally.

This is the recipe of lesson 7, for each step of training::

    grads = [torch.autograd.grad(loss, shared, retain_graph=True) for loss in losses]    # 1. each task's gradient
    sum(weight * loss for weight, loss in zip(weights, losses)).backward()               #    and the model's
    norms = [get_total_norm(grad) for grad in grads]                                     # 2. how hard each pulls
    weights = update(weights, losses, norms)                                             # 3. pull more evenly

``GradNorm.forward`` does step 1, in one backward pass where the recipe takes several: ``tracker.py`` shows how.
``GradNorm.step`` does steps 2 and 3, with micro-batches kept in ``pending.py`` and the formula in ``rule.py``.
"""

import io
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..core.autocast import without_autocast
from ..core.errors import SplitlabError
from ..core.internals.compiling import compiler_disabled
from ..core.internals.modules import allow_missing_extra_state, is_replica
from ..core.state import check_stamp, stamp
from . import optimizers, rule
from .balance import Balance, Record, checked_number, positive_by_name
from .heads import Head, backward_by_head
from .pending import Pending
from .ranks import check_agreement, names_on_all_ranks, ranks
from .tasks import Loss, Losses, Name, Shared, by_name, check_sign, is_list, is_scalar_loss, read_losses, tensors_of
from .weighted_sum import measured_sum
from .window import Measurement, Window

if TYPE_CHECKING:
    from ..core.style import Plot

_VERSION = 2


class GradNorm(nn.Module):
    """Balance several losses by their gradient norms at ``shared``: a module, a parameter, or several.

    >>> import splitlab as sl
    >>> trunk = torch.nn.Linear(3, 4)
    >>> gradnorm, optimizer = sl.GradNorm(trunk), torch.optim.SGD(trunk.parameters())
    >>> features = trunk(torch.randn(8, 3))
    >>> loss = gradnorm({"quiet": features.square().mean(), "loud": 100 * features.abs().mean()})
    >>> loss.backward()
    >>> optimizer.step()
    >>> gradnorm
    GradNorm(alpha=1.5, updates=1, weights={'quiet': 1.025, 'loud': 0.975})

    The larger ``alpha``, the more weight goes to a task whose loss falls slowly; 0 just evens out the norms. ``lr``
    is about the fraction by which a weight moves in an update. ``weights`` are the ones to start from, and
    ``first_losses`` stand in for the measured ones; both are keyed like the losses. Under ``torch.distributed`` the
    ranks of ``group`` update together: none if False, and by default all, which must then train one model.

    As an attribute of a module, it is saved and loaded with that module. It has no parameters of its own.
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
        super().__init__()
        tensors = tensors_of(shared)
        # In a list, a module doesn't become our child, whose parameters would be saved a second time.
        self._shared = [shared] if isinstance(shared, nn.Module) else tensors
        if not all(tensor.is_leaf for tensor in tensors):
            raise ValueError("`shared` holds an activation, which lasts one step. Pass the layer that makes it.")
        self.alpha = checked_number("alpha", alpha, most=50)
        self.lr = checked_number("lr", lr, most=10)
        if not (group is None or group is False or hasattr(group, "rank")):
            raise TypeError(f"group is {group!r:.60}. Pass a process group, None for all ranks, or False for none.")
        self.group = group
        self._first_losses = positive_by_name(first_losses, "first_losses")
        start = positive_by_name(weights, "weights")
        self._balance = Balance.starting(start, self._first_losses, is_list(weights)) if start else Balance()
        self._pending = Pending()
        self._loaded_without_state = False
        allow_missing_extra_state(self)
        optimizers.watch_for_wrappers()

    @compiler_disabled
    def forward(self, losses: Losses) -> Tensor:
        """The weighted sum of ``losses``: an ordinary loss, to scale, add to, accumulate and call backward on.

        The weights update when an optimizer that holds ``shared`` steps. A loss of None is a task with no labels in
        this batch. Under ``no_grad`` this is only the sum, and changes nothing.
        """
        if not torch.is_grad_enabled():
            return self._sum_for_evaluation(losses)
        balance, present = self._read(losses)
        # Step 1. Backward through this sum notes each task's gradient at `shared`, to keep until the optimizer steps.
        shared = tensors_of(self._shared)
        start = partial(self._pending.start, shared, balance.weights, keep=True)
        total = measured_sum(present, balance.weights, shared, start, self._await_step)
        self._balance = balance
        return total

    def step(self) -> None:
        """Update the weights from the backward passes since the last update. An optimizer's step calls this for you."""
        if self._pending.window is None:
            return
        balance, group = self._balance, ranks(self.group)
        if group is not None:
            check_agreement(tensors_of(self._shared), balance.weights.values(), self.group)

        # Step 2: the loss and the gradient norm of each task that had labels.
        losses, norms = self._pending.take(list(balance.tasks), group)
        if not losses:
            return

        # Step 3: their next weights.
        before = [balance.tasks[name] for name in losses]
        after, rates = rule.update(before, list(losses.values()), list(norms.values()), self.alpha, self.lr)
        balance.record(losses, norms, dict(zip(losses, rates, strict=True)))
        balance.tasks.update(zip(losses, after, strict=True))

    # Two ways to do all three steps in one call, with less memory.

    def backward(self, losses: Losses, *, update: bool = True, scaler: Any = None) -> Tensor:
        """Backpropagate the weighted sum of ``losses``, then update the weights. Returns that sum, detached.

        A loss of None is a task with no labels in this batch. While accumulating gradients, pass ``update=False`` for
        all but the last micro-batch. With a ``GradScaler``, pass it here and leave the losses unscaled.
        """
        balance, present = self._read(losses)
        found = self._measurement(balance, update, scaler)
        with torch.enable_grad():
            total = measured_sum(present, balance.weights, tensors_of(self._shared), lambda _: found)
        with without_autocast():
            total.backward()
        self._finish(balance, found, update)
        return total.detach()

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
        balance, given = self._match(by_name(heads, "heads"), is_list(heads))
        found = self._measurement(balance, update, scaler)
        losses = backward_by_head(features, given, found, allow_negative=not self.alpha)
        self._finish(balance, found, update)
        return balance.keyed(losses)

    def _measurement(self, balance: Balance, update: bool, scaler: Any) -> Measurement:
        """An empty one, for a backward pass of our own."""
        shared = tensors_of(self._shared)
        if not (scaler is None or hasattr(scaler, "scale")):
            raise TypeError(f"scaler is {scaler!r:.60}. Pass a torch.amp.GradScaler, or None.")
        scale = 1.0 if scaler is None else scaler.scale(torch.ones((), device=shared[0].device)).item()
        factors = {name: weight * scale for name, weight in balance.weights.items()}
        return self._pending.start(shared, factors, 1.0, keep=not update or ranks(self.group) is not None)

    def _finish(self, balance: Balance, found: Measurement, update: bool) -> None:
        """Only when such a pass has gone well does anything here change."""
        self._balance = balance
        self._pending.add(found).scaled = found.factors != balance.weights
        if update:
            self.step()

    # When somebody else calls backward, the update waits for an optimizer's step.

    def _await_step(self, found: Measurement) -> None:
        self._pending.add(found).awaits_step = True
        optimizers.listen(self, GradNorm._see_step)

    def _see_step(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._pending.awaits_step or (note := optimizers.note_in(optimizer, tensors_of(self._shared))) is None:
            return
        if self._loaded_without_state and not self._balance.updates:
            optimizers.check_resumed(note, self.weights)
        if getattr(optimizer, "found_inf", False):  # A GradScaler tells a fused optimizer so, and lets it do nothing.
            self._pending.discard()
        else:
            self.step()
        note["weights"] = self.weights

    # Reading the losses.

    def _read(self, losses: Losses) -> tuple[Balance, dict[Name, Loss]]:
        if is_replica(self):
            raise SplitlabError(
                "nn.DataParallel throws its copies of a GradNorm away. Use DistributedDataParallel, or one GPU."
            )
        given = read_losses(losses)
        for name, loss in given.items():
            check_sign(name, loss, allow_negative=not self.alpha)
        return self._match(given, is_list(losses))

    def _match(self, given: dict[Name, Any], as_list: bool) -> tuple[Balance, dict[Name, Any]]:
        """The balance, new on the first call, and those of ``given`` that aren't None, in its order."""
        balance = self._balance
        if not balance.tasks:
            names = names_on_all_ranks(given, ranks(self.group))
            balance = Balance.starting(dict.fromkeys(names, 1.0), self._first_losses, as_list)
        balance.check_names(given, as_list)
        return balance, {name: given[name] for name in balance.tasks if given.get(name) is not None}

    def _sum_for_evaluation(self, losses: Losses) -> Tensor:
        """This may come before any training, and on one rank alone, so it neither names the tasks nor waits."""
        given, weights = by_name(losses, "losses"), self._balance.weights
        if weights:
            self._balance.check_names(given, is_list(losses))
        terms = [weights.get(name, 1.0) * loss.sum() for name, loss in given.items() if is_scalar_loss(name, loss)]
        return sum(terms[1:], terms[0]) if terms else torch.zeros(())

    # What it has done so far.

    @property
    def weights(self) -> Any:
        """The weights of the next backward pass, as floats keyed like the losses. They sum to the number of tasks."""
        return self._balance.keyed(self._balance.weights)

    @property
    def history(self) -> list[Record]:
        """At most 1,000 evenly spaced updates, the latest last. All fields but ``step`` are keyed like the losses."""
        return list(self._balance.history)

    @property
    def skipped(self) -> int:
        """The updates that were left out, for a NaN or for gradients that were cleared without a step."""
        return self._pending.skipped

    def plot(self) -> "Plot":
        """The weights, the weighted gradient norms and the training rates so far."""
        from .plots import plot_history

        return plot_history(self.history, list(self._balance.tasks))

    def __repr__(self) -> str:
        weights = self._balance.keyed({name: float(f"{value:.4g}") for name, value in self._balance.weights.items()})
        return f"GradNorm(alpha={self.alpha:g}, updates={self._balance.updates}, weights={weights})"

    # Saving and loading.

    def state_dict(self, **options: Any) -> dict[str, Any]:  # type: ignore[override]
        """All that a resumed run needs, micro-batches since the last update included."""
        if options.get("destination") is not None:  # A parent module is collecting its own state.
            return super().state_dict(**options)
        return stamp("GradNorm", _VERSION) | {
            "alpha": self.alpha,
            "lr": self.lr,
            "skipped": self.skipped,
            "first_losses": dict(self._first_losses),
            "balance": self._balance.state(),
            "window": self._pending.window and self._pending.window.state(),
        }

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True, assign: bool = False) -> None:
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
        self._balance, self._pending.window = balance, window
        self.alpha, self.lr, self._pending.skipped, self._first_losses = rest
        if self._pending.awaits_step:
            optimizers.listen(self, GradNorm._see_step)

    def get_extra_state(self) -> Tensor:
        """The entry in a parent module's state: what ``torch.save`` writes, as a tensor, which safetensors needs."""
        file = io.BytesIO()
        torch.save(self.state_dict(), file)
        return torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8).clone()

    def set_extra_state(self, state: Tensor | None) -> None:
        """Continue from that entry. None, from a checkpoint of the model alone, leaves the weights as they are."""
        self._loaded_without_state = state is None
        if state is not None:
            # A script that halves a checkpoint may cast every tensor in it. Even bfloat16 holds each byte exactly.
            file = io.BytesIO(state.to("cpu", torch.uint8).numpy().tobytes())
            self.load_state_dict(torch.load(file, map_location="cpu", weights_only=True))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        optimizers.watch_for_wrappers()  # This may be a new process.
