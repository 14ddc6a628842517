"""The ways to run the delta rule and Mamba-2's scan, and whether the fused one serves a run on a GPU."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxtrain.config import Config
from jaxtrain.families.registry import blueprint_of
from jaxtrain.kernels.linear_recurrences import CHUNK
from jaxtrain.kernels.recurrence_uses import LinearUse, with_kernel
from jaxtrain.kernels.stretches import Summarised
from jaxtrain.methods import libraries
from jaxtrain.methods.attention_check import TOLERANCE
from jaxtrain.methods.expert_check import worst_of_devices
from jaxtrain.methods.lineup import Contest, Lineup, Method
from jaxtrain.parallel.traced.layer_costs import trace_costs

PORTABLE = Method("chunks", lambda: None)


def contests(config: Config) -> list[Contest]:
    """None for a model with neither. A call that the kernel does not take runs portably, beside those that it does."""
    blueprint = blueprint_of(config.model)
    traces = {group.name: trace_costs(blueprint, group, length=config.data.seq_len) for group in blueprint.groups}
    if not (uses := {use: name for name, it in traces.items() for use in it.linear_uses}):
        return []
    # A state may outgrow fp16, and fp32 would need twice the shared memory.
    limit = None if config.train.precision in ("bf16", "fp8") else "needs train.precision=bf16 or fp8"
    limit = limit or libraries.lacks_triton()
    notices = {
        f"The fused kernel for recurrences {cause}. The layers of `{name}` run plain matmuls, several times slower."
        for use, name in uses.items()
        if (cause := limit or use.limit)
    }
    taken = [use for use in uses if not use.limit]
    fused = Method("pallas", _pallas_kernel, limit or (None if taken else next(iter(uses)).limit))
    check = functools.partial(_disagreement, taken)
    return [
        Contest("recurrence", "train.recurrence", [fused, PORTABLE], PORTABLE, False, tuple(sorted(notices)), check)
    ]


def is_fused(config: Config) -> bool:
    """By the rule, on a GPU."""
    return config.train.recurrence != PORTABLE.name and any(not it.methods[0].limit for it in contests(config))


def _pallas_kernel() -> Any:
    from jaxtrain.kernels.pallas_recurrence import PallasRecurrence

    return PallasRecurrence()


def _disagreement(uses: Sequence[LinearUse], lineup: Lineup, mesh: Mesh) -> str | None:
    """A trial's tolerance would pass a wrong start of a document, or a wrong gradient of the decays."""
    for use in uses:
        worst = worst_of_devices(functools.partial(errors_of, use, lineup.recurrence), mesh, samples_for(use), {}).max()
        if worst > TOLERANCE["bfloat16"]:
            return f"disagrees with {PORTABLE.name}: a result or a gradient is off by {worst:.1%}"
    return None


def samples_for(use: LinearUse) -> list[np.ndarray]:
    """A row with short documents and one with none. Both end inside a chunk, and decay too slowly to hide a fault."""
    random, shape = np.random.default_rng(0), (2, 3 * CHUNK + 5)
    q, k = (random.normal(size=(2, *shape, 2, use.key_width)) / np.sqrt(use.key_width)).astype(jnp.bfloat16)
    log_decay, strength = random.uniform(size=(2, *shape, 4)).astype(np.float32)
    v, starts = (
        random.normal(size=(*shape, 4, use.value_width)).astype(jnp.bfloat16),
        random.random(shape) < [[0.1], [0]],
    )
    return [starts, q, k, log_decay / -50, *[strength] * use.is_delta_rule, v]


def errors_of(use: LinearUse, kernel: Any, starts: Array, *arrays: Array) -> Array:
    def results(step: Summarised) -> list[Array]:
        (state, out), pull_back = jax.vjp(functools.partial(step, None, starts), *arrays)
        return [
            it.astype(jnp.float32).ravel()
            for it in (state, out, *pull_back((jnp.ones_like(state) / 16, arrays[-1][::-1])))
        ]

    pairs = zip(results(with_kernel(kernel, use.step, arrays)), results(use.step), strict=True)
    return jnp.stack([jnp.linalg.norm(found - twin) / jnp.linalg.norm(twin) for found, twin in pairs])
