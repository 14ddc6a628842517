"""Tells runs from a sweep from a CSV, and makes the page."""

import os
from collections.abc import Iterable
from pathlib import Path

from jaxtrain.errors import InputError
from jaxtrain.files.paths import expand_home, real_path
from jaxtrain.files.writing.run_files import METRICS
from jaxtrain.viz.page import Page
from jaxtrain.viz.reports.curves import MOST_RUNS
from jaxtrain.viz.reports.run_page import run_page

WHAT_WORKS = "Give runs' folders, a folder of runs, a sweep's folder or a CSV of runs."


def report(path: str | Path | Iterable[str | Path], cluster: str | None = None, encoding: str | None = None) -> Page:
    """The page for one run's folder or several, a folder of runs, a sweep's folder or a CSV of runs."""
    paths = [expand_home(each) for each in ([path] if isinstance(path, str | os.PathLike) else path)]
    if missing := [each for each in paths if not each.exists()]:
        raise InputError(f"{missing[0]} does not exist. {WHAT_WORKS}")
    if len(paths) == 1 and _is_table(paths[0]):
        from jaxtrain.viz.reports.run_results import results  # It loads JAX.

        return results(paths[0], cluster, encoding).page()
    notes: list[str] = []
    folders = list({real_path(run): run for each in paths for run in _runs_in(each, notes)}.values())
    if not folders:
        raise InputError(" ".join([*notes[:1], f"There is no run to draw. {WHAT_WORKS}"]))
    if cluster:
        raise InputError("--cluster has no effect on a run's report, which shows the MFU that it logged. Leave it out.")
    if encoding:
        raise InputError("--encoding has no effect on a run's report, only on a CSV's. Leave it out.")
    if len(folders) > MOST_RUNS:
        raise InputError(
            f"{len(folders)} runs are too many for one page, which takes {MOST_RUNS}. "
            f"Name those to compare, as in: jaxtrain report {folders[0]} {folders[1]}"
        )
    return run_page([Path(os.path.abspath(folder)) for folder in folders], notes)  # noqa: PTH100  # Links keep their names.


def _is_table(path: Path) -> bool:
    if path.is_dir():
        return (path / "results.csv").is_file() and not (path / METRICS).is_file()
    return path.name != METRICS


def _runs_in(path: Path, notes: list[str]) -> list[Path]:
    """A run itself, or those directly inside a folder."""
    if _is_table(path):
        notes.append(f"{path} is left out: it is not a run. A sweep or a CSV gets a report of its own.")
        return []
    if not path.is_dir():
        return [path.parent]
    if (path / METRICS).is_file():
        return [path]
    inside = sorted({file.parent for name in (METRICS, "results.csv") for file in path.glob(f"*/{name}")})
    if not inside:
        raise InputError(f"{path} holds neither a run's {METRICS}, nor runs, nor a sweep's results.csv. {WHAT_WORKS}")
    return [run for folder in inside for run in _runs_in(folder, notes)]
