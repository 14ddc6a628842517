"""The grouped matmul in FP8, for Hopper GPUs. It rounds as the portable loop does: one scale a block, one an expert.

The tensor cores take FP8 only with the summed dimension innermost, so XLA transposes some rounded operands. They
keep 14 bits of a running sum, so the kernel moves that to fp32 after every 128 terms, and applies the scales there.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.layout import Layout, with_layout_constraint
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxtrain.kernels import fp8
from jaxtrain.kernels.blocks import BLOCK, Blocks
from jaxtrain.kernels.matmul import Matmul
from jaxtrain.kernels.mosaic_tiles import STAGES, labelled, launch, store, swizzled, tile_position

# The rows that the tensor cores take at a time. The registers hold a tile's sums, and the running sum of this many.
HALF = BLOCK // 2


@dataclasses.dataclass(frozen=True)
class MosaicFp8GroupedMatmul:
    """For bf16 arrays. Its fields are those of `MosaicGroupedMatmul`."""

    fp32_gradients: bool = True
    interpret: Any = None
    name = "mosaic_fp8"

    def block_size(self, rows: int, groups: int) -> int:
        return BLOCK

    def __call__(self, matmul: Matmul, x: Array, stacks: list[Array], blocks: Blocks, hidden_axis: int) -> list[Array]:
        return _grouped(self, hidden_axis, x, stacks, blocks)


class _Rounded(NamedTuple):
    values: Array
    """Padded to whole tiles."""
    scales: Array
    """For each block of rows, or each expert."""

    @classmethod
    def of(cls, stack: Array, dtype: Any) -> "_Rounded":
        scales = fp8.scale_for(jnp.abs(stack).max(2).max(1), dtype)
        values = (stack / scales[:, None, None]).astype(dtype)
        return cls(jnp.pad(values, [(0, 0), *((0, -it % BLOCK) for it in stack.shape[1:])]), scales.astype(jnp.float32))

    @classmethod
    def of_rows(cls, rows: Array, dtype: Any) -> "_Rounded":
        values, scales = cls.of(rows.reshape(-1, BLOCK, rows.shape[1]), dtype)
        return cls(values.reshape(len(rows), -1), scales)

    @property
    def turned(self) -> "_Rounded":
        """Left to itself, XLA turns whatever the values were made from instead. A turned gather is 8 times slower."""
        as_it_lies = Layout(major_to_minor=tuple(range(self.values.ndim)))
        return self._replace(values=lax.optimization_barrier(with_layout_constraint(self.values, as_it_lies)).mT)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _grouped(kernel: MosaicFp8GroupedMatmul, axis: int, x: Array, stacks: list[Array], blocks: Blocks) -> list[Array]:
    rows, outs = _Rounded.of_rows(x, fp8.E4M3), []
    for stack in stacks:
        out = _products(kernel, "grouped_matmul", [(rows, _Rounded.of(stack, fp8.E4M3).turned)], blocks, x.dtype)
        outs.append(out[:, : stack.shape[2]])
    return outs


def _backward(
    kernel: MosaicFp8GroupedMatmul, axis: int, saved: tuple[Array, list[Array], Blocks], d_outs: list[Array]
) -> tuple[Array, list[Array], None]:
    x, stacks, blocks = saved
    rows, d_rows = _Rounded.of_rows(x, fp8.E4M3), [_Rounded.of_rows(it, fp8.E5M2) for it in d_outs]
    terms = [(d_out, _Rounded.of(stack, fp8.E4M3)) for d_out, stack in zip(d_rows, stacks, strict=True)]
    d_x, gradients = _products(kernel, "grouped_matmul_dx", terms, blocks, x.dtype), []
    for stack, d_out in zip(stacks, d_rows, strict=True):
        sides = (rows.turned, d_out.turned) if axis == 1 else (d_out.turned, rows.turned)
        gradient = _weight_gradient(kernel, blocks, *sides, jnp.float32 if kernel.fp32_gradients else x.dtype)
        gradients.append(lax.slice(jnp.moveaxis(gradient, 0, axis), (0, 0, 0), stack.shape).astype(x.dtype))
    return d_x[:, : x.shape[1]], gradients, None


_grouped.defvjp(lambda kernel, axis, *arguments: (_grouped(kernel, axis, *arguments), arguments), _backward)


def _products(kernel: Any, name: str, terms: list[tuple[_Rounded, _Rounded]], blocks: Blocks, dtype: Any) -> Array:
    """The sum of each term's [slots, k] times its experts' [groups, n, k]."""
    (groups, n, _), count = terms[0][1].values.shape, len(blocks.group)

    def tile(*references: Any) -> None:
        *arrays, group_of_block, out = references
        block, column = tile_position(lax.axis_index("tile"), count, n // BLOCK)
        group = group_of_block[block]

        @pl.when(group < groups)
        def _() -> None:
            sums = _zeros()
            for rows, stack in jax.tree.unflatten(jax.tree.structure(terms), arrays):
                scale, steps = rows.scales[block] * stack.scales[group], rows.values.shape[1] // BLOCK
                sides = (rows.values, block), (stack.values.at[group], column)
                sums = _add_products(sums, *sides, 0, steps, functools.partial(lambda scale, _: scale, scale))
            _store_halves(sums, lambda rows: out.at[rows, pl.ds(column * BLOCK, BLOCK)], block)

    out = jax.ShapeDtypeStruct((count * BLOCK, n), dtype)
    with labelled(blocks, [stack.values.size for _, stack in terms]):
        return launch(kernel.interpret, name, tile, count * n // BLOCK, out, *jax.tree.leaves(terms), blocks.group)


def _weight_gradient(kernel: Any, blocks: Blocks, hiddens: _Rounded, others: _Rounded, dtype: Any) -> Array:
    """From [hidden, slots] and [other width, slots], as [hidden, group, other width]."""
    groups, height, width = len(blocks.bounds) - 1, len(hiddens.values) // BLOCK, len(others.values) // BLOCK

    def tile(hiddens: Any, others: Any, scales: Any, bounds: Any, out: Any) -> None:
        index = lax.axis_index("tile")
        group = lax.div(index, height * width)
        row, column = tile_position(lax.rem(index, height * width), height, width)
        first, stop = bounds[group], bounds[group + 1]

        def destination(rows: Any) -> Any:
            return out.at[rows, group, pl.ds(column * BLOCK, BLOCK)]

        @pl.when(stop > first)
        def _() -> None:
            sums = _add_products(_zeros(), (hiddens, row), (others, column), first, stop - first, scales.__getitem__)
            _store_halves(sums, destination, row)

        pl.when(stop == first)(lambda: _store_halves(_zeros(), destination, row))

    out = jax.ShapeDtypeStruct((height * BLOCK, groups, width * BLOCK), dtype)
    operands = hiddens.values, others.values, hiddens.scales * others.scales, blocks.bounds
    with labelled(blocks, [out.size]):
        return launch(kernel.interpret, "grouped_matmul_dw", tile, groups * height * width, out, *operands)


def _zeros() -> tuple[Array, ...]:
    return (jnp.zeros((HALF, BLOCK), jnp.float32),) * 2


def _add_products(
    sums: tuple[Array, ...], left: Any, right: Any, first: Any, steps: Any, scale_of: Callable[[Array], Array]
) -> tuple[Array, ...]:
    """Each side is a matrix and the number of its tile of rows. `first` is that of the first tile of columns."""

    def step(index: Any, left_piece: Any, right_piece: Any, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        def product(half: int, running: Any) -> Array:
            plgpu.wgmma(running, left_piece.at[pl.ds(half * HALF, HALF)], right_piece.transpose((1, 0)))
            return running[...]

        scale, running = scale_of(first + index[0]), plgpu.ACC((HALF, BLOCK), jnp.float32)
        return tuple(
            it + scale * pl.run_scoped(functools.partial(product, half), running) for half, it in enumerate(sums)
        )

    def spec(tile: Array) -> Any:
        return plgpu.BlockSpec((BLOCK, BLOCK), lambda step: (tile, first + step), transforms=swizzled(1))

    specs = [spec(left[1]), spec(right[1])]
    pipeline = plgpu.emit_pipeline(step, grid=(steps,), in_specs=specs, max_concurrent_steps=STAGES, init_carry=sums)
    return pipeline(left[0], right[0])


def _store_halves(sums: tuple[Array, ...], destination: Callable[[Any], Any], tile: Array) -> None:
    for half, total in enumerate(sums):
        store(total, destination(pl.ds(tile * BLOCK + half * HALF, HALF)))
