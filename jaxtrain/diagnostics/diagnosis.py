"""`diagnose`: checks a job's hosts, devices and storage, measures them, and describes them to the planner."""

import dataclasses
import os
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxtrain.diagnostics import measurements
from jaxtrain.diagnostics.kernel_timings import KernelTimings, Rates
from jaxtrain.diagnostics.measurements import TimedCollective
from jaxtrain.diagnostics.storage_check import check_storage
from jaxtrain.errors import InputError
from jaxtrain.files.paths import real_path
from jaxtrain.job import backend, coordination
from jaxtrain.job.faults import Watchdog
from jaxtrain.job.launchers import Process
from jaxtrain.planner import Cluster, cluster_for_device, load_cluster
from jaxtrain.settings.cluster import ClusterConfig
from jaxtrain.text import Notify

FORMAT_VERSION = 1
WITHIN, ACROSS, ALL = "within a node", "across nodes", "all devices"
# Slower than this share of the median is a straggler. Healthy GPUs of one kind differ by a few percent.
STRAGGLER_SHARE = 0.85
SMALLEST_MESSAGE = 1 << 12


@dataclasses.dataclass
class Diagnosis:
    """The same on every process."""

    platform: str
    versions: dict[str, str]
    hosts: list[dict[str, Any]]
    round_trip_s: float
    storage: list[dict[str, Any]]
    devices: list[dict[str, Any]]
    stragglers: list[str]
    transfers: list[TimedCollective]
    profile: Cluster
    problems: list[str]

    def to_json(self) -> dict[str, Any]:
        transfers = [
            dataclasses.asdict(transfer) | {"seconds": transfer.seconds, "bus_gbps": transfer.bus_gbps}
            for transfer in self.transfers
        ]
        profile = self.profile.model_dump(mode="json", exclude_none=True)
        return {"version": FORMAT_VERSION, **vars(self), "transfers": transfers, "profile": profile}


def diagnose(
    folders: Sequence[str | Path],
    platform: str | None,
    *,
    largest_mib: float | None,
    cpu_devices: int,
    settings: ClusterConfig,
    process: Process,
    notify: Notify,
) -> Diagnosis:
    """`cpu_devices` are simulated in each process when there is no accelerator. All processes must call this."""
    platform = backend.choose_platform(platform)
    found = backend.connect(platform, process, settings, cpu_devices, notify)
    found = backend.by_node(found)[: cpu_devices * process.count if platform == "cpu" else None]
    with Watchdog(process, settings.stall_timeout_s) as watchdog:

        def begin(activity: str) -> None:
            watchdog.doing(activity)
            notify(f"{activity.capitalize()}.")

        return _examine(found, process, folders, largest_mib, begin)


def _examine(
    found: list[Any], process: Process, folders: Sequence[str | Path], largest_mib: float | None, begin: Notify
) -> Diagnosis:
    platform = found[0].platform
    on_cpu = platform == "cpu"
    own = [device for device in found if device.process_index == process.rank]

    problems = []
    try:
        coordination.check_agreement({"installed": backend.versions(), "devices": f"{len(own)} × {own[0].device_kind}"})
    except InputError as disagreement:
        problems.append(str(disagreement))
    hosts = coordination.gather({"rank": process.rank, "host": coordination.hosts()[process.rank], "devices": len(own)})
    began = time.perf_counter()
    coordination.gather(None)
    round_trip_s = max(coordination.gather(time.perf_counter() - began))

    begin("checking storage")
    storage = [check_storage(real_path(folder), process.rank) for folder in folders]
    problems += [problem for folder in storage for problem in folder["problems"]]

    begin("measuring matmuls")
    speeds = [speed for theirs in coordination.gather([_measure_device(device) for device in own]) for speed in theirs]
    kernels = []
    if not on_cpu:
        begin("measuring other kernels")
        kernels = coordination.gather(KernelTimings(own[0]).measure())
    largest = int(coordination.gather(largest_mib or (4 if on_cpu else 1024))[0] * 2**20)
    nodes = [backend.node_of(device) for device in found]
    per_node = {nodes.count(node) for node in nodes}
    transfers = []
    if len(per_node) == 1:
        mesh = Mesh(np.array(found).reshape(-1, min(per_node)), ("node", "local"))
        transfers = _measure_collectives(mesh, largest, begin)
    else:
        problems.append(f"the nodes have unequal numbers of devices ({sorted(per_node)}), so no collective was run.")
    problems += dict.fromkeys(f"{t.kind} ({t.scope}) gave a wrong result." for t in transfers if not t.correct)

    stragglers = find_stragglers(speeds, transfers, coordination.hosts())
    # Simulated devices share their cores, so differences between them say nothing about the hardware.
    problems += [] if on_cpu else stragglers
    profile = make_profile(speeds, transfers, min(per_node), len(set(nodes)), kernels)
    return Diagnosis(
        platform, backend.versions(), hosts, round_trip_s, storage, speeds, stragglers, transfers, profile, problems
    )


