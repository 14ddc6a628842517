"""The column- and row-parallel matmuls at the two ends of a block. In the names, f is the width that `tp` splits."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxtrain.kernels.matmul import Matmul, matmul
from jaxtrain.parallel import collectives
from jaxtrain.parallel.layout import TENSOR
from jaxtrain.parallel.tensor.sequence import SEQUENCE, by_rank, gather_pieces, in_pieces, joined, reduce_scatter_pieces
from jaxtrain.tracing.saving import keep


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
        first, *rest = jnp.unstack(_ring_order(in_pieces(x_bsf), -1), axis=SEQUENCE)
        total = self.matmul(first, weight_fd)
        for piece in rest:
            total = collectives.shift(total, TENSOR) + self.matmul(piece, weight_fd)
        return total


def _ring_order(pieces: Array, offset: int) -> Array:
    """Entry i of the result is piece rank + offset − i. The map is its own inverse."""
    ranks = collectives.ranks(TENSOR)
    order = (collectives.rank(TENSOR) + offset - jnp.arange(ranks)) % ranks
    return pieces.at[:, order].get(unique_indices=True, mode="promise_in_bounds")
