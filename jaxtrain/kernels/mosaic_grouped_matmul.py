"""The grouped matmul as one Mosaic kernel for Hopper GPUs, and its weight gradient as another.

JAX's own `ragged_dot_mgpu` multiplies the whole buffer, used or not. Here a block holds one group, so no tile needs a
mask, and a tile of an unused block ends at once.

The kernels read a stack and write its gradient as [hidden, group, other width]. That is how they lie in memory when
ZeRO gathers and scatters along `hidden`, so XLA makes no transposed copy.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxtrain.kernels.blocks import BLOCK, WIDTH_MULTIPLE, Blocks
from jaxtrain.kernels.matmul import Matmul

# The entries that one step of a sum takes. At two bytes each, they are one swizzled row of shared memory.
DEPTH = WIDTH_MULTIPLE
# With three steps in flight, two tiles share a multiprocessor, and one multiplies while the other stores.
STAGES = 3
# Tiles run down this many blocks before they move along, so that those in flight share operands in the L2 cache.
PANEL = 8


@dataclasses.dataclass(frozen=True)
class MosaicGroupedMatmul:
    """For bf16 or fp16. It sums in fp32, and does not use `matmul`."""

    fp32_gradients: bool = True
    """Whether it writes the weights' gradients in fp32, so that they are accumulated without rounding."""
    interpret: Any = None
    """Pallas's parameters for running the kernels on a CPU."""
    name = "mosaic"

    def block_size(self, rows: int, groups: int) -> int:
        return BLOCK

    def __call__(self, matmul: Matmul, x: Array, stacks: list[Array], blocks: Blocks, hidden_axis: int) -> list[Array]:
        return _grouped(self, hidden_axis, x, stacks, blocks)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _grouped(kernel: MosaicGroupedMatmul, axis: int, x: Array, stacks: list[Array], blocks: Blocks) -> list[Array]:
    return [_products(kernel, "grouped_matmul", [x], [jnp.moveaxis(it, axis, 0)], blocks, axis == 2) for it in stacks]


def _backward(
    kernel: MosaicGroupedMatmul, axis: int, saved: tuple[Array, list[Array], Blocks], d_outs: list[Array]
) -> tuple[Array, list[Array], None]:
    x, stacks, blocks = saved
    d_x = _products(
        kernel, "grouped_matmul_dx", d_outs, [jnp.moveaxis(it, axis, 0) for it in stacks], blocks, axis == 1
    )
    gradients = [_weight_gradient(kernel, blocks, *((x, d_out) if axis == 1 else (d_out, x))) for d_out in d_outs]
    return d_x, [jnp.moveaxis(gradient, 0, axis).astype(x.dtype) for gradient in gradients], None


_grouped.defvjp(lambda kernel, axis, *arguments: (_grouped(kernel, axis, *arguments), arguments), _backward)


