"""Living with code that ``torch.compile`` builds while we call it."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch._functorch.config
from torch.nn.modules import module


@contextlib.contextmanager
def around_every_module(before: Callable[..., None], after: Callable[..., None]) -> Iterator[None]:
    """Global forward hooks. Torch's own get a new key each time, and a new key has the code compiled again."""
    hooks: Any = module._global_forward_pre_hooks
    key = next(key for key in itertools.count(-1, -1) if hooks.setdefault(key, before) is before)
    module._global_forward_hooks[key] = after
    try:
        yield
    finally:
        del module._global_forward_hooks[key], hooks[key]


def overwrites(node: Any) -> bool:
    """Whether ``node`` is compiled code whose backward reuses its activations' memory, and so can run only once."""
    function: Any = getattr(node, "_forward_cls", None)
    return getattr(function, "compiled_bw", None) is not None and bool(function.metadata.bw_donated_idxs)


def repeatable_backward() -> contextlib.AbstractContextManager[Any]:
    """What is compiled inside this block doesn't overwrite its activations, and so allows ``retain_graph``.

    It also turns off torch's refusal to repeat what was compiled earlier, so ask `overwrites` first.
    """
    return torch._functorch.config.patch(donated_buffer=False)  # type: ignore[attr-defined]
