"""Runs one trial as a process, and turns however it ends into a result."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence

from jaxtrain.config import read_saved_config
from jaxtrain.errors import InputError
from jaxtrain.experiments.folder import LOG, SweepFolder, TrialRow
from jaxtrain.experiments.results import measured
from jaxtrain.job import exits, user_code

TRAIN = (sys.executable, "-m", "jaxtrain.train")
# Time for a run that is told to stop to finish its step and save.
GRACE_S = 60
LOG_TAIL_BYTES = 1 << 18
OUT_OF_MEMORY = re.compile(r"out of (device )?memory|RESOURCE_EXHAUSTED|MemoryError|bad_alloc|oom[-_]kill", re.I)
ERROR = re.compile(r"^(error: |[\w.]*(Error|Exception)\b)")


def run_trial(
    folder: SweepFolder,
    key: str,
    timeout_s: float | None,
    platform: str | None,
    imports: Sequence[str] = (),
    launcher: Sequence[str] = (),
    environment: Mapping[str, str] | None = None,
) -> TrialRow:
    """Records the result, unless the sweep itself is interrupted: then the trial stays pending."""
    trial = folder.trial(key).absolute()
    command = [*launcher, *TRAIN, str(trial / "settings.yaml"), "--out", str(trial / "run")]
    command += ["--platform", platform] if platform else []
    command += user_code.flags(imports)
    started = time.monotonic()
    with (trial / LOG).open("ab+") as log:
        earlier_attempts = log.tell()
        exit_status = _wait(command, log.fileno(), timeout_s, {**os.environ, **(environment or {})})
        log.seek(max(earlier_attempts, log.seek(0, os.SEEK_END) - LOG_TAIL_BYTES))
        output = log.read().decode(errors="replace")
    result: TrialRow = {"wall_time_s": round(time.monotonic() - started, 1)}
    if exit_status is None:
        result |= {"status": "timeout", "reason": f"still running after timeout_s={timeout_s:g}"}
    elif exit_status not in (0, exits.DIVERGED):
        result |= _failure(exit_status, output)
    ran = None
    try:
        ran = read_saved_config(trial / "run" / "config.yaml")
        if exit_status in (0, exits.DIVERGED):
            result |= measured(trial / "run", ran, was_ended=bool(exit_status))
    except InputError as error:
        result = {"status": "crash", "reason": str(error)} | result
    folder.record(key, result, ran)
    return result


def _wait(command: list[str], log: int, timeout_s: float | None, environment: dict[str, str]) -> int | None:
    """The exit status, or None if time ran out."""
    with _sigterm_interrupts():
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)
        try:
            return process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            return None
        finally:
            _stop(process)


def _stop(process: subprocess.Popen[bytes]) -> None:
    try:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_S)
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def _sigterm_interrupts() -> Iterator[None]:
    """Otherwise a sweep that is told to stop would leave its trial running."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _failure(exit_status: int, output: str) -> TrialRow:
    lines = [line.strip()[:300] for line in output.splitlines() if line.strip()]
    error = next((line for line in reversed(lines) if ERROR.match(line)), None)
    if line := next((line for line in reversed(lines) if OUT_OF_MEMORY.search(line)), None):
        return {"status": "oom", "reason": line.removeprefix("error: ")}
    if exit_status == 2 and error:
        return {"status": "invalid", "reason": error.removeprefix("error: ")}
    if exit_status == -signal.SIGKILL:
        return {"status": "crash", "reason": "killed by SIGKILL, as when the host has no memory left"}
    ending = (
        f"exit status {exit_status}" if exit_status > 0 else f"signal {-exit_status} ({signal.strsignal(-exit_status)})"
    )
    return {"status": "crash", "reason": ": ".join([ending, *([error] if error else lines[-1:])])}
