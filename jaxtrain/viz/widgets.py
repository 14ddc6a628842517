"""Menus that draw a picture again as they change. What they last drew is also an output, which the notebook saves."""

import html
import inspect
import re
import traceback
import uuid
from collections.abc import Callable, Iterable
from typing import Any

from jaxtrain.errors import InputError
from jaxtrain.viz.picture import FAINT, MUTED, RED, Picture

Shown = Picture | str
# As in `data.seq_len=4096` and `--gpus 128`.
_SETTING = re.compile(r"(?:([\w.]+)=|--(\w+) )([\w-]+(?:\.\d+)?)")
# A notebook that was saved has no widgets, and JupyterLab puts an error in their place.
_HIDE_LOST_MENUS = ".jp-OutputArea-child:has(> .jupyter-widgets):has(+ * .jaxtrain-saved) { display: none }"


def explore(draw: Callable[..., Shown | Iterable[Shown]], **choices: Iterable[Any]) -> Any:
    """A widget with one menu per argument of `draw`, each starting at that argument's default.

    `draw` returns pictures, and strings, which are shown as commands to copy.
    """
    try:
        import ipywidgets
    except ImportError:
        raise InputError("menus need ipywidgets. Run: pip install '.[notebooks]' in jaxtrain's folder.") from None
    defaults = {name: parameter.default for name, parameter in inspect.signature(draw).parameters.items()}
    menus = {}
    for name, values in choices.items():
        options = list(values)
        menus[name] = ipywidgets.Dropdown(
            options=[(str(option), option) for option in options],
            index=options.index(defaults[name]) if defaults.get(name) in options else 0,
            description=name,
            style={"description_width": "auto"},
            layout={"width": "auto", "margin": "2px 16px 2px 0"},
        )
    explorer = _Explorer(draw, menus, ipywidgets.HTML(), ipywidgets.Label())
    bar = ipywidgets.HBox([*menus.values(), explorer.status], layout={"flex_flow": "row wrap"})

    class Menus(ipywidgets.VBox):
        def _ipython_display_(self) -> None:
            explorer.show(self._repr_mimebundle_())

    return Menus([bar, explorer.view])


class _Explorer:
    def __init__(self, draw: Callable[..., Any], menus: dict[str, Any], view: Any, status: Any) -> None:
        self._draw, self._menus, self.view, self.status = draw, menus, view, status
        self._id, self._saved, self._is_drawing = f"jaxtrain-{uuid.uuid4().hex}", "", False
        self._output: Any = None
        for menu in menus.values():
            menu.observe(self._update, "value")
        self._update()

    def show(self, widget: dict[str, Any]) -> None:
        from IPython.display import display

        display(widget | {"text/plain": ""}, raw=True)
        self._output = display({"text/html": self._saved}, raw=True, display_id=True)

    def _update(self, _: object = None) -> None:
        if self._is_drawing:  # A menu has gained a choice.
            return
        self.view.layout.visibility, self.status.value, self._is_drawing = "hidden", "Drawing…", True
        try:
            drawn = self._draw(**{name: menu.value for name, menu in self._menus.items()})
            items = [drawn] if isinstance(drawn, Shown) else list(drawn)
            self._present("".join(map(_as_html, items)), "".join(map(_as_still, items)))
        except InputError as error:
            self._present(f'<p style="color: {RED}">{html.escape(f"{error} {self._offer(str(error))}")}</p>')
        except Exception:  # Jupyter would log it out of sight, and leave the last picture in place.
            self._present(f'<pre style="color: {RED}; line-height: 1.3">{html.escape(traceback.format_exc())}</pre>')
            raise
        finally:
            self.view.layout.visibility, self.status.value, self._is_drawing = "visible", "", False

    def _present(self, live: str, still: str | None = None) -> None:
        """While the widget lives, its style hides the saved copy."""
        self.view.value = f"{live}<style>.{self._id} {{ display: none }}</style>"
        chosen = html.escape(", ".join(f"{name}={menu.value}" for name, menu in self._menus.items()))
        caption = f'<p style="color: {MUTED}">Drawn for {chosen}. Run this cell for its menus.</p>'
        self._saved = (
            f'<div class="jaxtrain-saved {self._id}">{caption}{still or live}</div><style>{_HIDE_LOST_MENUS}</style>'
        )
        if self._output:
            self._output.update({"text/html": self._saved}, raw=True)

    def _offer(self, advice: str) -> str:
        """Adds the values that an error names to their menus, and says which of its settings have none."""
        elsewhere = []
        for key, flag, text in _SETTING.findall(advice.partition(". ")[2] or advice):
            if not (menu := self._menus.get(flag or key.rpartition(".")[2])):
                elsewhere += [key] * ("." in key)
            elif text not in dict(menu.options) and type(menu.value) is (int if text.isdecimal() else str):
                chosen, options = menu.value, [*menu.options, (text, type(menu.value)(text))]
                menu.options = sorted(options, key=lambda it: it[1] if isinstance(it[1], int) else 0)
                menu.value = chosen
        keys = " and ".join(dict.fromkeys(elsewhere))
        return keys and f"(No menu sets {keys}: that goes in the cell's code.)"


def _as_still(shown: Shown) -> str:
    return shown.as_image() if isinstance(shown, Picture) else f"<pre>{html.escape(shown)}</pre>"


def _as_html(shown: Shown) -> str:
    if isinstance(shown, Picture):
        return shown._repr_html_()
    # A page that is not served securely has no clipboard to write to. The command is then selected, for Ctrl-C.
    copy = (
        "getSelection().selectAllChildren(this.nextSibling);"
        "navigator.clipboard?.writeText(this.nextSibling.textContent).then(() => this.textContent = 'Copied')"
    )
    box = f"display: flex; gap: 10px; align-items: center; padding: 6px; border: 1px solid {FAINT}; line-height: 1.4"
    command = f'<code style="white-space: pre-wrap; user-select: all">{html.escape(shown)}</code>'
    return f'<div style="{box}"><button onclick="{copy}">Copy</button>{command}</div>'
