"""`cached_attention` in Pallas for Triton. It reads each slot's ring in place, and only as far as that slot is filled.

A program serves one key head of one slot, and all its query heads. With few slots, several programs share a ring.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from jaxtrain.kernels.attention import MASKED, Options
from jaxtrain.kernels.cached_attention import Sight, in_blocks, sees

WIDTHS = (16, 32, 64, 128, 256)
# Triton's least size in a matmul.
LEAST = 16
MOST_QUERY_HEADS = 32
# Four for each of an H100's 132 processors, roughly.
PROGRAMS = 512
LEAST_PLACES_A_PROGRAM = 256


def in_place(
    q_bhk: Array, keys: Array, values: Array, sight: Sight, options: Options, interpret: bool = False
) -> tuple[Array, Array]:
    """Sizes that Triton does not take go the portable way. `interpret` runs on any platform, slowly."""
    (slots, groups, size, width), value_width = keys.shape, values.shape[3]
    heads, block = q_bhk.shape[1] // groups, math.gcd(size, 64 if max(width, value_width) <= 128 else 32)
    if block < LEAST or heads > MOST_QUERY_HEADS or not {width, value_width} <= set(WIDTHS):
        return in_blocks(q_bhk, keys, values, sight, options)
    shares = max(min(PROGRAMS // (slots * groups), size // LEAST_PLACES_A_PROGRAM), 1)
    rows = max(pl.next_power_of_2(heads), LEAST)
    q_bgrk = q_bhk.reshape(slots, groups, heads, width).astype(keys.dtype)
    q_bgrk = jnp.pad(q_bgrk, ((0, 0), (0, 0), (0, rows - heads), (0, 0)))
    likes = [jax.ShapeDtypeStruct((slots, groups, shares, rows, *it), jnp.float32) for it in ((value_width,), ())]
    out, lse = pl.pallas_call(
        functools.partial(_program, block, shares, options.scale_for(q_bhk), options.soft_cap),
        grid=(slots, groups, shares),
        out_shape=likes,
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
        interpret=interpret,
        name="cached_attention",
    )(q_bgrk, keys, values, sight)
    out, lse = out[:, :, :, :heads], lse[..., :heads]
    whole = (out * jax.nn.softmax(lse, 2)[..., None]).sum(2)
    return whole.reshape(slots, -1, value_width), jax.nn.logsumexp(lse, 2).reshape(slots, -1)


def _program(block: int, shares: int, scale: float, soft_cap: float | None, *refs: Any) -> None:
    (q_ref, k_ref, v_ref, sights, out_ref, lse_ref), (slot, group, share) = refs, map(pl.program_id, range(3))
    q, sight = q_ref[slot, group], Sight(*(it[slot] for it in sights))

    def one_block(turn: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (out, peak, total), start = carry, pl.multiple_of((turn * shares + share) * block, block)
        k, v = (it[slot, group, pl.ds(start, block)] for it in (k_ref, v_ref))
        scores = jnp.dot(q, k.T, preferred_element_type=jnp.float32) * scale
        scores = soft_cap * jnp.tanh(scores / soft_cap) if soft_cap else scores
        is_seen = sees(sight, start + jnp.arange(block), k_ref.shape[2])[None, :]
        highest = jnp.maximum(peak, jnp.where(is_seen, scores, MASKED).max(1))
        weights, kept = jnp.where(is_seen, jnp.exp(scores - highest[:, None]), 0.0), jnp.exp(peak - highest)
        more = jnp.dot(weights.astype(v.dtype), v, preferred_element_type=jnp.float32)
        return out * kept[:, None] + more, highest, total * kept + weights.sum(1)

    turns = lax.div(lax.div(sight.filled + block - 1, block) + shares - 1 - share, shares)
    zeros = jnp.zeros(len(q), jnp.float32)
    start = jnp.zeros(out_ref.shape[3:], jnp.float32), zeros + MASKED, zeros
    out, peak, total = lax.fori_loop(0, turns, one_block, start)
    total = jnp.maximum(total, 1.0)  # A program may have seen nothing.
    out_ref[slot, group, share], lse_ref[slot, group, share] = out / total[:, None], peak + jnp.log(total)
