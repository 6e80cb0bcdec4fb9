"""A model whose stages have places: its passes, its faults, and bringing everything home in the end."""

import contextlib
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..core.devices import device_of, resolve_device
from ..core.errors import SplitlabError
from ..core.internals.engine import in_backward
from ..core.internals.modules import buffer_table, count_own_tensors
from ..core.interrupts import Interrupts
from ..core.nest import tensors_in
from ..link.errors import RemoteError, WorkerLost
from ..remote.calls import Calls
from ..remote.crossing import Place, device_behind, place_of
from ..remote.moving import Mover, move_home
from ..remote.tensor import RemoteTensor, handle_of
from ..remote.worker import Worker
from .outputs import bring_back, let_labels_join
from .rebinding import Bindings, missing_from
from .routing import Route, run_routed
from .snapshots import Snapshots
from .updates import Updates
from .wrappers import CallWrapper, wrap_calls

if TYPE_CHECKING:
    from .timeline import Step

_open: "weakref.WeakSet[Placement]" = weakref.WeakSet()


def resolve_devices(devices: Sequence[Any], count: int, why: str) -> list[torch.device | Worker]:
    if not isinstance(devices, list | tuple) or len(devices) != count:
        raise ValueError(f"devices={devices!r}, but {why}. Give a list of {count}, each a torch device or a worker.")
    for worker in devices:
        if isinstance(worker, Worker):
            worker.connection.check()
    return [device if isinstance(device, Worker) else resolve_device(device) for device in devices]


