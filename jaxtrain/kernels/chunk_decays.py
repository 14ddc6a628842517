"""How much of a token's key is left at each later token of its chunk, for a decay of each head or of each channel.

Every factor is the exponential of a sum of log decays, and so at most 1: nothing is divided by a decay.
Arrays start with [chunks, batch, key heads]. Then r is the value heads of a key head, c, i and j a chunk's tokens, and
k a key's width.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# Its exponential is 0 in fp32, so a document's start is one more decay and needs no mask.
FORGET = -128.0
# Multiples of this add up exactly in fp32, over 512 tokens that all forget.
GRID = 2.0**-8


class Decayed(NamedTuple):
    scores_rij: list[Array]
    """For each reader: its product with each key up to its own, as that has decayed by then."""
    readers_ck: list[Array]
    """Their product with the incoming state, times `since_start`, is that with the state as it has decayed."""
    since_start_r1c: Array
    writers_ck: Array
    """With values times `until_end`, the keys write what is left of them at the chunk's end."""
    until_end_r1c: Array
    whole_r1k: Array
    """What is left of the incoming state then."""


def _halvings(size: int) -> Iterator[tuple[int, np.ndarray]]:
    """For blocks of 2, 4, ... tokens: half their size, and the pairs with i in a late half and j in its early one.

    Each pair with j < i is in exactly one of them.
    """
    i, j = np.ogrid[:size, :size]
    for half in 2 ** np.arange(size.bit_length() - 1):
        yield int(half), (i // half == j // half + 1) & (j // half % 2 == 0)


def by_head(readers_ck: Sequence[Array], keys_ck: Array, log_decay_rc: Array) -> Decayed:
    sums = RunningSums.of(log_decay_rc, -1)
    between_rij = sums.between(lambda it: it[..., None, :], lambda it: it[..., None])
    left_rij = jnp.exp(jnp.where(np.tri(keys_ck.shape[-2], dtype=bool), between_rij, -jnp.inf))
    scores = [(it @ keys_ck.mT)[..., None, :, :] * left_rij for it in readers_ck]
    since_start = jnp.exp(sums.coarse + sums.fine)[..., None, :]
    until_end = jnp.exp(sums.between(lambda it: it, lambda it: it[..., -1:]))[..., None, :]
    return Decayed(scores, list(readers_ck), since_start, keys_ck, until_end, since_start[..., -1:])


def by_channel(readers_ck: Sequence[Array], keys_ck: Array, log_decay_ck: Array) -> Decayed:
    """A pair's decay must be split between its two sides, so it is split at a token that lies between them."""
    sums, size = RunningSums.of(log_decay_ck, -2), keys_ck.shape[-2]
    scores = [(it * keys_ck).sum(-1, keepdims=True) * np.eye(size, dtype=bool) for it in readers_ck]
    for half, pairs in _halvings(size):
        # Backward would otherwise hold each halving's copy of the keys.
        across = jax.checkpoint(_across_middles, static_argnums=0)(half, sums, readers_ck, keys_ck)
        scores = [jnp.where(pairs, new, old) for new, old in zip(across, scores, strict=True)]
    since_start = jnp.exp(sums.coarse + sums.fine)
    writers = keys_ck * jnp.exp(sums.between(lambda it: it, lambda it: it[..., -1:, :]))
    readers, whole = [it * since_start for it in readers_ck], since_start[..., None, -1:, :]
    ones = jnp.ones_like(whole[..., :1])
    return Decayed([it[..., None, :, :] for it in scores], readers, ones, writers, ones, whole)


def _across_middles(half: int, sums: "RunningSums", readers_ck: Sequence[Array], keys_ck: Array) -> list[Array]:
    from_middle = sums.between(functools.partial(_at_middles, half), lambda it: it)
    is_late = np.arange(keys_ck.shape[-2])[:, None] // half % 2 == 1
    left_ck = jnp.exp(jnp.where(is_late, from_middle, -from_middle))
    return [(it * left_ck) @ (keys_ck * left_ck).mT for it in readers_ck]


def _at_middles(half: int, x_ck: Array) -> Array:
    """For each token, the entry of the last token of its block's early half."""
    blocks = x_ck.reshape(*x_ck.shape[:-2], -1, 2 * half, x_ck.shape[-1])
    return jnp.broadcast_to(blocks[..., half - 1 : half, :], blocks.shape).reshape(x_ck.shape)


class RunningSums(NamedTuple):
    """In two terms. In one, a token that forgets would round away the slow decays after it."""

    coarse: Array
    fine: Array

    @classmethod
    def of(cls, log_decay: Array, axis: int) -> "RunningSums":
        coarse = lax.stop_gradient(jnp.round(log_decay / GRID) * GRID)
        return cls(jnp.cumsum(coarse, axis), jnp.cumsum(log_decay - coarse, axis))

    def between(self, earlier: Callable[[Array], Array], later: Callable[[Array], Array]) -> Array:
        return (later(self.coarse) - earlier(self.coarse)) + (later(self.fine) - earlier(self.fine))
