"""Keeps a run on a layout that works: the one it was given, or under `--mesh auto` each of its trials in turn."""

import math
import time
from collections.abc import Callable
from pathlib import Path

from jaxtrain.config import Config
from jaxtrain.engine.running import layout_trials
from jaxtrain.engine.running.layout_trials import LayoutTrials, name_of
from jaxtrain.engine.running.programs import Programs, agreeing_on_memory, digest, recall
from jaxtrain.engine.starting import elasticity
from jaxtrain.files.place import Place
from jaxtrain.files.writing import run_files
from jaxtrain.job import backend, coordination, exits
from jaxtrain.job.team import Team
from jaxtrain.planner import Prediction
from jaxtrain.step.program import StepProgram, TrainState
from jaxtrain.text import Notify

StateFor = Callable[[StepProgram], TrainState]


class FixedLayout:
    """Every process must make the same calls, here and in `TriedLayouts`."""

    def __init__(self, config: Config, programs: Programs, folder: Path) -> None:
        self.program, self._programs, self._folder = programs.build(config), programs, folder

    def enter(self, state_for: StateFor, steps_left: int) -> TrainState:
        """The state on `program`, which may have become another. Call it while the folder is this run's."""
        state = state_for(self.program)
        self._programs.check_room(self.program)
        self._programs.remember(self.program, self._folder)
        return state

    def tried(self) -> list[dict[str, object]]:
        return []


class TriedLayouts:
    """`trials` decides, and this does the work: it builds each layout's step, and gathers the ranks' timings."""

    def __init__(self, trials: LayoutTrials, programs: Programs, folder: Path, team: Team, total_steps: int) -> None:
        self._trials, self._programs, self._folder, self._team = trials, programs, folder, team
        self._built: dict[str, StepProgram] = {}
        self._step_times: list[float] = []
        self._steps_left, self._set_up_s = total_steps, 0.0
        self._row, self.program = self._build_next()

    @property
    def is_on_trial(self) -> bool:
        return self._trials.is_on_trial(self._row)

    def enter(self, state_for: StateFor, steps_left: int) -> TrainState:
        self._steps_left = steps_left
        while True:
            if self._trials.next(self._steps_left) is not self._row:
                self._row, self.program = self._build_next()
            self._trials.announce(self._row)
            self._trials.begin(self._row)
            self._write()
            began, self._step_times = time.perf_counter(), []
            try:
                state = agreeing_on_memory(lambda: state_for(self.program), self._team)
                self._programs.check_room(self.program)
            except MemoryError as error:
                state = None  # Frees the devices for the next.
                self.pass_over(str(error))
                continue
            self._set_up_s += time.perf_counter() - began
            self._programs.remember(self.program, self._folder)
            return state

    def add_step(self, seconds: float, rows: int) -> None:
        """A step of a batch ramp counts as if it had the first phase's rows."""
        self._step_times.append(seconds * self.program.config.train.global_batch / rows)

    @property
    def timed_steps(self) -> int:
        return len(self._step_times) - layout_trials.WARM_UP_STEPS

    def conclude(self, steps_left: int) -> bool:
        """Books the trial's steps, at the slowest rank's pace. Returns whether the run is to move."""
        # What follows a compile, such as page faults and the cache's writes, only ever adds time.
        own = min(self._step_times[layout_trials.WARM_UP_STEPS :]), self._set_up_s
        self._trials.add_time(self._row, *map(max, zip(*self._team.gather(own), strict=True)))
        self._steps_left = steps_left
        self._write()
        if stays := self._trials.next(steps_left) is self._row:
            self._trials.announce(self._row)
        return not stays

    def interrupt(self) -> None:
        self._trials.interrupt(self._row)
        self._write()

    def pass_over(self, cause: str) -> None:
        self._trials.add_error(self._row, cause, max(self._team.gather(self._set_up_s)))
        self._built.pop(name_of(self._row), None)
        self._write()

    def tried(self) -> list[dict[str, object]]:
        return [it.to_json() for it in self._trials.finished]

    def _build_next(self) -> tuple[Prediction, StepProgram]:
        while True:
            row, began = self._trials.next(self._steps_left), time.perf_counter()
            has_alternatives = self._trials.is_on_trial(row) and (self._trials.untried[1:] or self._trials.timed)
            try:
                if name_of(row) not in self._built:
                    self._built[name_of(row)] = self._programs.build(row.config, bool(has_alternatives))
            except (MemoryError, RuntimeError) as error:
                if not (cause := exits.memory_failure(error)):
                    raise
                self._trials.add_error(row, cause, max(self._team.gather(time.perf_counter() - began)))
                continue
            self._set_up_s = time.perf_counter() - began
            return row, self._built[name_of(row)]

    def _write(self) -> None:
        self._team.on_first(lambda: run_files.write(self._folder, layout_trials.FILE_NAME, self._trials.encode()))


def steering_for(
    given: Config, config: Config, programs: Programs, folder: Path, home: Place, total_steps: int, notify: Notify
) -> FixedLayout | TriedLayouts:
    """`config` is what `given` resolves to. `home` is where the run's records are safest: its store, or its folder."""
    if not given.mesh.auto:
        return FixedLayout(config, programs, folder)
    team, mesh_devices = coordination.all_processes(), backend.ordered(config)
    plan = elasticity.plan_for(given, len(mesh_devices), mesh_devices[0].platform, mesh_devices[0].device_kind)
    # A simulated device has no limit of its own, so it is held to that of the GPU that it stands for.
    if math.isinf(programs.memory_bytes):
        programs.memory_bytes = plan.cluster.pool_bytes
    most = 1 if elasticity.why_one_layout(given) else given.cluster.try_layouts
    trials, train = LayoutTrials(plan.rows, most, total_steps, notify), given.train
    work = given.model, given.tuning, given.data.seq_len, train.global_batch, train.precision, train.objective
    trials.recall(recall(home / layout_trials.FILE_NAME, layout_trials.MOST_BYTES, team), digest(mesh_devices, work))
    return TriedLayouts(trials, programs, folder, team, total_steps)
