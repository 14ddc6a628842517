"""Shares calls of the user's code among a job's processes, so that one that fails or hangs stops them all, by name."""

import contextlib
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jaxtrain.errors import InputError
from jaxtrain.job.team import Team

# Not SIGALRM, which checkers of answers use for limits of their own.
_SIGNAL = signal.SIGVTALRM
_PACKAGE = f"{Path(__file__).parents[1]}/"


class _TooSlow(BaseException):
    """No `Exception`, which the user's code may catch."""


def share_out(name: str, work: Callable[[int], Any], count: int, seconds: float, team: Team) -> list[Any]:
    results, problem = [], None
    try:
        for index in range(count * team.rank // team.size, count * (team.rank + 1) // team.size):
            with _within(seconds):
                results.append(work(index))
    except (Exception, SystemExit, _TooSlow) as error:
        frames = [it for it in traceback.extract_tb(error.__traceback__) if not it.filename.startswith(_PACKAGE)]
        where = f" at {frames[0].filename}:{frames[0].lineno}" if frames else ""
        cause = (
            f"took over {seconds:g} s" if isinstance(error, _TooSlow) else f"failed ({type(error).__name__}: {error})"
        )
        problem = f"{name} {cause}{where}"
    everyone = team.gather([results, problem])
    for rank, (_, theirs) in enumerate(everyone):
        if theirs:
            raise InputError(f"{theirs}{f', on {team.name([rank])}' if team.size > 1 else ''}.")
    return [result for theirs, _ in everyone for result in theirs]


@contextlib.contextmanager
def _within(seconds: float) -> Iterator[None]:
    """Only the main thread can be interrupted. Any other is left to `cluster.stall_timeout_s`."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(*_: Any) -> None:
        raise _TooSlow

    before = signal.signal(_SIGNAL, interrupt)
    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), signal.pthread_kill, (threading.get_ident(), _SIGNAL))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        signal.signal(_SIGNAL, before)
