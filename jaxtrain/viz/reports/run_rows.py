"""A CSV of runs as the rows that the charts and the report's table draw."""

import math
import re
from pathlib import Path
from typing import Any

from jaxtrain import planner
from jaxtrain.config import Config
from jaxtrain.errors import InputError
from jaxtrain.experiments import ranking
from jaxtrain.families.registry import blueprint_of
from jaxtrain.files.reading.opening import UTF8
from jaxtrain.parallel.traced import flops
from jaxtrain.planner.calibration.spreadsheet import SheetRow
from jaxtrain.settings.mesh import AXES
from jaxtrain.text import Notify, counted
from jaxtrain.viz.picture import Rows

SPEED, PREDICTED_SPEED = "tokens_per_s_per_gpu", "predicted_tokens_per_s_per_gpu"
COUNTS = ("nodes", "gpus", *AXES, "zero", "micro_batch", "micro_batches", "seq_len")
WORDS = ("name", "model", "network", "recompute", "schedule", "precision", "status", "reason", "folder", "rank_by")
OUTCOMES = {"oom": "out of memory", "timeout": "timed out", "crash": "crashed", "diverged": "diverged"}
# The playbook's hardware, for a CSV that names no other.
DEFAULT_CLUSTER, DEFAULT_GPUS_PER_NODE = "h100", 8


def read_rows(sheet: planner.Sheet, cluster: str | None, notify: Notify, encoding: str = UTF8) -> Rows:
    path = Path(sheet.path)
    if not sheet.rows:
        raise InputError(f"{path}: a header but no runs. Add a line for each run.")
    if not {SPEED, PREDICTED_SPEED, "loss", "eval_loss"} & set(sheet.columns):
        raise InputError(f"{path}: no column {SPEED}, so there is nothing to draw. `jaxtrain plan --predict` adds one.")
    if _has_speeds(sheet) and not {"gpus", "nodes", *AXES} & set(sheet.columns):
        raise InputError(f"{path}: nothing says how many GPUs a run had. Add a column gpus, or dp, tp and pp.")
    rows = [_row(sheet, index, row) for index, row in enumerate(sheet.rows)]
    if not any(row["speed"] for row in rows) and any(row["predicted"] for row in rows):
        notify("These figures are the planner's predictions. Nothing here was measured.")
        for row, cells in zip(rows, sheet.rows, strict=True):
            row.update(_predicted(sheet, cells))
    if cluster is None and "mfu" not in sheet.columns and _has_speeds(sheet):
        cluster = DEFAULT_CLUSTER
    _add_model_figures(rows, path, encoding, cluster, notify)
    best: dict[str, float] = {}
    for row in rows:
        best[row["model"]] = max(best.get(row["model"], 0), row["speed"] or 0)
    varied = [key for key in ("recompute", "schedule", "precision") if len({row[key] for row in rows} - {None}) > 1]
    for row in rows:
        row.update(_labels(row, varied), share=row["speed"] and row["speed"] / best[row["model"]])
    return rows


def _has_speeds(sheet: planner.Sheet) -> bool:
    return bool({SPEED, PREDICTED_SPEED} & set(sheet.columns))


def _text(row: SheetRow, column: str) -> str | None:
    """Without terminal colours and control characters, which SVG cannot hold."""
    return re.sub(r"\x1b\[[\d;]*m|[\x00-\x08\x0b-\x1f]", "", row.cells.get(column, "")) or None


def _number(sheet: planner.Sheet, row: SheetRow, column: str) -> float | None:
    value = sheet.number(row, column)
    if value is not None and (value < 0 or (column in COUNTS and value != int(value))):
        kind = "a whole number" if column in COUNTS else "a positive number"
        raise sheet.error(row, f"{column} is {value:g}. Give {kind}, or leave the cell empty.")
    return value


def _row(sheet: planner.Sheet, index: int, row: SheetRow) -> dict[str, Any]:
    values: dict[str, Any] = {"row": index} | {key: _text(row, key) for key in WORDS}
    values |= {key: None if (count := _number(sheet, row, key)) is None else int(count) for key in COUNTS}
    values |= {key: _text(row, key) for key in sheet.columns if "." in key}
    values |= {key: sheet.number(row, key) for key in sheet.columns if key.startswith("eval/")}
    values |= {it.column: sheet.number(row, it.column) for it in ranking.QUALITIES}
    values |= {key: _number(sheet, row, key) for key in ("parameters", "tokens")}
    speed = _number(sheet, row, SPEED) or None
    status = values["status"] or ("ok" if speed or not _has_speeds(sheet) else "not measured")
    values["gpus"] = values["gpus"] or _gpus(sheet, values)
    # A sweep's trial may fail before it has a model or a size. Any other such line is a total or a remark.
    if status not in (*OUTCOMES, "invalid", "pending"):
        if not values["gpus"] and _has_speeds(sheet):
            raise sheet.error(row, "nothing says how many GPUs this run had. Fill that in, or delete the line.")
        if "model" in sheet.columns and not values["model"]:
            raise sheet.error(row, "model is empty. Fill it in, or delete the line.")
    return values | {
        "model": values["model"] or "model",
        "status": status,
        "speed": None if status in OUTCOMES else speed,
        "predicted": _number(sheet, row, PREDICTED_SPEED) or None,
        "memory": _number(sheet, row, "peak_reserved_gib"),
        "mfu": None if status in OUTCOMES else _share(sheet, row, "mfu"),
    }


