"""The shell that every lesson's widget shares."""

import base64
import functools
import html
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import ipywidgets

from ..core.style import Plot
from ..graphs.svg import as_img

T = TypeVar("T")

_status: ContextVar[ipywidgets.HTML | None] = ContextVar("status", default=None)  # Of the one that is drawing.


class Panel:
    """Rows of controls over a picture. The first picture is also stored, for a reader with no kernel.

    ``saving.py`` knows a panel's output by its text form, and keeps only that picture in the saved file.
    """

    def __init__(self, rows: Iterable[Iterable[ipywidgets.Widget]], still: bytes, format: str = "png") -> None:
        self.still = still
        layout = {"max_width": "100%", "align_self": "flex-start"}
        self.image = ipywidgets.Image(value=still, format=format, layout=layout)
        self.widget = ipywidgets.VBox([*map(_row, rows), self.image])

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        # ipywidgets 7, which Colab has, can't be asked for this.
        view = {"version_major": 2, "version_minor": 0, "model_id": self.widget.model_id}
        bundle = {"application/vnd.jupyter.widget-view+json": view, "text/plain": "<widget>"}
        if self.image.format == "png":
            return bundle | {"image/png": base64.b64encode(self.still).decode()}
        return bundle | {"text/html": as_img(self.still.decode())}


def _row(controls: Iterable[ipywidgets.Widget]) -> ipywidgets.Box:
    """Controls side by side, wrapping in a narrow window, with room for their whole labels."""
    layout = {"flex_flow": "row wrap", "align_items": "center", "grid_gap": "0 16px", "min_height": "32px"}
    box = ipywidgets.Box(list(controls), layout=layout)
    for control in box.children:
        if hasattr(control.style, "description_width"):
            control.style.description_width = "initial"
    return box


def error_html(error: BaseException) -> str:
    """An error for a status line: one raised in a callback would go only to Jupyter's log."""
    return f"<b>{type(error).__name__}:</b> {html.escape(str(error))}"


class PlotExplorer(Panel):
    """``draw(**values)`` runs whenever a control moves. Each picture is kept, so moving back is immediate.

    A picture that is ``timed`` shows measured times. It is never kept, since one measurement may be unlucky.
    """

    def __init__(self, draw: Callable[..., Plot], *, timed: bool = False, **controls: ipywidgets.Widget) -> None:
        self.controls = controls
        self.status = ipywidgets.HTML()
        self._png = functools.lru_cache(0 if timed else 256)(lambda **values: draw(**values).png())
        for control in controls.values():
            if control.has_trait("continuous_update"):
                control.continuous_update = False
            control.observe(self._redraw, "value")
        super().__init__([controls.values(), [self.status]], self._picture())

    def _picture(self) -> bytes:
        return self._png(**{name: control.value for name, control in self.controls.items()})

    def _redraw(self, _change: object) -> None:
        self.status.value = "<i>running…</i>"
        _status.set(self.status)
        try:
            self.image.value = self._picture()
            self.status.value = ""
        except (Exception, KeyboardInterrupt) as error:
            self.status.value = error_html(error)
        finally:
            _status.set(None)


def fix_margins(plot: Plot, **margins: float) -> None:
    """Place the axes as ``subplots_adjust`` does. Finding room for their labels would take half of the time to draw."""
    plot.set_layout_engine(None)
    plot.subplots_adjust(**margins)


def reported(items: Iterable[T], total: int, label: str) -> Iterator[T]:
    """Go through the steps of slow work. If a :class:`PlotExplorer` is waiting for it, that shows a progress bar."""
    for done, item in enumerate(items):
        if status := _status.get():
            # A value that hasn't changed isn't sent, so the browser gets 25 messages at most.
            bar = f'<progress max="25" value="{25 * done // total}"></progress>'
            status.value = f"{bar} <i>running… {html.escape(label)}</i>"
        yield item
