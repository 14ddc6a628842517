"""What the Mosaic kernels for grouped matmuls share. Each block of threads computes one tile of the result."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxtrain.kernels.blocks import BLOCK, Blocks

# One swizzled row of shared memory.
ROW_BYTES = 128
# With three steps in flight, two tiles share a multiprocessor, and one multiplies while the other stores.
STAGES = 3
# Tiles run down this many blocks before they move along, so that those in flight share operands in the L2 cache.
PANEL = 8


def labelled(blocks: Blocks, entries: list[int]) -> Any:
    """Labels a call with its rows and groups, for the estimate of a step's time. `entries` are the stacks' sizes."""
    rows = round(blocks.expected * BLOCK * sum(entries) / max(entries))
    return jax.named_scope(f"rows_{rows}/groups_{len(blocks.bounds) - 1}")


def tile_position(index: Array, rows: int, columns: int) -> tuple[Array, Array]:
    top = lax.div(index, PANEL * columns) * PANEL
    within, height = index - top * columns, jnp.minimum(PANEL, rows - top)
    return top + lax.rem(within, height), lax.div(within, height)


def swizzled(itemsize: int) -> tuple[Any, ...]:
    return plgpu.TilingTransform((8, ROW_BYTES // itemsize)), plgpu.SwizzleTransform(ROW_BYTES)


def store(total: Array, destination: Any) -> None:
    def through(staged: Any) -> None:
        staged[...] = total.astype(staged.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staged, destination)
        plgpu.wait_smem_to_gmem(0)

    pl.run_scoped(through, plgpu.SMEM(total.shape, destination.dtype, transforms=swizzled(destination.dtype.itemsize)))


def launch(interpret: Any, name: str, tile: Any, tiles: int, out: Any, *operands: Array) -> Array:
    with jax.named_scope(name):
        return plgpu.kernel(
            tile,
            out_type=out,
            grid=(tiles,),
            grid_names=("tile",),
            kernel_name=name,
            compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
            interpret=interpret,
        )(*operands)
