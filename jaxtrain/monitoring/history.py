"""A run's `metrics.jsonl`, read once and thinned on the way, so that memory does not grow with the run."""

import dataclasses
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from jaxtrain import garbage
from jaxtrain.errors import InputError
from jaxtrain.monitoring.logged_rows import LoggedRow, lines_and_rows

LoggedColumns = dict[str, np.ndarray]
"""Arrays of one length, by their key in the file, in the order of `step`. NaN where a row has no finite number."""

BATCH_BYTES = 2 << 20
MEDIANS = ("tokens_per_s", "mfu", "step_time_s")
# A median is exact up to this many rows, and then that of a random sample of as many.
SAMPLE_ROWS = 20_000
# The first steps include compilation and the filling of the prefetch queue.
WARM_UP_STEPS = 2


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
    held_out_rewards: dict[str, float] = dataclasses.field(default_factory=dict)
    held_out: dict[str, float] = dataclasses.field(default_factory=dict)
    """Each source's last loss."""
    medians: dict[str, float] = dataclasses.field(default_factory=dict)
    peak_memory_gib: float = 0
    skipped: int = 0
    first_skipped: LoggedRow | None = None
    damaged: int = 0
    first_damaged_line: int | None = None


def held_out_source(key: str, figure: str = "(?:loss|reward)") -> str | None:
    match = re.fullmatch(f"eval/(.*)/{figure}", key)
    return match and match[1]


@garbage.collecting_rarely()
def read_history(path: Path, keys: Iterable[str], most: int) -> History:
    """At most about `most` rows of these keys and of the held-out losses. The run may still be writing."""
    history, wanted, random = History(), {"step", "peak_memory_gib", *MEDIANS, *keys}, np.random.default_rng(0)
    sample: LoggedColumns = {}
    for rows in _batches(path, history):
        present = set().union(*rows)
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
    if "skipped" in present and (skipped := [row for row in rows if row.get("skipped")]):
        history.skipped += len(skipped)
        history.first_skipped = history.first_skipped or skipped[0]
    history.peak_memory_gib = float(np.fmax.reduce(batch.get("peak_memory_gib", []), initial=history.peak_memory_gib))
    for key, values in batch.items():
        if (source := held_out_source(key)) and len(finite := values[~np.isnan(values)]):
            (history.held_out if key.endswith("/loss") else history.held_out_rewards)[source] = float(finite[-1])


def _before_training(row: LoggedRow) -> LoggedColumns:
    """A fine-tune's first row also holds its held-out losses at step 0."""
    losses = {f"eval{key[7:]}": _numbers([row], key) for key in row if re.fullmatch("initial/.*/(loss|reward)", key)}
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
