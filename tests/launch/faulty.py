"""`jaxtrain`, in which one process signals itself at a chosen moment.

usage: faulty.py FOLDER -m jaxtrain ARGS... Each start of the job takes the next line of FOLDER/faults, such as
`1 SIGKILL step 3`: rank 1 gets SIGKILL in its third step. With `save`, between writing that checkpoint's shards
and its completion. `0 slow` makes each of rank 0's steps last four seconds, and `0 slow 1` one. With
`1 full dp=4`, rank 1's devices have no room for a step on that mesh. A semicolon joins faults.
"""

import itertools
import os
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import jax.numpy as jnp

from jaxtrain.__main__ import main
from jaxtrain.checkpoints import orbax_writing
from jaxtrain.checkpoints.writer import REHEARSAL
from jaxtrain.engine.running.programs import Programs
from jaxtrain.job.launchers import find_process
from jaxtrain.step.program import StepProgram
from tests.launch.caching import cache_on_every_rank


def plant(name, moment=None, number=None):
    if name == "slow":
        step = StepProgram.step
        StepProgram.step = lambda *args: time.sleep(float(moment or 4)) or step(*args)
        return
    if name == "full":
        check_room = Programs.check_room

        def finding_none(programs, program):
            zeros = mock.Mock(side_effect=RuntimeError("RESOURCE_EXHAUSTED: Out of memory"))
            with mock.patch("jax.numpy.zeros", zeros if str(program.config.mesh) == moment else jnp.zeros):
                check_room(programs, program)

        Programs.check_room = finding_none
        return
    owner, method = (StepProgram, "step") if moment == "step" else (orbax_writing, "check_shards")
    original, calls = getattr(owner, method), itertools.count(1)

    def faulty(*args):
        result = original(*args)
        if not (moment == "save" and REHEARSAL in str(args[0])) and next(calls) == int(number):
            os.kill(os.getpid(), signal.Signals[name])
        return result

    setattr(owner, method, faulty)


if __name__ == "__main__":
    cache_on_every_rank()
    folder, rank = Path(sys.argv[1]), find_process().rank
    starts = folder / f"starts.{rank}"
    with starts.open("a") as file:
        file.write(".")
    for line in (folder / "faults").read_text().splitlines()[starts.stat().st_size - 1 :][:1]:
        for target, *fault in map(str.split, line.split(";")):
            if int(target) == rank:
                plant(*fault)
    sys.argv = sys.argv[3:]
    sys.exit(main())
