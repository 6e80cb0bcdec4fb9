"""Exercise checkers: they give a verdict with a hint, and never stop Run All."""

import functools
import html
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, ParamSpec

from torch import nn

from ..core import palette
from .data import seeded

P = ParamSpec("P")

_LOOKS = {
    "unsolved": ("○ Not solved yet.", palette.GREY),
    "wrong": ("✗ Not yet.", palette.RED),
    "right": ("✓ Right.", palette.GREEN),
}


@dataclass(frozen=True)
class Verdict:
    status: Literal["unsolved", "wrong", "right"]
    message: str

    def __bool__(self) -> bool:
        return self.status == "right"

    def __repr__(self) -> str:
        return f"{_LOOKS[self.status][0]} {self.message}"

    def _repr_html_(self) -> str:
        title, colour = _LOOKS[self.status]
        message = re.sub(r"`([^`]+)`", r"<code>\1</code>", html.escape(self.message))
        return f'<div style="border-left: 4px solid {colour}; padding: 4px 10px"><b>{title}</b> {message}</div>'


class _Hint(Exception):
    pass


def require(condition: object, hint: str) -> None:
    """Inside a checker: end with ``hint`` unless ``condition`` holds."""
    if not condition:
        raise _Hint(hint)


def same_gradients(model: nn.Module, reference: nn.Module) -> bool:
    """Whether every parameter has a gradient, and it is that of its twin in ``reference``."""
    return all(
        ours.grad is not None and theirs.grad is not None and ours.grad.allclose(theirs.grad, 1e-3, 1e-6)
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True)
    )


def exercise(check: Callable[P, str]) -> Callable[P, Verdict]:
    """Turn a function that calls :func:`require` and returns a word of praise into a checker.

    The check runs under a fixed seed. An answer that raises ``NotImplementedError`` counts as unsolved.

    >>> @exercise
    ... def check_double(double):
    ...     require(double(2) == 4, "double(2) should be 4.")
    ...     return "It doubles."
    >>> check_double(lambda x: x + 1)
    ✗ Not yet. double(2) should be 4.
    """

    @functools.wraps(check)
    def checker(*args: P.args, **kwargs: P.kwargs) -> Verdict:
        try:
            with seeded():
                return Verdict("right", check(*args, **kwargs))
        except NotImplementedError:
            return Verdict("unsolved", "Write your answer in this cell and run it again.")
        except _Hint as hint:
            return Verdict("wrong", str(hint))
        except Exception as error:
            return Verdict("wrong", f"Your code raised {type(error).__name__}: {error}")

    return checker
