"""One start of a run, in stages: find its folder and data, build its step, restore, train, and sum up."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from jaxtrain.checkpoints.run import RunCheckpoints, open_run
from jaxtrain.checkpoints.store import Store
from jaxtrain.checkpoints.trained_tokenizer import stop_ids
from jaxtrain.config import Config
from jaxtrain.data import DataPosition
from jaxtrain.engine.running.callbacks import Callback, Callbacks
from jaxtrain.engine.running.examining import Examiner, checked_tasks
from jaxtrain.engine.running.preparing import Surroundings
from jaxtrain.engine.running.programs import Programs
from jaxtrain.engine.running.settling import settle
from jaxtrain.engine.running.steering import FixedLayout, TriedLayouts, steering_for
from jaxtrain.engine.running.step_loop import StepLoop
from jaxtrain.engine.teaching.scoring import Scoring
from jaxtrain.errors import InputError
from jaxtrain.files.paths import real_path
from jaxtrain.files.writing import run_files
from jaxtrain.job import backend, coordination, exits
from jaxtrain.job.faults import StopRequests, Watchdog
from jaxtrain.job.launchers import Process
from jaxtrain.methods.lineup import Lineup
from jaxtrain.monitoring import console, dashboards, metrics, summary, timeline
from jaxtrain.monitoring.logbook import Logbook
from jaxtrain.monitoring.summary import Summary
from jaxtrain.objectives.registry import objective_of
from jaxtrain.settings.rate_warnings import rate_warnings
from jaxtrain.settings.training import NOISE_SCALE_EVERY
from jaxtrain.step.program import StepProgram, TrainState


class Session:
    """`resolved` is what `devices.start` made of `given`, and `own_code` the user's `optimizer` and `loss`."""

    def __init__(
        self,
        given: Config,
        resolved: Config,
        out: str | Path | None,
        process: Process,
        display: console.Display,
        began: float,
        **own_code: Any,
    ) -> None:
        self._process, self._display, self._began, self._own_code = process, display, began, own_code
        self._team, self._devices = coordination.all_processes(), backend.ordered(resolved)
        self._settled = settled = settle(given, resolved, out, self._default_folder, display.say)
        self._data, config = settled.data, settled.config
        with coordination.failing_together():
            _check_settings_have_an_effect(config, self._data.total_steps(), bool(settled.held_out))
            self._tasks = checked_tasks(config, self._data.tokenizer, settled.held_out)
            identity = self._identity_of_own_code(config)
        teacher = objective_of(config).teacher
        self._scoring = teacher and Scoring(teacher, config, self._data.tokenizer, self._team, display.say)
        shared_folder = {} if config.checkpoint.store else {"--out": str(settled.folder.absolute())}
        coordination.check_agreement({"data": self._data.fingerprint, **shared_folder, **identity})
        # `new/../run` leads nowhere while there is no `new`.
        self._folder = real_path(settled.folder) if ".." in settled.folder.parts else settled.folder

    def run(self, callbacks: list[Callback]) -> Summary:
        listeners = Callbacks(callbacks, self._team, self._data.tokenizer, self._settled.config.model.vocab)
        say = self._display.say
        with Watchdog(self._process, self._settled.config.cluster.stall_timeout_s) as watchdog:
            steering = self._steering()
            with StopRequests(self._devices) as stops, open_run(self._folder, steering.program, self._data, say) as run:
                self._introduce(steering.program)
                self._let_the_teacher_score(run, stops, watchdog)
                loop = self._loop(steering, run, stops, watchdog, listeners)
                result = self._train(loop)
                stops.agreed()  # No process leaves while rank 0 still writes.
                listeners.raise_failure()
        return result

    def _identity_of_own_code(self, config: Config) -> dict[str, Any]:
        is_given = any(code is not None for code in self._own_code.values())
        return StepProgram(config, self._devices, Lineup(), **self._own_code).own_code if is_given else {}

    def _default_folder(self, given: Config, resolved: Config, fingerprint: Any) -> Path:
        identity = self._identity_of_own_code(resolved)
        return summary.elastic_folder(given, resolved, [fingerprint, identity] if identity else fingerprint)

    def _steering(self) -> FixedLayout | TriedLayouts:
        """Before the run is opened, since a method that fails its check refuses the run, which must change nothing."""
        given, config, say = self._settled.given, self._settled.config, self._display.say
        home = Store.of_run(self._folder, config.checkpoint.store).home
        programs = Programs(self._devices, self._data, home, self._team, say, **self._own_code)
        return steering_for(given, config, programs, self._folder, home, self._data.total_steps(), say)

    def _introduce(self, program: StepProgram) -> None:
        config, display = program.config, self._display
        total_steps = self._data.total_steps()  # Only now: a branch may have inherited another batch size.
        for warning in rate_warnings(config.optimizer, total_steps):
            display.say(warning)
        kernel = program.lineup.attention.name
        display.table(console.layout_entries(config, self._devices[0], self._process.count, kernel, program.own_code))
        display.table([("Tokenizer", self._data.tokenizer.name)])
        display.table(console.token_entries(config, self._data.tokenizer))
        display.table([("" if index else "Data", line) for index, line in enumerate(self._data.summary(total_steps))])
        for name, source in self._settled.held_out.items():
            for note in source.notes:
                display.say(f"Held out, {name}: {note}")
        display.table([("Run folder", str(self._folder))])

    def _let_the_teacher_score(self, run: RunCheckpoints, stops: StopRequests, watchdog: Watchdog) -> None:
        def before_batch() -> None:
            watchdog.doing("on one batch of the teacher's scores")
            if number := stops.agreed():
                self._display.say("Stopping. The same command goes on with the teacher's scores.")
                raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(exits.TERMINATED)

        first, position = run.bookmark.step + 1, DataPosition.from_json(run.bookmark.data_position)
        if self._scoring and first <= self._data.total_steps():
            self._scoring.complete(lambda: self._data.rows_to_come(first, position), self._devices, before_batch)

    def _surroundings(self, run: RunCheckpoints) -> Surroundings:
        tokenizer, samples = self._data.tokenizer, objective_of(self._settled.config).reply_tokens
        stops = stop_ids(tokenizer, run.origin) if samples else ()
        return Surroundings(tokenizer, stops, self._scoring.store if self._scoring else None)

    def _loop(
        self,
        steering: FixedLayout | TriedLayouts,
        run: RunCheckpoints,
        stops: StopRequests,
        watchdog: Watchdog,
        listeners: Callbacks,
    ) -> StepLoop:
        folder, display, rank, opened_with = self._folder, self._display, self._process.rank, steering.program
        total_steps, done = self._data.total_steps(), run.bookmark
        with coordination.failing_together():
            earlier = [] if rank else timeline.read_starts(folder, display.say)

        def restored(program: StepProgram) -> TrainState:
            if program is not opened_with:
                run.use(program)
            return self._restore_while_compiling(run, program)

        state = steering.enter(restored, total_steps - done.step)
        config = steering.program.config
        if config.train.profile_steps and config.train.profile_steps[1] <= done.step < total_steps:
            display.say(f"No trace is taken: train.profile_steps ends before step {done.step + 1}.")
        if trains_here := rank == 0 and done.step < total_steps:
            run_files.remove(folder, run_files.SUMMARY)
        start = timeline.Start.since(self._began, str(config.mesh), self._process.count, done.step)
        account = timeline.Timeline(folder if trains_here else None, earlier, start)
        log = Logbook(config, self._devices, display, None if rank else folder, account, done.tokens)
        data, traces = (self._data, self._settled.held_out), folder / dashboards.TENSORBOARD_FOLDER
        examiner = Examiner(self._tasks, self._data.tokenizer, run.origin)
        lent: Any = listeners, self._surroundings(run), examiner
        return StepLoop(
            steering, *data, run, state, restored, done, total_steps, log, display, stops, watchdog, traces, *lent
        )

    def _restore_while_compiling(self, run: RunCheckpoints, program: StepProgram) -> TrainState:
        """With several processes the two stay apart: each may call on the others, and the order must be the same."""
        step = run.bookmark.step
        if step >= self._data.total_steps():
            return run.restore()[0]
        with ThreadPoolExecutor(1, thread_name_prefix="compile") as compiler:
            is_alone = self._process.count == 1
            compiled = compiler.submit(program.compile_step, self._data.rows_at(step + 1)) if is_alone else None
            run.check_can_save()
            state = run.restore()[0]
            if compiled:
                compiled.result()
        return state

    def _train(self, loop: StepLoop) -> Summary:
        account, run = loop.log.timeline, loop.run
        with loop.log:
            if loop.bookmark.step < loop.total_steps:
                self._display.begin(loop.bookmark.step, loop.total_steps)
            status = loop.train()
            loop.watchdog.doing("finishing the last save")
            with account.counting("saving"):
                run.wait()
        account.end(finished=status == "finished")
        result = _summarise(loop, status, self._folder, self._began)
        is_news = result.steps_run or result.eval or not (self._folder / run_files.SUMMARY).exists()
        if self._process.rank == 0 and is_news and not run.failure:
            result.save()
        return result