class Placement:
    """``model``, with stage ``i`` on ``devices[i]`` and a cut after each submodule that ``cuts`` names.

    ``kind`` is the public name, for messages. With ``open_ends``, the model's own inputs and outputs are cuts too.
    """

    def __init__(
        self,
        kind: str,
        model: nn.Module,
        cuts: Sequence[str],
        devices: Sequence[torch.device | Worker],
        *,
        has_optimizer: bool,
        snapshot_share: float,
        compress: str | None = None,
        open_ends: bool = False,
    ) -> None:
        if not isinstance(snapshot_share, int | float) or not 0 <= snapshot_share <= 1:
            raise ValueError(f"snapshot_share={snapshot_share!r} must be a share of the time, from 0 to 1.")
        _refuse_meta(model)
        _close_others(model, kind)
        self.kind, self.model, self.cuts, self.devices = kind, model, cuts, devices
        self.compress, self.open_ends, self.has_optimizer = compress, open_ends, has_optimizer
        self.places: list[Place] = [d.calls if isinstance(d, Worker) else d for d in devices]
        self.workers = list({place: None for place in self.places if isinstance(place, Calls)})
        self._kinds_here = {"cpu" if isinstance(device, Worker) else device.type for device in devices}
        self._kinds = sorted(self._kinds_here | {device_behind(place).type for place in self.places})
        self._has_gpus = self._kinds_here != {"cpu"}
        self.steps = self.running = 0
        self.step: Step | None = None
        """The driver's pass, while one is running."""
        self.ended: SplitlabError | None = None
        self.weights_stay_on: Place | None = None
        """A Relay's second device. Otherwise a parameter goes to the stage that first uses it."""
        self.reached = 0
        """The stage after the latest cut."""
        self.updates = Updates(self)
        self.snapshots = Snapshots(self, snapshot_share, wanted=has_optimizer or bool(self.workers))
        self._moved: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._home = next(model.parameters(), torch.empty(0, device="cpu")).device
        attributes = [value for module in model.modules() for value in vars(module).values()]
        self._attributes = {id(value): value for value in attributes if isinstance(value, Tensor)}
        self._devices = {id(t): t.device for t in (*model.parameters(), *model.buffers(), *self._attributes.values())}
        self._scripted = _scripted_tensors(model)
        self._wrappers = wrap_calls(self)
        self.root = self._wrappers[0]
        self.bindings = Bindings(self.workers)
        self._warned = False
        _open.add(self)
        for worker in self.workers:
            worker.tenants.add(self)

    # Passes

    def run(self, wrapper: CallWrapper, args: Any, kwargs: dict[str, Any]) -> Any:
        """A call of one of the model's modules from outside it."""
        if self.ended:
            self._release()
            return wrapper.call(*args, **kwargs)
        is_model, recomputing = wrapper.module is self.model, in_backward()
        if not recomputing and not self.step:
            self.before_pass(wrapper)
        route = Route(self, is_whole_model=is_model)
        output = run_routed(route, wrapper.first_stage(), lambda: wrapper(*args, **kwargs))
        if is_model and route.stage < len(self.cuts) and not self.reached and not self._warned:
            self._warned = True
            message = f"{self.cuts[route.stage]!r} wasn't called in this pass, so nothing was cut there."
            warnings.warn(f"{message} Calling its forward() doesn't count: cut after another module.", stacklevel=4)
        if self.open_ends or (self._has_gpus and not self.step and (is_model or not recomputing)):
            # A worker's tensors mix with this process's own. A GPU's don't, so they go back to where the inputs were.
            codec = self.compress if self.open_ends else None
            return bring_back(output, [*args, *kwargs.values()], device_of((args, kwargs)), codec)
        if isinstance(route.place, Calls) and route.stage == len(self.places) - 1:
            let_labels_join(output)
        return output

    def before_pass(self, wrapper: CallWrapper) -> None:
        self.snapshots.before_pass(wrapper is self.root and sum(map(count_own_tensors, wrapper.modules)))
        self.updates.before_pass()
        if self.workers:
            self.bindings.record(wrapper.modules)
        for worker in self.workers:
            worker.work_for(self)

    def move(self, weight: Tensor, place: Place, mover: Mover) -> None:
        """Move ``weight`` to ``place``, unless a stage has it already or it can't move."""
        if id(weight) in self._scripted:
            return
        source = place_of(weight)
        if source != place and not (id(weight) in self._moved and source != self._devices.get(id(weight), self._home)):
            if isinstance(place, Calls) and not self.snapshots.include(weight):
                return
            saved = self.snapshots.fresh_copy_of(weight)
            moved = mover.move(weight, place)
            self._moved.update({id(tensor): tensor for tensor in moved})
            self.snapshots.keep_using(saved, moved)

    def autocast_everywhere(self) -> contextlib.ExitStack:
        """Autocast that is on for one stage's kind of device is on for all, or their dtypes wouldn't meet at a cut."""
        stack = contextlib.ExitStack()
        if on := [kind for kind in self._kinds if torch.is_autocast_enabled(kind)]:
            for kind in (kind for kind in self._kinds_here if kind not in on):
                stack.enter_context(torch.autocast(kind, torch.get_autocast_dtype(on[0])))
        return stack

    def buffer_ids(self) -> set[int]:
        """Those of the model's buffers, and of the tensors that were plain attributes when it was split."""
        buffers = (buffer for wrapper in self._wrappers for buffer in buffer_table(wrapper.module).values())
        return {*map(id, buffers), *self._attributes}

    def confirm(self) -> None:
        """Raise the error of any call that has failed on a worker."""
        for worker in self.workers:
            worker.confirm()

    # Faults, and the end

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Around each of a driver's methods. An interrupt waits until the block ends, or allows it."""
        with Interrupts(allowed=False):
            try:
                if self.ended:
                    raise type(self.ended)(*self.ended.args)
                yield
            finally:
                if self.ended:
                    self._release()

    def recover(self, error: Exception) -> None:
        """A worker's ``error`` is about to be raised. If it has cost any weights, go back to the latest snapshot."""
        if self.ended:
            return
        if isinstance(error, RemoteError):
            if id(self) in (error.spoiled or ()):
                self.go_back(error)
            self.bindings.undo_what_was_never_computed(self.model)
            return
        done = self.steps
        self.snapshots.restore()
        if self.has_optimizer:
            advice = f"pass this {self.kind}'s state, which holds the optimizer's too, to a new one on another worker"
        else:
            call = "sl.place(module, worker)" if self.kind == "place" else "sl.Split(model, at, devices)"
            advice = f"call worker = sl.spawn() or sl.connect(...), then {call}, and keep your optimizer"
        where = (
            f"The {type(self.model).__name__} and its optimizer are left at step {self.steps} of the {done} that ran."
        )
        error.args = (f"{error} {where} To go on, {advice}.",)
        self.ended = WorkerLost(*error.args)

    def go_back(self, error: BaseException) -> None:
        """After an update that only some weights have had."""
        if self.snapshots.restore():
            error.add_note(f"Some weights may have had this update, so all have gone back to step {self.steps}.")

    def close(self, why: str = "is closed, and the model holds its weights. Open a new one.") -> None:
        if self.ended:
            self._release()
            return
        with self.in_use(), contextlib.ExitStack() as afterwards:
            try:
                with Interrupts(allowed=True):
                    for worker in self.workers:
                        worker.ask("clock")  # A worker that is lost has to show now, even if nothing is left to fetch.
            except RemoteError as error:
                afterwards.callback(_raise, error)
            if self.has_optimizer:
                self.model.zero_grad()
            self._bring_everything_home()
            self.ended = SplitlabError(f"this {self.kind} {why}")

    def _bring_everything_home(self) -> None:
        tensors = {id(t): t for module in self.model.modules() for t in tensors_in(vars(module))} | dict(self._moved)
        devices = {key: self._devices.get(key, self._home) for key in tensors}
        # What follows a weight: its gradient, and its optimizer's state.
        followers = [(t, t.grad) for t in tensors.values() if t.is_leaf and t.grad is not None]
        for weight, follower in followers + self.updates.state_tensors():
            if isinstance(follower, RemoteTensor) or follower.device == weight.device:
                tensors[id(follower)], devices[id(follower)] = follower, devices.get(id(weight), weight.device)
        ours = {place for place in self.places if not isinstance(place, Calls)} - {self._home}
        away = [
            t for key, t in tensors.items() if isinstance(t, RemoteTensor) or key in self._moved or t.device in ours
        ]
        if any(map(handle_of, away)):  # What a worker doesn't have says so if it is used, and mustn't hold up the rest.
            is_missing = missing_from([worker for worker in self.workers if self.ended or not worker.connection.lost])
            away = [tensor for tensor in away if not is_missing(tensor)]
        with Interrupts(allowed=True):
            move_home(away, devices)

    def _release(self) -> None:
        """Leave the model as it was found, but for its training."""
        if self in _open:
            _open.discard(self)
            for wrapper in self._wrappers:
                wrapper.remove()
            self._bring_everything_home()
            self.updates.close()
            self.snapshots.close()
            self.bindings = Bindings([])
            for worker in self.workers:
                worker.tenants.discard(self)
                with contextlib.suppress(WorkerLost):
                    worker.flush()  # It can free the weights.


