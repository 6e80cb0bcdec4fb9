"""Living with ``torch.compile``: keeping it off our code, and knowing its code."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

import torch
import torch._functorch.config
from torch._C._dynamo import eval_frame

from .higher_order import higher_order_operators_as_python
from .names import C
from .nodes import function_of

F = TypeVar("F", bound=Callable[..., Any])
_COMPILER = tuple(os.path.join(os.path.dirname(torch.__file__), part) for part in ("_dynamo", "_inductor"))
COMPILED_CHILD = "_orig_mod"
"""``torch.compile`` wraps a module in one whose only child has this name."""


def overwrites(node: Any) -> bool:
    """Whether ``node`` is compiled code whose backward reuses its activations' memory, and so can run only once."""
    function = function_of(node)
    return getattr(function, "compiled_bw", None) is not None and bool(function.metadata.bw_donated_idxs)


def repeatable_backward() -> contextlib.AbstractContextManager[Any]:
    """What is compiled inside this block doesn't overwrite its activations, and so allows ``retain_graph``.

    It also turns off torch's refusal to repeat what was compiled earlier, so ask `overwrites` first.
    """
    return torch._functorch.config.patch(donated_buffer=False)  # type: ignore[attr-defined]


@contextlib.contextmanager
def eager_only(on_arguments: Callable[[Any], None] | None = None) -> Iterator[None]:
    """In this block, compiled code runs as it was written. See ``higher_order.py`` for ``on_arguments``."""
    if C._dynamo.eval_frame.get_eval_frame_callback() not in (None, False):
        yield
        return
    with torch.compiler.set_stance("force_eager"), higher_order_operators_as_python(on_arguments):
        yield


def forget_compiled_code() -> None:
    """What has been compiled is compiled again at its next call."""
    if compiler := sys.modules.get("torch._dynamo"):
        compiler.reset_code_caches()


def compiler_disabled(function: F) -> F:
    """``torch.compiler.disable``, without importing the compiler until the first call."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def never_compiled(function: F) -> F:
    """Keep ``torch.compile`` off ``function`` and its callees after a graph break, without importing the compiler."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def break_graph() -> None:
    """While ``torch.compile`` is tracing, make it leave the caller to run as plain Python."""
    torch._dynamo.graph_break()


def compiles(frame: FrameType) -> bool:
    """Whether this is the call of a function that ``torch.compile`` has wrapped."""
    return frame.f_code.co_name == "compile_wrapper"


def is_compilers(file: str) -> bool:
    """Whether a file is part of ``torch.compile``, or code that it has generated. Its thin wrappers don't count."""
    inside = file.startswith(_COMPILER) and not file.endswith("eval_frame.py")
    return inside or file.startswith("<eval_with_key>") or "torchinductor" in file or "codegen(" in file


def mode_clearer() -> tuple[Any, str] | None:
    """From torch 2.16, a compiled graph runs with no function modes. This names the function that takes them away."""
    module, name = sys.modules.get("torch._dynamo.output_graph"), "temporarily_clear_torch_function_mode_stack"
    return (module, name) if hasattr(module, name) else None


def is_transform(frame: FrameType) -> bool:
    """Whether what this frame calls runs under ``torch.func`` or ``torch.compile``."""
    return compiles(frame) or str(frame.f_globals.get("__name__")).startswith("torch._functorch")


def is_compiled(node: Any) -> bool:
    return hasattr(function_of(node), "compiled_bw")
