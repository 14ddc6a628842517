"""The fused recurrences beside their twin: how far they differ, and how long each takes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.gpu_check import machine, rates, samples
from benchmarks.gpu_check.job import Context, Unavailable
from jaxtrain.kernels.recurrence_uses import LinearUse, with_kernel
from jaxtrain.methods import libraries, recurrences
from jaxtrain.methods.attention_check import TOLERANCE

# Those of qwen3.5-35b-a3b and nemotron3-nano.
USES = {"delta rule": LinearUse(True, False, 16, 32, 128, 128), "Mamba-2": LinearUse(False, False, 8, 64, 128, 64)}


def fused(context: Context) -> None:
    machine.start(context)
    for name, use in USES.items():
        with context.result(f"pallas {name} beside chunks") as facts:
            if missing := libraries.lacks_triton():
                raise Unavailable(missing)
            from jaxtrain.kernels.pallas_recurrence import PallasRecurrence

            kernel = PallasRecurrence(interpret=context.platform == "cpu")
            use = context.size(use, use._replace(key_heads=1, heads=2, key_width=8, value_width=8))
            errors = jax.jit(functools.partial(recurrences.errors_of, use, kernel))(*recurrences.samples_for(use))
            facts |= {"error": float(errors.max()), "ok": bool(errors.max() <= TOLERANCE["bfloat16"])}
            starts, *arrays = operands(use, *context.size((4, 4096), (1, 64)))
            for key, step in {"pallas": with_kernel(kernel, use.step, arrays), "chunks": use.step}.items():
                seconds = rates.seconds(context, functools.partial(both_passes, step), starts, *arrays)
                facts[f"{key}_ns_a_token"] = 1e9 * seconds / starts.size


def operands(use: LinearUse, rows: int, length: int) -> list[Any]:
    keys = rows, length, use.key_heads, use.key_width
    q, k, v = samples.normal(keys, keys, (rows, length, use.heads, use.value_width))
    half = jnp.full(v.shape[:3], 0.5)
    return [np.arange(length) % 1500 == np.zeros((rows, 1)), q, k / 16, half / -50, *[half] * use.is_delta_rule, v]


def both_passes(step: Any, starts: jax.Array, *arrays: jax.Array) -> tuple[jax.Array, ...]:
    out, pull_back = jax.vjp(lambda *given: step(None, starts, *given)[1], *arrays)
    return out, *pull_back(arrays[-1])
