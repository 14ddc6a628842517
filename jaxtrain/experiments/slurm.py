"""Runs a sweep's trials as Slurm arrays, one for each size of job. Run as a module, this is one array task."""

import argparse
import itertools
import math
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from jaxtrain.cli import command
from jaxtrain.errors import InputError
from jaxtrain.experiments.folder import SweepFolder, make_folder, read_record, replace_file, write_record
from jaxtrain.experiments.process import GRACE_S, run_trial
from jaxtrain.experiments.sweep_file import SweepFile, SweepTrial
from jaxtrain.job import user_code
from jaxtrain.text import Notify, counted

# Slurm's default MaxArraySize allows no more.
LONGEST_ARRAY = 1000
OWN_OPTIONS = ("array", "nodes", "ntasks", "ntasks-per-node", "output")


def check(file: SweepFile, trials: list[SweepTrial]) -> None:
    for option in _user_options(file):
        if option in OWN_OPTIONS:
            raise InputError(f"slurm.{option} is set by the sweep for each job. Leave it out.")
        if not re.fullmatch(r"[a-z][a-z-]*", option):
            raise InputError(f"slurm.{option} is not the long name of an sbatch option, such as slurm.partition.")
    for trial in trials:
        if trial.gpus and trial.gpus > file.gpus_per_node and trial.gpus % file.gpus_per_node:
            raise InputError(
                f"{trial.name}: {trial.gpus} GPUs do not fill nodes of gpus_per_node={file.gpus_per_node}. "
                f"gpus_per_node={math.gcd(trial.gpus, file.gpus_per_node)} would work."
            )


def queued(folder: SweepFolder, trials: list[SweepTrial]) -> set[str]:
    """The keys of the trials whose jobs are waiting or running."""
    records = {trial.key: folder.trial(trial.key) / "job.json" for trial in trials}
    jobs = {key: read_record(path)["job"] for key, path in records.items() if path.exists()}
    live = set(_slurm(["squeue", "--me", "--noheader", "--array", "--format=%i"]).split()) if jobs else set()
    return {key for key, job in jobs.items() if job in live}


def submit(
    folder: SweepFolder,
    file: SweepFile,
    trials: list[SweepTrial],
    platform: str | None,
    imports: Sequence[str],
    dry_run: bool,
    notify: Notify,
) -> None:
    scripts = folder.path / "slurm"
    make_folder(scripts)
    for gpus, group in itertools.groupby(sorted(trials, key=_gpus), key=_gpus):
        keys = [trial.key for trial in group]
        for start in range(0, len(keys), LONGEST_ARRAY):
            array = keys[start : start + LONGEST_ARRAY]
            script = scripts / f"{gpus}-gpus-{array[0]}.sh"
            replace_file(script, _script(folder, array, file.timeout_s, platform, imports))
            sbatch = ["sbatch", "--parsable", *_options(file, gpus, len(array), scripts, platform), str(script)]
            if dry_run:
                notify(shlex.join(sbatch))
                continue
            for key in array:
                folder.forget(key)
            job = _slurm(sbatch).strip().partition(";")[0]
            for index, key in enumerate(array):
                write_record(folder.trial(key) / "job.json", {"job": f"{job}_{index}"})
            notify(f"Submitted job {job}: {counted(len(array), 'trial')} on {gpus} GPUs each.")


def _gpus(trial: SweepTrial) -> int:
    assert trial.gpus
    return trial.gpus


def _user_options(file: SweepFile) -> dict[str, str | int | bool]:
    return {name.lstrip("-").replace("_", "-"): value for name, value in (file.slurm or {}).items()}


def _options(file: SweepFile, gpus: int, count: int, logs: Path, platform: str | None) -> list[str]:
    options: dict[str, str | int | bool] = {
        "job-name": "jaxtrain-sweep",
        "array": f"0-{count - 1}" + (f"%{file.max_jobs}" if file.max_jobs else ""),
        "nodes": math.ceil(gpus / file.gpus_per_node),
        "ntasks-per-node": 1,
        "output": f"{str(logs.absolute()).replace('%', '%%')}/%A_%a.log",
    }
    if platform != "cpu":
        options["gpus-per-node"] = min(gpus, file.gpus_per_node)
        # Without the whole node, one task gets a single core for all of its GPUs.
        options["exclusive"] = gpus >= file.gpus_per_node
    if file.timeout_s:
        # Later than the trial's own limit, so that the task lives to record the time-out.
        options["time"] = math.ceil((file.timeout_s + GRACE_S) / 60) + 2
    options |= _user_options(file)
    return [
        f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items() if value is not False
    ]


def _script(
    folder: SweepFolder, keys: list[str], timeout_s: float | None, platform: str | None, imports: Sequence[str]
) -> str:
    task = [sys.executable, "-m", "jaxtrain.experiments.slurm", str(folder.path.absolute())]
    task += ["--timeout", str(timeout_s)] if timeout_s else []
    task += ["--platform", platform] if platform else []
    task += user_code.flags(imports)
    return f'#!/bin/bash\ntrials=({" ".join(keys)})\nexec {shlex.join(task)} "${{trials[$SLURM_ARRAY_TASK_ID]}}"\n'


def _slurm(arguments: list[str]) -> str:
    try:
        done = subprocess.run(arguments, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    except FileNotFoundError:
        raise InputError(f"{arguments[0]} is not on PATH. Run this sweep on a Slurm login node.") from None
    if done.returncode:
        raise InputError(f"{arguments[0]} failed: {done.stderr.strip()}")
    return done.stdout


@command
def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Run one trial of a sweep inside its Slurm allocation.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("key")
    parser.add_argument("--timeout", type=float)
    parser.add_argument("--platform")
    parser.add_argument("--import", dest="imports", action="append", default=[])
    args = parser.parse_args(argv)
    user_code.import_all(args.imports)
    folder = SweepFolder(args.folder)
    run_trial(folder, args.key, args.timeout, args.platform, args.imports, launcher=("srun", "--kill-on-bad-exit=1"))
    folder.write_results()
    return 0


if __name__ == "__main__":
    sys.exit(main())