def _scripted_tensors(model: nn.Module) -> dict[int, Tensor]:
    """By id, those that TorchScript holds. They can't move, since it would go on computing with the earlier ones."""
    scripted = [module for module in model.modules() if isinstance(module, torch.jit.ScriptModule)]
    return {id(tensor): tensor for module in scripted for tensor in (*module.parameters(), *module.buffers())}


def _refuse_meta(model: nn.Module) -> None:
    if names := [name for name, tensor in (*model.named_parameters(), *model.named_buffers()) if tensor.is_meta]:
        raise ValueError(
            f"{names[0]!r} is on the meta device, so it has no values to train. To give the model its weights without "
            "holding them in memory, call model.load_state_dict(torch.load(path, mmap=True), assign=True)."
        )


def _close_others(model: nn.Module, kind: str) -> None:
    """Rerunning a cell opens a second one on the same model, whose newest weights are still on a worker."""
    ours = {*map(id, model.parameters()), id(model)}
    for other in list(_open):
        if not ours.isdisjoint([*map(id, other.model.parameters()), id(other.model)]):
            other.close(
                f"was closed when a {kind} was opened on some of the same parameters. The model holds its weights. "
                "To run both, give each a copy of the shared layers."
            )


def _raise(error: BaseException) -> None:
    raise error
