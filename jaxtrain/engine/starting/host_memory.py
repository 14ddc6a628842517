"""The pinned memory that `train.offload` takes on each host, which the compiler's figures leave out.

Left alone, XLA pins regions of doubling size, up to 64 GiB for each GPU. So a run asks for one region of the size
that its plan needs. XLA reads that size when JAX starts. Each process then pins as much again, to stage transfers.
"""

import math
import os
from collections.abc import Sequence
from pathlib import Path

from jaxtrain.config import Config
from jaxtrain.errors import InputError
from jaxtrain.job import launchers, xla
from jaxtrain.text import size

LIMIT, AT_ONCE = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "XLA_PJRT_GPU_HOST_MEMORY_PREALLOCATE"
GIB, XLAS_LIMIT_GIB = 2**30, 64


def reserve(layouts: Sequence[Config]) -> None:
    """Sizes the pool for the neediest of these resolved configs that the host can hold. The user's own size wins."""
    needs = [_needs(config) for config in layouts]
    held = [pinned for pinned, saved in needs if not _overfills_host(pinned, saved)]
    if not held:
        raise InputError(f"{_overfills_host(*needs[0])}. A layout with train.offload=none would work.")
    if max(held) and LIMIT not in os.environ and not xla.has_started():
        os.environ[LIMIT] = str(math.ceil(max(held) / GIB))
        os.environ.setdefault(AT_ONCE, "true")


def shortage(config: Config) -> str | None:
    """Why this host, with the pool that JAX was started with, cannot hold what a GPU run offloads."""
    pinned, saved = _needs(config)
    limit = GIB * float(os.environ.get(LIMIT, XLAS_LIMIT_GIB))
    # Regions that double can leave half of the pool unusable.
    usable = limit if os.environ.get(AT_ONCE, "").lower() in ("true", "1") else limit / 2
    if pinned > usable:
        return (
            f"train.offload needs {size(pinned)} of pinned memory a GPU. Start a new process with "
            f"{LIMIT}={math.ceil(pinned / GIB)} {AT_ONCE}=true"
        )
    return _overfills_host(pinned, saved)


def available_bytes(root: Path = Path("/")) -> float:
    """The host's memory, or the limit that Slurm or Kubernetes has put on this process's control groups."""
    limits: list[float] = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    mount, listing = root / "sys/fs/cgroup", root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, group = line.split(":", 2)
        # Version 2 of control groups names no controller.
        folder, name = (mount / "memory", "memory.limit_in_bytes") if controllers else (mount, "memory.max")
        files = (folder / each.relative_to("/") / name for each in (Path(group), *Path(group).parents))
        limits += [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdecimal()]
    return min(limits)


def _needs(config: Config) -> tuple[int, int]:
    """For each GPU: the pool, and the copy of the state that a save makes."""
    if config.train.offload == "none":
        return 0, 0
    from jaxtrain import planner

    plan = planner.predict(config, config.cluster.profile or "h100")
    return plan.pinned_bytes, plan.saved_bytes


def _overfills_host(pinned: int, saved: int) -> str | None:
    processes = launchers.find_process().local_count
    gpus, available = max(launchers.visible_gpus(), processes), available_bytes()
    if (needed := gpus * (pinned + saved) + processes * pinned) <= available:
        return None
    return f"train.offload needs {size(needed)} on a host with {gpus} GPUs, and it has {size(available)}"
