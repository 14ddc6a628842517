"""The loop over steps. The host stays one step ahead of the devices, and waits only to evaluate, save or profile."""

import collections
import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxtrain.checkpoints.run import Bookmark, RunCheckpoints
from jaxtrain.data import DataPosition, EvalData, StepRows, TrainingData
from jaxtrain.data.loader.order import prefetching
from jaxtrain.engine.running import layout_trials, preparing
from jaxtrain.engine.running.callbacks import Callbacks
from jaxtrain.engine.running.examining import Examiner
from jaxtrain.engine.running.pace import Pace
from jaxtrain.engine.running.parking import ParkedState
from jaxtrain.engine.running.programs import agreeing_on_memory
from jaxtrain.engine.running.steering import FixedLayout, StateFor, TriedLayouts
from jaxtrain.engine.running.stragglers import Stragglers
from jaxtrain.errors import InputError
from jaxtrain.job import coordination, exits
from jaxtrain.job.faults import StopRequests, Watchdog
from jaxtrain.monitoring import metrics
from jaxtrain.monitoring.console import Display
from jaxtrain.monitoring.logbook import Evaluation, Logbook
from jaxtrain.monitoring.summary import Status
from jaxtrain.monitoring.timeline import Activity
from jaxtrain.objectives.objective import ReadRows
from jaxtrain.sampling.scheduling import Request
from jaxtrain.step import noise_scale
from jaxtrain.step.evaluation import evaluate_sources
from jaxtrain.step.model_stage import Batch
from jaxtrain.step.optimizer import learning_rate
from jaxtrain.step.program import StepProgram, TrainState


class _Result(NamedTuple):
    figures: dict[str, Any]
    finished_at: float


class _Fetched(NamedTuple):
    plan: StepRows
    read: ReadRows
    """With the objective's columns."""
    batch: Batch
    wait_s: float


class _Launched(NamedTuple):
    plan: StepRows
    lr: float
    data_wait_s: float
    launch_s: float
    parts: list[noise_scale.MeanGradient]
    result: Future[_Result]


class _Interrupted(Exception):
    pass