def _gpus(sheet: planner.Sheet, values: dict[str, Any]) -> int | None:
    ranks = [values[axis] for axis in AXES if values[axis]]
    if values["dp"] or (ranks and not {"dp", "nodes"} & set(sheet.columns)):
        return math.prod(ranks)
    return values["nodes"] and values["nodes"] * DEFAULT_GPUS_PER_NODE


def _share(sheet: planner.Sheet, row: SheetRow, column: str) -> float | None:
    text = row.cells.get(column, "")
    if text.endswith("%"):
        plain = SheetRow(row.line, {column: text.removesuffix("%").strip().replace(",", ".")})
        return (_number(sheet, plain, column) or 0) / 100
    value = _number(sheet, row, column)
    if value and value > 1:
        raise sheet.error(
            row, f"{column} is {value:g}, but it is a share of the peak. {value / 100:g} or {value:g}% would work."
        )
    return value


def _predicted(sheet: planner.Sheet, row: SheetRow) -> dict[str, Any]:
    if not (speed := _number(sheet, row, PREDICTED_SPEED)):
        return {}
    fits = row.cells.get("predicted_fits", "").lower() not in ("false", "no", "0")
    return {
        "status": "fits" if fits else "oom",
        "speed": speed if fits else None,
        "mfu": _share(sheet, row, "predicted_mfu") if fits else None,
        "memory": _number(sheet, row, "predicted_peak_gib"),
        "predicted": None,
    }


def _add_model_figures(rows: Rows, path: Path, encoding: str, cluster: str | None, notify: Notify) -> None:
    """Sizes, to order the models, and the MFU of the runs that lack one."""
    hardware = planner.load_cluster(cluster) if cluster else None
    try:
        configs = [run.config for run in planner.read_runs(path, encoding)]
    except InputError as error:
        if hardware:
            notify(f"MFU could not be worked out. {str(error).replace(str(path), path.name)}")
        return
    worked_out = False
    for row, config in zip(rows, configs, strict=True):
        if config:
            row["parameters"] = row["parameters"] or blueprint_of(config.model).parameter_count
            if hardware and row["speed"] and row["mfu"] is None:
                row["mfu"], worked_out = _mfu(config, row["speed"], hardware), True
    if hardware and worked_out:
        notify(
            f"MFU is worked out from tokens/s at the peak of {hardware.name} GPUs (--cluster names others). "
            "It counts matmuls and causal attention, and not the embedding look-up."
        )


def _mfu(config: Config, speed: float, cluster: planner.Cluster) -> float | None:
    peak, length = cluster.peak_flops(config.train.precision), config.data.seq_len
    keys = flops.keys_in_a_full_row(config.model, length)
    return peak and speed * flops.model_flops_per_token(config.model, keys, config.tuning, length) / peak


def _labels(row: dict[str, Any], varied: list[str]) -> dict[str, Any]:
    mesh = " ".join(f"{axis}{row[axis]}" for axis in AXES if (row[axis] or 1) > 1) or "dp1" * bool(row["dp"])
    options = [f"ZeRO-{row['zero']}"] * (row["zero"] is not None) + [f"mb {row['micro_batch']}"] * bool(
        row["micro_batch"]
    )
    words = [f"recompute {row[key]}" if key == "recompute" else row[key] for key in varied if row[key]]
    layout = " · ".join(filter(None, [mesh, *options, *words]))
    gpus, nodes = row["gpus"] or 0, row["nodes"]
    scale = counted(gpus, "GPU") + (f", {counted(nodes, 'node')}" if nodes else "")
    return {
        "mesh": mesh,
        "options": " · ".join(options),
        "layout": layout,
        "scale": scale,
        "outcome": OUTCOMES.get(row["status"], row["status"]),
        "label": row["name"] or (f"{row['model']}, {gpus:,} GPUs: {layout}" if gpus else f"run {row['row'] + 1}"),
    }
