"""A CSV of runs, as the playbook published and as `sweep` writes."""

import dataclasses
import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path

from jaxtrain.config import Config, MeshShape, load_config
from jaxtrain.errors import InputError, suggest
from jaxtrain.families.registry import all_presets
from jaxtrain.files.reading.opening import UTF8
from jaxtrain.planner.calibration.spreadsheet import EMPTY, Sheet, SheetRow, read_sheet
from jaxtrain.settings.mesh import AXES

COUNT_COLUMNS = ("nodes", *AXES, "zero", "micro_batch", "micro_batches", "seq_len", "gpus")
MEASURED_COLUMNS = ("tokens_per_s_per_gpu", "peak_reserved_gib")
WORD_COLUMNS = {"recompute": "train.recompute", "precision": "train.precision", "schedule": "parallel.schedule"}
TEXT_COLUMNS = ("name", "model", "network", "status", "reason", "folder", "rank_by", *WORD_COLUMNS)
COLUMNS = ("model", *COUNT_COLUMNS, *MEASURED_COLUMNS, "network", "status", *WORD_COLUMNS)
REQUIRED_COLUMNS = ("model", "micro_batch", "micro_batches")
LARGEST_COUNT = 10**7
# A sweep writes these for runs that never had a layout.
WITHOUT_LAYOUT = ("invalid", "pending")
STATUSES = ("ok", "diverged", "oom", "timeout", "crash", *WITHOUT_LAYOUT)


@dataclasses.dataclass(frozen=True)
class MeasuredRun:
    row: SheetRow
    config: Config | None
    """None where the row describes no layout. It has not been through jaxtrain's layout checks."""
    status: str
    """`ok`, `oom`, another word from a sweep, or empty if the run was not measured."""
    network: str
    nodes: int | None
    tokens_per_s_per_gpu: float | None
    peak_gib: float | None


@dataclasses.dataclass(frozen=True)
class MeasuredRuns:
    sheet: Sheet
    runs: tuple[MeasuredRun, ...]

    def __iter__(self) -> Iterator[MeasuredRun]:
        return iter(self.runs)

    def __len__(self) -> int:
        return len(self.runs)

    def where(self, keep: Callable[..., bool]) -> "MeasuredRuns":
        """The runs for which `keep(run)` is true."""
        return MeasuredRuns(self.sheet, tuple(filter(keep, self.runs)))


def read_table(path: str | Path, encoding: str = UTF8) -> Sheet:
    """The cells of a CSV of runs, whatever its models and columns."""
    sheet = read_sheet(path, (*COLUMNS, "parameters", "tokens", "flops"), TEXT_COLUMNS, encoding)
    for row in sheet.rows:
        for column in {"network", "status", *WORD_COLUMNS}.intersection(row.cells):
            text = unicodedata.normalize("NFKC", row.cells[column]).lower().rstrip(".")
            row.cells[column] = "" if column in ("network", "status") and text in EMPTY else text
        if row.cells.get("model", "").lower() in all_presets():
            row.cells["model"] = row.cells["model"].lower()
    return sheet


def read_runs(path: str | Path, encoding: str = UTF8) -> MeasuredRuns:
    """Each row with its config: `model` names a preset, and any `section.key` column overrides it."""
    sheet = read_table(path, encoding)
    if missing := [column for column in REQUIRED_COLUMNS if column not in sheet.columns]:
        raise InputError(
            f"{path}: no column {', '.join(missing)}. A header such as "
            "model,dp,tp,pp,zero,micro_batch,micro_batches,seq_len would work."
        )
    if not sheet.rows:
        raise InputError(f"{path}: a header but no runs. Add a line for each run.")
    bases: dict[tuple[str, ...], Config] = {}
    return MeasuredRuns(sheet, tuple(_read_run(sheet, row, bases) for row in sheet.rows))


def _read_run(sheet: Sheet, row: SheetRow, bases: dict[tuple[str, ...], Config]) -> MeasuredRun:
    speed, peak = (sheet.number(row, column) for column in MEASURED_COLUMNS)
    for column, value in zip(MEASURED_COLUMNS, (speed, peak), strict=True):
        if value is not None and value < 0:
            raise sheet.error(row, f"{column} is {value:g}. Give a positive number, or leave the cell empty.")
    status = row.cells.get("status") or ("ok" if speed else "")
    if status and status not in STATUSES:
        raise sheet.error(row, f"status is {status[:40]!r}. {suggest(status, STATUSES)}")
    try:
        config = _config(sheet, row, bases)
    except InputError:
        if status not in WITHOUT_LAYOUT:
            raise
        config = None
    nodes = _count(sheet, row, "nodes") if config else None
    return MeasuredRun(row, config, status, row.cells.get("network", ""), nodes, speed or None, peak or None)


def _count(sheet: Sheet, row: SheetRow, column: str) -> int | None:
    value, least = sheet.number(row, column), 0 if column == "zero" else 1
    if value is not None and (value != int(value) or not least <= value <= LARGEST_COUNT):
        raise sheet.error(row, f"{column} is {value:g}. A whole number from {least} to {LARGEST_COUNT:,} would work.")
    if value is None and column in sheet.columns and column in (*REQUIRED_COLUMNS, "dp", "tp", "pp", "zero", "seq_len"):
        raise sheet.error(row, f"{column} is empty. Give it a whole number.")
    return None if value is None else int(value)


def _config(sheet: Sheet, row: SheetRow, bases: dict[tuple[str, ...], Config]) -> Config:
    counts = {column: _count(sheet, row, column) for column in COUNT_COLUMNS}
    mesh = MeshShape(auto=False, **{axis: counts[axis] or 1 for axis in AXES})
    if counts["gpus"] not in (None, mesh.devices):
        raise sheet.error(row, f"gpus is {counts['gpus']}, but mesh {mesh} has {mesh.devices}.")
    if not (model := row.cells["model"]):
        raise sheet.error(row, "model is empty. Name a preset, such as llama3-8b.")
    settings = {key: row.cells.get(column) for column, key in WORD_COLUMNS.items()}
    settings |= {"parallel.zero": _text(counts["zero"]), "data.seq_len": _text(counts["seq_len"])}
    settings |= {column: text for column, text in row.cells.items() if _is_setting(column) and text}
    # A model that was imported may be long gone; its shape is in the model.* columns.
    imported = "/" in model and any(key.startswith("model.") for key in settings)
    settings |= {"model.init_from": None, "model.like": None, "model.preset": None if imported else model.lower()}
    parts = tuple(f"{key}={text}" for key, text in settings.items() if text)
    micro_batch = counts["micro_batch"] or 1
    batch = {
        "micro_batch": micro_batch,
        "global_batch": micro_batch * (counts["micro_batches"] or 1) * mesh.batch_ranks,
    }
    try:
        if parts not in bases:
            bases[parts] = load_config(*parts)
        return bases[parts].replace(mesh=mesh, train=batch)
    except InputError as error:
        raise sheet.error(row, str(error)) from None


def _is_setting(column: str) -> bool:
    """Only the sections that shape speed or memory: a row's data files need not exist here."""
    is_idle = column == "train.tasks" or column.startswith("optimizer.lr_scales")  # A pattern's case is lost here.
    return not is_idle and bool(re.fullmatch(r"(model|train|parallel|optimizer)\.[\w.]+|data\.seq_len", column))


def _text(count: int | None) -> str | None:
    return None if count is None else str(count)
