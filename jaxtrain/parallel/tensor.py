"""Tensor parallelism with sequence parallelism.

Between blocks each rank holds a piece of the sequence; inside a block, the whole sequence and a share of the heads or
of the MLP's width. In the names, b is batch, s sequence, d hidden and f the split width.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from jaxtrain.kernels.matmul import Matmul, matmul
from jaxtrain.parallel import collectives
from jaxtrain.parallel.layout import TENSOR
from jaxtrain.tracing.loops import at
from jaxtrain.tracing.saving import keep

SEQUENCE = 1


def gather_sequence(piece: Array) -> Array:
    """Gathering along the sequence itself would make XLA store it outermost, and transpose whole stacks to suit."""
    return joined(gather_pieces(piece))


def reduce_scatter_sequence(partial: Array) -> Array:
    return reduce_scatter_pieces(by_rank(partial))


def gather_pieces(piece: Array) -> Array:
    """[ranks × batch, one piece, ...]: the order in which a collective delivers rows, which suits a matmul as well.

    Putting them in sequence would take a copy of every activation, if a micro-batch has several rows.
    """
    return collectives.all_gather(piece, TENSOR, 0)


def reduce_scatter_pieces(partial: Array) -> Array:
    return collectives.reduce_scatter(partial, TENSOR, 0)


def joined(pieces: Array) -> Array:
    """From the order of `gather_pieces` to whole sequences. The element-wise kernel that reads them does the moving."""
    if (ranks := collectives.ranks(TENSOR)) == 1:
        return pieces
    return lax.collapse(pieces.reshape(ranks, -1, *pieces.shape[1:]).swapaxes(0, SEQUENCE), SEQUENCE, SEQUENCE + 2)


def by_rank(whole: Array) -> Array:
    """The inverse of `joined`."""
    return whole if collectives.ranks(TENSOR) == 1 else lax.collapse(_pieces(whole).swapaxes(0, SEQUENCE), 0, 2)


def own_piece(whole_bs: Array) -> Array:
    """This rank's piece of an array that every rank holds whole."""
    return at(_pieces(whole_bs), collectives.rank(TENSOR), SEQUENCE)


def _pieces(whole: Array) -> Array:
    return whole.reshape(len(whole), collectives.ranks(TENSOR), -1, *whole.shape[2:])


@dataclasses.dataclass(frozen=True)
class TensorParallel:
    """The two ends of a block. Only the piece of the input is saved; backward gathers it again."""

    matmul: Matmul = matmul

    def gather_and_project(self, x_bsd: Array, *weights_df: Array) -> list[Array]:
        pieces = gather_pieces(keep(x_bsd, "cheap"))
        return [joined(keep(self.matmul(pieces, weight), "costly")) for weight in weights_df]

    def project_and_scatter(self, x_bsf: Array, weight_fd: Array) -> Array:
        partial = self.matmul(by_rank(x_bsf), weight_fd)  # Each rank holds one term of the sum over f.
        return reduce_scatter_pieces(partial)


@dataclasses.dataclass(frozen=True)
class OverlappedTensorParallel(TensorParallel):
    """The same as rings of `ppermute`: one piece travels while another is multiplied.

    Each function's transpose is the other's ring, so backward overlaps too.
    """

    def gather_and_project(self, x_bsd: Array, *weights_df: Array) -> list[Array]:
        ranks, piece = collectives.ranks(TENSOR), keep(x_bsd, "cheap")
        by_step = []
        for step in range(ranks):
            arriving = collectives.shift(piece, TENSOR) if step + 1 < ranks else piece
            by_step.append([self.matmul(piece, weight) for weight in weights_df])
            piece = arriving
        in_order = [_ring_order(jnp.stack(pieces, SEQUENCE), 0) for pieces in zip(*by_step, strict=True)]
        return keep([whole.reshape(len(whole), -1, whole.shape[-1]) for whole in in_order], "costly")

    def project_and_scatter(self, x_bsf: Array, weight_fd: Array) -> Array:
        # A piece's sum starts on the rank after its owner, and so arrives home complete.
        first, *rest = jnp.unstack(_ring_order(_pieces(x_bsf), -1), axis=SEQUENCE)
        total = self.matmul(first, weight_fd)
        for piece in rest:
            total = collectives.shift(total, TENSOR) + self.matmul(piece, weight_fd)
        return total


def _ring_order(pieces: Array, offset: int) -> Array:
    """Entry i of the result is piece rank + offset − i. The map is its own inverse."""
    ranks = collectives.ranks(TENSOR)
    order = (collectives.rank(TENSOR) + offset - jnp.arange(ranks)) % ranks
    return pieces.at[:, order].get(unique_indices=True, mode="promise_in_bounds")
