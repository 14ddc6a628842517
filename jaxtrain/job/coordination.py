"""Joining the job's other processes, and comparing notes with them."""

import contextlib
import faulthandler
import functools
import json
import math
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxtrain.errors import InputError
from jaxtrain.job import addresses
from jaxtrain.job.launchers import Process
from jaxtrain.job.team import Team
from jaxtrain.settings.cluster import ClusterConfig
from jaxtrain.text import to_stderr

_MOST_DIFFERENCES_SHOWN = 8


def join(process: Process, settings: ClusterConfig, gpus: list[int] | None) -> None:
    """Returns once every process has joined, or ends this one with a message at the deadline."""
    # XLA aborts a process whose peer stops sending heartbeats; this adds every thread's Python stack.
    faulthandler.enable(sys.__stderr__ or sys.stderr)
    # Signals are handled by `faults.StopRequests`, which this service would take SIGTERM from.
    jax.config.update("jax_enable_preemption_service", False)
    listening = None if process.rank else addresses.listening_address(process, settings.startup_timeout_s)
    deadline = threading.Timer(settings.startup_timeout_s, _give_up, (process, settings.startup_timeout_s))
    deadline.daemon = True
    deadline.start()
    # Python's handler could not run until XLA returns, so Ctrl-C would wait for the deadline.
    on_interrupt = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        jax.distributed.initialize(
            addresses.coordinator_of(process),
            process.count,
            process.rank,
            local_device_ids=gpus,
            cluster_detection_method="deactivate",
            # JAX's own deadline is an abort that explains nothing, so it comes second.
            initialization_timeout=math.ceil(settings.startup_timeout_s) + 60,
            heartbeat_timeout_seconds=settings.heartbeat_timeout_s,
            shutdown_timeout_seconds=max(settings.heartbeat_timeout_s, 60),
            coordinator_bind_address=listening,
        )
    finally:
        deadline.cancel()
        signal.signal(signal.SIGINT, on_interrupt)
    if own := addresses.facing_the_coordinator(process):
        _keep_gloo_on(own)


def reserve_stdout(discard_the_rest: bool) -> None:
    """Gloo announces every connection on standard output, and NCCL logs there. Only Python keeps writing to it."""
    if sys.stdout is not sys.__stdout__ or sys.stdout is None:
        return
    sys.stdout.flush()
    sys.stdout = os.fdopen(os.dup(1), "w", buffering=1, encoding=sys.stdout.encoding, errors=sys.stdout.errors)
    os.dup2(os.open(os.devnull, os.O_WRONLY) if discard_the_rest else 2, 1)


def _give_up(process: Process, seconds: float) -> None:
    try:
        socket.create_connection(process.address, timeout=2).close()
        cause = "It is listening, so another process is late, has failed, or was given another address"
    except OSError as error:
        cause = f"It cannot be reached from here ({error.strerror or error}); see whether rank 0 has started"
    to_stderr(
        f"error: {process.name}: the {process.count} expected processes had not all joined the coordinator at "
        f"{process.coordinator} after {seconds:g} s. {cause}. To wait longer, raise cluster.startup_timeout_s."
    )
    os._exit(1)  # The main thread is blocked inside XLA.


def _keep_gloo_on(address: str) -> None:
    """Gloo listens wherever the host's name points, and JAX has no public setting for it."""
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax

    def cpu_client() -> Any:
        client = distributed.global_state.client
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(client, hostname=address))

    xla_bridge.register_backend_factory("cpu", cpu_client, priority=0, fail_quietly=False)


@functools.cache
def _gatherer() -> tuple[NamedSharding, Callable[[jax.Array], jax.Array]]:
    """One device of each process, which works even when they disagree on how many they have."""
    first = {device.process_index: device for device in reversed(jax.devices())}
    mesh = Mesh(np.array([first[rank] for rank in sorted(first)]), ("process",))
    everywhere = NamedSharding(mesh, PartitionSpec())
    return NamedSharding(mesh, PartitionSpec("process")), jax.jit(lambda rows: rows, out_shardings=everywhere)


def _gather_rows(row: np.ndarray) -> jax.Array:
    """Every process's `row`, stacked by rank."""
    sharding, replicate = _gatherer()
    return replicate(jax.make_array_from_process_local_data(sharding, row[None]))


def gather(value: Any) -> list[Any]:
    """Every process's JSON-able `value`, by rank. All must call it, so it is also a barrier."""
    text = json.dumps(value).encode()
    if jax.process_count() == 1:
        return [json.loads(text)]
    longest = int(np.asarray(_gather_rows(np.array([len(text)], np.int32))).max())
    # Few distinct widths mean few compilations.
    padded = np.frombuffer(text.ljust(max(4096, 1 << longest.bit_length())), np.uint8)
    return [json.loads(row.tobytes()) for row in np.asarray(_gather_rows(padded))]


def all_processes() -> Team:
    return Team(jax.process_index(), jax.process_count(), gather, name_ranks)


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """Bad input that only some processes meet, such as a file missing on one host, stops them all."""
    problem = None
    try:
        yield
    except InputError as error:
        problem = str(error)
    all_processes().settle(problem)


@functools.cache
def hosts() -> list[str]:
    """Each rank's host name. The first call gathers them, so every process must make it."""
    return gather(socket.gethostname())


def name_ranks(ranks: list[int]) -> str:
    names = [f"rank {rank} on {hosts()[rank]}" for rank in ranks[:4]]
    return ", ".join(names) + (f" and {len(ranks) - 4} more" if len(ranks) > 4 else "")


def check_agreement(facts: dict[str, Any]) -> None:
    """Raises on every process unless all hold the same facts, naming those that differ from the majority."""
    everyone = [_flatten(theirs) for theirs in gather(facts)]
    lines = []
    for key in dict.fromkeys(key for theirs in everyone for key in theirs):
        holders: dict[str, list[int]] = {}
        for rank, theirs in enumerate(everyone):
            holders.setdefault(theirs.get(key, "missing"), []).append(rank)
        if len(holders) > 1:
            sides = sorted(holders.items(), key=lambda side: len(side[1]))
            lines.append(f"  {key} is " + ", but ".join(f"{value} for {name_ranks(ranks)}" for value, ranks in sides))
    if lines:
        shown = "\n".join(lines[:_MOST_DIFFERENCES_SHOWN])
        raise InputError(f"the processes disagree. Give each the same command, files and installation.\n{shown}")


def _flatten(value: Any, path: str = "") -> dict[str, str]:
    if not (isinstance(value, dict | list) and value):
        return {path: json.dumps(value, ensure_ascii=False)}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: leaf for name, item in items for key, leaf in _flatten(item, f"{path}.{name}".lstrip(".")).items()}
