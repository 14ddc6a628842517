"""`train`: one call from a config to a finished run folder."""

import dataclasses
import functools
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from jaxtrain import garbage
from jaxtrain.config import Config
from jaxtrain.data import TrainingData, check_files, open_eval_data, open_training_data
from jaxtrain.engine.callbacks import Callback, Callbacks, checked
from jaxtrain.errors import InputError
from jaxtrain.job import devices
from jaxtrain.job.launchers import Process, find_process
from jaxtrain.monitoring import console, dashboards, lineage, metrics, summary, timeline
from jaxtrain.monitoring.logbook import Logbook
from jaxtrain.monitoring.summary import Summary
from jaxtrain.paths import expand_home, real_path
from jaxtrain.settings.rate_warnings import rate_warnings

if TYPE_CHECKING:
    from jaxtrain.checkpoints.run import Bookmark, Run
    from jaxtrain.engine.step_loop import StepLoop
    from jaxtrain.step.own_loss import TokenLoss
    from jaxtrain.step.own_optimizer import MakeOptimizer
    from jaxtrain.step.program import State, StepProgram


@garbage.collecting_rarely()
def train(
    config: Config,
    out: str | Path | None = None,
    platform: str | None = None,
    process: Process | None = None,
    quiet: bool = False,
    *,
    optimizer: "MakeOptimizer | None" = None,
    loss: "TokenLoss | None" = None,
    callbacks: Iterable[Callback] | None = None,
) -> Summary:
    """Trains into `out`, or resumes from it. In a job of several processes, each makes this same call.

    `optimizer` maps the learning rate to an Optax transformation, and `loss` each token's log-probability and
    log-partition to its loss. Each of `callbacks` is given every logged row, and stops the run by returning True.
    """
    began = time.perf_counter()
    callbacks = checked(callbacks)
    process = process or find_process()
    display = console.Display(quiet=quiet or process.rank > 0)
    if process.rank == 0:
        dashboards.check_wandb(config)
    if process.count == 1:
        check_files(config)  # With several processes, a file may be missing on one host only: see below.
    given, config = config, devices.start(config, platform, display.say, process)

    # Imported here so that a bad setting is reported before JAX has loaded.
    from jaxtrain.checkpoints.run import open_run
    from jaxtrain.engine.kernel_choice import choose_kernels
    from jaxtrain.engine.step_loop import StepLoop
    from jaxtrain.job import coordination
    from jaxtrain.job.faults import StopRequests, Watchdog
    from jaxtrain.kernels.blockwise_attention import BlockwiseAttention
    from jaxtrain.step.program import StepProgram

    with coordination.failing_together():
        data, held_out = open_training_data(config), open_eval_data(config)
        _check_settings_have_an_effect(config, data.total_steps(), bool(held_out))
    mesh_devices = devices.ordered(config)
    with coordination.failing_together():
        build = functools.partial(StepProgram, config, mesh_devices, optimizer=optimizer, loss=loss)
        program = build(BlockwiseAttention())  # For now: the program names the folder, which remembers the kernels.
    beyond_config = [data.fingerprint, program.own_code] if program.own_code else data.fingerprint
    folder = expand_home(out or coordination.gather(str(summary.elastic_folder(given, config, beyond_config)))[0])
    shared_folder = {} if config.checkpoint.store else {"--out": str(folder.absolute())}
    coordination.check_agreement({"data": data.fingerprint, **shared_folder, **program.own_code})
    listeners = Callbacks(callbacks, coordination.all_processes())
    if ".." in folder.parts:
        folder = real_path(folder)  # `new/../run` leads nowhere while there is no `new`.
    usual = program.experts
    choice = choose_kernels(config, mesh_devices, data, usual.grouped_matmul, folder, coordination.all_processes())
    experts = dataclasses.replace(usual, grouped_matmul=choice.grouped_matmul)
    if (choice.attention, experts) != (program.attention_kernel, usual):
        program = build(choice.attention, experts=(experts, program.notices))
    for notice in [*choice.notices, *program.notices]:
        display.say(notice)

    with (
        StopRequests(mesh_devices) as stops,
        Watchdog(process, config.cluster.stall_timeout_s) as watchdog,
        open_run(folder, program, data, notify=display.say) as run,
    ):
        total_steps = data.total_steps()  # Only now: a branch may have inherited another batch size.
        for warning in rate_warnings(config.optimizer, total_steps):
            display.say(warning)
        choice.remember()
        kernel = program.attention_kernel.name
        display.table(console.layout_entries(config, mesh_devices[0], process.count, kernel, program.own_code))
        display.table([("" if index else "Data", line) for index, line in enumerate(data.summary(total_steps))])
        for name, source in held_out.items():
            for note in source.notes:
                display.say(f"Held out, {name}: {note}")
        display.table([("Run folder", str(folder))])
        with coordination.failing_together():
            earlier = [] if process.rank else timeline.read_starts(folder, display.say)
        state, done = _restore_while_compiling(run, program, data, process)
        if config.train.profile_steps and config.train.profile_steps[1] <= done.step < total_steps:
            display.say(f"No trace is taken: train.profile_steps ends before step {done.step + 1}.")
        trains_here = process.rank == 0 and done.step < total_steps
        if trains_here:
            (folder / summary.FILE_NAME).unlink(missing_ok=True)
        if trains_here and not done.step:
            lineage.record_branch(folder, config.checkpoint.load, run.source_step)
        start = timeline.Start.since(began, str(config.mesh), process.count, done.step)
        account = timeline.Timeline(folder if trains_here else None, earlier, start)
        with Logbook(config, mesh_devices, display, None if process.rank else folder, account) as log:
            traces = folder / dashboards.TENSORBOARD_FOLDER
            loop = StepLoop(
                program, data, held_out, run, state, done, total_steps, log, display, stops, watchdog, traces, listeners
            )
            del state  # The first step donates it.
            if done.step < total_steps:
                display.begin(done.step, total_steps)
            status = loop.train()
            watchdog.doing("finishing the last save")
            with account.counting("saving"):
                run.wait()
        account.end(finished=status == "finished")
        result = _summarise(loop, status, folder, began)
        is_news = result.steps_run or result.eval or not (folder / summary.FILE_NAME).exists()
        if process.rank == 0 and is_news and not run.failure:
            result.save()
        stops.agreed()  # No process leaves while rank 0 still writes.
        listeners.raise_failure()
    display.table(console.summary_entries(result))
    return result


