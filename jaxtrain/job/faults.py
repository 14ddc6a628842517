"""How a run ends early: on a signal, on a stall, or on gradients that stay non-finite."""

import faulthandler
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxtrain.job.launchers import Process
from jaxtrain.text import to_stderr

# Slurm can send USR1 ahead of the time limit, and a closed terminal or SSH connection sends HUP.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)


class StopRequests:
    """Turns a signal to any one process into a decision that all take at the same step."""

    def __init__(self, devices: list[Any]) -> None:
        self._received = 0
        self._previous: dict[int, Any] = {}
        # On the step's own devices, so that a vote queues behind the step and never runs beside it.
        mesh = Mesh(np.array(devices), ("device",))
        self._ballots = NamedSharding(mesh, PartitionSpec("device"))
        self._count = jax.jit(jax.numpy.max, out_shardings=NamedSharding(mesh, PartitionSpec()))

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
                if not under_nohup:
                    self._previous[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _receive(self, number: int, frame: object) -> None:
        if number == signal.SIGINT:
            # Only Ctrl-C counts twice: schedulers and launchers repeat the other signals.
            signal.signal(number, signal.default_int_handler)
        self._received = self._received or number

    def vote(self, wants_save: bool = False) -> Callable[[], tuple[int, bool]]:
        """Returns at once. Calling the result waits for a signal that some process has had, or 0.

        With it comes whether any process wants a save. A signal outvotes that, but the run then saves anyway.
        """
        if jax.process_count() == 1:
            return lambda: (self._received, wants_save)
        own = np.full(len(self._ballots.addressable_devices), 2 * self._received + wants_save, np.int32)
        outcome = self._count(jax.make_array_from_process_local_data(self._ballots, own))
        return lambda: (int(outcome) // 2, bool(int(outcome) % 2))

    def agreed(self) -> int:
        """The signal of a vote, waiting for every process."""
        return self.vote()()[0]


class Watchdog:
    """Ends a process that makes no progress, as in a hung collective. One device alone has none to hang in."""

    def __init__(self, process: Process, seconds: float) -> None:
        self.process, self._seconds = process, seconds
        self._finished = threading.Event()
        self.doing("starting")

    def doing(self, activity: str) -> None:
        self._latest = activity, time.monotonic()

    def __enter__(self) -> Self:
        has_peers = self.process.count > 1 or (jax.default_backend() != "cpu" and jax.device_count() > 1)
        if self._seconds and has_peers:
            threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self._finished.set()

    def _watch(self) -> None:
        while not self._finished.wait(min(self._seconds / 4, 10)):
            activity, since = self._latest
            if time.monotonic() - since > self._seconds:
                to_stderr(
                    f"error: {self.process.name} has been {activity} for over {self._seconds:g} s "
                    "(the limit set by stall_timeout_s). Its threads:"
                )
                faulthandler.dump_traceback(sys.__stderr__ or sys.stderr)
                os._exit(1)  # The main thread is stuck, so no exception would reach it.
