"""Which line of source is asking PyTorch for an operation."""

import enum
import functools
import linecache
import os
import re
import sysconfig
from types import CodeType, FrameType
from typing import NamedTuple

import torch

from .cells import text_of
from .internals.compiling import is_compilers
from .stack import frames

_TORCH = os.path.join(os.path.dirname(torch.__file__), "")
_TORCHS_MODELS = os.path.join(_TORCH, "nn", "modules", "transformer.py")
_SPLITLAB = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_STANDARD = os.path.join(sysconfig.get_path("stdlib"), ""), "<frozen"
_INSTALLED = re.compile(r"(?:site|dist)-packages.")
_USER = "the user"


class Line(NamedTuple):
    file: str
    number: int
    source: str = ""

    def with_source(self) -> "Line":
        """Read the line's text. It stays empty where Python keeps none, as for code given to ``exec``."""
        return self._replace(source=linecache.getline(self.file, self.number).strip())

    def __str__(self) -> str:
        """Such as ``model.py:12  h = x.exp()``. A notebook's cell has a made-up file name, and shows as ``In[3]``."""
        cell, _, offset, _ = text_of(self.file)
        return f"{cell or os.path.basename(self.file)}:{self.number + offset}  {self.source}".rstrip()


class Author(enum.IntEnum):
    """Whose code a file is. The standard library counts as torch's, since it too only carries out a request."""

    TORCH = 0
    USER = 1
    LIBRARY = 2
    SPLITLAB = 3
    COMPILED = 4


class Authors(dict[str, Author]):
    """The author of each file. It is a ``dict`` for speed: it is asked about every frame of every operation."""

    def __missing__(self, file: str) -> Author:
        if is_compilers(file):
            author = Author.COMPILED
        elif file.startswith(_SPLITLAB):
            author = Author.LIBRARY if file.startswith(_SPLITLAB + "course") else Author.SPLITLAB
        elif _INSTALLED.search(file) and not file.startswith(_TORCH):
            author = Author.LIBRARY
        else:
            author = Author.TORCH if file.startswith((_TORCH, *_STANDARD)) else Author.USER
        return self.setdefault(file, author)


@functools.cache
def _package_of(file: str) -> str | None:
    """The user, or a library by name. ``None`` for code that only carries out a request."""
    author = Authors()[file]
    if author is Author.LIBRARY:
        return _INSTALLED.split(file)[-1].partition(os.sep)[0] or "the course"
    return _USER if author is Author.USER else file if file == _TORCHS_MODELS else None


def author_of_block() -> str | None:
    """Whose code is opening a ``with`` block. It counts as the user's, even if it is an installed package."""
    return next(filter(None, (_package_of(frame.f_code.co_filename) for frame in frames())), None)


def running_line(frame: FrameType | None, home: str | None) -> Line | None:
    """The innermost line that is the user's or a library model's own, from ``frame`` outwards.

    A library's code counts only below a ``forward`` of that same library. So a line inside ``transformers``' attention
    is reported, and a call of ``einops.rearrange`` is reported at its caller. ``home`` is :func:`author_of_block`.
    """
    innermost: dict[str, FrameType] = {}
    counting = {_USER, home}
    while frame is not None:
        code = frame.f_code
        author = _package_of(code.co_filename)
        if author is not None and code.co_name != "__torch_function__":
            innermost.setdefault(author, frame)
            if code.co_name == "forward":
                counting.add(author)
            if author in (_USER, home) or next(iter(innermost)) in counting:
                break
        frame = frame.f_back
    found = [each for author, each in innermost.items() if author in counting] or list(innermost.values())
    return Line(found[0].f_code.co_filename, found[0].f_lineno) if found else None


def applying_frames(frame: FrameType) -> list[FrameType]:
    """The frames whose calls of ``Function.apply`` are running, innermost first.

    From torch 2.16 ``apply`` has no frame of its own, so they are known by the ``forward`` that it has called.
    """
    return [each.f_back for each in frames(frame) if is_applied(each.f_code) and each.f_back]


@functools.lru_cache(maxsize=4096)
def is_applied(code: CodeType) -> bool:
    """Whether ``code`` is a custom ``Function``'s ``forward`` or ``setup_context``, which ``apply`` calls."""
    kinds = [torch.autograd.Function]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return any(getattr(method, "__code__", None) == code for k in kinds for method in (k.forward, k.setup_context))
