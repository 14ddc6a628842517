"""Many runs, from a sweep or any CSV: their charts and their report."""

import dataclasses
import functools
from collections import Counter
from pathlib import Path
from typing import Any

from jaxtrain import planner
from jaxtrain.errors import InputError, suggest
from jaxtrain.experiments import ranking
from jaxtrain.files.paths import expand_home
from jaxtrain.files.reading.opening import UTF8
from jaxtrain.files.writing.run_files import METRICS
from jaxtrain.monitoring.history import read_history
from jaxtrain.planner.laws.ladder import Ladder, ladder_in
from jaxtrain.text import as_number
from jaxtrain.viz.page import Page, TableColumn, Tally
from jaxtrain.viz.picture import Picture, Rows
from jaxtrain.viz.reports import curves, run_charts, studies, study_charts
from jaxtrain.viz.reports.labels import shortened
from jaxtrain.viz.reports.run_rows import read_rows

LAYOUT = [
    TableColumn("model", "model"),
    TableColumn("nodes", "nodes", "d"),
    TableColumn("gpus", "GPUs", "d"),
    *(TableColumn(axis, axis, "d") for axis in ("dp", "tp", "cp", "pp", "ep")),
    TableColumn("zero", "ZeRO", "d"),
    TableColumn("micro_batch", "micro-batch", "d"),
    TableColumn("seq_len", "seq_len", "d"),
    *(TableColumn(key, key) for key in ("recompute", "schedule", "precision", "network")),
]
STATUS = TableColumn("outcome", "status")
FIGURES = [
    TableColumn("speed", "tokens/s/GPU", ".0f"),
    TableColumn("predicted", "predicted", ".0f"),
    TableColumn("mfu", "MFU", ".1%"),
    TableColumn("memory", "peak GiB", ".1f"),
    TableColumn("loss", "loss", ".4f"),
    TableColumn("eval_loss", "held-out loss", ".4f"),
    TableColumn("reward", "reward", ".4f"),
    TableColumn("eval_reward", "held-out reward", ".4f"),
]
RANK, REASON = TableColumn("rank", "rank", "d"), TableColumn("reason", "reason")
SIZES = [TableColumn("parameters", "parameters", "d"), TableColumn("tokens", "tokens", "d")]


