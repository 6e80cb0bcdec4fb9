"""Exercise checkers: they give a verdict with a hint, and never stop Run All."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, ParamSpec

import torch

P = ParamSpec("P")


@dataclass(frozen=True)
class Verdict:
    status: Literal["unsolved", "wrong", "right"]
    message: str

    def __bool__(self) -> bool:
        return self.status == "right"

    def __repr__(self) -> str:
        return {"unsolved": "○ Not solved yet.", "wrong": "✗ Not yet.", "right": "✓ Right."}[self.status] + (
            f" {self.message}"
        )


class _Hint(Exception):
    pass


def require(condition: object, hint: str) -> None:
    """Inside a checker: end with ``hint`` unless ``condition`` holds."""
    if not condition:
        raise _Hint(hint)


def exercise(check: Callable[P, str]) -> Callable[P, Verdict]:
    """Turn a function that calls :func:`require` and returns a word of praise into a checker.

    The check runs under a fixed seed, and leaves the reader's random stream as it was. An answer that raises
    ``NotImplementedError`` counts as unsolved.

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
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                return Verdict("right", check(*args, **kwargs))
        except NotImplementedError:
            return Verdict("unsolved", "Write your answer in this cell and run it again.")
        except _Hint as hint:
            return Verdict("wrong", str(hint))
        except Exception as error:
            return Verdict("wrong", f"Your code raised {type(error).__name__}: {error}")

    return checker
