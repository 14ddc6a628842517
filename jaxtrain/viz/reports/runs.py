"""What a run's folder says beside its metrics: its settings, its restarts, and the run that it branched from."""

import contextlib
import dataclasses
import functools
import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.checkpoints import lineage
from jaxtrain.errors import InputError
from jaxtrain.files.paths import real_path
from jaxtrain.files.reading.yaml_file import read_yaml
from jaxtrain.files.storage import place_of
from jaxtrain.files.writing.run_files import CONFIG, METRICS
from jaxtrain.monitoring import timeline
from jaxtrain.monitoring.divergence import Divergence, find_divergence
from jaxtrain.monitoring.history import MOST_SKIPS, History, LoggedColumns, read_history
from jaxtrain.monitoring.summary import Summary, read_summary
from jaxtrain.settings.section import by_dotted_key
from jaxtrain.text import Notify
from jaxtrain.viz.reports import curves
from jaxtrain.viz.reports.curves import Event, Series
from jaxtrain.viz.reports.labels import in_numeric_order, shortened

NOISE_KEYS = ("gradient_noise", "gradient_signal", "batch_tokens")
# One measurement of the noise scale is rough, so each point takes in this many on either side.
NOISE_NEIGHBOURS = 2


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    folder: Path
    name: str
    history: History
    config: dict[str, Any]
    """As saved, and not checked, so that a run of the user's own family needs no `--import`."""
    starts: list[timeline.Start]
    summary: Summary | None
    """None while it runs, or if it was killed."""

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        return by_dotted_key(self.config)

    @functools.cached_property
    def divergence(self) -> Divergence | None:
        return find_divergence(self.history, self.settings, bool(self.summary and self.summary.status == "diverged"))

    @property
    def status(self) -> str:
        return "diverged" if self.divergence else self.summary.status if self.summary else "not ended"

    @property
    def goodput(self) -> float | None:
        if self.summary and self.summary.goodput is not None:
            return self.summary.goodput
        seconds = timeline.time_by_use(self.starts, self.history.last["step"])
        return seconds["kept_steps"] / total if (total := sum(seconds.values())) else None

    @property
    def restarts(self) -> list[Event]:
        return [_restart(before, start) for before, start in itertools.pairwise(self.starts)]

    @property
    def faults(self) -> list[Event]:
        events = []
        for first, last, reason in self.history.skips:
            steps = f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"
            events.append(Event(first, "skipped", f"skipped {steps}: {reason}", is_fault=True, length=last - first))
        if divergence := self.divergence:
            events.append(Event(divergence.step, "diverged", f"diverged: {divergence}", is_fault=True))
        return sorted(events, key=lambda it: it.step)


def read_runs(folders: Sequence[Path], notify: Notify) -> list[Run]:
    """Those that have logged a step, each named by as much of its path as tells it from the others."""
    runs = []
    shared = os.path.commonpath([folder.parent for folder in folders])
    for folder in folders:
        name = str(folder.relative_to(shared))
        prefix = f"{name}: " if len(folders) > 1 else ""
        history = read_history(
            folder / METRICS, [*curves.METRICS, *NOISE_KEYS], curves.rows_for_each(len(folders)), with_others=True
        )
        if not history.last:
            notify(f"{name} is left out: it has logged no step yet.")
            continue
        if history.damaged:
            notify(
                f"{prefix}Left out of {METRICS}: {history.damaged} line(s) that are not a step's row, "
                f"from line {history.first_damaged_line}."
            )
        if history.skipped:
            counts = ", ".join(f"{count:,} for {reason}" for reason, count in history.skipped.items())
            marked = f" The charts mark the first {MOST_SKIPS - 1} stretches." * (len(history.skips) == MOST_SKIPS)
            notify(f"{prefix}Steps with no update: {counts}.{marked}")
        config = read_yaml(folder / CONFIG) if (folder / CONFIG).exists() else {}
        runs.append(Run(folder, name, history, config, timeline.read_starts(folder, notify), _summary(folder, history)))
    if not runs:
        raise InputError(f"{folders[0] / METRICS} holds no step yet. Try again once the run has logged one.")
    labels = dict(zip(runs, labels_of(runs), strict=True))
    return sorted(runs, key=lambda run: in_numeric_order(labels[run]))


def _summary(folder: Path, history: History) -> Summary | None:
    with contextlib.suppress(InputError):
        if (summary := read_summary(folder)).step >= history.last["step"]:
            return summary
    return None


def varied_settings(runs: Sequence[Run]) -> list[str]:
    settings = [run.settings for run in runs]
    keys = dict.fromkeys(key for each in settings for key in each if key != "version")
    return [key for key in keys if len({repr(each[key]) for each in settings if key in each}) > 1]


def labels_of(runs: Sequence[Run]) -> list[str]:
    """Folders that are named by a hash go by the settings in which they differ, if those are few."""
    keys = varied_settings(runs)
    labels = [" ".join(f"{key.rpartition('.')[2]}={run.settings.get(key)}" for key in keys) for run in runs]
    are_hashed = all(re.search(r"-[0-9a-f]{8}(-\d+)?$", run.name) for run in runs)
    is_clearer = are_hashed and 0 < len(keys) <= 3 and len(set(labels)) == len(runs)
    return shortened(labels if is_clearer else [run.name for run in runs])


def _with_noise_scale(columns: LoggedColumns) -> LoggedColumns:
    """As a ratio of sums over neighbouring measurements, since a single signal may be near 0 or below it."""
    drawn = {key: it for key, it in columns.items() if key not in NOISE_KEYS}
    if not columns.keys() >= set(NOISE_KEYS):
        return drawn
    noise, signal, batch = (columns[key] for key in NOISE_KEYS)
    if not len(at := np.flatnonzero(~np.isnan(noise + signal))):
        return drawn
    # The gradient shrinks as a run goes, so the measurements are brought to one size first.
    norms, window = np.abs(signal + noise / batch)[at].clip(1e-30), np.ones(2 * NOISE_NEIGHBOURS + 1)
    noises, signals = (
        np.convolve(it[at] / norms, window)[NOISE_NEIGHBOURS:-NOISE_NEIGHBOURS] for it in (noise, signal)
    )
    scales = np.full(len(noise), np.nan)
    scales[at] = noises / np.where((signals > 0) & (noises > 0), signals, np.nan)
    return drawn | {"noise_scale": scales, curves.BATCH: batch}


def on_one_axis(runs: Sequence[Run], notify: Notify) -> list[Series]:
    """A branch counts its steps from 1. Where its parent is among `runs`, it is drawn on from where it left that."""
    origins = {run: _origin(run, runs, notify) for run in runs}

    def offset(run: Run, descendants: tuple[Run, ...] = ()) -> int:
        parent, step, _ = origins[run]
        # Folders that were renamed can make a run its own ancestor.
        return 0 if parent is None or run in descendants else step + offset(parent, (*descendants, run))

    return [
        Series(
            row,
            label,
            _with_noise_scale(run.history.columns),
            offset(run),
            [*origins[run][2], *run.restarts, *run.faults],
            bool(run.divergence),
        )
        for row, (run, label) in enumerate(zip(runs, labels_of(runs), strict=True))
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