def _check_settings_have_an_effect(config: Config, total_steps: int, has_held_out: bool) -> None:
    if config.train.eval_every and not has_held_out and not config.train.tasks:
        raise InputError("train.eval_every has no effect without held-out data. Set data.eval, or train.eval_every=0.")
    has_one_row = config.data.batch_sizes(config.train.global_batch) == {1}
    if has_one_row and config.train.noise_scale_every not in (0, NOISE_SCALE_EVERY):
        raise InputError("train.noise_scale_every compares a batch's rows. train.global_batch=8 would work.")
    if config.train.profile_steps and config.train.profile_steps[1] > total_steps:
        raise InputError(
            f"train.profile_steps ends at step {config.train.profile_steps[1]}, but the run has {total_steps}. "
            f"train.profile_steps={max(total_steps - 2, 1)}-{total_steps} would work."
        )


def _summarise(loop: StepLoop, status: summary.Status, folder: Path, began: float) -> Summary:
    log, work = loop.log, loop.log.work
    speed = work.speed(log.peak_flops) if work.steps else {}
    kept_step = (loop.run.saved_step or 0) if status == "diverged" else loop.bookmark.step
    time_s = timeline.time_by_use(log.timeline.starts, kept_step)
    return Summary(
        status=status,
        out=folder,
        step=loop.bookmark.step,
        total_steps=loop.total_steps,
        steps_run=work.steps,
        tokens=loop.bookmark.tokens,
        loss=log.latest.get("loss"),
        unigram_entropy=loop.data.unigram_entropy() if log.writes else None,
        eval=log.evaluation,
        saved_step=loop.run.saved_step,
        signal=(loop.signal or None) if status == "stopped" else None,
        non_finite_steps=log.skipped[metrics.NON_FINITE],
        empty_steps=log.skipped[metrics.NO_LABELS],
        spike_steps=log.skipped[metrics.SPIKE],
        tokens_per_s=speed.get("tokens_per_s"),
        mfu=speed.get("mfu"),
        hfu=speed.get("hfu"),
        data_wait_fraction=work.data_wait_s / work.seconds if work.steps else None,
        time_to_first_step_s=loop.first_step_at and loop.first_step_at - began,
        wall_time_s=time.perf_counter() - began,
        goodput=time_s["kept_steps"] / sum(time_s.values()),
        time_s=time_s,
        layouts_tried=loop.steering.tried(),
    )
