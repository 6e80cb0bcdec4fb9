"""The gradients that the user can see on the model, and may edit, while workers hold the rest."""

from torch import Tensor

from ...core.errors import SplitlabError
from ...core.internals.tensors import version_of
from .handles import RemoteHandle
from .ledger import SNAPSHOTS, Ledger


class ShownGrads:
    """With ``complete``, the workers' gradients have been copied onto the model too."""

    def __init__(self, ledger: Ledger, complete: bool) -> None:
        self.ledger, self.complete = ledger, complete
        self.grads: dict[str, tuple[Tensor, int]] = {
            name: (grad, version_of(grad)) for name, p in ledger.parameters.items() if (grad := p.grad) is not None
        }

    def send_edits(self, kind: str) -> None:
        """A change to every gradient in sight, as by clipping or clearing, was meant for those out of sight too."""
        edited = {
            name: now
            for name, (grad, version) in self.grads.items()
            if (now := self.ledger.parameters[name].grad) is not grad or version_of(grad) != version
        }
        if self.complete:
            for name, now in edited.items():
                if isinstance(owner := self.ledger.holders[name][0], RemoteHandle):
                    owner.order(("set_grad", name, now), account=SNAPSHOTS)
        elif edited and len(edited) == len(self.grads):
            raise SplitlabError(
                "the gradients in this process were changed, as by model.zero_grad() or nn.utils.clip_grad_norm_, but "
                f"a worker still has its own. Start again with this {kind}'s zero_grad(). Then use its own "
                "clip_grad_norm_, or call sync() before you edit gradients, which brings them all here."
            )
