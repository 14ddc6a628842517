"""A run's `metrics.jsonl`, read once and thinned on the way, so that memory does not grow with the run."""

import collections
import dataclasses
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxtrain import garbage
from jaxtrain.errors import InputError
from jaxtrain.monitoring.logged_rows import HELD_OUT_FIGURES, RUNS_OWN_KEYS, LoggedRow, lines_and_rows

LoggedColumns = dict[str, np.ndarray]
"""Arrays of one length, by their key in the file, in the order of `step`. NaN where a row has no finite number."""

BATCH_BYTES = 2 << 20
MEDIANS = ("tokens_per_s", "mfu", "step_time_s")
# A median is exact up to this many rows, and then that of a random sample of as many.
SAMPLE_ROWS = 20_000
# The first steps include compilation and the filling of the prefetch queue.
WARM_UP_STEPS = 2
MOST_SKIPS, MOST_OTHER_KEYS, LAST_LOSSES = 100, 12, 5
_ANY_FIGURE = f"(?:{'|'.join(HELD_OUT_FIGURES)})"


class Skips(NamedTuple):
    """Consecutive steps that changed nothing, for one reason."""

    first: int
    last: int
    reason: str


class Evaluated(NamedTuple):
    step: int
    value: float | None
    """None if it was not finite."""


@dataclasses.dataclass
class History:
    columns: LoggedColumns = dataclasses.field(default_factory=dict)
    """Whole rows, so that every chart has the same steps."""
    stride: int = 1
    """Of each stretch of this many steps, `columns` keeps the rows that hold some column's lowest or highest value."""
    last: LoggedRow = dataclasses.field(default_factory=dict)
    last_routed: LoggedRow | None = None
    """The last row with the experts' load."""
    examples: list[LoggedRow] = dataclasses.field(default_factory=list)
    """The first and the last row with sampled `replies`."""
    evaluated: dict[str, Evaluated] = dataclasses.field(default_factory=dict)
    """The last of each held-out figure, by its key."""
    first_loss: float | None = None
    """If step 1 was logged."""
    last_losses: list[float] = dataclasses.field(default_factory=list)
    other_keys: list[str] = dataclasses.field(default_factory=list)
    """Of the figures that an objective, a layer or a callback logged, if they were asked for."""
    medians: dict[str, float] = dataclasses.field(default_factory=dict)
    peak_memory_gib: float = 0
    skipped: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    """The steps, by reason."""
    skips: list[Skips] = dataclasses.field(default_factory=list)
    """The first ones, and the latest."""
    damaged: int = 0
    first_damaged_line: int | None = None

    @property
    def latest_skips(self) -> Skips | None:
        return self.skips[-1] if self.skips else None

    def held_out(self, figure: str) -> dict[str, float | None]:
        """Each source's last."""
        return {source: it.value for key, it in self.evaluated.items() if (source := held_out_source(key, figure))}


def held_out_source(key: str, figure: str = _ANY_FIGURE) -> str | None:
    match = re.fullmatch(f"eval/(.*)/{figure}", key)
    return match and match[1]


@garbage.collecting_rarely()
def read_history(path: Path, keys: Iterable[str], most: int, with_others: bool = False) -> History:
    """At most about `most` rows of these keys and of the held-out losses. The run may still be writing."""
    history, keys, random = History(), set(keys), np.random.default_rng(0)
    sample: LoggedColumns = {}
    for rows in _batches(path, history):
        present = set().union(*rows)
        others = _numeric(rows, present - keys - RUNS_OWN_KEYS) if with_others else []
        history.other_keys = [*history.other_keys, *others][:MOST_OTHER_KEYS]
        keys |= set(history.other_keys)
        wanted = {"step", "peak_memory_gib", *MEDIANS, *keys}
        batch = {key: _numbers(rows, key) for key in sorted(present) if key in wanted or held_out_source(key)}
        _note(history, rows, present, batch)
        drawn = {key: batch[key] for key in ("step", *MEDIANS) if key in batch} | {"lot": random.random(len(rows))}
        sample = _joined(sample, drawn)
        if len(sample["lot"]) > SAMPLE_ROWS:
            sample = _taken(sample, np.argpartition(sample["lot"], SAMPLE_ROWS)[:SAMPLE_ROWS])
        batch = {key: values for key, values in batch.items() if key == "step" or key in keys or held_out_source(key)}
        history.columns = _joined(_joined(history.columns, _before_training(rows[0])), batch)
        if len(history.columns["step"]) > 2 * most:
            history.columns, history.stride = thinned(_in_order(history.columns), most, history.stride)
    if history.columns:
        history.columns, history.stride = thinned(_in_order(history.columns), most, history.stride)
        history.medians = _medians(_in_order(sample))
    return history


def thinned(columns: LoggedColumns, most: int, stride: int = 1) -> tuple[LoggedColumns, int]:
    """The rows that are kept, and the stride that it took. Thinning twice gives what thinning once would."""
    span = np.ptp(columns["step"])
    while True:
        if stride > 1:
            columns = _taken(columns, _extremes(columns, stride))
        if len(columns["step"]) <= most or stride > span:
            return columns, stride
        stride *= 2


