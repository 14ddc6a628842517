"""Sorts tokens by expert for a grouped matmul. Here a row is a token, and a group is an expert or a rank.

A row is copied into one slot for each group that it chooses, and each block of slots belongs to one group.
In the names, r is rows, c a row's choices, s slots and g groups.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtrain.tracing.saving import keep

# The rows of one block, for every grouped matmul kernel but the portable loop.
BLOCK = 128
# The Mosaic kernel pads widths to a multiple of this.
WIDTH_MULTIPLE = 64


class Shuffle(NamedTuple):
    """Moves rows to slots and back. An index past the end means none. Unused slots are never read, and may hold NaN."""

    slot_rc: Array
    choice_s: Array
    """Each slot's index into the flattened `slot_rc`."""

    @classmethod
    def to(cls, slot_rc: Array, slots: int) -> "Shuffle":
        choices = slot_rc.size
        choice_s = jnp.full(slots, choices).at[slot_rc.ravel()].set(jnp.arange(choices), mode="drop")
        return keep(cls(slot_rc, choice_s), "costly")

    def to_slots(self, rows: Array) -> Array:
        """A slot with no row gets zeros."""
        return _move(rows, self._row_s1, self.slot_rc)

    def choices_to_slots(self, values_rc: Array) -> Array:
        """[s, 1], from one number for each choice."""
        return _move(values_rc.reshape(-1, 1), self.choice_s[:, None], self.slot_rc.reshape(-1, 1))

    def to_rows(self, slots: Array) -> Array:
        """Each row gets the sum of its slots."""
        return _move(slots, self.slot_rc, self._row_s1)

    @property
    def _row_s1(self) -> Array:
        return self.choice_s[:, None] // self.slot_rc.shape[1]


@jax.custom_vjp
def _move(x: Array, sources: Array, inverse: Array) -> Array:
    """A sum of gathers. Its gradient is also one, where autodiff would make a scatter with atomic additions."""
    terms = [x.at[source].get(mode="fill", fill_value=0, wrap_negative_indices=False) for source in sources.T]
    if len(terms) == 1:
        return terms[0]
    return functools.reduce(jnp.add, [term.astype(jnp.float32) for term in terms]).astype(x.dtype)


_move.defvjp(
    lambda x, sources, inverse: (_move(x, sources, inverse), (sources, inverse)),
    lambda indices, d_out: (_move(d_out, indices[1], indices[0]), None, None),
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Blocks:
    """The blocks in use come first, in the order of their groups."""

    group: Array
    """Each block's group. An unused block has the number of groups."""
    bounds: Array
    """Each group's first block, and then the number in use."""
    expected: float = dataclasses.field(metadata={"static": True})
    """How many are in use under even routing, for `explain` to count."""


def count_choices(group_rc: Array, groups: int) -> Array:
    """[r, g]"""
    return (group_rc[..., None] == jnp.arange(groups)).sum(1)


def earlier_alike(group_rc: Array) -> Array:
    """How many of a row's earlier choices name the same group."""
    return jnp.tril(group_rc[:, :, None] == group_rc[:, None, :], -1).sum(2)


def of_choice(values_rg: Array, group_rc: Array) -> Array:
    """[r, c], with 0 for a choice of no group."""
    return jnp.take_along_axis(values_rg, group_rc, 1, mode="fill", fill_value=0)


def blocks_for(most: Any, even: Any, groups: Any, size: Any) -> tuple[Any, Any]:
    """How many blocks hold `most` rows however they are routed, and how many `even` rows fill. Takes arrays too."""
    padding = groups * (size - 1)
    count = (most + padding) // size
    return count, np.minimum(count, (even + padding / 2) / size)


def kernel_width(width: Any) -> Any:
    """The width that the Mosaic kernel multiplies in place of `width`. Takes arrays too."""
    return width + -width % WIDTH_MULTIPLE


def sort_into_blocks(group_rc: Array, groups: int, size: int, most: int, even: float) -> tuple[Shuffle, Blocks]:
    """Blocks have `size` slots. Room is made for `most` choices, and `even` are expected. Group `groups` is none."""
    count, expected = blocks_for(most, even, groups, size)
    counts_rg = count_choices(group_rc, groups)
    through_rg = jnp.cumsum(counts_rg, 0)
    bounds = jnp.pad(jnp.cumsum(-(-through_rg[-1] // size)), (1, 0))
    slot_rc = of_choice(bounds[:-1] * size + through_rg - counts_rg, group_rc) + earlier_alike(group_rc)
    group = (jnp.arange(count)[:, None] >= bounds[1:]).sum(1)
    blocks = Blocks(group, bounds, float(expected))
    return Shuffle.to(jnp.where(group_rc < groups, slot_rc, count * size), count * size), keep(blocks, "costly")