@dataclasses.dataclass(frozen=True, repr=False)
class Results:
    """In a notebook, it shows itself as the report, with its tooltips and filters."""

    path: Path
    rows: Rows
    notes: list[str]
    sheet: planner.Sheet | None = None
    """The table that the rows were read from, which a ladder is fitted to."""

    def where(self, **wanted: Any) -> "Results":
        """The runs with these values, or with one of several: `where(model="playbook-8b", tp=[4, 8])`."""
        rows = self.rows
        for key, value in wanted.items():
            if key not in rows[0]:
                raise InputError(f"the runs have no column {key}. {suggest(key, rows[0])}")
            present = sorted({row[key] for row in rows} - {None})
            accepted = list(map(_comparable, value if isinstance(value, list | tuple) else [value]))
            if not (rows := [row for row in rows if _comparable(row[key]) in accepted]):
                raise InputError(f"no run has {key}={value!r}. There are: {', '.join(map(repr, present[:20]))}.")
        return dataclasses.replace(self, rows=rows)

    def scatter(self) -> Picture:
        return run_charts.scatter(self._drawable())

    def heat_map(self) -> Picture:
        return run_charts.heat_map(self._drawable())

    def scaling(self) -> Picture:
        return run_charts.scaling(self._drawable())

    def fastest(self) -> Picture:
        return run_charts.fastest(self._drawable())

    def against(self, key: str) -> Picture:
        """The loss against a swept key, with the best trial marked."""
        if key not in (study := studies.Study(self.rows)).keys:
            raise InputError(f"the runs do not vary in {key}. {suggest(key, study.keys)}")
        return study.against(key)

    def laws(self) -> list[Picture]:
        """Of a scaling ladder: the loss, the best rate and the best batch, as far as each could be fitted."""
        if not self._ladder:
            raise InputError(f"{self.path} is no ladder. Sweep the model's size and train.tokens too.")
        return study_charts.of_ladder(self._ladder)

    def page(self) -> Page:
        study = studies.Study(self.rows, self._ladder) if studies.is_study(self.rows) else None
        notes, tallies = [*(study.notes if study else ()), *self.notes], self._tallies(study)
        trials = self._loss_curves(notes)
        hint = [] if study else ["Trials that differ only in their layout lie on one curve."]
        losses = curves.curve(trials, "loss", *hint)
        compares_layouts = not study or len({(row["gpus"], row["mesh"]) for row in self._tried}) > 1
        pictures = [*(study.pictures if study else ()), *(self._speed_pictures() if compares_layouts else ())]
        settings = [TableColumn(key, key) for key in self.rows[0] if "." in key and not key.startswith("eval/")]
        scores = [TableColumn(key, key.removeprefix("eval/"), ".4f") for key in self.rows[0] if key.startswith("eval/")]
        varied = [column for column in LAYOUT + settings if len(self._values(column)) > 1]
        constant = [f"{column.title} {values.pop()}" for column in LAYOUT if len(values := self._values(column)) == 1]
        shown = [TableColumn("name", "run"), *(column for column in varied if column in LAYOUT), STATUS]
        shown += [*FIGURES[4:], *scores, *SIZES, *FIGURES[:4]] if study else [*FIGURES, *scores]
        shown += [REASON, *(column for column in varied if column not in LAYOUT)]
        ranks = ranking.ranks(self.rows, study.measure) if study else []
        for row, rank in zip(self.rows, ranks, strict=False):
            row["rank"] = rank
        return Page(
            title=self.path.resolve().parent.name if self.path.name == "results.csv" else self.path.name,
            subtitle=f"In every run: {' · '.join(constant)}" if constant else "",
            figures={"Runs": f"{len(self.rows):,}"} | {tally.label: tally.of(self.rows) for tally in tallies},
            pictures=[*pictures, losses] if losses else pictures,
            rows=self.rows,
            columns=[RANK] * any(ranks) + [column for column in shown if self._values(column)],
            filters=[column for column in [*varied, STATUS] if len(self._values(column)) > 1],
            notes=notes,
            tallies=tallies,
            series=curves.for_page(trials) if losses else [],
        )

    def _speed_pictures(self) -> list[Picture]:
        finished = [row for row in self._tried if row["speed"]]
        pictures = [self.scatter(), self.heat_map()] if self._tried else []
        if len({(row["model"], row["gpus"]) for row in finished}) > len({row["model"] for row in finished}):
            pictures.append(self.scaling())
        if finished:
            pictures.append(self.fastest())
        if any(row["memory"] for row in finished):
            pictures.append(run_charts.memory_and_speed(self._tried))
        if any(row["predicted"] for row in finished):
            pictures.append(run_charts.predicted_and_measured(self._tried))
        return pictures

    @functools.cached_property
    def _ladder(self) -> Ladder | None:
        is_rewarded = ranking.quality_of(self.rows).sign < 0
        if is_rewarded or self.sheet is None:
            return None
        kept = tuple(self.sheet.rows[row["row"]] for row in self.rows)
        return ladder_in(dataclasses.replace(self.sheet, rows=kept), str(self.path))

    @functools.cached_property
    def _tried(self) -> Rows:
        tried = [row for row in self.rows if row["gpus"] and row["status"] not in ("invalid", "pending")]
        return self.rows if len(tried) == len(self.rows) else tried

    def _drawable(self) -> Rows:
        if not self._tried:
            raise InputError(f"{self.path}: none of these runs has been tried yet, so there is nothing to draw.")
        return self._tried

    def _values(self, column: TableColumn) -> set[Any]:
        values = {row[column.key] for row in self.rows}
        # A setting that most rows leave empty has the preset's value there, so it does vary.
        return values if "." in column.key else values - {None}

    def _tallies(self, study: studies.Study | None) -> list[Tally]:
        labels = {"ok": "Finished", "fits": "Predicted to fit"}
        outcomes = Counter(row["outcome"] for row in self.rows).most_common(6)
        best = [Tally("Best tokens/s per GPU", "speed", format=".0f"), Tally("Best MFU", "mfu", format=".1%")]
        if study:
            column, title, sign = study.measure
            best = [Tally(f"Best {title}", column, format=".4f", least=sign > 0)]
        return [
            *(Tally(labels.get(outcome, outcome.capitalize()), "outcome", outcome) for outcome, _ in outcomes),
            *(tally for tally in best if tally.values(self.rows)),
        ]

    def _loss_curves(self, notes: list[str]) -> list[curves.Series]:
        """Of a sweep's trials, where their folders lie beside the CSV."""
        ended = [row for row in self.rows if row["status"] in ("ok", "diverged")]
        files = {
            row["row"]: self.path.parent / "trials" / Path(row["folder"] or "").name / "run" / METRICS for row in ended
        }
        present = [row for row in ended if files[row["row"]].is_file()]
        if len(present) > curves.MOST_RUNS:
            notes.append(f"The loss curves are those of the {curves.MOST_RUNS} trials with the lowest loss.")
            present = sorted(present, key=lambda row: row["loss"] or float("inf"))[: curves.MOST_RUNS]
        present.sort(key=lambda row: row["row"])
        trials = []
        for row, label in zip(present, shortened([row["label"] for row in present]), strict=True):
            history = read_history(files[row["row"]], ["loss"], curves.rows_for_each(len(present)))
            if "loss" in history.columns:
                trials.append(curves.Series(row["row"], label, history.columns, diverged=row["status"] == "diverged"))
        return trials

    def _repr_html_(self) -> str:
        return self.page()._repr_html_()

    def __repr__(self) -> str:
        return f"<Results: {len(self.rows):,} runs from {self.path}>"


def results(path: str | Path, cluster: str | None = None, encoding: str | None = None) -> Results:
    """The runs of a sweep's folder or a CSV. `cluster` names their GPUs, for the MFU of those that lack it."""
    path = expand_home(path)
    path = path / "results.csv" if path.is_dir() else path
    notes: list[str] = []
    sheet = planner.read_table(path, encoding or UTF8)
    return Results(path, read_rows(sheet, cluster, notes.append, encoding or UTF8), notes, sheet)


def _comparable(value: Any) -> Any:
    """A setting's cell is text, in which 0.001 may be written 1e-3."""
    return value if (number := as_number(value)) is None else number
