"""Starting JAX as a run does, and what this machine has."""

import dataclasses
import importlib.metadata
import json
import os
import platform
from pathlib import Path
from typing import Any

import jax

from benchmarks.gpu_check.job import Context, Unavailable
from jaxtrain import planner
from jaxtrain.config import load_config, resolve
from jaxtrain.engine import devices
from jaxtrain.errors import InputError
from jaxtrain.kernels.attention import Use
from jaxtrain.kernels.cudnn_sizes import HOPPER
from jaxtrain.methods import attention, experts
from jaxtrain.methods.lineup import Contest, Lineup

NOTED_PACKAGES = ("jax", "flax", "optax", "orbax", "numpy", "grain", "torch", "triton", "tokamax", "nvidia-cu")


def start(context: Context) -> Any:
    """The device to check, with the XLA flags and the compile cache that a run gets."""
    devices.start(load_config(mesh="dp=1"), context.platform)
    return jax.devices()[0]


def describe(context: Context) -> None:
    load_config("model.preset=llama3-1b", *context.changes)  # A mistyped setting stops everything, and at once.
    try:
        device = start(context)
    except InputError as error:
        cause = str(error).partition("). ")[0]
        raise InputError(f"{cause}). Without a GPU, --rehearse and `make gpu-compile` check what they can.") from None
    names = sorted({each.name for each in importlib.metadata.distributions() if each.name})
    cluster = planner.cluster_for_device(device.device_kind)
    found = {
        "device": device.device_kind,
        "count": jax.device_count(),
        "compute_capability": getattr(device, "compute_capability", None),
        "profile": "h100" if context.rehearsal else cluster and cluster.name,
        "runtime": device.client.platform_version,
        "python": platform.python_version(),
        "packages": {name: importlib.metadata.version(name) for name in names if name.startswith(NOTED_PACKAGES)},
        "xla_flags": os.environ.get("XLA_FLAGS", ""),
    }
    Path(context.scratch, "machine.json").write_text(json.dumps(found))


def peak_flops() -> float | None:
    """The data sheet's, in bf16."""
    cluster = planner.cluster_for_device(jax.devices()[0].device_kind)
    return cluster.peak_flops("bf16") if cluster else None


def capability() -> float:
    """A rehearsal goes by Hopper's limits."""
    return float(getattr(jax.devices()[0], "compute_capability", HOPPER))


def method_of(contest: Contest, name: str) -> Any:
    """Raises `Unavailable` only where the method is known not to run. Any other trouble is a failure."""
    (method,) = (each for each in contest.methods if each.name == name)
    if method.limit:
        raise Unavailable(f"it {method.limit}")
    if method is contest.twin or jax.devices()[0].platform == "gpu":
        return method.build()
    if name != "pallas":
        raise Unavailable("it needs a GPU")
    return dataclasses.replace(method.build(), interpret=True)


def attention_kernel(name: str, use: Use) -> Any:
    return method_of(attention.contest([use], capability(), deterministic=False), name)


def grouped_matmul(name: str, precision: str, k: int, n: int) -> Lineup:
    """With that method, for matrices of k × n."""
    settings = f"model.preset=qwen3-30b-a3b model.hidden={k} model.mlp={n} train.precision={precision}"
    config = resolve(load_config(*settings.split(), f"train.grouped_matmul={name}", mesh="dp=1"))
    return Lineup(grouped_matmul=method_of(experts.grouped_matmul_contest(config, capability()), name))


def facts(context: Context) -> dict[str, Any]:
    """What `describe` found, for a job that must not start JAX itself."""
    return json.loads(Path(context.scratch, "machine.json").read_text())
