"""The shell that every lesson's widget shares."""

import base64
import html
from collections.abc import Callable
from typing import Any

import ipywidgets

from ..core.style import Plot


class Panel:
    """A widget that carries a still picture of itself, for a reader with no kernel."""

    def __init__(self, widget: ipywidgets.Widget, still: bytes) -> None:
        self.widget = widget
        self.still = still

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        still = base64.b64encode(self.still).decode()
        return {**self.widget._repr_mimebundle_(), "image/png": still, "text/plain": "<widget>"}


def picture(png: bytes) -> ipywidgets.Image:
    return ipywidgets.Image(value=png, format="png", layout={"max_width": "100%", "align_self": "flex-start"})


def row(*controls: ipywidgets.Widget) -> ipywidgets.Box:
    """Controls side by side, wrapping in a narrow window, with room for their whole labels."""
    for control in controls:
        if hasattr(control.style, "description_width"):
            control.style.description_width = "initial"
    return ipywidgets.Box(controls, layout={"flex_flow": "row wrap", "align_items": "center", "grid_gap": "0 16px"})


def error_html(error: BaseException) -> str:
    """An error for a status line: one raised in a callback would go only to Jupyter's log."""
    return f"<b>{type(error).__name__}:</b> {html.escape(str(error))}"


class Explorer(Panel):
    """Controls over a picture: ``draw(**values)`` runs again whenever one of them moves."""

    def __init__(self, draw: Callable[..., Plot], **controls: ipywidgets.Widget) -> None:
        self.draw = draw
        self.controls = controls
        self.image = picture(self._render())
        self.status = ipywidgets.HTML()
        for control in controls.values():
            if control.has_trait("continuous_update"):
                control.continuous_update = False
            control.observe(self._redraw, "value")
        super().__init__(ipywidgets.VBox([row(*controls.values(), self.status), self.image]), self.image.value)

    def _render(self) -> bytes:
        return self.draw(**{name: control.value for name, control in self.controls.items()}).png()

    def _redraw(self, _change: object) -> None:
        self.status.value = "<i>running…</i>"
        try:
            self.image.value = self._render()
        except (Exception, KeyboardInterrupt) as error:
            self.status.value = error_html(error)
        else:
            self.status.value = ""
