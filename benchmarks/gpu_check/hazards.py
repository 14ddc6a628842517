"""What goes wrong only on a GPU, and only at a run's size: long sums, workspaces, pinned memory and a full pool."""

import os
import resource
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.gpu_check import commands, machine, samples, steps
from benchmarks.gpu_check.job import Context, Unavailable
from benchmarks.gpu_check.models import COMMON, DENSE, LAYERS_OF_8B
from benchmarks.real_cudnn import workspaces
from jaxtrain import planner
from jaxtrain.config import load_config, resolve
from jaxtrain.engine.starting import host_memory
from jaxtrain.kernels import fp8
from jaxtrain.kernels.attention import Use
from jaxtrain.planner.hardware.profiles import HEADROOM

GIB = 2**30
# Rounding the result to bf16 leans neither way. Sums of 14 bits lose 7% over 64k tokens.
MOST_SHRINKAGE = 5e-3
OFFLOAD_LOSS_TOLERANCE = 2e-3


def sums_and_workspaces(context: Context) -> None:
    device = machine.start(context)
    tokens = context.size(2**16, 2**10)
    with context.result(f"FP8 weight gradient, summed over {tokens:,} tokens") as facts:
        facts["shrinkage"] = shrinkage(tokens, context.size(512, 32))
        facts["ok"] = abs(facts["shrinkage"]) <= MOST_SHRINKAGE
    for name, call in workspaces.CALLS.items():
        with context.result(f"cuDNN's workspace, {name}") as facts:
            machine.attention_kernel("cudnn", Use("bfloat16", call.head_dim, call.value_dim, True))
            compiled, priced = workspaces.compiled_and_priced(call, device, packed=True, deterministic=False)
            facts |= {"gib": compiled / GIB, "priced_gib": priced / GIB, "ok": workspaces.agree(compiled, priced)}


def shrinkage(tokens: int, width: int) -> float:
    """Of a gradient whose terms lean one way, as a real one's do, beside the exact sum of the same FP8 numbers."""
    x, noise, w = samples.normal((tokens, width), (tokens, width), (width, width))
    d_out = noise + 0.1 * x
    found = jax.jit(lambda x, w, d_out: jax.vjp(lambda w: fp8.matmul(x, w, "tensor"), w)[1](d_out)[0])(x, w, d_out)
    # Outside `jit`, since XLA may drop a rounding that is undone at once.
    rounded = (fp8.round_tensor(*each).astype(jnp.float32) for each in ((x, fp8.E4M3), (d_out, fp8.E5M2)))
    exact = np.einsum("ti,ti->i", *(np.asarray(each, np.float64) for each in rounded))
    return float(1 - np.diag(np.asarray(found, np.float64)) @ exact / (exact @ exact))


def deterministic(context: Context, name: str) -> None:
    """Each of the two runs has a process of its own."""
    with context.result(f"{name} deterministic run") as facts:
        facts |= commands.run(context, f"{LAYERS_OF_8B.of(context)} train.deterministic=true", "dp=1")
        if name == "second":
            facts["ok"] &= facts["losses"] == context.earlier("first deterministic run").get("losses")


def offloaded(context: Context, offload: str) -> None:
    settings = f"{LAYERS_OF_8B.of(context)} train.recompute=full train.offload={offload}"
    with context.result(f"train.offload={offload}") as facts:
        facts |= commands.run(context, settings, "dp=1")
        facts["host_gib"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        if offload != "none" and "losses" in (plain := context.earlier("train.offload=none")):
            comparison = steps.beside(facts, plain, OFFLOAD_LOSS_TOLERANCE)
            facts |= comparison | {"ok": facts["ok"] and comparison["ok"]}
            if pool := os.environ.get(host_memory.LIMIT):
                facts |= {"pool_gib": float(pool), "added_host_gib": facts["host_gib"] - plain["host_gib"]}
                # The GPU's pool, and the process's for staging.
                facts["ok"] &= facts["added_host_gib"] <= 2 * float(pool) + 1


def full_pool(context: Context) -> None:
    """The step that leaves the allocator the least room that a plan may leave, with evaluations in between."""
    with context.result("a step that fills the GPU") as facts:
        if not (profile := machine.facts(context)["profile"]):
            raise Unavailable("the planner has no profile of this GPU")
        settings, planned = _fullest(context, planner.load_cluster(profile))
        (held_out := Path(context.scratch, "held-out.txt")).write_text("Some words that the model has not seen. " * 200)
        facts |= commands.run(context, f"{settings} data.eval={held_out} train.eval_every=2", "dp=1")
        facts["planned_gib"] = planned / GIB
        if pool := jax.devices()[0].memory_stats():
            facts |= {"peak_gib": pool["peak_bytes_in_use"] / GIB, "pool_gib": pool["bytes_limit"] / GIB}
            facts["ok"] &= pool["peak_bytes_in_use"] - planned <= HEADROOM * pool["bytes_limit"]


def _fullest(context: Context, cluster: Any) -> tuple[str, int]:
    fitting = []
    for rows in range(1, context.size(64, 3)):
        settings = f"{DENSE.of(context)} train.recompute=none train.micro_batch={rows} train.global_batch={rows}"
        plan = planner.predict(resolve(load_config(*f"{COMMON} {settings}".split(), mesh="dp=1")), cluster)
        if not plan.fits:
            break
        fitting.append((settings, plan.peak_bytes))
    return fitting[-1]
