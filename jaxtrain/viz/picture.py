"""A chart that shows itself in a notebook and saves itself, with no network."""

import base64
import dataclasses
import functools
import html
from pathlib import Path
from typing import Any

import altair as alt
import vl_convert

from jaxtrain.errors import InputError
from jaxtrain.files.paths import expand_home
from jaxtrain.files.writing import picture_file
from jaxtrain.viz.document import frame, render_html

Rows = list[dict[str, Any]]

FONT = "Helvetica, Arial, Liberation Sans, sans-serif"
INK, MUTED, FAINT, PAPER = "#1f2933", "#616e7c", "#d9dee4", "#f3f5f7"
BLUE, ORANGE, GREEN, RED, PURPLE, TEAL = "#3b75af", "#ee8a2e", "#4e9f5b", "#d1495b", "#8e6bb8", "#35a7a7"
PALETTE = (
    *(BLUE, ORANGE, GREEN, RED, PURPLE, TEAL, "#c9a227", "#d47fb0"),
    *("#1f3f6b", "#9c5a1a", "#24603a", "#8a2638", "#553a7c", "#1b6b70", "#7d7f23", "#7b8794"),
)
PADDING, TITLE_HEIGHT = 12, 64
_GUIDE = {"labelColor": MUTED, "titleColor": INK, "labelFontSize": 11, "titleFontSize": 12, "titleFontWeight": 400}
THEME = {
    "font": FONT,
    "background": "white",
    "padding": PADDING,
    "view": {"stroke": None},
    "range": {"category": list(PALETTE)},
    "axis": _GUIDE | {"gridColor": "#eceff2", "domainColor": FAINT, "tickColor": FAINT, "titlePadding": 8},
    "legend": _GUIDE | {"padding": 4},
    "header": _GUIDE,
    "title": {
        **{"anchor": "start", "color": INK, "fontSize": 15, "offset": 12},
        **{"subtitleColor": MUTED, "subtitleFontSize": 12, "subtitlePadding": 6, "subtitleLineHeight": 16},
    },
}


@dataclasses.dataclass(frozen=True, repr=False)
class Picture:
    """A Vega-Lite chart and the named tables that it draws."""

    drawing: Any
    """The Altair chart without its tables, which Altair would check row by row."""
    tables: dict[str, Rows]

    @property
    def title(self) -> str:
        return self.drawing.title["text"]

    @property
    def chart(self) -> Any:
        """The whole Altair chart, to restyle."""
        return self.drawing.properties(datasets=self.tables, config=THEME)

    def spec(self) -> dict[str, Any]:
        """The Vega-Lite specification."""
        return self.drawing.to_dict(validate=False) | {"datasets": self.tables, "config": THEME}

    def svg(self) -> str:
        return self._svg

    @functools.cached_property
    def _svg(self) -> str:
        return vl_convert.vegalite_to_svg(self.spec(), allowed_base_urls=[])

    def save(self, path: str | Path, scale: float = 2) -> None:
        """Writes a .png, .svg, .pdf, or an offline .html page with tooltips."""
        path = expand_home(path)
        writers = {
            ".png": lambda: vl_convert.svg_to_png(self.svg(), scale=scale),
            ".svg": lambda: self.svg().encode(),
            ".pdf": lambda: vl_convert.svg_to_pdf(self.svg()),
            ".html": lambda: render_html(self.title, [self]).encode(),
        }
        if path.suffix.lower() not in writers:
            raise InputError(f"{path}: a picture is saved as one of {', '.join(writers)}. {path.stem}.png would work.")
        picture_file.write(path, writers[path.suffix.lower()]())

    def _repr_svg_(self) -> str:
        # Altair's own notebook view fetches its scripts from the internet.
        return self.svg()

    def _repr_html_(self) -> str:
        return self.as_image()

    def as_image(self) -> str:
        """In HTML. JupyterLab lets a bare SVG run off the window, whereas this shrinks to fit."""
        source = f"data:image/svg+xml;base64,{base64.b64encode(self.svg().encode()).decode()}"
        return f'<img src="{source}" alt="{html.escape(self.title)}" style="display: block; max-width: 100%">'

    def __repr__(self) -> str:
        return f"<Picture: {self.title}>"


class LivePicture(Picture):
    """One that answers clicks, in a notebook too."""

    def _repr_html_(self) -> str:
        # The title and the padding come on top of the drawing's own size.
        width, height = self.drawing.width + 2 * PADDING, self.drawing.height + 2 * PADDING + TITLE_HEIGHT
        style = f"width: 100%; max-width: {width}px; aspect-ratio: {width} / {height}"
        return frame(render_html(self.title, [self], bare=True), self.title, style, self.as_image())


def table(name: str) -> alt.Chart:
    """A chart of the picture's table with this name."""
    return alt.Chart(alt.NamedData(name))


def heading(text: str, *lines: str) -> alt.Title:
    return alt.Title(text, subtitle=list(lines)) if lines else alt.Title(text)


def tint(colour: str, strength: float) -> str:
    """The colour mixed with white."""
    channels = (int(colour[index : index + 2], 16) for index in (1, 3, 5))
    return "#" + "".join(f"{round(255 - (255 - channel) * strength):02x}" for channel in channels)
