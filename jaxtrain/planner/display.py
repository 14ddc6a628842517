"""Shows a result as text in a terminal and as HTML in a notebook, from one list of paragraphs."""

import html
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxtrain.text import table


class Code(NamedTuple):
    """A line to copy, which is never wrapped or styled."""

    text: str


class TextTable(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    left: Sequence[str] = ()
    """The columns to align left. The others hold numbers."""


Paragraph = str | Code | TextTable


class Displayed:
    def blocks(self) -> list[Paragraph]:
        raise NotImplementedError

    def __str__(self) -> str:
        return "\n".join(map(_as_text, self.blocks()))

    def _repr_html_(self) -> str:
        return f"<div>{''.join(map(_as_html, self.blocks()))}</div>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def _as_text(block: Paragraph) -> str:
    if not isinstance(block, TextTable):
        return f"  {block.text}" if isinstance(block, Code) else block
    return table(block.header, block.rows, "".join("<" if name in block.left else ">" for name in block.header))


def _as_html(block: Paragraph) -> str:
    if isinstance(block, Code):
        return f'<pre style="white-space: pre-wrap">{html.escape(block.text)}</pre>'
    if not isinstance(block, TextTable):
        return f"<div>{html.escape(block) or '&nbsp;'}</div>"

    def line(tag: str, cells: Sequence[str]) -> str:
        sides = ("left" if name in block.left else "right" for name in block.header)
        pairs = zip(sides, cells, strict=True)
        inside = "".join(f'<{tag} style="text-align: {side}">{html.escape(cell)}</{tag}>' for side, cell in pairs)
        return f"<tr>{inside}</tr>"

    return f"<table>{line('th', block.header)}{''.join(line('td', row) for row in block.rows)}</table>"
