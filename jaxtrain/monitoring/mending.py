"""Which lines of `metrics.jsonl` a resume keeps. Any line may be damaged, also so that it reads as another step."""

import bisect
import dataclasses
import math
from collections.abc import Iterable

from jaxtrain.monitoring.logged_rows import LoggedRow


@dataclasses.dataclass(frozen=True)
class Verdict:
    """Lines count from 0."""

    kept: list[int]
    damaged: list[int]
    unsaved: int
    """How many rows come after the checkpoint, so that their steps will be trained again."""


def judge(lines: Iterable[tuple[bytes, LoggedRow | None]], step: int, tokens: int | None) -> Verdict:
    """For a resume after `step`, by when the run had trained on so many `tokens`."""
    steps: dict[int, int] = {}
    later, damaged = [], []
    for number, (line, row) in enumerate(lines):
        if not row:  # The last line may have been cut short by a kill.
            damaged += [number] if line.strip(b"\0 \t\r\n") and line.endswith((b"\n", b"\r")) else []
        elif row["step"] < 1 or _contradicts(row, step, tokens):
            damaged.append(number)
        elif row["step"] > step:
            later.append(number)
        else:
            steps[number] = row["step"]
    kept = _in_order(steps, step)
    misplaced = [number for number in later if kept and number < kept[-1]]
    return Verdict(kept, sorted([*damaged, *misplaced, *(steps.keys() - kept)]), len(later) - len(misplaced))


def _contradicts(row: LoggedRow, step: int, tokens: int | None) -> bool:
    """Whether its step and its count of tokens lie on different sides of the checkpoint."""
    if not tokens or not isinstance(row.get("tokens"), int):
        return False
    return row["tokens"] > tokens if row["step"] <= step else row["tokens"] <= tokens and "skipped" not in row


def _in_order(steps: dict[int, int], last_step: int) -> list[int]:
    """The most lines whose steps rise. Of two neighbours that would do equally, the one with the more even gaps."""
    ends: list[int] = []
    before: dict[int, int | None] = {}
    for number, step in steps.items():  # The longest increasing subsequence, by patience sorting.
        rises = not ends or step > steps[ends[-1]]
        length = len(ends) if rises else bisect.bisect_left(ends, step, key=steps.__getitem__)
        before[number] = ends[length - 1] if length else None
        ends[length : length + 1] = [number]
    kept = ends[-1:]
    while kept and (previous := before[kept[-1]]) is not None:
        kept.append(previous)
    kept.reverse()
    for at, number in enumerate(kept if len(kept) < len(steps) else ()):
        low = steps[kept[at - 1]] if at else 0
        high = steps[kept[at + 1]] if at + 1 < len(kept) else last_step + 1
        if low < steps.get(number - 1, -math.inf) < high:  # Sorting has taken the second of the two.
            third = (high - low) / 3
            if abs(steps[number - 1] - low - third) <= abs(high - third - steps[number]):
                kept[at] = number - 1
    return kept
