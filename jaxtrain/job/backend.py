"""Starting JAX: the platform, the compile cache, and the devices' order in the mesh.

JAX is imported only inside functions, since a command's `--help` imports this file.
"""

import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxtrain import __version__
from jaxtrain.errors import InputError
from jaxtrain.job import compile_cache, launchers, xla
from jaxtrain.job.cpu_memory import keep_freed_memory
from jaxtrain.job.launchers import Process
from jaxtrain.settings.cluster import ClusterConfig
from jaxtrain.settings.run import Config
from jaxtrain.text import Notify, to_stderr

_GPU_FILES = ("/dev/nvidia0", "/dev/nvidiactl", "/dev/kfd")
_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy", "tokenizers")


def connect(
    platform: str, process: Process, settings: ClusterConfig, cpu_devices: int, notify: Notify = to_stderr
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
    if platform == "cpu" and len(devices) < cpu_devices:
        raise InputError(
            f"the mesh needs {cpu_devices} devices, but JAX has already started with {len(devices)}. Start a new "
            f"process, and call jaxtrain.engine.devices.simulate({cpu_devices}) before anything else uses JAX."
        )
    return devices


def local_kinds() -> str:
    import jax

    return f"{jax.local_device_count()} × {jax.local_devices()[0].device_kind}"
