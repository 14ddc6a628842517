"""Fills the HTML template with charts, their data and the scripts that draw them."""

import functools
import html
from collections.abc import Sequence
from typing import Any

import jinja2
import vl_convert

from jaxtrain import __version__


def render_html(title: str, pictures: Sequence[Any], rows: Sequence[Any] = (), **fields: Any) -> str:
    """The arguments are the fields of a `Page`. With `bare`, the page is its pictures and nothing around them."""
    tables = {id(rows): rows}

    def chart(picture: Any) -> dict[str, Any]:
        spec = picture.spec() | {"datasets": {name: [] for name in picture.tables}}
        # The page's series fill its curves. Several other charts may draw the same rows, which the page holds once.
        own = {} if fields.get("series") and "curve" in spec.get("usermeta", {}) else picture.tables
        tables.update({id(table): table for table in own.values()})
        return {"spec": spec, "tables": {name: list(tables).index(id(table)) for name, table in own.items()}}

    data = {"charts": [chart(picture) for picture in pictures], "tables": list(tables.values())}
    data |= {name: fields.get(name, []) for name in ("columns", "filters", "tallies", "series")}
    page = {"title": title, "rows": rows, **fields}
    return _template().render(page=page, data=data, vega=_vega(), version=__version__)


# Picks outlive the frame in the menus' view, which hands them to the next frame there. See `startPicks` in page.js.
_KEEP_PICKS = (
    "const view = this.closest('.widget-html-content'), page = this.contentWindow;"
    "if (view) { window.removeEventListener('message', view.listener);"
    "window.addEventListener('message', view.listener = ({ source, data }) => source === page && (view.picks = data));"
    "if (view.picks) page.postMessage(view.picks, '*') }"
)


def frame(page: str, title: str, style: str, still: str) -> str:
    """A page inside a notebook, with no access to it. Saving a chart as an image is a download.

    A notebook that is not trusted drops frames and styles, and so shows `still`.
    """
    attributes = f'sandbox="allow-scripts allow-downloads" title="{html.escape(title)}" onload="{_KEEP_PICKS}"'
    return (
        f'<iframe {attributes} style="display: block; border: 0; {style}" srcdoc="{html.escape(page)}"></iframe>'
        f'<div class="jaxtrain-still">{still}Run this cell, or trust the notebook, to use this picture.</div>'
        "<style>iframe + .jaxtrain-still { display: none }</style>"
    )


@functools.cache
def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader("jaxtrain.viz", "templates")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.get_template("page.html")


@functools.cache
def _vega() -> str:
    """Vega, Vega-Lite and Vega-Embed, from inside the vl-convert package."""
    bundle = vl_convert.javascript_bundle()  # type: ignore[call-arg]  # Its stub omits the default.
    return bundle.replace("</script", "<\\/script").replace("<!--", "<\\x21--")
