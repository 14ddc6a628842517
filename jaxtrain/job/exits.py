"""The exit statuses that launchers act on, and how one process of many reaches them. Imports no JAX."""

import argparse
import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Iterator

from jaxtrain.errors import InputError, Unreachable
from jaxtrain.job.launchers import Process, find_process

# Launchers start a job again after any status but 0, these two, and a stop by signal (130 or 143).
BAD_INPUT = 2
DIVERGED = 3
INTERRUPTED = 130
TERMINATED = 143
# How long a process with bad input waits for the others to find the same and leave with it.
_PARTING_SECONDS = 15


def add_process_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several processes", "Under a launcher, the environment gives all three.")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="where rank 0 listens")
    group.add_argument("--processes", metavar="N", help="how many processes the job has")
    group.add_argument("--rank", metavar="R", help="this process's number, from 0")


def process_from(args: argparse.Namespace) -> Process:
    given = {name: getattr(args, name) for name in ("coordinator", "processes", "rank")}
    flags = {f"JAXTRAIN_{name.upper()}": value for name, value in given.items() if value is not None}
    process = find_process({**os.environ, **flags})
    if args.coordinator and process.count == 1 and not args.processes:
        raise InputError("--coordinator has no effect on one process. Give --processes and --rank too.")
    return process


def memory_failure(error: BaseException) -> str | None:
    """The cause in one line, if it is that the host, XLA's pool or NCCL found no memory."""
    if isinstance(error, MemoryError) or any(sign in str(error) for sign in ("RESOURCE_EXHAUSTED", "out of memory")):
        return str(error).partition("\n")[0] or "on the host"
    return None


def explain(error: Exception) -> str | None:
    """One line for a failure of the machine; None for anything else, which needs its traceback."""
    if cause := memory_failure(error):
        return (
            f"out of memory ({cause}). Try a smaller train.micro_batch, train.recompute=full or parallel.zero=3. "
            "`jaxtrain plan` lists the layouts that fit."
        )
    return str(error) if isinstance(error, OSError | Unreachable) else None


@contextlib.contextmanager
def failing_as(process: Process) -> Iterator[None]:
    """With several processes, an error names its host and rank, and never leaves this one waiting for the rest."""
    try:
        with leaving_on_failure(process):
            yield
    except InputError as error:
        if process.count == 1:
            raise
        _leave(BAD_INPUT, after=_PARTING_SECONDS)
        raise InputError(f"{process.name}: {error}") from None


@contextlib.contextmanager
def leaving_on_failure(process: Process) -> Iterator[None]:
    """One process of several reports a failure and ends at once: cleaning up could wait on a peer that is gone."""
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        if process.count == 1 or isinstance(error, InputError):
            raise
        if isinstance(error, KeyboardInterrupt):
            _leave(INTERRUPTED)
        else:
            print(f"error: {process.name}: {explain(error) or traceback.format_exc().rstrip()}", file=sys.stderr)
            _leave(1)


def _leave(status: int, after: float = 0) -> None:
    """JAX's exit handler waits for every process, and the others may be waiting in a collective for this one."""
    if not after:
        with contextlib.suppress(OSError):
            sys.stderr.flush()
            sys.stdout.flush()
        os._exit(status)
    if "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        timer = threading.Timer(after, _leave, (status,))
        timer.daemon = True
        timer.start()