@dataclasses.dataclass
class StepLoop:
    """Every process runs this, and decides only on values that all of them share."""

    steering: FixedLayout | TriedLayouts
    data: TrainingData
    held_out: dict[str, EvalData]
    run: RunCheckpoints
    state: TrainState
    state_for: StateFor | None
    """Makes `state` again for any layout, until a step has changed it."""
    bookmark: Bookmark
    total_steps: int
    log: Logbook
    display: Display
    stops: StopRequests
    watchdog: Watchdog
    trace_folder: Path
    callbacks: Callbacks
    surroundings: preparing.Surroundings
    examiner: Examiner

    def __post_init__(self) -> None:
        self.signal = 0
        self.first_step_at: float | None = None
        self._settings = self.program.config.train
        self._first_step = self.bookmark.step + 1
        self._launched: collections.deque[_Launched] = collections.deque()
        self._compiled_rows: set[int] = set()
        self._clock = time.perf_counter()
        self._diverged = self._evaluation_is_owed = self._save_is_owed = False
        self._trace, self._pace = contextlib.ExitStack(), Pace(self.program, self.display.say)
        self._preparer = preparing.Preparer(
            self.program.config,
            lambda: (self.program, self.state.weights, self.state.reference),
            self.watchdog.doing,
            self.surroundings,
        )
        self._stragglers = Stragglers(coordination.all_processes(), self.program.mesh.local_devices, self.display.say)

    @property
    def program(self) -> StepProgram:
        return self.steering.program

    def train(self) -> Status:
        self._redo_interrupted_evaluation()
        self._evaluate_given_weights()
        if self._steps_left:
            self._begin_objective()
        with ThreadPoolExecutor(1, thread_name_prefix="metrics") as reader, self._trace:
            while self._train_on_this_layout(reader):
                pass
        if self._diverged:
            return "diverged"
        if self.bookmark.step >= self._first_step and self.program.config.checkpoint.due(self.bookmark.step, last=True):
            if self.signal:
                self.display.say(f"Saving step {self.bookmark.step} before stopping.")
            with self.log.timeline.counting("saving"):
                self._save()
        return "finished" if self.bookmark.step >= self.total_steps and not self._evaluation_is_owed else "stopped"

    @property
    def _steps_left(self) -> int:
        return self.total_steps - self.bookmark.step

    @property
    def _trial(self) -> TriedLayouts | None:
        return self.steering if isinstance(self.steering, TriedLayouts) and self.steering.is_on_trial else None

    def _begin_objective(self) -> None:
        done, (rows, read) = self.bookmark.step, self.data.all_rows()
        keep = (
            preparing.reading_from(self.run.store.home)
            if done
            else preparing.storing_in(self.run.folder, self.display.say)
        )
        with self._pause("beginning the objective", "starting"):
            self._preparer.begin(read, rows, done, keep)

    def _train_on_this_layout(self, reader: ThreadPoolExecutor) -> bool:
        """Returns whether the run has moved to another."""
        first, program = self.bookmark.step + 1, self.program

        def placed(plan: StepRows) -> tuple[StepRows, ReadRows, Batch]:
            read = (
                plan.read if self.data.skips(plan.step) else self._preparer.prepare(plan.read, plan.rows, plan.step - 1)
            )
            return plan, read, program.place_batch(read, plan.rows)

        steps = self.data.steps(first, DataPosition.from_json(self.bookmark.data_position)).map(placed)
        with (
            prefetching(steps, ahead=not self._preparer.objective.on_policy) as batches,
            exits.leaving_on_failure(self.watchdog.process),
        ):
            for step in range(first, self.total_steps + 1):
                self.watchdog.doing(f"on step {step}")
                if not (fetched := self._fetch(batches)):
                    break
                self._compile_and_profile(step, fetched.plan.rows)
                if self._is_ending:
                    break
                # Queued ahead of this step, so that its outcome is known as soon as the step before has ended.
                vote = self.stops.vote(wants_save=self.run.is_overdue())
                if not self._launch_if_there_is_room(fetched, reader):
                    return self._move()
                # The next step overwrites the state, so it must wait if a callback could stop the run at this one.
                self._collect(leave=0 if self.callbacks.exist else 1)
                self.signal, is_overdue = vote()
                self._pause_if_due(step, is_overdue)
                if self._has_tried_enough() and not self._is_ending:
                    return self._move()
            self._collect()
            self._finish_timings()
        return False

    def _fetch(self, batches: Iterator[tuple[StepRows, ReadRows, Batch]]) -> _Fetched | None:
        """An objective that works with the live weights is part of the step, and its failure costs no trained one."""
        began = time.perf_counter()
        if not self._preparer.objective.on_policy:
            return _Fetched(*next(batches), time.perf_counter() - began)
        self._collect()
        try:
            return None if self._is_ending else _Fetched(*next(batches), 0.0)
        except InputError as error:
            self.callbacks.stop_with(error)
            return None

    def _launch_if_there_is_room(self, fetched: _Fetched, reader: ThreadPoolExecutor) -> bool:
        """Only a layout's first step can run out of memory and be taken back, since `state_for` still holds."""
        if not (isinstance(self.steering, TriedLayouts) and self.state_for) or self.data.skips(fetched.plan.step):
            self._launch(fetched, reader)
            return True

        def launch_and_wait() -> None:
            self._launch(fetched, reader)
            self._launched[-1].result.result()

        self._collect()
        try:
            agreeing_on_memory(launch_and_wait, coordination.all_processes())
        except MemoryError as error:
            self._launched.clear()
            self.steering.pass_over(str(error))
            return False
        self.state_for = None
        return True

    def _has_tried_enough(self) -> bool:
        """Ends a trial that has had its steps, and says whether the run is to move."""
        if not (trial := self._trial) or trial.timed_steps + len(self._launched) < layout_trials.TIMED_STEPS:
            return False
        with self._pause("comparing layouts"):
            return trial.timed_steps > 0 and trial.conclude(self._steps_left) and self._steps_left > 0

    def _move(self) -> bool:
        with self._pause("changing the layout", "compiling"):
            self.run.wait()  # A save under way may hold the host's memory that parking needs.
            self.state_for = self.state_for or ParkedState(self.program, self.state).placed_for
            del self.state
            self.state = self.steering.enter(self.state_for, self._steps_left)
            self.run.use(self.program)
            self.log.use(self.program.config)
            self._compiled_rows.clear()
            self._pace = self._pace if self._pace.has_spoken else Pace(self.program, self.display.say)
        return True

    def _finish_timings(self) -> None:
        if (trial := self._trial) and trial.timed_steps > 0 and not self._steps_left:
            trial.conclude(0)
        elif trial:
            trial.interrupt()
        if self._pace.is_due(is_last=True):
            self._pace.speak()

    @property
    def _is_ending(self) -> bool:
        return bool(self.signal or self._diverged or self.callbacks.stop)

    def _compile_and_profile(self, step: int, rows: int) -> None:
        if rows not in self._compiled_rows and not self._is_ending:
            with self._pause(f"compiling step {step}", "compiling"):
                if self._compiled_rows:
                    self.display.say(f"From step {step}, a batch has {rows} sequences.")
                self.program.compile_step(rows)
                self._compiled_rows.add(rows)
                # Also a barrier: a host that compiles slowly would time out the others' first collective.
                self.signal = self.signal or self.stops.agreed()
        traced = self._settings.profile_steps
        if traced and step == max(traced[0], self._first_step) <= traced[1]:
            with self._pause("starting the profiler"):
                if jax.process_index() == 0:
                    self._trace.enter_context(jax.profiler.trace(self.trace_folder))
                    self._trace.callback(self.display.say, f"Writing the profiler's trace to {self.trace_folder}.")

    def _launch(self, fetched: _Fetched, reader: ThreadPoolExecutor) -> None:
        step = fetched.plan.step
        lr = learning_rate(self.program.config.optimizer, step, self.total_steps)
        parts = self._gradients_of_parts(fetched)
        began = time.perf_counter()
        if self.data.skips(step):
            figures = metrics.FIGURES_OF_A_STEP_LEFT_OUT
        else:
            with jax.profiler.StepTraceAnnotation("train", step_num=step):
                self.state, figures = self.program.step(self.state, fetched.batch, lr)
        # Another thread waits for the figures, so a step's end is timed even while this one is busy.
        result = reader.submit(_read, figures)
        launch_s = time.perf_counter() - began
        self._launched.append(_Launched(fetched.plan, lr, fetched.wait_s, launch_s, parts, result))

    def _gradients_of_parts(self, fetched: _Fetched) -> list[noise_scale.MeanGradient]:
        step, rows, every = fetched.plan.step, fetched.plan.rows, self._settings.noise_scale_every
        if not every or step % every or rows < 2 or self.data.skips(step):
            return []
        with self._pause(f"measuring the noise scale of step {step}", "evaluating"):
            self.state, parts = noise_scale.of_parts(self.program, self.state, fetched.read, rows, self.watchdog.doing)
        return parts

    def _collect(self, leave: int = 0) -> None:
        """Waits for all launched steps but the latest `leave`, and logs them."""
        while len(self._launched) > leave:
            launched = self._launched.popleft()
            result = launched.result.result()
            if not self._diverged:
                self._record(launched, result)

    def _record(self, launched: _Launched, result: _Result) -> None:
        step, reason = launched.plan.step, metrics.skip_reason(result.figures)
        in_a_row = self.bookmark.skipped_in_a_row + (reason == metrics.NON_FINITE) if reason else 0
        self.bookmark = dataclasses.replace(
            self.bookmark,
            step=step,
            tokens=self.bookmark.tokens + int(result.figures["tokens"]),
            data_position=launched.plan.next_position.to_json(),
            skipped_in_a_row=in_a_row,
        )
        self._diverged = in_a_row >= self._settings.max_skipped_steps
        self.first_step_at = self.first_step_at or result.finished_at
        seconds, self._clock = result.finished_at - self._clock, result.finished_at
        whole = noise_scale.MeanGradient(int(result.figures["labels"]), float(result.figures["grad_norm"]))
        figures = result.figures | {
            "of_host": self._preparer.logged.pop(step, {}) | noise_scale.estimate(launched.parts, whole)
        }
        self.log.add_step(step, launched.lr, self.bookmark.tokens, figures, seconds, launched.data_wait_s)
        self._stragglers.add_step(seconds, launched.data_wait_s + launched.launch_s)
        if not self.data.skips(step):
            self._pace.add_step(seconds, launched.data_wait_s, launched.plan.rows)
            if trial := self._trial:
                trial.add_step(seconds, launched.plan.rows)
        is_logged = reason or launched.parts or step % self._settings.log_every == 0 or step == self.total_steps
        waits_for_evaluation = self._evaluates(step) and not self._diverged
        if is_logged and not waits_for_evaluation:
            began = time.perf_counter()
            self._write_row()
            if self.callbacks.exist:  # The devices stood idle, which is no part of the next step.
                self._clock += time.perf_counter() - began

    def _write_row(self) -> None:
        self.log.write_latest()
        self.log.add_to_latest(self.callbacks.call(self.log.latest, self._continuations))

    def _continuations(
        self, prompts: list[list[int]], max_tokens: int, temperature: float, seed: int, chats: bool
    ) -> list[str]:
        requests = [Request(it, max_tokens, (seed, row)) for row, it in enumerate(prompts)]
        live, announce = (self.program, self.state.weights), lambda: self.watchdog.doing("sampling for a callback")
        return self.examiner.continuations(live, requests, temperature, chats, announce)

    def _pause_if_due(self, step: int, save_is_overdue: bool) -> None:
        if self._settings.profile_steps and step == self._settings.profile_steps[1]:
            with self._pause("writing the trace"):
                self._trace.close()
        if self._pace.is_due(is_last=False):
            with self._pause("comparing the speed with the plan"):
                self._pace.speak()
        if self._stragglers.is_due:
            with self._pause("comparing the ranks' speeds"):
                self._stragglers.check()
        if self._evaluates(step):
            with self._pause(f"evaluating step {step}", "evaluating"):
                self._evaluate()
        if self.program.config.checkpoint.due(step, last=False) or save_is_overdue or self._save_is_owed:
            with self._pause(f"saving step {step}", "saving"):
                self._save_unless_suspect()

    @contextlib.contextmanager
    def _pause(self, activity: str, kind: Activity = "other") -> Iterator[None]:
        """Work between steps, which counts toward no step's time."""
        self._collect()
        self.watchdog.doing(activity)
        began = time.perf_counter()
        with self.log.timeline.counting(kind):
            yield
        self._clock += time.perf_counter() - began

    def _evaluates(self, step: int) -> bool:
        every = self._settings.eval_every
        return self._can_evaluate and (step == self.total_steps or (every > 0 and step % every == 0))

    @property
    def _can_evaluate(self) -> bool:
        return bool(self.held_out or self.examiner.tasks)

    def _evaluate(self) -> None:
        if self._diverged:
            return
        try:
            self.log.add_evaluation(self.bookmark.step, self._measured())
        except _Interrupted:
            self._evaluation_is_owed = True
        self._write_row()

    def _measured(self) -> Evaluation:
        def before_batch() -> None:
            """A signal ends the evaluation, since a scheduler's grace period may be shorter than it."""
            self.signal = self.signal or self.stops.agreed()
            if self.signal:
                raise _Interrupted
            self.watchdog.doing("on one batch of an evaluation")

        if self._preparer.objective.rows == "prompts":
            figures = self._held_out_figures()
        else:
            figures = evaluate_sources(self.program, self.state.weights, self.held_out, before_batch)
        return figures | self.examiner.scores((self.program, self.state.weights), before_batch)

    def _held_out_figures(self) -> Evaluation:
        try:
            step, sources = self.bookmark.step, self.held_out.items()
            return {name: self._preparer.evaluate(source.read, len(source), step) for name, source in sources}
        except InputError as error:
            self.callbacks.stop_with(error)
            raise _Interrupted from None

    def _evaluate_given_weights(self) -> None:
        """A fine-tune is judged against where it began."""
        config = self.program.config
        if self._can_evaluate and not self.bookmark.step and (config.model.init_from or config.checkpoint.load):
            with self._pause("evaluating the first weights", "evaluating"), contextlib.suppress(_Interrupted):
                self.log.add_initial_evaluation(self._measured())

    def _redo_interrupted_evaluation(self) -> None:
        step = self.bookmark.step
        if step and self._evaluates(step) and coordination.gather(self.log.lacks_evaluation(step))[0]:
            with self._pause(f"evaluating step {step}", "evaluating"):
                self._evaluate()

    def _save_unless_suspect(self) -> None:
        """Weights that give no finite gradient must not displace a good checkpoint."""
        # In fp16, an overflow with a finite loss only means that the loss scale was too high.
        loss = self.log.latest["loss"]
        routine = self._settings.precision == "fp16" and loss is not None and math.isfinite(loss)
        suspect = self._diverged or (self.bookmark.skipped_in_a_row > 0 and not routine)
        if not suspect:
            self._save()
        elif not self._save_is_owed:
            self.display.say(f"warning: the save of step {self.bookmark.step} waits for a finite gradient.")
        self._save_is_owed = suspect

    def _save(self) -> None:
        self.watchdog.doing(f"saving step {self.bookmark.step}")
        self.log.sync()
        self.run.save(self.state, self.bookmark)


def _read(figures: dict[str, jax.Array]) -> _Result:
    return _Result(jax.device_get(figures), time.perf_counter())
