"""Multiplies each row by the matrix of its group, at a cost that follows the rows and not the number of groups.

`lax.ragged_dot` compiles to a dense product with every group, so rows are sorted into blocks of one group each.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtrain.kernels.blocks import Blocks
from jaxtrain.kernels.matmul import Matmul
from jaxtrain.tracing import loops
from jaxtrain.tracing.loops import at, put_at, repeat
from jaxtrain.tracing.rounding import unrounded


class GroupedMatmul(Protocol):
    @property
    def name(self) -> str: ...

    def block_size(self, rows: int, groups: int) -> int:
        """The rows of one block, if about `rows` are spread over `groups`."""

    def __call__(self, matmul: Matmul, x: Array, stacks: list[Array], blocks: Blocks, hidden_axis: int) -> list[Array]:
        """[slots, k] with each [groups, k, n] → [slots, n]. Blocks that are not in use are neither read nor written.

        Taking the stacks together lets backward sum their shares of the input's gradient as it makes them.
        `hidden_axis`, 1 or 2, is the one that ZeRO splits. It changes no result.
        """


@dataclasses.dataclass(frozen=True)
class BlockLoop:
    """The portable kernel: one plain matmul for each block in use."""

    blocks_a_group: int = 4
    """The fewest blocks that a group fills under even routing. Padding adds half a block to a group, on average."""
    name = "loop"

    def block_size(self, rows: int, groups: int) -> int:
        return int(loop_block_size(rows, groups, self.blocks_a_group))

    def __call__(self, matmul: Matmul, x: Array, stacks: list[Array], blocks: Blocks, hidden_axis: int) -> list[Array]:
        return _block_loop(matmul, x, stacks, blocks)


def loop_block_size(rows: Any, groups: Any, blocks_a_group: Any) -> Any:
    """The largest power of two that gives each group that many blocks. Takes arrays too."""
    return 2 ** np.floor(np.log2(np.maximum(rows / (blocks_a_group * groups), 1)))


def _in_blocks(slots: Array, blocks: Blocks) -> Array:
    return slots.reshape(len(blocks.group), -1, slots.shape[1])


def _blocks_of(
    blocks: Blocks, group: Array, one_block: Callable[[Array, loops.Carry], loops.Carry], state: loops.Carry
) -> loops.Carry:
    first, stop = at(blocks.bounds, group), at(blocks.bounds, group + 1)
    return repeat(first, stop, one_block, state, expected=blocks.expected / (len(blocks.bounds) - 1))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _block_loop(matmul: Matmul, x: Array, stacks: list[Array], blocks: Blocks) -> list[Array]:
    rows = _in_blocks(x, blocks)

    def one_group(group: Array, outs: list[Array]) -> list[Array]:
        matrices = [at(stack, group) for stack in stacks]

        def one_block(block: Array, outs: list[Array]) -> list[Array]:
            products = _products(matmul, at(rows, block), matrices)
            return [put_at(out, block, product) for out, product in zip(outs, products, strict=True)]

        return _blocks_of(blocks, group, one_block, outs)

    outs = [loops.unwritten((*rows.shape[:2], stack.shape[2]), x.dtype) for stack in stacks]
    return [out.reshape(len(x), -1) for out in lax.fori_loop(0, len(stacks[0]), one_group, outs)]


def _products(matmul: Matmul, rows: Array, matrices: list[Array]) -> list[Array]:
    return [matmul(rows, matrix) for matrix in matrices]


def _backward(
    matmul: Matmul, saved: tuple[Array, list[Array], Blocks], d_outs: list[Array]
) -> tuple[Array, list[Array], None]:
    x, stacks, blocks = saved
    rows, *d_rows = (_in_blocks(each, blocks) for each in (x, *d_outs))

    def one_group(d_x: Array, group: Array) -> tuple[Array, list[Array]]:
        matrices = [at(stack, group) for stack in stacks]

        def one_block(block: Array, sums: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
            def gradients(*given: Any) -> tuple[Array, list[Array]]:
                return jax.vjp(functools.partial(_products, matmul), *given[:2])[1](given[2])

            d_block, terms = unrounded(gradients, at(rows, block), matrices, [at(each, block) for each in d_rows])
            totals = [total + term for total, term in zip(sums[1], terms, strict=True)]
            return put_at(sums[0], block, d_block.astype(x.dtype)), totals

        return _blocks_of(blocks, group, one_block, (d_x, [jnp.zeros_like(it, jnp.float32) for it in matrices]))

    d_x, d_stacks = lax.scan(one_group, loops.unwritten(rows.shape, x.dtype), jnp.arange(len(stacks[0])))
    return d_x.reshape(x.shape), [total.astype(it.dtype) for total, it in zip(d_stacks, stacks, strict=True)], None


_block_loop.defvjp(lambda matmul, *arguments: (_block_loop(matmul, *arguments), arguments), _backward)
