"""A sweep that is ranked by loss: what it varied, its best trial, and the laws of a ladder."""

import dataclasses
import functools
from typing import Any

from jaxtrain.experiments import ranking
from jaxtrain.planner.laws.ladder import Ladder
from jaxtrain.viz.picture import Picture, Rows
from jaxtrain.viz.reports import study_charts

# Settings that a sweep's CSV holds under a name of their own.
_OWN_COLUMNS = ("model", "seq_len", "precision")
MOST_CHARTS = 12


def varied_keys(rows: Rows) -> list[str]:
    """Those that bear on the loss. A model's sizes that change together count as one key."""
    rows = [row for row in rows if row["status"] != "invalid"] or rows
    keys = [key for key in rows[0] if ("." in key and not key.startswith("eval/")) or key in _OWN_COLUMNS]
    keys = [key for key in keys if not ranking.is_layout(key) and _count(rows, key) > 1]
    models = _count(rows, "parameters")
    sizes = [key for key in keys if key.startswith("model") and _count(rows, key, "parameters") == models > 1]
    if len(sizes) < 2:
        return keys
    size = "model.hidden" if "model.hidden" in sizes and _count(rows, "model.hidden") == models else "parameters"
    return [size, *(key for key in keys if key not in sizes)]


def _count(rows: Rows, *keys: str) -> int:
    return len({tuple(row[key] for key in keys) for row in rows})


def is_study(rows: Rows) -> bool:
    """A CSV that does not say so is one if it has losses, and more than the layout varies."""
    has_figures = any(row[it.column] is not None for row in rows for it in ranking.QUALITIES)
    return has_figures and (rows[0]["rank_by"] == "loss" if rows[0]["rank_by"] else bool(varied_keys(rows)))


@dataclasses.dataclass(frozen=True)
class Study:
    rows: Rows
    ladder: Ladder | None = None

    @functools.cached_property
    def measure(self) -> ranking.Measure:
        return ranking.quality_of(self.rows)

    @functools.cached_property
    def keys(self) -> list[str]:
        return varied_keys(self.rows)

    @functools.cached_property
    def best(self) -> dict[str, Any] | None:
        ranks = ranking.ranks(self.rows, self.measure)
        return self.rows[ranks.index(1)] if 1 in ranks else None

    @functools.cached_property
    def edges(self) -> dict[str, str]:
        return dict(ranking.edges(self.rows, self.best, self.keys)) if self.best else {}

    @property
    def notes(self) -> list[str]:
        if not (best := self.best):
            return ["No trial has finished without diverging, so none is the best."]
        verdict = f"The best trial by {self.measure.title} is {best['label']}."
        return [verdict, *self.edges.values(), *(map(str, self.ladder.blocks()) if self.ladder else ())]

    def against(self, key: str) -> Picture:
        """The lines are those of the model's size if that varies, or else of the first other key."""
        others = sorted(
            (it for it in self.keys if it != key), key=lambda it: not it.startswith(("model", "parameters"))
        )
        tried = [row for row in self.rows if row["status"] in ("ok", "diverged")]
        return study_charts.against(tried, key, next(iter(others), None), self.measure, self.edges.get(key))

    @property
    def pictures(self) -> list[Picture]:
        swept = [self.against(key) for key in self.keys[:MOST_CHARTS]] if self.best else []
        return [*swept, *(study_charts.of_ladder(self.ladder) if self.ladder else ())]
