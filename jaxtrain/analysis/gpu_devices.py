"""Descriptions of GPUs. With the `cuda` extra, XLA compiles for one of these with no GPU and no driver."""

import importlib.util
from typing import Any, NamedTuple

from jaxtrain.errors import InputError, suggest
from jaxtrain.files.reading.yaml_file import parse_yaml
from jaxtrain.job.xla import not_set_by_user

GPUS_PER_HOST = 8


class Described(NamedTuple):
    """The figures in which XLA's descriptions of GPUs differ."""

    name: str
    capability: int
    cores: int
    fpus_per_core: int
    clock_ghz: float
    shared_memory_kib: int
    l2_cache_mib: float
    bandwidth: int
    memory_bytes: int
    links: int


# The SXM modules. The H100's figures are XLA's own; the others' are from NVIDIA's data sheets.
GPUS = {
    "h100": Described("NVIDIA H100 80GB HBM3", 9, 132, 128, 1.98, 228, 50, 3352320000000, 84942979072, 18),
    "h200": Described("NVIDIA H200", 9, 132, 128, 1.98, 228, 50, 4800000000000, 150000000000, 18),
    "a100": Described("NVIDIA A100-SXM4-80GB", 8, 108, 64, 1.41, 164, 40, 2039000000000, 85040000000, 12),
    "b200": Described("NVIDIA B200", 10, 148, 128, 1.965, 228, 126.5, 7700000000000, 191450000000, 18),
}


def description(gpu: Described) -> str:
    shared, features = gpu.shared_memory_kib * 1024, "feature_extension: ACCELERATED_FEATURES" * (gpu.capability >= 9)
    return f"""
        gpu_device_info {{
          threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
          shared_memory_per_block: 49152 shared_memory_per_block_optin: {shared - 1024}
          shared_memory_per_core: {shared} l2_cache_size: {int(gpu.l2_cache_mib * 2**20)}
          core_count: {gpu.cores} fpus_per_core: {gpu.fpus_per_core} clock_rate_ghz: {gpu.clock_ghz}
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
          memory_bandwidth: {gpu.bandwidth} device_memory_size: {gpu.memory_bytes}
          registers_per_core_limit: 65536 registers_per_block_limit: 65536
          cuda_compute_capability {{ major: {gpu.capability} {features} }}
          runtime_version: "12.9.0" compile_time_toolkit_version: "12.9.0" driver_version: "12.9.0"
          dnn_version: "9.26.1" reserved_shared_memory_per_block: 1024 max_blocks_per_multiprocessor: 32
          thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64 mem_clock_ghz: 2.619
          device_interconnect_info {{ active_links: {gpu.links} }}
        }}
        platform_name: "CUDA"
        dnn_version_info {{ major: 9 minor: 26 }}
        runtime_version {{ major: 12 minor: 9 }}
        device_description_str: "{gpu.name}"
    """


def has_cuda_plugin() -> bool:
    return any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13))


def check_has_compiler(flag: str) -> None:
    if not has_cuda_plugin():
        raise InputError(
            f"{flag} needs XLA's GPU compiler, though no GPU. "
            "Install the cuda extra: pip install '.[cuda]' in jaxtrain's folder."
        )


def described_devices(target: str, count: int) -> list[Any]:
    """`count` devices that programs can be compiled for, but not run on."""
    if target not in GPUS:
        raise InputError(f"--target {target} is not a GPU that jaxtrain can compile for. {suggest(target, GPUS)}")
    check_has_compiler(f"--target {target}")
    from jax.experimental import topologies

    hosts = -(-count // GPUS_PER_HOST)
    # NVLink domains × hosts in each × GPUs in each. XLA's scheduler uses this to guess each collective's time.
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=description(GPUS[target]), topology=f"{hosts}x1x{min(count, GPUS_PER_HOST)}"
    )
    return topology.devices[:count]


def compiler_options(flags: dict[str, str]) -> dict[str, Any]:
    """A run's XLA flags as options of one compilation, less those that the user's `XLA_FLAGS` sets."""
    return {name: parse_yaml(value, name) for name, value in not_set_by_user(flags).items()}
