"""The embedding and the loss, with the vocabulary split over `tp` and `pp`.

Every pipeline stage takes an equal part in both, so none is a straggler and tied weights need no special case.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxtrain.kernels import cross_entropy
from jaxtrain.parallel import collectives
from jaxtrain.parallel.layout import VOCABULARY
from jaxtrain.parallel.tensor import sequence


@dataclasses.dataclass(frozen=True)
class TableSlice:
    """This rank's slice of the embedding or of the head."""

    slice_vd: Array
    trained_ids: Sequence[int] = ()
    trained_nd: Array | None = None
    """Rows that stand in for those of `trained_ids`. All ranks hold them, and each uses those of its own slice."""

    @property
    def replaced(self) -> cross_entropy.Replaced | None:
        if self.trained_nd is None:
            return None
        places_n = _own_rows(len(self.slice_vd), jnp.asarray(self.trained_ids))
        return cross_entropy.Replaced(places_n, self.trained_nd.astype(self.slice_vd.dtype))


def _own_rows(rows: int, ids: Array) -> Array:
    """Ids as rows of this rank's slice; those of other ranks point past its end."""
    own = ids - collectives.rank(VOCABULARY) * rows
    return jnp.where(own >= 0, own, rows)


def _among(trained_ids: Sequence[int], rows: int, ids: Array) -> Array:
    """Ids as trained rows; those that are none, or are another rank's, point past their end."""
    trained_n = jnp.asarray(trained_ids)
    places = jnp.searchsorted(trained_n, ids, method="scan_unrolled")
    is_own = (trained_n.at[places].get(mode="clip") == ids) & (_own_rows(rows, ids) < rows)
    return jnp.where(is_own, places, len(trained_n))


def embed(table: TableSlice, ids_bs: Array) -> Array:
    """This stage's share of the embeddings, for this rank's piece of the sequence."""
    ids, rows = sequence.by_rank(ids_bs), len(table.slice_vd)
    partial = table.slice_vd.at[_own_rows(rows, ids)].get(mode="fill", fill_value=0)
    if table.trained_nd is not None:
        places = _among(table.trained_ids, rows, ids)
        trained = table.trained_nd.at[places].get(mode="clip").astype(partial.dtype)
        partial = jnp.where((places < len(table.trained_ids))[..., None], trained, partial)
    return sequence.reduce_scatter_pieces(partial)


def add_embed_gradient(total: Array, rows: int, trained_ids: Sequence[int], ids_bs: Array, d_x_bsd: Array) -> Array:
    """`total` is that of a slice of so many rows, or else that of the rows of `trained_ids`."""
    ids, pieces = sequence.by_rank(ids_bs), sequence.gather_pieces(d_x_bsd).astype(total.dtype)
    return total.at[_among(trained_ids, rows, ids) if trained_ids else _own_rows(rows, ids)].add(pieces, mode="drop")


@dataclasses.dataclass(frozen=True)
class SplitHead:
    """Its losses are sums, and the same on all ranks that share the vocabulary."""

    table: TableSlice
    vocab: int
    soft_cap: float | None

    def loss(self, x_bsd: Array, targets_bs: Array) -> Array:
        x_td = sequence.gather_sequence(x_bsd).reshape(targets_bs.size, -1)
        return cross_entropy.loss(x_td, targets_bs.ravel(), self._own_slice())

    def log_probabilities(self, x_bsd: Array, targets_bs: Array) -> Array:
        x_td = sequence.gather_sequence(x_bsd).reshape(targets_bs.size, -1)
        return cross_entropy.log_probabilities(x_td, targets_bs.ravel(), self._own_slice()).reshape(targets_bs.shape)

    def loss_and_gradients(
        self, x_bsd: Array, targets_bs: Array, criterion: cross_entropy.Criterion, d_table_vd: Array | None
    ) -> tuple[Array, Array, Array | None]:
        """The cross-entropy and the objective, this stage's share of x's gradient, and the table's added on."""
        x_td = sequence.gather_sequence(x_bsd).reshape(targets_bs.size, -1)
        totals, partial_td, d_table_vd = cross_entropy.loss_and_gradients(
            x_td, targets_bs.ravel(), self._own_slice(), criterion, d_table_vd
        )
        return totals, sequence.reduce_scatter_sequence(partial_td.reshape(*targets_bs.shape, -1)), d_table_vd

    def _own_slice(self) -> cross_entropy.HeadSlice:
        def merge(lse_t: Array, picked_t: Array) -> tuple[Array, Array]:
            everyone = collectives.all_gather(jnp.stack([lse_t, picked_t])[None], VOCABULARY, 0)
            return jax.nn.logsumexp(everyone[:, 0], axis=0), everyone[:, 1].sum(0)

        rows = len(self.table.slice_vd)
        vocab = self.vocab if rows * collectives.ranks(VOCABULARY) > self.vocab else None
        first_id = collectives.rank(VOCABULARY) * rows
        return cross_entropy.HeadSlice(self.table.slice_vd, first_id, vocab, self.soft_cap, merge, self.table.replaced)
