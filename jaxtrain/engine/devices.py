"""Starts JAX for a config, on real or simulated devices. JAX is imported late, so that `--help` stays quick."""

import math
import os
from collections.abc import Sequence
from typing import Any

from jaxtrain.config import Config, MeshShape, check_layout, resolve
from jaxtrain.engine.starting import elasticity, host_memory
from jaxtrain.errors import InputError
from jaxtrain.job import backend, launchers, xla
from jaxtrain.job.launchers import Process
from jaxtrain.settings.cluster import ClusterConfig
from jaxtrain.text import Notify, to_stderr

# XLA starts a thread for each simulated device.
MOST_SIMULATED_DEVICES = 4096


def simulate(count: int) -> list[Any]:
    """`count` CPU devices, whatever hardware this machine has."""
    _check_can_simulate(count)
    return backend.connect("cpu", Process(), ClusterConfig(), count)[:count]


def start(
    config: Config, platform: str | None = None, notify: Notify = to_stderr, process: Process | None = None
) -> Config:
    """Starts JAX for this config and returns it resolved. Only rank 0 calls `notify`."""
    process = process or launchers.find_process()
    notify = notify if process.rank == 0 else lambda message: None
    platform = backend.choose_platform(platform)
    simulated = _simulated_count(config.mesh, process.count) if platform == "cpu" else 0
    if config.mesh.is_concrete:
        check_layout(config)
    elif simulated and not config.mesh.auto:
        resolve(config, simulated)

    if platform == "gpu":
        if config.train.deterministic:
            _ask_for_determinism()
        _reserve_host_memory(config, process)
    available = backend.connect(platform, process, config.cluster, simulated // process.count, notify)
    if process.count > 1:
        from jaxtrain.job import coordination

        coordination.check_agreement(
            {"installed": backend.versions(), "devices": backend.local_kinds(), **config.model_dump(mode="json")}
        )
    count = simulated or len(available)
    given, config = config, elasticity.fitted(config, count, available[0], notify)
    if warning := elasticity.shrinking_warning(given, count, available[0], process):
        notify(warning)
    if simulated > 1:
        notify(f"No accelerator in use: simulating {simulated} devices on the CPU.")
    if warning := crossing_warning(config.mesh.tp, [backend.node_of(device) for device in backend.ordered(config)]):
        notify(warning)
    return config


def crossing_warning(tp: int, nodes: Sequence[int]) -> str | None:
    if backend.groups_stay_inside_nodes(tp, nodes):
        return None
    fits = math.gcd(tp, *(nodes.count(node) for node in set(nodes)))
    return f"warning: tp={tp} crosses nodes, so every layer waits for the network. tp={fits} would stay inside one."


def _ask_for_determinism() -> None:
    if not xla.has_started():
        xla.add_xla_flags(xla.DETERMINISTIC_FLAGS)
    given = os.environ.get("XLA_FLAGS", "").split()
    wanted = [f"--{name}={value}" for name, value in xla.DETERMINISTIC_FLAGS.items()]
    if missing := [flag for flag in wanted if flag not in given and flag.removesuffix("=true") not in given]:
        cause = "JAX has already started without that" if xla.has_started() else "your XLA_FLAGS say otherwise"
        raise InputError(
            f"train.deterministic needs {' '.join(missing)}, but {cause}. "
            "Start a new process with that in XLA_FLAGS, or set train.deterministic=false."
        )


def _reserve_host_memory(config: Config, process: Process) -> None:
    """JAX cannot be asked for its devices yet, so they are counted from the environment."""
    own = launchers.own_gpus(process)
    count, model = process.count * (len(own) if own else launchers.visible_gpus()), launchers.gpu_model()
    try:
        if config.mesh.auto:
            layouts = [row.config for row in elasticity.plan_for(config, count, "gpu", model or "").rows]
        else:
            layouts = [resolve(config, None if config.mesh.is_concrete else count)]
    except InputError:
        return  # It comes again once JAX has counted the devices, unless this count was wrong.
    if layouts:
        host_memory.reserve(layouts)


def _simulated_count(mesh: MeshShape, processes: int) -> int:
    """An axis of -1 gets as few devices as will do, unless the user has asked JAX for a number."""
    count = mesh.devices
    if not mesh.is_concrete:
        count = xla.cpu_devices_asked_for() * processes or math.lcm(count, processes)
    if count % processes:
        dp = mesh.dp * processes // math.gcd(count, processes)
        raise InputError(
            f"mesh {mesh} has {count} devices, which {processes} processes cannot share evenly. dp={dp} would work."
        )
    _check_can_simulate(count // processes)
    return count


def _check_can_simulate(count: int) -> None:
    if count > MOST_SIMULATED_DEVICES:
        raise InputError(
            f"the mesh has {count} devices, and one process simulates at most {MOST_SIMULATED_DEVICES}. "
            "Use a smaller dp; `jaxtrain plan` works at any size."
        )
