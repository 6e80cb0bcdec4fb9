"""A module hook that stays with the module that it was put on."""

from collections.abc import Callable
from typing import Any


class Passing:
    """Calls ``hook``. In a copy or a pickle of the module, such as a best-so-far model, it does and holds nothing."""

    def __init__(self, hook: Callable[..., None] | None = None) -> None:
        self.hook = hook

    def __call__(self, *args: Any) -> None:
        if self.hook is not None:
            self.hook(*args)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Passing, ()
