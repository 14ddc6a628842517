"""The report of one training run, or of several on shared axes."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxtrain.files.reading.yaml_file import dump_yaml
from jaxtrain.monitoring.history import held_out_source
from jaxtrain.viz.page import Page, TableColumn
from jaxtrain.viz.reports import curves
from jaxtrain.viz.reports.runs import Run, on_one_axis, read_runs, varied_settings

FIGURES = [
    TableColumn("steps", "Steps", "d"),
    TableColumn("tokens", "Tokens", "d"),
    TableColumn("loss", "Last loss", ".4f"),
    TableColumn("reward", "Last reward", ".4f"),
    TableColumn("tokens_per_s", "Median tokens/s", ".0f"),
    TableColumn("mfu", "Median MFU", ".1%"),
    TableColumn("goodput", "Goodput", ".1%"),
]


def run_page(folders: Sequence[Path], notes: list[str]) -> Page:
    runs = read_runs(folders, notes.append)
    series = on_one_axis(runs, notes.append)
    main = "reward" if any("reward" in it.columns for it in series) else "loss"
    keys = [*curves.METRICS, *(key for run in runs for key in run.history.other_keys)]
    pictures = {key: it for key in dict.fromkeys(keys) if (it := curves.curve(series, key, is_main=key == main))}
    if "mfu" not in pictures:
        notes.append("There is no MFU, since the device's peak is unknown. train.peak_tflops gives it.")
    if (stride := max(run.history.stride for run in runs)) > 1:
        notes.append(
            f"Of every {stride:,} steps, the page keeps those with a highest or lowest value, so spikes survive."
        )
    if any(each.offset for each in series):
        notes.append("A branch counts its steps from 1, but is drawn on from the step at which it left its parent.")
    if len(runs) == 1 and runs[0].history.last_routed:
        pictures["expert_load"] = curves.expert_load(runs[0].history.last_routed)
    parts = _of_one(runs[0]) if len(runs) == 1 else _of_several(runs)
    return Page(pictures=list(pictures.values()), notes=notes, series=curves.for_page(series), **parts)


def _of_one(run: Run) -> dict[str, Any]:
    values, history = _figures(run), run.history
    figures = {"Status": run.status.capitalize()} | {
        title: _short(value) if key == "tokens" else format(value, f",{pattern}")
        for key, title, pattern in FIGURES
        if (value := values[key]) is not None
    }
    figures.setdefault("Last loss", "not finite")
    for key, (step, value) in history.evaluated.items():
        column = _held_out_column(key)
        if run.divergence and step < run.divergence.step:
            figures[column.title] = "none since it diverged"
        else:
            label = column.title + f" at step {step:,}" * (step < history.last["step"])
            figures[label] = "not finite" if value is None else format(value, column.format or "")
    if "step_time_s" in history.medians:
        figures["Median step"] = f"{history.medians['step_time_s']:.3g} s"
    if history.peak_memory_gib:
        figures["Peak memory"] = f"{history.peak_memory_gib:.1f} GiB"
    config = dump_yaml(run.config) if run.config else ""
    return {
        "title": run.name,
        "subtitle": _describe([run]),
        "figures": figures,
        "alert": f"This run diverged: {run.divergence}." if run.divergence else "",
        "config": config,
        "replies": _replies(run),
    }


def _held_out_column(key: str) -> TableColumn:
    figure, source = key.rpartition("/")[2], held_out_source(key)
    if figure in ("loss", "reward"):
        return TableColumn(key, f"Held-out {figure} ({source})", ".4f")
    return TableColumn(key, f"{figure.replace('_', ' ').capitalize()} ({source})", ".1%")


def _replies(run: Run) -> list[dict[str, Any]]:
    by_step = {row["step"]: row["replies"] for row in run.history.examples}
    return [
        {
            "step": step,
            "reward": _text(it.get("reward")),
            "prompt": _text(it.get("prompt")),
            "reply": _text(it.get("reply")),
        }
        for step, replies in by_step.items()
        for it in replies
        if isinstance(it, dict)
    ]


def _of_several(runs: list[Run]) -> dict[str, Any]:
    """A table of their figures, and of the settings in which they differ."""
    settings = [{key: _text(value) for key, value in run.settings.items()} for run in runs]
    varied, held_out = varied_settings(runs), dict.fromkeys(key for run in runs for key in run.history.evaluated)
    rows = [
        {"row": index, "name": run.name, "status": run.status}
        | _figures(run)
        | {key: _current(run, key) for key in held_out}
        | {key: settings[index].get(key) for key in varied}
        for index, run in enumerate(runs)
    ]
    figures = [TableColumn("status", "Status"), *FIGURES, *map(_held_out_column, held_out)]
    name, differences = TableColumn("name", "Run"), [TableColumn(key, key) for key in varied]
    shared = _describe(runs)
    return {
        "title": f"{len(runs)} runs",
        "subtitle": shared and f"In every run: {shared}",
        "alert": " ".join(f"{run.name} diverged: {run.divergence}." for run in runs if run.divergence),
        "rows": rows,
        "columns": [name, *(it for it in figures if any(row[it.key] is not None for row in rows)), *differences],
        "filters": [name, *differences],
    }


def _current(run: Run, key: str) -> float | None:
    """A figure from before a run diverged is not that run's result."""
    step, value = run.history.evaluated.get(key, (0, None))
    return None if run.divergence and step < run.divergence.step else value


def _figures(run: Run) -> dict[str, float | None]:
    last, medians = run.history.last, run.history.medians
    values = {"steps": last["step"], "tokens": last.get("tokens"), "loss": last.get("loss"), "goodput": run.goodput}
    values |= {"reward": last.get("reward")} | {key: medians.get(key) for key in ("tokens_per_s", "mfu")}
    return {key: it if isinstance(it, int | float) and abs(it) < math.inf else None for key, it in values.items()}


def _describe(runs: list[Run]) -> str:
    """The main settings on which the runs agree."""
    first, *others = (run.settings for run in runs)
    same = {key: it for key, it in first.items() if it is not None and all(each.get(key) == it for each in others)}
    words = [same.get("model.init_from") or same.get("model.like") or same.get("model.preset")]
    patterns = {"mesh": "mesh {}", "parallel.zero": "ZeRO-{}", "train.precision": "{}"}
    patterns |= {"train.global_batch": "{} sequences a step", "data.seq_len": "{} tokens a sequence"}
    words += [pattern.format(same[key]) for key, pattern in patterns.items() if key in same]
    return " · ".join(map(str, filter(None, words)))


def _text(value: Any) -> str | None:
    return value if isinstance(value, str | None) else json.dumps(value, default=str, ensure_ascii=False)


def _short(count: float) -> str:
    for unit, size in (("T", 1e12), ("B", 1e9), ("M", 1e6)):
        if count >= size:
            return f"{count / size:.4g}{unit}"
    return f"{count:,.0f}"
