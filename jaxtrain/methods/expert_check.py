"""Compares the experts' methods with their twins on small inputs, with empty groups, idle ranks and NaN in gaps."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from jaxtrain.kernels.blocks import sort_into_blocks
from jaxtrain.kernels.grouped_matmul import BlockLoop, GroupedMatmul
from jaxtrain.kernels.matmul import matmul
from jaxtrain.methods.attention_check import TOLERANCE
from jaxtrain.parallel import collectives
from jaxtrain.parallel.expert.exchange import EP, Exchange, Load, Route, in_blocks

# In blocks: a group of several, an empty one, one that is exactly full and a tiny one; and rows of no group.
GROUP_SIZES = 2.5, 0, 1, 0.02, 1.5


def grouped_disagreement(
    kernel: GroupedMatmul, dtype: Any, k: int, n: int, mesh: Mesh, options: dict[str, Any]
) -> str | None:
    """How `kernel` differs from the block loop, if it does. The blocks that are not in use hold NaN."""
    groups = len(GROUP_SIZES) - 1
    size, random = kernel.block_size(1024, groups), np.random.default_rng(0)
    group_r1 = random.permutation(np.repeat(range(groups + 1), [round(size * each) for each in GROUP_SIZES]))[:, None]
    rows = len(group_r1)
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

    worst = _worst(errors, mesh, inputs, options)
    for part, error in zip(("output", "input gradient", "weight gradient"), worst, strict=True):
        if error > TOLERANCE[jnp.dtype(dtype).name]:
            return f"disagrees with the loop: its {part} is off by {error:.1%}"
    return None


def exchange_disagreement(exchange: Exchange, mesh: Mesh) -> str | None:
    """How `exchange` differs from all-to-alls of fixed size, if it does: there and back, with some pairs idle."""
    ranks, most, width = mesh.shape[EP[0]], 6, 64
    sizes = np.random.default_rng(0).integers(1, most, (ranks, ranks), np.int32) * (np.arange(ranks) != 1)[:, None]
    sizes[0, 0] = 0

    def wrong_entries(sizes: Array) -> Array:
        route, load, shape = Route.packed(sizes), Load(most / 2, most, most), (ranks * most, width)
        rows = jnp.arange(np.prod(shape), dtype=jnp.float32).reshape(shape) * ranks + collectives.rank(EP)
        found, twin = (
            jnp.stack([method(rows, jnp.full(shape, -1.0), way, load) for way in (route, route.back)])
            for method in (exchange, in_blocks)
        )
        return (found != twin).mean()

    share = _worst(wrong_entries, mesh, [sizes], {})
    return f"disagrees with the portable exchange in {share:.1%} of its entries" if share else None


def _worst(errors: Callable[..., Array], mesh: Mesh, inputs: Sequence[Any], options: dict[str, Any]) -> np.ndarray:
    """Over all devices, so that every rank gets the same answer."""

    def on_device(*inputs: Array) -> Array:
        return lax.pmax(jnp.nan_to_num(errors(*inputs), nan=np.inf, posinf=np.inf), mesh.axis_names)

    whole = PartitionSpec()
    trial = jax.shard_map(on_device, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    return np.asarray(jax.jit(trial, compiler_options=options)(*inputs).addressable_data(0))
