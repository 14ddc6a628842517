"""Under `--mesh auto`: which of the planner's layouts a run trains on next, and `layouts.json`, which remembers."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from jaxtrain.planner import Prediction
from jaxtrain.text import Notify

FILE_NAME, VERSION, MOST_BYTES = "layouts.json", 1, 2**20
# The first step on a layout also sets up its collectives, so it is not timed.
WARM_UP_STEPS, TIMED_STEPS = 1, 3
STEPS = WARM_UP_STEPS + TIMED_STEPS
BUDGET = 0.01
"""The share of a run's time that it may spend on trials, unless `cluster.try_layouts` says how many."""
# The layouts so far may have come from the compile cache, and the next will not.
LEAST_SET_UP_S = 30.0
# A run that dies in a trial may just have been killed. If it dies there twice, the layout is blamed.
MOST_STARTS = 2


@dataclasses.dataclass
class Tried:
    layout: str
    command: str
    planned_step_time_s: float
    step_time_s: float | None = None
    error: str | None = None
    set_up_s: float = 0
    """Racing its methods, compiling, and moving the state."""
    starts: int = 0

    def to_json(self) -> dict[str, Any]:
        """As the summary has it."""
        outcome = {"error": self.error} if self.error else {"step_time_s": self.step_time_s}
        return {"command": self.command, "planned_step_time_s": self.planned_step_time_s, **outcome}


def chosen_to_differ(rows: Sequence[Prediction]) -> list[Prediction]:
    """The planner errs alike for layouts that are alike, so the best of each kind come before the second of any."""

    def axes(row: Prediction) -> tuple[Any, ...]:
        return tuple(size > 1 for size in row.config.mesh.sizes.values())

    def savings(row: Prediction) -> tuple[Any, ...]:
        return axes(row), row.config.parallel.zero, row.config.train.recompute, row.config.train.offload

    def repeats(index: int) -> list[bool]:
        return [kind(rows[index]) in map(kind, rows[:index]) for kind in (axes, savings)]

    return [rows[index] for index in sorted(range(len(rows)), key=repeats)]


class LayoutTrials:
    """It decides on the record alone, so ranks that are given the same figures agree."""

    def __init__(self, rows: Sequence[Prediction], most: int | None, total_steps: int, notify: Notify) -> None:
        """`rows` are the planner's, best first. `most` is None for as many as the budget allows."""
        self._rows = {name_of(row): row for row in chosen_to_differ(rows)}
        self._most, self._total_steps, self._notify = most, total_steps, notify
        self._tried: dict[str, Tried] = {}
        self._occasion = ""

    def recall(self, text: str, occasion: str) -> None:
        """Takes over a record's trials, if it has the same `occasion`: a digest of the devices and the work."""
        self._occasion = occasion
        try:
            found = json.loads(text)
            tried = [Tried(**each) for each in found["layouts"]] if found["occasion"] == occasion else []
        except (ValueError, LookupError, TypeError):
            return  # The record only spares trials.
        self._tried = {it.layout: it for it in tried if it.layout in self._rows}
        for it in self._tried.values():
            it.command = self._rows[it.layout].command
            if it.starts >= MOST_STARTS and not it.step_time_s:
                it.error = it.error or f"the run ended {it.starts} times while it tried this layout"

    def encode(self) -> bytes:
        layouts = [dataclasses.asdict(it) for it in self._tried.values()]
        return json.dumps({"version": VERSION, "layouts": layouts, "occasion": self._occasion}, indent=1).encode()

    @property
    def timed(self) -> list[Tried]:
        return [it for it in self.finished if not it.error]

    @property
    def finished(self) -> list[Tried]:
        return [it for it in self._tried.values() if it.step_time_s or it.error]

    @property
    def untried(self) -> list[Prediction]:
        done = {it.layout for it in self.finished}
        return [row for layout, row in self._rows.items() if layout not in done]

    def next(self, steps_left: int) -> Prediction:
        """The next to try, or else the fastest. Raises MemoryError if all have failed."""
        if self.untried and (not self.timed or self._may_try_another(steps_left)):
            return self.untried[0]
        if not self.timed:
            raise MemoryError(f"none of the planner's {len(self._rows)} best layouts ran: {self.finished[0].error}")
        return self._rows[min(self.timed, key=lambda it: it.step_time_s or 0).layout]

    def is_on_trial(self, row: Prediction) -> bool:
        return not self._entry(row).step_time_s

    def begin(self, row: Prediction) -> None:
        self._entry(row).starts += self.is_on_trial(row)

    def interrupt(self, row: Prediction) -> None:
        """The run was stopped on request, which does not count against the layout."""
        self._entry(row).starts = 0

    def add_time(self, row: Prediction, step_time_s: float, set_up_s: float) -> None:
        entry = self._entry(row)
        entry.step_time_s, entry.set_up_s = step_time_s, set_up_s
        self._notify(f"Tried {name_of(row)}: {step_time_s:.3g} s a step measured, {row.step_time_s:.3g} s planned.")

    def add_error(self, row: Prediction, error: str, set_up_s: float) -> None:
        entry = self._entry(row)
        entry.error, entry.set_up_s = f"out of memory: {error}", set_up_s
        self._notify(f"Passed over {name_of(row)}: {entry.error}.")

    def announce(self, row: Prediction) -> None:
        if self.is_on_trial(row):
            self._notify(f"Trying {name_of(row)}.")
        elif len(self.finished) > 1:
            self._notify(f"Going on with {name_of(row)}, the fastest of the {len(self.finished)} layouts tried.")

    def _entry(self, row: Prediction) -> Tried:
        if (layout := name_of(row)) not in self._tried:
            self._tried[layout] = Tried(layout, row.command, row.step_time_s)
        return self._tried[layout]

    def _may_try_another(self, steps_left: int) -> bool:
        if steps_left < STEPS:
            return False
        if self._most:
            return len(self.finished) < self._most
        step_times = [it.step_time_s or 0 for it in self.timed]
        fastest = min(step_times)
        spent = sum(it.set_up_s for it in self.finished[1:]) + sum(STEPS * (each - fastest) for each in step_times)
        # The next may take twice as long a step, and the state may have to move back.
        set_up = max(LEAST_SET_UP_S, *(it.set_up_s for it in self.finished))
        return spent + set_up + STEPS * fastest < BUDGET * self._total_steps * fastest


def name_of(row: Prediction) -> str:
    """It holds every setting that the planner chooses."""
    return f"{row.summary()}, micro-batch {row.config.micro_batch}"
