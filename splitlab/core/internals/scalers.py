"""What a gradient scaler remembers of each optimizer."""

import torch

UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"


def was_unscaled(scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> bool:
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"].name == "UNSCALED"


def forget_unscaling(scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> None:
    if was_unscaled(scaler, optimizer):
        del scaler._per_optimizer_states[id(optimizer)]