def _products(
    kernel: MosaicGroupedMatmul, name: str, xs: list[Array], stacks: list[Array], blocks: Blocks, to_hidden: bool
) -> Array:
    """The sum of each input times its experts' matrices. The result is `hidden` wide if `to_hidden`, else the input."""
    groups, count, n = stacks[0].shape[1], len(blocks.group), stacks[0].shape[0 if to_hidden else 2]
    width = _tile_width(n)

    def tile(group_of_block: Any, *arrays: Any) -> None:
        block, column = _tile_position(lax.axis_index("tile"), count, n // width)
        group, (*inputs, out) = group_of_block[block], arrays

        @pl.when(group < groups)
        def _() -> None:
            rows = _Operand((BLOCK, DEPTH), lambda step: (block, step))
            if to_hidden:
                matrix = _Operand((width, DEPTH), lambda step: (column, step), turned=True)
            else:
                matrix = _Operand((DEPTH, width), lambda step: (step, column))
            pairs = zip(inputs[: len(stacks)], inputs[len(stacks) :], strict=True)
            total = _sum_of_products(rows, matrix, [(x.shape[1] // DEPTH, x, stack.at[:, group]) for x, stack in pairs])
            _store(total, out.at[pl.ds(block * BLOCK, BLOCK), pl.ds(column * width, width)])

    out = jax.ShapeDtypeStruct((count * BLOCK, n), xs[0].dtype)
    with _labelled(blocks, [stack.size for stack in stacks]):
        return _launch(kernel, name, tile, count * n // width, out, blocks.group, *xs, *stacks)


def _weight_gradient(kernel: MosaicGroupedMatmul, blocks: Blocks, hiddens: Array, others: Array) -> Array:
    groups, hidden, other = len(blocks.bounds) - 1, hiddens.shape[1], others.shape[1]
    height, width = _tile_width(hidden), _tile_width(other)
    per_group = hidden // height * (other // width)

    def tile(bounds: Any, hiddens: Any, others: Any, out: Any) -> None:
        index = lax.axis_index("tile")
        group = lax.div(index, per_group)
        row, column = _tile_position(lax.rem(index, per_group), hidden // height, other // width)
        first, stop = (bounds[edge] * (BLOCK // DEPTH) for edge in (group, group + 1))
        left = _Operand((DEPTH, height), lambda step: (first + step, row), turned=True)
        right = _Operand((DEPTH, width), lambda step: (first + step, column))
        total = _sum_of_products(left, right, [(stop - first, hiddens, others)])
        _store(total, out.at[pl.ds(row * height, height), group, pl.ds(column * width, width)])

    out = jax.ShapeDtypeStruct((hidden, groups, other), jnp.float32 if kernel.fp32_gradients else hiddens.dtype)
    with _labelled(blocks, [out.size]):
        return _launch(kernel, "grouped_matmul_dw", tile, groups * per_group, out, blocks.bounds, hiddens, others)


def _labelled(blocks: Blocks, entries: list[int]) -> Any:
    """Labels a call with its rows and groups, for the estimate of a step's time. `entries` are the stacks' sizes."""
    rows = round(blocks.expected * BLOCK * sum(entries) / max(entries))
    return jax.named_scope(f"rows_{rows}/groups_{len(blocks.bounds) - 1}")


def _tile_width(size: int) -> int:
    return BLOCK if size % BLOCK == 0 else DEPTH


def _tile_position(index: Array, rows: int, columns: int) -> tuple[Array, Array]:
    top = lax.div(index, PANEL * columns) * PANEL
    within, height = index - top * columns, jnp.minimum(PANEL, rows - top)
    return top + lax.rem(within, height), lax.div(within, height)


@dataclasses.dataclass(frozen=True)
class _Operand:
    shape: tuple[int, int]
    position: Callable[[Array], tuple[Array, Array]]
    """From the step of the sum to the piece's place, counted in pieces."""
    turned: bool = False

    @property
    def spec(self) -> Any:
        # The tensor cores still read one step's piece while the next step starts.
        return plgpu.BlockSpec(self.shape, self.position, transforms=_swizzled(), delay_release=1)

    def oriented(self, piece: Any) -> Any:
        return piece.transpose((1, 0)) if self.turned else piece


def _swizzled(itemsize: int = 2) -> tuple[Any, ...]:
    return plgpu.TilingTransform((8, 2 * DEPTH // itemsize)), plgpu.SwizzleTransform(2 * DEPTH)


def _sum_of_products(left: _Operand, right: _Operand, terms: list[tuple[Array | int, Any, Any]]) -> Array:
    """A term is a number of steps, and the two arrays that its pieces come from."""

    def accumulate(total: Any) -> Array:
        def step(_: Any, left_piece: Any, right_piece: Any) -> None:
            plgpu.wgmma(total, left.oriented(left_piece), right.oriented(right_piece))
            plgpu.wgmma_wait(1)

        def add_term(steps: Any, *arrays: Any) -> None:
            specs = [left.spec, right.spec]
            plgpu.emit_pipeline(step, grid=(steps,), in_specs=specs, max_concurrent_steps=STAGES)(*arrays)
            plgpu.wgmma_wait(0)  # What follows reuses the pieces' memory.

        for term in terms:
            pl.when(term[0] > 0)(functools.partial(add_term, *term))
        return total[...]

    return pl.run_scoped(accumulate, plgpu.ACC((left.shape[left.turned], right.shape[not right.turned]), jnp.float32))


def _store(total: Array, destination: Any) -> None:
    def through(staged: Any) -> None:
        staged[...] = total.astype(staged.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staged, destination)
        plgpu.wait_smem_to_gmem(0)

    pl.run_scoped(through, plgpu.SMEM(total.shape, destination.dtype, transforms=_swizzled(destination.dtype.itemsize)))


def _launch(kernel: MosaicGroupedMatmul, name: str, tile: Any, tiles: int, out: Any, *operands: Array) -> Array:
    with jax.named_scope(name):
        return plgpu.kernel(
            tile,
            out_type=out,
            grid=(tiles,),
            grid_names=("tile",),
            kernel_name=name,
            compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
            interpret=kernel.interpret,
        )(*operands)
