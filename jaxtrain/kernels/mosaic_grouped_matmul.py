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

from jaxtrain.kernels.blocks import BLOCK, WIDTH_MULTIPLE, Blocks, kernel_width
from jaxtrain.kernels.matmul import Matmul
from jaxtrain.kernels.mosaic_tiles import STAGES, labelled, launch, store, swizzled, tile_position

# The entries that one step of a sum takes. At two bytes each, they are one swizzled row of shared memory.
DEPTH = WIDTH_MULTIPLE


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
    rows, padded = _padded(x), [_padded_stack(it, axis) for it in stacks]
    outs = (_products(kernel, "grouped_matmul", [rows], [it], blocks, axis == 2) for it in padded)
    return [out[:, : stack.shape[2]] for out, stack in zip(outs, stacks, strict=True)]


def _backward(
    kernel: MosaicGroupedMatmul, axis: int, saved: tuple[Array, list[Array], Blocks], d_outs: list[Array]
) -> tuple[Array, list[Array], None]:
    x, stacks, blocks = saved
    rows, *d_rows = map(_padded, [x, *d_outs])
    d_x = _products(kernel, "grouped_matmul_dx", d_rows, [_padded_stack(it, axis) for it in stacks], blocks, axis == 1)
    gradients = []
    for stack, d_out in zip(stacks, d_rows, strict=True):
        gradient = _weight_gradient(kernel, blocks, *((rows, d_out) if axis == 1 else (d_out, rows)))
        gradients.append(lax.slice(jnp.moveaxis(gradient, 0, axis), (0, 0, 0), stack.shape).astype(x.dtype))
    return d_x[:, : x.shape[1]], gradients, None


def _padded(rows: Array) -> Array:
    """With zeros, to a width that the kernels take. XLA fuses that into whatever makes the rows."""
    return jnp.pad(rows, [(0, 0), (0, kernel_width(rows.shape[1]) - rows.shape[1])])


def _padded_stack(stack: Array, axis: int) -> Array:
    padding = [(0, 0), *((0, kernel_width(width) - width) for width in stack.shape[1:])]
    return jnp.moveaxis(jnp.pad(stack, padding), axis, 0)


_grouped.defvjp(lambda kernel, axis, *arguments: (_grouped(kernel, axis, *arguments), arguments), _backward)


def _products(
    kernel: MosaicGroupedMatmul, name: str, xs: list[Array], stacks: list[Array], blocks: Blocks, to_hidden: bool
) -> Array:
    """The sum of each input times its experts' matrices. The result is `hidden` wide if `to_hidden`, else the input."""
    groups, count, n = stacks[0].shape[1], len(blocks.group), stacks[0].shape[0 if to_hidden else 2]
    columns = _Tiles(n)

    def tile(group_of_block: Any, *arrays: Any) -> None:
        block, column = tile_position(lax.axis_index("tile"), count, columns.count)
        group, (*inputs, out) = group_of_block[block], arrays

        @pl.when(group < groups)
        def _() -> None:
            rows = _Operand((BLOCK, DEPTH), lambda step: (block, step))
            if to_hidden:
                matrix = _Operand((columns.width, DEPTH), lambda step: (0, step), turned=True)
                part: tuple[Any, ...] = columns.at(column), group
            else:
                matrix = _Operand((DEPTH, columns.width), lambda step: (step, 0))
                part = (slice(None), group, columns.at(column))
            pairs = zip(inputs[: len(stacks)], inputs[len(stacks) :], strict=True)
            total = _sum_of_products(rows, matrix, [(x.shape[1] // DEPTH, x, stack.at[part]) for x, stack in pairs])
            store(total, out.at[pl.ds(block * BLOCK, BLOCK), columns.at(column)])

    out = jax.ShapeDtypeStruct((count * BLOCK, n), xs[0].dtype)
    with labelled(blocks, [stack.size for stack in stacks]):
        return launch(kernel.interpret, name, tile, count * columns.count, out, blocks.group, *xs, *stacks)


def _weight_gradient(kernel: MosaicGroupedMatmul, blocks: Blocks, hiddens: Array, others: Array) -> Array:
    groups, hidden, other = len(blocks.bounds) - 1, hiddens.shape[1], others.shape[1]
    rows, columns = _Tiles(hidden), _Tiles(other)
    per_group = rows.count * columns.count

    def tile(bounds: Any, hiddens: Any, others: Any, out: Any) -> None:
        index = lax.axis_index("tile")
        group = lax.div(index, per_group)
        row, column = tile_position(lax.rem(index, per_group), rows.count, columns.count)
        first, stop = (bounds[edge] * (BLOCK // DEPTH) for edge in (group, group + 1))
        left = _Operand((DEPTH, rows.width), lambda step: (first + step, 0), turned=True)
        right = _Operand((DEPTH, columns.width), lambda step: (first + step, 0))
        total = _sum_of_products(
            left, right, [(stop - first, hiddens.at[:, rows.at(row)], others.at[:, columns.at(column)])]
        )
        store(total, out.at[rows.at(row), group, columns.at(column)])

    out = jax.ShapeDtypeStruct((hidden, groups, other), jnp.float32 if kernel.fp32_gradients else hiddens.dtype)
    with labelled(blocks, [out.size]):
        return launch(
            kernel.interpret, "grouped_matmul_dw", tile, groups * per_group, out, blocks.bounds, hiddens, others
        )


@dataclasses.dataclass(frozen=True)
class _Tiles:
    """Along one side of a result. Wide tiles are faster, so where they do not divide it, the last two overlap."""

    size: int

    @property
    def width(self) -> int:
        return min(BLOCK, self.size)

    @property
    def count(self) -> int:
        return pl.cdiv(self.size, self.width)

    def at(self, index: Array) -> Any:
        start = jnp.minimum(index * (self.width // DEPTH), (self.size - self.width) // DEPTH)
        return pl.ds(start * DEPTH, self.width)


@dataclasses.dataclass(frozen=True)
class _Operand:
    shape: tuple[int, int]
    position: Callable[[Array], tuple[Array | int, Array | int]]
    """From the step of the sum to the piece's place, counted in pieces."""
    turned: bool = False

    @property
    def spec(self) -> Any:
        # The tensor cores still read one step's piece while the next step starts.
        return plgpu.BlockSpec(self.shape, self.position, transforms=swizzled(2), delay_release=1)

    def oriented(self, piece: Any) -> Any:
        return piece.transpose((1, 0)) if self.turned else piece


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
