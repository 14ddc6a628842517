"""Starting JAX: the platform, the compile cache, simulated devices and their order in the mesh.

JAX is imported only inside functions, since a command's `--help` imports this file.
"""

import importlib.metadata
import importlib.util
import math
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jaxtrain import __version__
from jaxtrain.config import Config, MeshShape, check_layout, resolve
from jaxtrain.errors import InputError
from jaxtrain.job import compile_cache, elasticity, host_memory, launchers, xla
from jaxtrain.job.cpu_memory import keep_freed_memory
from jaxtrain.job.launchers import Process
from jaxtrain.settings.cluster import ClusterConfig

Notify = Callable[[str], None]

# XLA starts a thread for each simulated device.
MOST_SIMULATED_DEVICES = 4096
_GPU_FILES = ("/dev/nvidia0", "/dev/nvidiactl", "/dev/kfd")
_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy", "tokenizers")


def _to_stderr(message: str) -> None:
    print(message, file=sys.stderr)


def start(
    config: Config, platform: str | None = None, notify: Notify = _to_stderr, process: Process | None = None
) -> Config:
    """Starts JAX for this config and returns it resolved. Only rank 0 calls `notify`."""
    process = process or launchers.find_process()
    notify = notify if process.rank == 0 else lambda message: None
    platform = choose_platform(platform)
    simulated = _simulated_count(config.mesh, process.count) if platform == "cpu" else 0
    if config.mesh.is_concrete:
        check_layout(config)
    elif simulated and not config.mesh.auto:
        resolve(config, simulated)

    if platform == "gpu" and config.train.deterministic:
        _ask_for_determinism()
    if platform == "gpu":
        _reserve_host_memory(config, process)
    available = connect(platform, process, config.cluster, simulated // process.count, notify)
    if process.count > 1:
        from jaxtrain.job import coordination

        coordination.check_agreement(
            {"installed": versions(), "devices": _local_kinds(), **config.model_dump(mode="json")}
        )
    count = simulated or len(available)
    given, config = config, elasticity.fitted(config, count, available[0], notify)
    if warning := elasticity.shrinking_warning(given, count, available[0], process):
        notify(warning)
    if simulated > 1:
        notify(f"No accelerator in use: simulating {simulated} devices on the CPU.")
    if warning := crossing_warning(config.mesh.tp, [node_of(device) for device in ordered(config)]):
        notify(warning)
    return config


def connect(
    platform: str, process: Process, settings: ClusterConfig, cpu_devices: int, notify: Notify = _to_stderr
) -> list[Any]:
    """Starts JAX on a platform from `choose_platform`, joins the job, and returns all its devices."""
    gpus = launchers.own_gpus(process) if platform == "gpu" else None
    if platform == "gpu":
        xla.configure_gpus()
    elif platform == "cpu":
        keep_freed_memory()
    import jax

    compile_cache.configure(platform, process.count, notify)
    if platform == "cpu" and process.count > 1:
        xla.drop_source_locations()
    if platform == "cpu":
        _ask_for_cpu_devices(cpu_devices, exactly=process.count > 1)
    elif jax.config.values["jax_platforms"] == "cpu":
        jax.config.update("jax_platforms", "")
    if process.count > 1 and not jax.distributed.is_initialized():
        from jaxtrain.job import coordination

        notify(process.describe())
        coordination.reserve_stdout(discard_the_rest=platform == "cpu")
        coordination.join(process, settings, gpus)
        _devices_of(platform, cpu_devices)
        coordination.hosts()
    return _devices_of(platform, cpu_devices)


def simulate(count: int) -> list[Any]:
    """`count` CPU devices, whatever hardware this machine has."""
    _check_can_simulate(count)
    return connect("cpu", Process(), ClusterConfig(), count)[:count]


def ordered(config: Config) -> list[Any]:
    """The mesh's devices, node by node, so that its innermost axis stays inside a node where it can."""
    import jax

    return by_node(jax.devices())[: config.mesh.devices]


def by_node(devices: Sequence[Any]) -> list[Any]:
    """A launcher may deal ranks out to the hosts in turn, so JAX's own order can scatter a node."""
    return sorted(devices, key=lambda device: (node_of(device), device.process_index, device.id))


def node_of(device: Any) -> int:
    """The lowest rank on the device's host. On the CPU, each process stands for a node."""
    if device.platform == "cpu" or device.process_index == 0:
        return device.process_index
    from jaxtrain.job import coordination

    return coordination.hosts().index(coordination.hosts()[device.process_index])


def groups_stay_inside_nodes(size: int, nodes: Sequence[int]) -> bool:
    """Of groups of `size` neighbours. `nodes` holds the node of each device, in the mesh's order."""
    return all(len(set(nodes[first : first + size])) == 1 for first in range(0, len(nodes), size))


def crossing_warning(tp: int, nodes: Sequence[int]) -> str | None:
    if groups_stay_inside_nodes(tp, nodes):
        return None
    fits = math.gcd(tp, *(nodes.count(node) for node in set(nodes)))
    return f"warning: tp={tp} crosses nodes, so every layer waits for the network. tp={fits} would stay inside one."


def choose_platform(asked: str | None) -> str:
    """`cpu`, `gpu` or `tpu`. A job that was meant for accelerators never falls back to the CPU in silence."""
    listed = os.environ.get("JAX_PLATFORMS", "").split(",")[0].strip().lower()
    if asked or listed:
        return asked or (listed if listed in ("cpu", "tpu") else "gpu")
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not hidden and any(Path(file).exists() for file in _GPU_FILES):
        return "gpu"
    if importlib.util.find_spec("libtpu"):
        return "tpu"
    if scheduler := launchers.scheduler(os.environ):
        raise InputError(
            f"this job runs under {scheduler} but has no accelerator. Ask {scheduler} for GPUs, "
            "or add --platform cpu to run on the CPU."
        )
    return "cpu"


def versions() -> dict[str, str]:
    """Of everything that decides a run's numbers."""
    python = ".".join(map(str, sys.version_info[:2]))
    return {"jaxtrain": __version__, "python": python} | {name: importlib.metadata.version(name) for name in _PACKAGES}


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


def _ask_for_cpu_devices(count: int, exactly: bool) -> None:
    import jax

    jax.config.update("jax_platforms", "cpu")
    if exactly or count > max(jax.config.values["jax_num_cpu_devices"], 1):
        xla.add_xla_flags(xla.CPU_FLAGS)
        try:
            jax.config.update("jax_num_cpu_devices", count)
        except RuntimeError:
            return  # JAX has started already. `_devices_of` says whether it has enough.


def _devices_of(platform: str, cpu_devices: int) -> list[Any]:
    import jax

    try:
        devices = jax.devices(platform)
    except (RuntimeError, AssertionError) as error:  # JAX asserts when JAX_PLATFORMS names only absent devices.
        if platform == "cpu":
            raise
        advice = "Check the driver and install jaxtrain[cuda]" if platform == "gpu" else "Install jax[tpu]"
        cause = str(error) or "it finds none"
        raise InputError(
            f"JAX cannot use a {platform.upper()} here ({cause}). {advice}, or add --platform cpu to run on the CPU."
        ) from None
    if jax.default_backend() != platform:
        raise InputError(f"JAX has already started on the {jax.default_backend().upper()}. Start a new process.")
    if len(devices) < cpu_devices:
        raise InputError(
            f"the mesh needs {cpu_devices} devices, but JAX has already started with {len(devices)}. Start a new "
            f"process, and call jaxtrain.engine.devices.simulate({cpu_devices}) before anything else uses JAX."
        )
    return devices


def _local_kinds() -> str:
    import jax

    return f"{jax.local_device_count()} × {jax.local_devices()[0].device_kind}"
