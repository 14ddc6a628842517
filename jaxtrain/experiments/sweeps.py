"""Runs, submits or predicts the trials of a sweep."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from jaxtrain.config import read_saved_config
from jaxtrain.errors import InputError
from jaxtrain.experiments import inputs, ranking
from jaxtrain.experiments import slurm as slurm_arrays
from jaxtrain.experiments.folder import SweepFolder, TrialRow
from jaxtrain.experiments.predictions import predict_trials
from jaxtrain.experiments.process import run_trial
from jaxtrain.experiments.results import measured
from jaxtrain.experiments.sweep_file import SweepFile, SweepTrial, read_sweep
from jaxtrain.files.locks import Busy
from jaxtrain.files.paths import real_path
from jaxtrain.files.storage.exclusion import alone
from jaxtrain.job import exits, user_code
from jaxtrain.text import Notify

MOST_ANNOUNCED = 8


def sweep(
    file: str | Path,
    out: str | Path,
    *,
    cluster: str | None = None,
    predict: bool = False,
    slurm: bool = False,
    dry_run: bool = False,
    retry: bool = False,
    platform: str | None = None,
    imports: Sequence[str] = (),
    notify: Notify = print,
) -> list[TrialRow]:
    """Runs the trials that have no result in `out` yet, and returns the rows of `out/results.csv`.

    `imports` are modules or files, as for `--import`. They are imported here and in every trial.
    """
    user_code.import_all(imports)
    imports = user_code.absolute(imports)
    if predict and not cluster:
        raise InputError("--predict needs a cluster to predict for. Add --cluster h100, or a profile file.")
    if predict and (slurm or retry):
        raise InputError(f"--predict runs nothing, so --{'slurm' if slurm else 'retry'} has no effect. Leave one out.")
    settings, trials = read_sweep(file, platform)
    if slurm or cluster:
        _check_sizes_are_known(file, trials)
    predictions = predict_trials(trials, cluster, settings) if cluster else [{} for _ in trials]
    valid = list({trial.key: trial for trial in trials if not trial.problem}.values())
    if slurm:
        slurm_arrays.check(settings, valid)
    folder = SweepFolder(real_path(out))
    folder.create()
    lock = contextlib.ExitStack()
    try:
        lock.enter_context(alone(folder.path / ".sweep.lock"))
    except OSError as error:
        raise InputError(f"--out {out} cannot be a sweep's folder: {error.strerror}. Give another.") from None
    except Busy:
        raise InputError(f"another sweep is running in {out}. Wait for it, or give another --out.") from None
    with lock:
        if not predict:
            inputs.check_and_record(folder, valid, imports)
        folder.list_trials(trials, predictions, settings)
        for trial in valid:
            _measure_again_if_older(folder, trial)
        folder.write_results()
        _announce_invalid([trial for trial in trials if trial.problem], notify)
        waiting = [] if predict else _waiting(folder, valid, retry, notify)
        for trial in waiting:
            folder.prepare(trial)
        if slurm:
            slurm_arrays.submit(folder, settings, waiting, platform, imports, dry_run, notify)
        elif dry_run:
            for trial in waiting:
                notify(f"Would run {trial.name}")
        else:
            _run_here(folder, settings, waiting, imports, notify)
        return folder.write_results()


def _check_sizes_are_known(file: str | Path, trials: list[SweepTrial]) -> None:
    for trial in trials:
        if trial.config and not trial.problem and not trial.gpus:
            raise InputError(
                f"{file}: the mesh of {trial.name}, {trial.config.mesh}, does not say how many GPUs it takes. "
                "Add a line such as gpus: 8."
            )


def _measure_again_if_older(folder: SweepFolder, trial: SweepTrial) -> None:
    """A result of version 1 has no tokens, and took a diverged run for `ok` or a `crash`."""
    result, run = folder.result(trial.key) or {}, folder.trial(trial.key) / "run"
    was_ended = result.get("status") == "crash" and result["reason"].startswith(f"exit status {exits.DIVERGED}:")
    if was_ended or (result.get("status") == "ok" and "tokens" not in result):
        with contextlib.suppress(InputError):  # Its run may have been deleted to make room.
            ran = read_saved_config(run / "config.yaml")
            folder.record(trial.key, result | measured(run, ran, was_ended), ran)


def _announce_invalid(trials: list[SweepTrial], notify: Notify) -> None:
    for trial in trials[:MOST_ANNOUNCED]:
        notify(f"Skipping {trial.name}: {trial.problem}")
    if len(trials) > MOST_ANNOUNCED:
        notify(f"Skipping {len(trials) - MOST_ANNOUNCED} more; results.csv gives the reasons.")


def _waiting(folder: SweepFolder, trials: list[SweepTrial], retry: bool, notify: Notify) -> list[SweepTrial]:
    # What `train` refused, such as a missing data file, may be mended by now and is quick to try again.
    final = ("ok", "diverged") if retry else ("ok", "diverged", "oom", "timeout", "crash")
    unfinished = [trial for trial in trials if (folder.result(trial.key) or {}).get("status") not in final]
    queued = slurm_arrays.queued(folder, unfinished)
    waiting = [trial for trial in unfinished if trial.key not in queued]
    if len(waiting) < len(trials):
        in_queue = f", {len(queued)} in Slurm's queue" if queued else ""
        notify(f"Of {len(trials)} trials: {len(trials) - len(unfinished)} done{in_queue}, {len(waiting)} to run.")
    return waiting


def _run_here(
    folder: SweepFolder, settings: SweepFile, trials: list[SweepTrial], imports: Sequence[str], notify: Notify
) -> None:
    """One at a time, so that no trial slows another."""
    for number, trial in enumerate(trials, 1):
        notify(f"[{number}/{len(trials)}] {trial.name}")
        folder.forget(trial.key)
        result = run_trial(
            folder, trial.key, settings.timeout_s, trial.platform, imports, environment=_first_gpus(trial.gpus)
        )
        folder.write_results()
        notify(f"    {result['status']}: {result.get('reason') or _figures_of(result)}")


def _figures_of(result: TrialRow) -> str:
    quality = ranking.quality_of([result])
    first = [f"{quality.title} {result[quality.column]:.4f}"] if result.get(quality.column) is not None else []
    return ", ".join([*first, f"{result.get('tokens_per_s_per_gpu') or 0:,.0f} tokens/s per device"])


def _first_gpus(count: int | None) -> dict[str, str]:
    """Lets a trial use fewer GPUs than the machine has, which `train` alone would refuse."""
    if count is None:
        return {}
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = [str(index) for index in range(count)] if listed is None else listed.split(",")
    return {"CUDA_VISIBLE_DEVICES": ",".join(visible[:count])}
