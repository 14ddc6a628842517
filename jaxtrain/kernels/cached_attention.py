"""Attention of one new token for each slot, over the keys and values that the slot has cached.

In the names, b is slots, t the places of a slot's ring, g key/value heads, r the query heads of each, h all query heads
and k a head's width.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxtrain.kernels.attention import MASKED, Options

# XLA copies each block out of the cache, so a ring of up to this many places is read whole.
BLOCK = 512


class Sight(NamedTuple):
    """What each slot's query sees of its ring."""

    newest: Array
    """The place of its own key."""
    filled: Array
    """How many of the first places hold a key."""
    visible: Array
    """How many of the latest keys it sees."""


# (q [b, h, k], keys and values [b, g, t, k], sight, options) → the output and its log-sum-exp, in fp32
CachedAttention = Callable[[Array, Array, Array, Sight, Options], tuple[Array, Array]]


def sees(sight: Sight, places: Array, size: int) -> Array:
    """The arguments broadcast."""
    age = sight.newest - places
    return (places < sight.filled) & (jnp.where(age < 0, age + size, age) < sight.visible)


def in_blocks(q_bhk: Array, keys: Array, values: Array, sight: Sight, options: Options) -> tuple[Array, Array]:
    """The portable form. It reads all slots as far as the fullest one goes."""
    (slots, groups, size, width), block = keys.shape, min(BLOCK, keys.shape[2])
    q_bgrk = q_bhk.reshape(slots, groups, -1, width).astype(keys.dtype)
    of_slots = Sight(*(it[:, None] for it in sight))

    def one_block(number: Array | int, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (out, peak, total), start = carry, jnp.minimum(number * block, size - block)
        k_bgtk, v_bgtk = (lax.dynamic_slice_in_dim(it, start, block, 2) for it in (keys, values))
        scores = jnp.einsum("bgrk,bgtk->bgrt", q_bgrk, k_bgtk, preferred_element_type=jnp.float32)
        scores *= options.scale_for(q_bhk)
        scores = options.soft_cap * jnp.tanh(scores / options.soft_cap) if options.soft_cap else scores
        places_t = start + jnp.arange(block)
        is_seen = (sees(of_slots, places_t, size) & (places_t >= number * block))[:, None, None]
        highest = jnp.maximum(peak, jnp.where(is_seen, scores, MASKED).max(-1))
        shares, kept = jnp.where(is_seen, jnp.exp(scores - highest[..., None]), 0), jnp.exp(peak - highest)
        more = jnp.einsum("bgrt,bgtk->bgrk", shares.astype(values.dtype), v_bgtk, preferred_element_type=jnp.float32)
        return out * kept[..., None] + more, highest, total * kept + shares.sum(-1)

    heads = q_bgrk.shape[:3]
    start = jnp.zeros((*heads, values.shape[3])), jnp.full(heads, MASKED), jnp.zeros(heads)
    blocks = -(-sight.filled.max() // block)
    out, peak, total = one_block(0, start) if size == block else lax.fori_loop(0, blocks, one_block, start)
    total = jnp.maximum(total, 1)  # An empty slot has seen nothing.
    return (out / total[..., None]).reshape(slots, -1, values.shape[3]), (peak + jnp.log(total)).reshape(slots, -1)
