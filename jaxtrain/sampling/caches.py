"""What `ops.attend` and `ops.recur` do while sampling: fill the slots' caches from prompts, or extend them by a token.

A *slot* holds one reply under way. Its keys and values are a ring, as long as the layer's window or the longest text.
In the names, b is slots, s a row's tokens, t a ring's places, g key/value heads and k a head's width.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtrain.kernels.attention import Options, Window
from jaxtrain.kernels.blockwise_attention import BlockwiseAttention
from jaxtrain.kernels.cached_attention import CachedAttention, Sight
from jaxtrain.model.operations import Step
from jaxtrain.parallel.context.attention import attend
from jaxtrain.tracing.loops import at

# With recurrences, every prompt of a row ends on a multiple of this, where the scan over the row has its state.
STRETCH = 16

Rings = list[Array]
"""The keys and the values, [b, g, t, k]."""


class AttentionCall(NamedTuple):
    q: Array
    k: Array
    v: Array
    window: int | None
    options: Options
    sinks: Array | None


class Prefill(NamedTuple):
    """One packed row of prompts, and the slots that start from them. Several slots may take one prompt."""

    ids: Array
    positions: Array
    is_token: Array
    used: Array
    """How many entries of the arrays below are in use."""
    slots: Array
    starts: Array
    """Of each one's prompt in the row."""
    lengths: Array

    def attend(self, rings: Rings, call: AttentionCall, kernel: CachedAttention) -> tuple[Rings, Array]:
        q, k, v, window, options, sinks = call
        since = self.positions % options.chunk if options.chunk else self.positions
        documents = (jnp.arange(len(since)) - since)[None]
        within = Window((window,), window) if window else None
        out = attend(BlockwiseAttention(), None, q, k, v, documents, within, options, sinks)
        size = rings[0].shape[2]
        places_t = jnp.arange(min(size, len(since)))

        def fill(entry: Array, rings: Rings) -> Rings:
            last = self.lengths[entry] - 1
            tokens_t = self.starts[entry] + jnp.maximum(last - (last - places_t) % size, 0)
            news = (it[0, tokens_t].swapaxes(0, 1)[None] for it in (k, v))
            corner = self.slots[entry], 0, 0, 0
            return [
                lax.dynamic_update_slice(it, new.astype(it.dtype), corner) for it, new in zip(rings, news, strict=True)
            ]

        return lax.fori_loop(0, self.used, fill, rings), out

    def recur(self, states: Any, step: Step, arrays: Sequence[Array], weights: Sequence[Array]) -> tuple[Any, Array]:
        entries = jnp.arange(len(self.slots))
        ends = jnp.where(entries < self.used, (self.starts + self.lengths) // STRETCH - 1, -1)

        def one_stretch(carry: tuple[Any, Any], stretch: tuple[Array, ...]) -> tuple[tuple[Any, Any], Array]:
            (state, states), (number, *tokens) = carry, stretch
            after, out = step(state, *(it[None] for it in tokens), *weights)
            after = jax.tree.map(lambda new, old: new.astype(old.dtype), after, state)
            first, count = jnp.argmax(ends == number), (ends == number).sum()  # One prompt's entries are adjacent.

            def store(entry: Array, states: Any) -> Any:
                return jax.tree.map(lambda every, own: every.at[self.slots[entry]].set(own), states, after)

            return (after, lax.fori_loop(first, first + count, store, states)), out[0]

        blank = jax.tree.map(lambda it: jnp.zeros_like(at(it, 0)), states)
        tokens = [it.reshape(-1, STRETCH, *it.shape[1:]) for it in (self.positions == 0, *(it[0] for it in arrays))]
        (_, states), out = lax.scan(one_stretch, (blank, states), (jnp.arange(len(tokens[0])), *tokens))
        return states, lax.collapse(out, 0, 2)[None]


class Decode(NamedTuple):
    """The newest token of every slot. The layers see them as one row, so `tp` and `ep` work as in training."""

    ids: Array
    positions: Array
    is_token: Array

    def attend(self, rings: Rings, call: AttentionCall, kernel: CachedAttention) -> tuple[Rings, Array]:
        q, k, v, _, options, sinks = call
        slots, places = jnp.arange(len(self.ids)), self.positions % rings[0].shape[2]
        keys, values = (
            ring.at[slots, :, places].set(new[0].astype(ring.dtype), unique_indices=True, indices_are_sorted=True)
            for ring, new in zip(rings, (k, v), strict=True)
        )
        visible = 1 + (self.positions % options.chunk if options.chunk else self.positions)
        filled = jnp.where(self.is_token, jnp.minimum(self.positions + 1, keys.shape[2]), 0)
        out_bhk, lse_bh = kernel(q[0], keys, values, Sight(places, filled, visible), options)
        if sinks is not None:
            out_bhk *= jax.nn.sigmoid(lse_bh - sinks)[..., None]
        return [keys, values], out_bhk.astype(q.dtype)[None]

    def recur(self, states: Any, step: Step, arrays: Sequence[Array], weights: Sequence[Array]) -> tuple[Any, Array]:
        def one_slot(state: Any, *token: Array) -> tuple[Any, Array]:
            after, out = step(state, *(it[None, None] for it in token), *weights)
            return jax.tree.map(lambda new, old: new.astype(old.dtype), after, state), out[0, 0]

        states, out = jax.vmap(one_slot)(states, self.positions == 0, *(it[0] for it in arrays))
        return states, out[None]