def _extremes(columns: LoggedColumns, stride: int) -> np.ndarray:
    """The first and last row, and in each stretch each column's lowest value, its highest and its first gap."""
    _, starts, stretch = np.unique(columns["step"] // stride, return_index=True, return_inverse=True)
    kept = np.zeros(len(stretch), bool)
    kept[[0, -1]] = True
    for values in (values for key, values in columns.items() if key != "step"):
        lowest, highest = (pick.reduceat(values, starts)[stretch] for pick in (np.fmin, np.fmax))
        for hits in map(np.flatnonzero, (values == lowest, values == highest, np.isnan(values))):
            kept[hits[np.diff(stretch[hits], prepend=-1) > 0]] = True
    return kept


def _batches(path: Path, history: History) -> Iterator[list[LoggedRow]]:
    """The file's rows. It counts the damaged lines in `history`."""
    rows, size = [], 0
    try:
        for number, (line, row) in enumerate(lines_and_rows(path), 1):
            if row and 0 <= row["step"] < 2**53:
                rows.append(row)
                size += len(line)
            elif line.strip() and line.endswith((b"\n", b"\r")):
                history.damaged += 1
                history.first_damaged_line = history.first_damaged_line or number
            if size > BATCH_BYTES:
                yield rows
                rows, size = [], 0
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give the folder of a run that has logged a step.") from None
    if rows:
        yield rows


def _note(history: History, rows: list[LoggedRow], present: set[str], batch: LoggedColumns) -> None:
    """What the headline says of all rows, whether or not the thinning keeps them."""
    history.last = max([*reversed(rows), history.last or rows[0]], key=lambda row: row["step"])
    if "expert_load" in present:
        history.last_routed = next((row for row in reversed(rows) if row.get("expert_load")), history.last_routed)
    if "replies" in present and (sampled := [row for row in rows if isinstance(row.get("replies"), list)]):
        history.examples = [[*history.examples, *sampled][0], sampled[-1]]
    for row in (row for row in rows if row.get("skipped")) if "skipped" in present else ():
        _note_skipped(history, row["step"], str(row["skipped"]))
    if "loss" in batch:
        finite = batch["loss"][~np.isnan(batch["loss"])]
        history.last_losses = [*history.last_losses, *finite[-LAST_LOSSES:].tolist()][-LAST_LOSSES:]
        if rows[0]["step"] == 1 and not np.isnan(batch["loss"][0]):
            history.first_loss = float(batch["loss"][0])
    history.peak_memory_gib = float(np.fmax.reduce(batch.get("peak_memory_gib", []), initial=history.peak_memory_gib))
    for key in filter(held_out_source, batch):
        at = next(at for at in reversed(range(len(rows))) if key in rows[at])
        history.evaluated[key] = Evaluated(rows[at]["step"], None if np.isnan(it := batch[key][at]) else float(it))


def _note_skipped(history: History, step: int, reason: str) -> None:
    history.skipped[reason] += 1
    if (latest := history.latest_skips) and (latest.last + 1, latest.reason) == (step, reason):
        history.skips[-1] = latest._replace(last=step)
    else:
        history.skips[MOST_SKIPS - 1 :] = [Skips(step, step, reason)]


def _numeric(rows: list[LoggedRow], keys: set[str]) -> list[str]:
    """Those that hold a number in the first row that fills them."""
    plain = (key for key in sorted(keys) if not key.startswith(("eval/", "initial/")))
    firsts = {key: next((row[key] for row in rows if row.get(key) is not None), None) for key in plain}
    return [key for key, first in firsts.items() if type(first) in (int, float)]


def _before_training(row: LoggedRow) -> LoggedColumns:
    """A fine-tune's first row also holds its held-out losses at step 0."""
    losses = {f"eval{key[7:]}": _numbers([row], key) for key in row if re.fullmatch(f"initial/.*/{_ANY_FIGURE}", key)}
    return losses and losses | {"step": np.zeros(1)}


def _numbers(rows: list[LoggedRow], key: str) -> np.ndarray:
    values = [row.get(key) for row in rows]
    try:
        array = np.fromiter(values, float, len(values))
    except (TypeError, ValueError, OverflowError):
        array = np.array([it if isinstance(it, int | float) and abs(it) < 1e308 else None for it in values], float)
    return np.where(np.isfinite(array), array, np.nan)


def _medians(sample: LoggedColumns) -> dict[str, float]:
    steps = sample["step"]
    later = _taken(sample, (steps > WARM_UP_STEPS) | (steps == steps[-1]))
    finite = {key: later[key][~np.isnan(later[key])] for key in MEDIANS if key in later}
    return {key: float(np.median(values)) for key, values in finite.items() if len(values)}


def _joined(first: LoggedColumns, second: LoggedColumns) -> LoggedColumns:
    if not (first and second):
        return first or second
    return {
        key: np.concatenate(
            [part[key] if key in part else np.full(len(part["step"]), math.nan) for part in (first, second)]
        )
        for key in first | second
    }


def _in_order(columns: LoggedColumns) -> LoggedColumns:
    """Of two rows for one step, the later is kept."""
    backwards = columns["step"][::-1]
    return _taken(columns, len(backwards) - 1 - np.unique(backwards, return_index=True)[1])


def _taken(columns: LoggedColumns, rows: np.ndarray) -> LoggedColumns:
    return {key: values[rows] for key, values in columns.items()}
