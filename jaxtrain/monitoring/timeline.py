"""`timeline.json`: each start of a run, on which mesh, and where its time went. The run's goodput follows from it."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, Self, get_args

from pydantic import BaseModel, FiniteFloat, ValidationError

from jaxtrain.errors import InputError
from jaxtrain.files.writing.replacing import NotOurs
from jaxtrain.files.writing.run_files import TIMELINE
from jaxtrain.monitoring import disk
from jaxtrain.text import Notify

FORMAT_VERSION = 1
SECONDS_BETWEEN_WRITES = 10
Activity = Literal["steps", "starting", "compiling", "evaluating", "saving", "other"]


class Start(BaseModel):
    began_at: FiniteFloat
    """Seconds since 1970."""
    mesh: str
    processes: int
    from_step: int
    """The step of the checkpoint that it resumed from, or 0."""
    last_step: int
    finished: bool = False
    seconds: dict[Activity, FiniteFloat] = {}

    @classmethod
    def since(cls, began: float, mesh: str, processes: int, step: int) -> Self:
        """One that is ready to train on from `step`. It `began` at that value of `time.perf_counter`."""
        spent = time.perf_counter() - began
        return cls(
            began_at=time.time() - spent,
            mesh=mesh,
            processes=processes,
            from_step=step,
            last_step=step,
            seconds={"starting": spent},
        )


class _Versioned(BaseModel):
    version: int = FORMAT_VERSION


class _Stored(_Versioned):
    starts: list[Start]


def read_starts(folder: Path, notify: Notify) -> list[Start]:
    """Oldest first. The file is only an account, so a run can do without it."""
    path = folder / TIMELINE
    try:
        text = path.read_bytes()
        if (version := _Versioned.model_validate_json(text).version) > FORMAT_VERSION:
            raise InputError(
                f"{path} has version {version}, and this release reads {FORMAT_VERSION}. Upgrade jaxtrain."
            )
        return _Stored.model_validate_json(text).starts
    except FileNotFoundError:
        return []
    except (OSError, ValidationError):
        notify(f"warning: {path} is damaged, so the starts that it held are left out.")
        return []


def time_by_use(starts: list[Start], last_kept_step: int) -> dict[str, float]:
    """The seconds from the first start to the end of the last. A start's steps are taken to be equally long."""
    parts = dict.fromkeys(("kept_steps", "lost_steps", *get_args(Activity)[1:], "down"), 0.0)
    for start in reversed(starts):
        ran = start.last_step - start.from_step
        kept = min(max(last_kept_step - start.from_step, 0) / ran, 1) if ran > 0 else 0
        for activity, seconds in start.seconds.items():
            if activity == "steps":
                parts["kept_steps"] += seconds * kept
                parts["lost_steps"] += seconds * (1 - kept)
            else:
                parts[activity] += seconds
        last_kept_step = min(last_kept_step, start.from_step)
    for start, following in itertools.pairwise(starts):
        # A finished run that is later made longer was not waiting.
        if not start.finished:
            parts["down"] += max(following.began_at - start.began_at - sum(start.seconds.values()), 0)
    return parts


class Timeline:
    """The earlier starts, and the account of this one. It is written as the run goes, since a kill gives no notice."""

    def __init__(self, folder: Path | None, earlier: list[Start], current: Start) -> None:
        """With no `folder`, nothing is written."""
        is_another_run = earlier and earlier[-1].finished and not current.from_step
        self.starts = [current] if is_another_run else [*earlier, current]
        self._folder, self.current = folder, current
        self._began = time.perf_counter() - sum(current.seconds.values())
        self.write()

    @contextlib.contextmanager
    def counting(self, activity: Activity) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self._add(activity, time.perf_counter() - began)

    def add_step(self, step: int, seconds: float) -> None:
        self.current.last_step = step
        self._add("steps", seconds)
        if time.perf_counter() - self._written_at >= SECONDS_BETWEEN_WRITES:
            self.write()

    def end(self, finished: bool) -> None:
        self.current.finished = finished
        self.write()

    def write(self) -> None:
        self._written_at, seconds = time.perf_counter(), self.current.seconds
        seconds["other"] = 0
        seconds["other"] = max(self._written_at - self._began - sum(seconds.values()), 0)
        if self._folder:
            with contextlib.suppress(OSError, NotOurs):  # The timeline is not worth ending the run for.
                disk.replace(self._folder / TIMELINE, _Stored(starts=self.starts).model_dump_json(indent=1) + "\n")

    def _add(self, activity: Activity, seconds: float) -> None:
        self.current.seconds[activity] = self.current.seconds.get(activity, 0) + seconds
