"""The embedding and the loss, with the vocabulary split over `tp` and `pp`.

Every pipeline stage takes an equal part in both, so none is a straggler and tied weights need no special case.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxtrain.kernels import cross_entropy
from jaxtrain.parallel import collectives, tensor
from jaxtrain.parallel.layout import VOCABULARY


def _own_rows(table_vd: Array, ids_bs: Array) -> Array:
    """Ids as rows of this rank's slice; those of other ranks point past its end."""
    rows = ids_bs - collectives.rank(VOCABULARY) * len(table_vd)
    return jnp.where(rows >= 0, rows, len(table_vd))


def embed(table_vd: Array, ids_bs: Array) -> Array:
    """This stage's share of the embeddings, for this rank's piece of the sequence."""
    partial = table_vd.at[_own_rows(table_vd, tensor.by_rank(ids_bs))].get(mode="fill", fill_value=0)
    return tensor.reduce_scatter_pieces(partial)


def add_embed_gradient(d_table_vd: Array, ids_bs: Array, d_x_bsd: Array) -> Array:
    pieces = tensor.gather_pieces(d_x_bsd).astype(d_table_vd.dtype)
    return d_table_vd.at[_own_rows(d_table_vd, tensor.by_rank(ids_bs))].add(pieces, mode="drop")


@dataclasses.dataclass(frozen=True)
class Head:
    """Its losses are sums, and the same on all ranks that share the vocabulary."""

    table_vd: Array
    vocab: int
    soft_cap: float | None

    def loss(self, x_bsd: Array, targets_bs: Array) -> Array:
        x_td = tensor.gather_sequence(x_bsd).reshape(targets_bs.size, -1)
        return cross_entropy.loss(x_td, targets_bs.ravel(), self._own_slice())

    def log_probabilities(self, x_bsd: Array, targets_bs: Array) -> Array:
        x_td = tensor.gather_sequence(x_bsd).reshape(targets_bs.size, -1)
        return cross_entropy.log_probabilities(x_td, targets_bs.ravel(), self._own_slice()).reshape(targets_bs.shape)

    def loss_and_gradients(
        self, x_bsd: Array, targets_bs: Array, objective: cross_entropy.Objective, d_table_vd: Array | None
    ) -> tuple[Array, Array, Array | None]:
        """The cross-entropy and the objective, this stage's share of x's gradient, and the table's added on."""
        x_td = tensor.gather_sequence(x_bsd).reshape(targets_bs.size, -1)
        totals, partial_td, d_table_vd = cross_entropy.loss_and_gradients(
            x_td, targets_bs.ravel(), self._own_slice(), objective, d_table_vd
        )
        return totals, tensor.reduce_scatter_sequence(partial_td.reshape(*targets_bs.shape, -1)), d_table_vd

    def _own_slice(self) -> cross_entropy.HeadSlice:
        def merge(lse_t: Array, picked_t: Array) -> tuple[Array, Array]:
            everyone = collectives.all_gather(jnp.stack([lse_t, picked_t])[None], VOCABULARY, 0)
            return jax.nn.logsumexp(everyone[:, 0], axis=0), everyone[:, 1].sum(0)

        rows = len(self.table_vd)
        vocab = self.vocab if rows * collectives.ranks(VOCABULARY) > self.vocab else None
        return cross_entropy.HeadSlice(self.table_vd, collectives.rank(VOCABULARY) * rows, vocab, self.soft_cap, merge)