def _measure_device(device: Any) -> dict[str, Any]:
    on_cpu = device.platform == "cpu"
    limit = (device.memory_stats() or {}).get("bytes_limit") if not on_cpu else None
    return {
        "rank": device.process_index,
        "host": coordination.hosts()[device.process_index],
        "device": device.local_hardware_id or 0,
        "kind": device.device_kind,
        "compute_capability": float(getattr(device, "compute_capability", 0)),
        "precision": "fp32" if on_cpu else "bf16",
        "tflops": measurements.matmul_tflops(device, *((512, jnp.float32) if on_cpu else (8192, jnp.bfloat16))),
        "memory_gbps": measurements.memory_gbps(device, 2**24 if on_cpu else 2**30),
        "memory_gib": (limit or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")) / 2**30,
    }


def _measure_collectives(mesh: Mesh, largest: int, begin: Notify) -> list[TimedCollective]:
    sizes = [SMALLEST_MESSAGE]
    while sizes[-1] < largest:
        sizes.append(min(32 * sizes[-1], largest))
    nodes, per_node = mesh.devices.shape
    scopes = [(WITHIN, ("local",), per_node > 1), (ACROSS, ("node",), nodes > 1)]
    transfers = []
    for scope, axes, exists in [*scopes, (ALL, ("node", "local"), per_node > 1 and nodes > 1)]:
        if exists:
            begin(f"measuring collectives ({scope})")
            transfers += [
                measurements.time_collective(mesh, scope, axes, kind, size)
                for kind in measurements.COLLECTIVES
                for size in sizes
            ]
    return transfers


def find_stragglers(speeds: list[dict[str, Any]], transfers: list[TimedCollective], hosts: list[str]) -> list[str]:
    usual = statistics.median_high(speed["tflops"] for speed in speeds)
    lines = [
        f"device {speed['device']} of rank {speed['rank']} on {speed['host']} multiplies at "
        f"{speed['tflops'] / usual:.0%} of the median speed."
        for speed in speeds
        if speed["tflops"] < STRAGGLER_SHARE * usual
    ]
    if inside := _by_size(transfers, WITHIN, "all_reduce"):
        seconds = inside[-1].seconds_by_process
        shares = {hosts[rank]: statistics.median_low(seconds) / time for rank, time in enumerate(seconds)}
        lines += [
            f"the links inside {host} carry {share:.0%} of the median bandwidth."
            for host, share in shares.items()
            if share < STRAGGLER_SHARE
        ]
    return lines


def make_profile(
    speeds: list[dict[str, Any]],
    transfers: list[TimedCollective],
    per_node: int,
    nodes: int,
    kernels: Sequence[tuple[Rates, list[str]]] = (),
) -> Cluster:
    """The slowest device sets a step's pace, so the profile holds its figures. `kernels` has one entry a process."""
    kind, precision = speeds[0]["kind"], speeds[0]["precision"]
    tflops, bandwidth, memory = (min(speed[key] for speed in speeds) for key in ("tflops", "memory_gbps", "memory_gib"))
    known = cluster_for_device(kind)
    base = known or load_cluster("h100")
    if known:
        gpu: dict[str, Any] = {}
        shares = {"matmul": tflops / known.gpu.tflops[precision], "memory": bandwidth / known.gpu.memory_gbps}
    else:
        peaks = dict.fromkeys(base.gpu.tflops, tflops)
        gpu = {"tflops": peaks, "memory_gbps": bandwidth, "memory_gib": memory, "usable_memory": 1}
        shares = {"matmul": 1, "memory": 1}
    if capability := speeds[0].get("compute_capability"):
        gpu["compute_capability"] = capability
    network, assumed = {}, []
    rates = _slowest([theirs for theirs, _ in kernels]) | {"matmul_tflops": tflops, "memory_gbps": bandwidth}
    if failed := sorted({name for _, theirs in kernels for name in theirs}):
        assumed.append(f" These did not run, and keep their assumed rates: {', '.join(failed)}.")
    for scope, prefix in ((WITHIN, "node"), (ACROSS, "cross")):
        if gathers := _by_size(transfers, scope, "all_gather"):
            network[f"{prefix}_gbps"] = max(transfer.bus_gbps for transfer in gathers)
            network[f"{prefix}_latency_us"] = 1e6 * gathers[0].seconds / (gathers[0].ranks - 1)
            rates[f"{prefix}_collective_us"] = 1e6 * gathers[0].seconds
        else:
            assumed.append(f" The network {scope} was not measured, and is that of the {base.name} profile.")
    if exchanges := _by_size(transfers, WITHIN, "all_to_all"):
        reached = max(transfer.bus_gbps for transfer in exchanges)
        rates["all_to_all_share"] = min(reached / network.get("node_gbps", base.network.node_gbps), 1)
    return base.replace(
        name="measured",
        source=f"Measured by jaxtrain doctor on {nodes} × {per_node} × {kind}.{''.join(assumed)}",
        gpus_per_node=per_node,
        kernels=_rounded(rates),
        **_rounded({"gpu": gpu, "network": network, "efficiency": {key: min(x, 1) for key, x in shares.items()}}),
    )


def _slowest(measured: list[Rates]) -> Rates:
    names = {name for rates in measured for name in rates}
    worst = {name: max if name.endswith("_us") else min for name in sorted(names)}
    return {name: pick(rates[name] for rates in measured if name in rates) for name, pick in worst.items()}


def _by_size(transfers: list[TimedCollective], scope: str, kind: str) -> list[TimedCollective]:
    return sorted((t for t in transfers if (t.scope, t.kind) == (scope, kind)), key=lambda transfer: transfer.bytes)


def _rounded(figures: dict[str, Any]) -> dict[str, Any]:
    return {key: _rounded(x) if isinstance(x, dict) else float(f"{x:.4g}") for key, x in figures.items()}
