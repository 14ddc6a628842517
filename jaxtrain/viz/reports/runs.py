"""What a run's folder says beside its metrics: its settings, its restarts, and the run that it branched from."""

import dataclasses
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxtrain.checkpoints import lineage
from jaxtrain.errors import InputError
from jaxtrain.files.paths import real_path
from jaxtrain.files.reading.yaml_file import read_yaml
from jaxtrain.files.storage import place_of
from jaxtrain.files.writing.run_files import CONFIG, METRICS
from jaxtrain.monitoring import timeline
from jaxtrain.monitoring.history import History, read_history
from jaxtrain.settings.section import by_dotted_key
from jaxtrain.text import Notify
from jaxtrain.viz.reports import curves
from jaxtrain.viz.reports.curves import Event, Series


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    folder: Path
    name: str
    history: History
    config: dict[str, Any]
    """As saved, and not checked, so that a run of the user's own family needs no `--import`."""
    starts: list[timeline.Start]

    @property
    def settings(self) -> dict[str, Any]:
        return by_dotted_key(self.config)

    @property
    def goodput(self) -> float | None:
        seconds = timeline.time_by_use(self.starts, self.history.last["step"])
        return seconds["kept_steps"] / total if (total := sum(seconds.values())) else None

    @property
    def restarts(self) -> list[Event]:
        return [_restart(before, start) for before, start in itertools.pairwise(self.starts)]


def read_runs(folders: Sequence[Path], notify: Notify) -> list[Run]:
    """Those that have logged a step, each named by as much of its path as tells it from the others."""
    runs = []
    shared = os.path.commonpath([folder.parent for folder in folders])
    for folder in folders:
        name = str(folder.relative_to(shared))
        prefix = f"{name}: " if len(folders) > 1 else ""
        history = read_history(folder / METRICS, curves.METRICS, curves.rows_for_each(len(folders)))
        if not history.last:
            notify(f"{name} is left out: it has logged no step yet.")
            continue
        if history.damaged:
            notify(
                f"{prefix}Left out of {METRICS}: {history.damaged} line(s) that are not a step's row, "
                f"from line {history.first_damaged_line}."
            )
        if first := history.first_skipped:
            notify(
                f"{prefix}Logged steps with no update: {history.skipped}. "
                f"The first is step {first['step']} ({first['skipped']})."
            )
        config = read_yaml(folder / CONFIG) if (folder / CONFIG).exists() else {}
        runs.append(Run(folder, name, history, config, timeline.read_starts(folder, notify)))
    if not runs:
        raise InputError(f"{folders[0] / METRICS} holds no step yet. Try again once the run has logged one.")
    return runs


def on_one_axis(runs: Sequence[Run], notify: Notify) -> list[Series]:
    """A branch counts its steps from 1. Where its parent is among `runs`, it is drawn on from where it left that."""
    origins = {run: _origin(run, runs, notify) for run in runs}

    def offset(run: Run, descendants: tuple[Run, ...] = ()) -> int:
        parent, step, _ = origins[run]
        # Folders that were renamed can make a run its own ancestor.
        return 0 if parent is None or run in descendants else step + offset(parent, (*descendants, run))

    return [
        Series(row, run.name, run.history.columns, offset(run), [*origins[run][2], *run.restarts])
        for row, run in enumerate(runs)
    ]


def _origin(run: Run, runs: Sequence[Run], notify: Notify) -> tuple[Run | None, int, list[Event]]:
    """The parent if it is on the page, the parent's step, and the branch's start as an event."""
    recorded = lineage.read_lineage(place_of(run.folder))
    origin = (run.folder / recorded.parent, recorded.step) if recorded else _named_in_config(run)
    if origin is None:
        return None, 0, []
    folder, step = real_path(origin[0]), origin[1]
    others = [other for other in runs if other is not run]
    namesakes = [other for other in others if other.folder.name == folder.name and not folder.exists()]
    parent = next((other for other in others if real_path(other.folder) == folder), None)
    parent = parent or (namesakes[0] if len(namesakes) == 1 else None)
    if parent and step is None:
        step = parent.history.last["step"]
        notify(f"{run.name} did not record where it left {parent.name}, so it is drawn from that run's end.")
    where = f"{'' if step is None else f'step {step:,} of '}{parent.name if parent else folder.name}"
    return parent, step or 0, [Event(0, "branch", f"branched from {where}")]


def _named_in_config(run: Run) -> tuple[Path, int | None] | None:
    """For a run of release 0.1.0, which kept no record."""
    if not (load := run.settings.get("checkpoint.load")):
        return None
    folder, step = lineage.named_by(str(load))
    return Path(folder), step


def _restart(before: timeline.Start, start: timeline.Start) -> Event:
    text = f"resumed from step {start.from_step:,}" if start.from_step else "started again from step 1"
    if moved := start.mesh != before.mesh:
        text += f" on {start.mesh}, after {before.mesh}"
    if (lost := before.last_step - start.from_step) > 0:
        text += f"; {lost:,} or more steps were trained again"
    return Event(start.from_step, start.mesh if moved else "resumed", text, moved)
