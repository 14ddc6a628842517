"""One process of a test job. It runs several commands in turn, so that they share the cost of starting JAX.

usage: worker.py TASKS.json. A task has `arguments`, and may make the last rank differ: `last_rank_arguments`,
`last_rank_version`, or a method of StepProgram in which it sends itself SIGTERM (`signal_in`) or sleeps (`slow_in`).
"""

import contextlib
import io
import json
import os
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import jax
import psutil

from jaxtrain import doctor, generate, train
from jaxtrain.diagnostics import storage_check
from jaxtrain.job import backend, exits
from jaxtrain.step.program import StepProgram
from tests.launch.caching import cache_on_every_rank

RANK = int(os.environ["JAXTRAIN_RANK"])
IS_LAST = int(os.environ["JAXTRAIN_PROCESSES"]) == RANK + 1


class Copied(io.StringIO):
    def write(self, text):
        sys.__stderr__.write(text)
        return super().write(text)


def run(task):
    rows_read, place_batch = set(), StepProgram.place_batch

    def recording(program, read, rows):
        return place_batch(program, lambda start, stop: rows_read.update(range(start, stop)) or read(start, stop), rows)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(StepProgram, "place_batch", recording))
        # Bad input would otherwise end this process before its next task.
        stack.enter_context(mock.patch.object(exits, "_PARTING_SECONDS", 10**6))
        stack.enter_context(mock.patch.object(storage_check, "PATIENCE_S", 0))
        if IS_LAST and (version := task.get("last_rank_version")):
            stack.enter_context(mock.patch.object(backend, "__version__", version))
        if IS_LAST and (name := task.get("signal_in")):
            method = getattr(StepProgram, name)
            signalling = lambda *args: os.kill(os.getpid(), signal.SIGTERM) or method(*args)  # noqa: E731
            stack.enter_context(mock.patch.object(StepProgram, name, signalling))
        if IS_LAST and (name := task.get("slow_in")):
            quick = getattr(StepProgram, name)

            def slow(*args):
                time.sleep(0.3)
                return jax.block_until_ready(quick(*args))  # However long a busy machine takes, the host takes longer.

            stack.enter_context(mock.patch.object(StepProgram, name, slow))
        errors = stack.enter_context(contextlib.redirect_stderr(Copied()))
        command = {"doctor": doctor, "generate": generate, "train": train}[task.get("command", "train")]
        status = command.main(task["arguments"] + (task.get("last_rank_arguments", []) if IS_LAST else []))
    listening = [socket.laddr.ip for socket in psutil.Process().net_connections() if socket.status == "LISTEN"]
    return {"status": status, "errors": errors.getvalue(), "rows_read": sorted(rows_read), "listening": listening}


if __name__ == "__main__":
    cache_on_every_rank()
    tasks = Path(sys.argv[1])
    results = {name: run(task) for name, task in json.loads(tasks.read_text()).items()}
    tasks.with_suffix(f".{RANK}").write_text(json.dumps(results))
