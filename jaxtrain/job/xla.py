"""The flags and compiler options that jaxtrain gives XLA, and its detours around faults of particular JAX versions.

Flags go into `XLA_FLAGS` and hold for the process. Options go to one compilation. The user's own `XLA_FLAGS` win
over both.
"""

import importlib.metadata
import os
import re
import sys
from typing import Any

# Read without importing JAX, which `--help` does without.
JAX_VERSION = tuple(int(part) for part in importlib.metadata.version("jax").split(".")[:2])

NO_TIMEOUT_S = 2_000_000  # Beyond the longest `cluster.stall_timeout_s`.
# An unknown flag aborts the process, so each must exist in every supported JAX; a test tries them.
GPU_FLAGS = {
    "xla_gpu_enable_latency_hiding_scheduler": "true",
    "xla_gpu_enable_highest_priority_async_stream": "true",
    # Plain matmuls go to cuBLAS, which spares the compiler Triton's autotuning.
    "xla_gpu_enable_triton_gemm": "false",
    # One gather a layer: apart, each waits for the last use of the buffer that it refills, and most stay exposed.
    "xla_gpu_all_gather_combine_threshold_bytes": str(2**33),
    "xla_gpu_enable_all_gather_combine_by_dim": "false",
    # One transfer a hop of the ring: of several in a row, only the last is overlapped.
    "xla_gpu_collective_permute_combine_threshold_bytes": str(2**33),
    # Gradients stay apart, so that each is reduced while the next is computed.
    "xla_gpu_reduce_scatter_combine_threshold_bytes": str(2**20),
    "xla_gpu_dot_merger_threshold_mb": "0",
    # XLA overcounts a loop's buffers. Believing memory short, it gives up all overlap and repeats collectives.
    "xla_gpu_memory_limit_slop_factor": "300",
}
# By default XLA aborts a process whose GPUs reach a collective's first call 40 s apart, or a program's start 30 s
# apart. A stage of a pipeline can wait longer than that, and `cluster.stall_timeout_s` ends a real hang.
GPU_TIMEOUT_FLAGS = {
    "xla_gpu_first_collective_call_terminate_timeout_seconds": str(NO_TIMEOUT_S),
    "xla_gpu_executable_terminate_timeout": str(NO_TIMEOUT_S),
}
# No kernel that sums in the order in which its threads finish, and no choice of kernel by a timing.
DETERMINISTIC_FLAGS = {"xla_gpu_deterministic_ops": "true", "xla_gpu_autotune_level": "0"}
# Simulated devices are threads: with many on few busy cores, the last may reach a collective minutes late.
CPU_FLAGS = {
    "xla_cpu_collective_call_warn_stuck_timeout_seconds": "600",
    "xla_cpu_collective_call_terminate_timeout_seconds": "3600",
}
# JAX's default leaves a quarter of each GPU unused. NCCL and cuDNN need some of the rest.
GPU_MEMORY_FRACTION = 0.92

COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {
        # It spares a copy of the optimizer's state at every step. But with it JAX 0.12 drops copies that some ZeRO-3
        # layouts need, and computes a wrong loss.
        "xla_cpu_copy_insertion_use_region_analysis": JAX_VERSION < (0, 11),
        # This pass would move work out of `loops.when`, to run whatever the condition.
        "xla_disable_hlo_passes": "while-loop-invariant-code-motion",
        # The default of 256 bits leaves half of each AVX-512 register idle in softmax and the optimizer.
        "xla_cpu_prefer_vector_width": 512,
        # The higher levels compile for longer, for a step that is no faster in fp32.
        "xla_backend_optimization_level": 1,
    },
}
# This fusion lets cuBLAS work inside a stack. But in a loop, JAX 0.11 then runs four of a layer's matmuls twice.
_SLICE_FUSION = ["xla_gpu_enable_dynamic_slice_fusion"] * (JAX_VERSION == (0, 11))
COMPILER_OPTIONS["gpu"] = dict.fromkeys(_SLICE_FUSION, False)
UNROLLED_OPTIONS = dict.fromkeys(_SLICE_FUSION, True)
# By default, a norm's 1 / √x starts from a guess that differs between makes of CPU, and can be off by twice as much.
# 16-bit runs keep the default: their rounding is far coarser, and the option could bar a CPU's bf16 instructions.
CPU_FP32_OPTIONS = {"xla_cpu_enable_platform_dependent_math": False}
# For a program whose memory is read but which never runs: its buffers are assigned before the code is optimised.
UNOPTIMISED = {"xla_backend_optimization_level": 0}


def compiler_options(platform: str, precision: str) -> dict[str, Any]:
    """What the step is compiled with."""
    exact = CPU_FP32_OPTIONS if (platform, precision) == ("cpu", "fp32") else {}
    return not_set_by_user(COMPILER_OPTIONS.get(platform, {}) | exact)


def gpu_flags(deterministic: bool) -> dict[str, str]:
    """Those that bear on compiling."""
    return GPU_FLAGS | (DETERMINISTIC_FLAGS if deterministic else {})


def configure_gpus() -> None:
    """Call before JAX starts."""
    add_xla_flags(GPU_FLAGS | GPU_TIMEOUT_FLAGS)
    if not {"XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"} & os.environ.keys():
        os.environ["XLA_CLIENT_MEM_FRACTION"] = str(GPU_MEMORY_FRACTION)


def drop_source_locations() -> None:
    """For a CPU job of several processes. Other jobs keep the locations, which profiles show.

    JAX 0.12.1 matches CPU collectives by a fingerprint that covers source paths and stack frames. Processes that
    differ in those would wait for each other for ever.
    """
    import jax

    jax.config.update("jax_traceback_in_locations_limit", 0)


def has_started() -> bool:
    """Whether JAX has fixed its devices and read the flags. It has no public way to ask that does not start it."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    return bool(bridge and bridge.backends_are_initialized())


def cpu_devices_asked_for() -> int:
    """How many CPU devices the user's environment asks JAX for, or 0."""
    flag = re.search(r"--xla_force_host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    asked = os.environ.get("JAX_NUM_CPU_DEVICES") or (flag[1] if flag else "")
    return int(asked) if asked.isdecimal() else 0


def add_xla_flags(flags: dict[str, str]) -> None:
    """Adds to `XLA_FLAGS` those that the user has not set."""
    given = os.environ.get("XLA_FLAGS", "").strip()
    if given and not given.startswith("-"):
        return  # XLA reads this as the name of a file of flags.
    ours = [f"--{name}={value}" for name, value in not_set_by_user(flags).items()]
    os.environ["XLA_FLAGS"] = " ".join([*ours, given]).strip()


def not_set_by_user(flags: dict[str, Any]) -> dict[str, Any]:
    names = set(re.findall(r"--(?:no)?(\w+)", os.environ.get("XLA_FLAGS", "")))
    return {name: value for name, value in flags.items() if name not in names}