def _restore_while_compiling(
    run: "Run", program: "StepProgram", data: TrainingData, process: Process
) -> tuple["State", "Bookmark"]:
    """With several processes the two stay apart: each may call on the others, and the order must be the same."""
    step, total_steps = run.saved_step or 0, data.total_steps()

    def restore() -> tuple["State", "Bookmark"]:
        if step < total_steps:
            run.check_can_save()
        return run.restore()

    if process.count > 1 or step >= total_steps:
        return restore()
    with ThreadPoolExecutor(1, thread_name_prefix="compile") as compiler:
        compiled = compiler.submit(program.compile_step, data.rows_at(step + 1))
        restored = restore()
        compiled.result()
    return restored


def _check_settings_have_an_effect(config: Config, total_steps: int, has_held_out: bool) -> None:
    if config.train.eval_every and not has_held_out:
        raise InputError("train.eval_every has no effect without held-out data. Set data.eval, or train.eval_every=0.")
    if config.train.profile_steps and config.train.profile_steps[1] > total_steps:
        raise InputError(
            f"train.profile_steps ends at step {config.train.profile_steps[1]}, but the run has {total_steps}. "
            f"train.profile_steps={max(total_steps - 2, 1)}-{total_steps} would work."
        )


def _summarise(loop: "StepLoop", status: summary.Status, folder: Path, began: float) -> Summary:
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
    )
