"""Compares the experts' methods with their twins on small inputs, with empty groups, idle ranks and NaN in gaps."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from jaxtrain.kernels.blocks import Blocks, sort_into_blocks
from jaxtrain.kernels.fp8 import choose_matmul
from jaxtrain.kernels.grouped_matmul import BlockLoop, GroupedMatmul
from jaxtrain.methods.attention_check import TOLERANCE
from jaxtrain.parallel import collectives
from jaxtrain.parallel.expert import dispatch
from jaxtrain.parallel.expert.exchange import EP, Exchange
from jaxtrain.parallel.layout import TENSOR
from jaxtrain.tracing.loops import at

# In blocks: a group of several, an empty one, one that is exactly full and a tiny one; and rows of no group.
GROUP_SIZES = 2.5, 0, 1, 0.02, 1.5


def grouped_disagreement(
    kernel: GroupedMatmul, dtype: Any, k: int, n: int, mesh: Mesh, options: dict[str, Any]
) -> str | None:
    """How `kernel` differs from the block loop, if it does. The blocks that are not in use hold NaN."""
    groups = len(GROUP_SIZES) - 1
    size, random = kernel.block_size(1024, groups), np.random.default_rng(0)
    group_r1 = random.permutation(np.repeat(range(groups + 1), [round(size * each) for each in GROUP_SIZES]))[:, None]
    rows, matmul = len(group_r1), choose_matmul("fp8" if kernel.name == "mosaic_fp8" else "bf16", "tensor")
    inputs = [random.normal(size=shape).astype(dtype) for shape in ((rows, k), (2, groups, k, n), (rows, k))]

    def errors(x: Array, stacks: Array, d_out: Array) -> Array:
        shuffle, blocks = sort_into_blocks(jnp.asarray(group_r1), groups, size, rows, rows)
        in_use = jnp.repeat(blocks.group < groups, size)[:, None]
        x, d_out = (jnp.where(in_use, shuffle.to_slots(each), jnp.nan) for each in (x, d_out))

        def results(kernel: GroupedMatmul) -> list[Array]:
            def mlp(x: Array, stacks: Array) -> Array:
                first, second = kernel(matmul, x, list(stacks), blocks, 1)
                return kernel(matmul, (first - 2 * second) / 16, [stacks[0].mT], blocks, 2)[0]

            out, pull_back = jax.vjp(mlp, x, stacks / 16)
            d_x, d_stacks = pull_back(d_out)
            compared = shuffle.to_rows(out), shuffle.to_rows(d_x), d_stacks
            return [each.astype(jnp.float32).ravel() for each in compared]

        pairs = zip(results(kernel), results(BlockLoop()), strict=True)
        return jnp.stack([jnp.linalg.norm(found - twin) / jnp.linalg.norm(twin) for found, twin in pairs])

    worst = worst_of_devices(errors, mesh, inputs, options)
    for part, error in zip(("output", "input gradient", "weight gradient"), worst, strict=True):
        if error > TOLERANCE[jnp.dtype(dtype).name]:
            return f"disagrees with the loop: its {part} is off by {error:.1%}"
    return None


def exchange_disagreement(exchange: Exchange, mesh: Mesh) -> str | None:
    """How `exchange` differs from what it should give, if it does: there and back, with one rank idle."""
    ranks, tokens, width = mesh.shape[EP[0]], 12, 64
    chosen = np.random.default_rng(0).integers(0, ranks + 1, (ranks, tokens, 2), np.int32)
    chosen[1] = ranks

    def scale_by_expert(weights: Array, rows: Array, gates: Array, blocks: Blocks) -> Array:
        return rows * gates * weights

    def wrong_entries(chosen: Array) -> Array:
        own = collectives.rank(EP)
        x, gates = jnp.arange(tokens * width, dtype=jnp.float32).reshape(tokens, width) + own, jnp.ones((tokens, 2))
        experts = dispatch.Experts(scale_by_expert, 1, lambda *_: 1, exchange)
        found = dispatch.apply_experts(experts, dispatch.Inputs(1.0 + own, x, gates), at(chosen, own))
        factors = ((1 + at(chosen, own)) % (ranks + 1)).sum(1, keepdims=True)
        return (found != x * factors * collectives.ranks(TENSOR)).mean()

    share = worst_of_devices(wrong_entries, mesh, [chosen], {})
    return f"is wrong in {share:.1%} of its entries" if share else None


def worst_of_devices(
    errors: Callable[..., Array], mesh: Mesh, inputs: Sequence[Any], options: dict[str, Any]
) -> np.ndarray:
    """Over all devices, so that every rank gets the same answer."""

    def on_device(*inputs: Array) -> Array:
        return lax.pmax(jnp.nan_to_num(errors(*inputs), nan=np.inf, posinf=np.inf), mesh.axis_names)

    whole = PartitionSpec()
    trial = jax.shard_map(on_device, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    return np.asarray(jax.jit(trial, compiler_options=options)(*inputs).addressable_data(0))
