"""Describes packed rows the way cuDNN wants them: as a list of segments, each a run of queries and its run of keys.

The list has a fixed number of slots, but a row may hold any number of documents. So the documents are taken a
listful at a time, in as many rounds as they need; ordinary text needs one.
In the names, b is batch, t queries, s keys, h heads and m slots.
"""

import dataclasses
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxtrain.kernels.attention import Documents


class TokenRanges(NamedTuple):
    """The queries or the keys of each slot. Empty slots come last."""

    starts_m: Array
    """Counted in tokens over all rows together. An empty slot starts past the last token."""
    lengths_m: Array

    def covered(self, rows: int, length: int) -> Array:
        """[b, t]: whether a token is in any of these runs."""
        offsets = jnp.arange(rows * length)[:, None] - self.starts_m
        return ((offsets >= 0) & (offsets < self.lengths_m)).any(1).reshape(rows, length)

    def operands(self, x_bthd: Array) -> tuple[Array, Array]:
        """cuDNN's lengths and offsets. Offsets count elements, so grouped keys have a smaller stride than queries."""
        rows, length, heads, width = x_bthd.shape
        # cuDNN reads one more offset than there are slots, from an array with one more for every row.
        starts = jnp.pad(self.starts_m, (0, rows), constant_values=rows * length)
        return self.lengths_m.reshape(rows, -1), (starts * (heads * width)).reshape(rows, -1)


@dataclasses.dataclass(frozen=True)
class Segments:
    """Every document that has both queries and keys, numbered through all rows. Padding is one more document."""

    documents: Documents
    slots: int
    number_bt: Array
    """Each query's segment; -1 if it has no key."""

    @classmethod
    def of(cls, documents: Documents, slots_per_row: int) -> Self:
        """A document's tokens must stand together, and the ids must rise along a row."""
        ids_bt, key_ids_bs = documents
        # Since ids rise, a query has keys if its id lies between the first key's and the last's.
        has_keys_bt = (ids_bt >= key_ids_bs[:, :1]) & (ids_bt <= key_ids_bs[:, -1:])
        opens_bt = jnp.pad(ids_bt[:, 1:] != ids_bt[:, :-1], ((0, 0), (1, 0)), constant_values=True) & has_keys_bt
        number_bt = jnp.where(has_keys_bt, jnp.cumsum(opens_bt, dtype=jnp.int32).reshape(ids_bt.shape) - 1, -1)
        return cls(documents, len(ids_bt) * int(slots_per_row), number_bt)

    @property
    def rounds(self) -> Array:
        return self.number_bt.max() // self.slots + 1

    def runs(self, round_index: Array | int) -> tuple[TokenRanges, TokenRanges]:
        """The queries and the keys of one round's slots."""
        ids_bt, key_ids_bs = self.documents
        (rows, length), key_length = ids_bt.shape, key_ids_bs.shape[1]
        members = self.number_bt.ravel() == round_index * self.slots + jnp.arange(self.slots)[:, None]
        first_m, used_m = members.argmax(1), members.any(1)
        row_m = first_m // length
        keys_ms = (key_ids_bs[row_m] == ids_bt.ravel()[first_m][:, None]) & used_m[:, None]
        key_start_m = row_m * key_length + keys_ms.argmax(1)
        return (
            TokenRanges(jnp.where(used_m, first_m, rows * length), members.sum(1, dtype=jnp.int32)),
            TokenRanges(jnp.where(used_m, key_start_m, rows * key_length), keys_ms.sum(1, dtype=jnp.int32)),
        )

    def by_query(self, statistics_mht: Array, queries: TokenRanges) -> Array:
        """cuDNN's log-sum-exp, which has a row for each slot, as [b, h, t]. Right only for the queries of `queries`."""
        rows, length = self.number_bt.shape
        slot_bt = self.number_bt % self.slots
        offset_bt = jnp.arange(rows * length).reshape(rows, length) - queries.starts_m[slot_bt]
        return statistics_mht.at[slot_bt, :, offset_bt].get(mode="clip").mT

    def by_slot(self, lse_bht: Array, queries: TokenRanges) -> Array:
        """The inverse of `by_query`, with zeros after each segment's end."""
        offset_t = jnp.arange(lse_bht.shape[2])
        by_token = lse_bht.mT.reshape(-1, lse_bht.shape[1])
        taken_mth = by_token.at[queries.starts_m[:, None] + offset_t].get(mode="clip")
        return jnp.where((offset_t < queries.lengths_m[:, None])[..., None], taken_mth, 0.0).mT
