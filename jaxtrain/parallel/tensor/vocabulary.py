"""The embedding and the loss, with the vocabulary split over `tp`, and by default over `pp` too.

Every pipeline stage then takes an equal part in both, so none is a straggler.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxtrain.kernels import cross_entropy
from jaxtrain.parallel import collectives
from jaxtrain.parallel.layout import Axes
from jaxtrain.parallel.tensor import sequence


@dataclasses.dataclass(frozen=True)
class TableSlice:
    """This rank's slice of the embedding or of the head."""

    slice_vd: Array
    axes: Axes
    """Those that split the table."""
    trained_ids: Sequence[int] = ()
    trained_nd: Array | None = None
    """Rows that stand in for those of `trained_ids`. All ranks hold them, and each uses those of its own slice."""

    @property
    def replaced(self) -> cross_entropy.Replaced | None:
        if self.trained_nd is None:
            return None
        places_n = self.own_rows(jnp.asarray(self.trained_ids))
        return cross_entropy.Replaced(places_n, self.trained_nd.astype(self.slice_vd.dtype))

    @property
    def first_id(self) -> Array | int:
        return collectives.rank(self.axes) * len(self.slice_vd)

    def own_rows(self, ids: Array) -> Array:
        """Ids as rows of this slice; those of other ranks point past its end."""
        return jnp.where(ids >= self.first_id, ids - self.first_id, len(self.slice_vd))

    def trained_rows(self, ids: Array) -> Array:
        """Ids as trained rows; those that are none, or are another rank's, point past their end."""
        trained_n = jnp.asarray(self.trained_ids)
        places = jnp.searchsorted(trained_n, ids, method="scan_unrolled")
        is_own = (trained_n.at[places].get(mode="clip") == ids) & (self.own_rows(ids) < len(self.slice_vd))
        return jnp.where(is_own, places, len(trained_n))


def embed(table: TableSlice, ids_bs: Array) -> Array:
    """This stage's share of the embeddings, for this rank's piece of the sequence."""
    ids = sequence.by_rank(ids_bs)
    partial = table.slice_vd.at[table.own_rows(ids)].get(mode="fill", fill_value=0)
    if table.trained_nd is not None:
        places = table.trained_rows(ids)
        trained = table.trained_nd.at[places].get(mode="clip").astype(partial.dtype)
        partial = jnp.where((places < len(table.trained_ids))[..., None], trained, partial)
    return sequence.reduce_scatter_pieces(partial)


def add_embed_gradient(total: Array, table: TableSlice, ids_bs: Array, d_x_bsd: Array) -> Array:
    """`total` is that of the trained rows if there are any, and otherwise that of the slice, which is not read."""
    ids, pieces = sequence.by_rank(ids_bs), sequence.gather_pieces(d_x_bsd).astype(total.dtype)
    rows = table.own_rows(ids) if table.trained_nd is None else table.trained_rows(ids)
    return total.at[rows].add(pieces, mode="drop")


@dataclasses.dataclass(frozen=True)
class SplitHead:
    """Its losses are sums, and the same on all ranks that share the vocabulary."""

    table: TableSlice
    vocab: int
    soft_cap: float | None

    def logits(self, x_td: Array) -> Array:
        """Of this rank's slice, for tokens that it holds whole."""
        return cross_entropy.logits(x_td, self._own_slice())

    def loss(self, x_bsd: Array, targets_bs: Array) -> Array:
        x_td = sequence.gather_sequence(x_bsd).reshape(targets_bs.size, -1)
        return cross_entropy.loss(x_td, targets_bs.ravel(), self._own_slice())

    def log_probabilities(self, x_bsd: Array, targets_bs: Array) -> Array:
        x_td = sequence.gather_sequence(x_bsd).reshape(targets_bs.size, -1)
        return cross_entropy.log_probabilities(x_td, targets_bs.ravel(), self._own_slice()).reshape(targets_bs.shape)

    def top(self, x_bsd: Array, count: int, known_ids: int) -> tuple[Array, Array]:
        """The likeliest of the first `known_ids`, and their log-probabilities, [b, s, count]."""
        x_bsd = sequence.gather_sequence(x_bsd)
        gather = functools.partial(collectives.all_gather, axes=self.table.axes, dimension=1)
        ids, log_probs = cross_entropy.top(jax.lax.collapse(x_bsd, 0, 2), self._own_slice(), count, known_ids, gather)
        return ids.reshape(*x_bsd.shape[:2], count), log_probs.reshape(*x_bsd.shape[:2], count)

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
            everyone = collectives.all_gather(jnp.stack([lse_t, picked_t])[None], self.table.axes, 0)
            return jax.nn.logsumexp(everyone[:, 0], axis=0), everyone[:, 1].sum(0)

        table = self.table
        vocab = self.vocab if len(table.slice_vd) * collectives.ranks(table.axes) > self.vocab else None
        return cross_entropy.HeadSlice(table.slice_vd, table.first_id, vocab, self.soft_cap, merge, table.replaced)
