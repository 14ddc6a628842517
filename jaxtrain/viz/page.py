"""One HTML file that holds its charts, data and scripts, and asks the network for nothing."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

from jaxtrain.errors import InputError
from jaxtrain.files.paths import expand_home
from jaxtrain.files.writing import picture_file
from jaxtrain.viz.document import frame, render_html
from jaxtrain.viz.picture import Picture, Rows


class TableColumn(NamedTuple):
    key: str
    title: str
    format: str | None = None
    """Such as `d`, `.4f` or `.1%`; None for text."""


class Tally(NamedTuple):
    """A headline number that follows the filters: how many rows have `key` equal to `value`, or their best `key`."""

    label: str
    key: str
    value: str | None = None
    format: str = "d"
    least: bool = False
    """Whether the best is the least."""

    def values(self, rows: Rows) -> list[Any]:
        """A run that diverged is never the best."""
        counted = (row for row in rows if self.value is not None or row["status"] != "diverged")
        return [row[self.key] for row in counted if row[self.key] is not None]

    def of(self, rows: Rows) -> str:
        """As `templates/table.js` works it out."""
        values, best = self.values(rows), min if self.least else max
        return format(best(values) if self.value is None else values.count(self.value), f",{self.format}")


@dataclasses.dataclass(frozen=True, repr=False)
class Page:
    title: str
    subtitle: str = ""
    figures: dict[str, str] = dataclasses.field(default_factory=dict)
    """Headline numbers, by label."""
    alert: str = ""
    """What went wrong, which stands above all else."""
    pictures: list[Picture] = dataclasses.field(default_factory=list)
    rows: Rows = dataclasses.field(default_factory=list)
    """The table. Its filters also apply to each picture's tables whose entries name a `row`."""
    columns: list[TableColumn] = dataclasses.field(default_factory=list)
    filters: list[TableColumn] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    config: str = ""
    tallies: list[Tally] = dataclasses.field(default_factory=list)
    """How to work `figures` out again for the rows that the filters leave."""
    series: Rows = dataclasses.field(default_factory=list)
    """The runs that the curves among `pictures` draw."""
    replies: Rows = dataclasses.field(default_factory=list)
    """Sampled ones, each with its `step`, `prompt`, `reply` and `reward` as text."""

    def html(self) -> str:
        return render_html(**vars(self))

    def save(self, path: str | Path) -> None:
        path = expand_home(path)
        if path.suffix.lower() not in (".html", ".htm"):
            raise InputError(f"{path}: a report is an HTML file. {path.stem or 'report'}.html would work.")
        picture_file.write(path, self.html().encode())

    def _repr_html_(self) -> str:
        still = self.pictures[0].as_image() if self.pictures else ""
        return frame(self.html(), self.title, "width: 100%; height: 75vh; min-height: 480px", still)

    def __repr__(self) -> str:
        return f"<Page: {self.title}>"
