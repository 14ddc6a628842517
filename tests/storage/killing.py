"""Runs a command in a process of its own, which SIGKILLs itself at a chosen one of its changes to the disk."""

import importlib
import multiprocessing
import os
import signal
import sys
import threading
from pathlib import Path

CHANGES = {"os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.link", "os.truncate", "os.chmod"}
# Each process is forked from one that has imported these, and has started neither JAX nor a thread.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [__name__, "jaxtrain.engine.loop", "jaxtrain.checkpoints.run", "jaxtrain.checkpoints.orbax_writing"]
)


def run(folder, arguments, at_change=None, delay=0):
    """The exit status, the output, and how many changes were made under `folder`, which is the working folder."""
    changes, log = FORKS.RawValue("i", 0), folder.with_suffix(".log")
    process = FORKS.Process(target=_command, args=(folder, list(map(str, arguments)), log, changes, at_change, delay))
    process.start()
    try:
        process.join(300)
    finally:
        process.kill()
        process.join()
    return process.exitcode, log.read_text(), changes.value


def _command(folder, arguments, log, changes, at_change, delay):
    os.setsid()  # So that a sweep's trial dies with it, and nothing else does.
    os.chdir(folder)
    with log.open("w") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    if arguments[0] == "sweep":
        trial = Path(__file__).parents[1] / "experiments/scripted_train.py"
        importlib.import_module("jaxtrain.experiments.process").TRAIN = (sys.executable, "-IS", str(trial))

    def count(event, details):
        is_change = event in CHANGES or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR))
        if is_change and not isinstance(details[0], int) and Path(folder, details[0]).is_relative_to(folder):
            changes.value += 1
            if changes.value == at_change:
                # TensorStore's writes raise no event, so only a delay can end up among them.
                killer = threading.Timer(delay, os.killpg, (os.getpid(), signal.SIGKILL))
                killer.start() if delay else killer.run()

    main = importlib.import_module(f"jaxtrain.{arguments[0]}").main
    sys.addaudithook(count)
    sys.exit(main(arguments[1:]))
