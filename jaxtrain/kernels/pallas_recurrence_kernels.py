"""The programs of `pallas_recurrence`. Each serves one value head of one row; `linear_recurrences` has the algebra.

A state is [v, k]. What is written to it is [v, c], so that the programs that walk the chunks multiply from registers.
Without `strength` and `inverse`, the recurrence is Mamba-2's.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxtrain.kernels.linear_recurrences import CHUNK


class ByToken(NamedTuple):
    """In fp32. The first two are the terms of `chunk_decays.RunningSums`."""

    coarse: Any
    fine: Any
    since_start: Any
    until_end: Any
    strength: Any


class Pairs(NamedTuple):
    """[i, j] within each chunk."""

    scores: Any
    inverse: Any


def _dot(left: Array, right: Array) -> Array:
    return jnp.dot(left, right, preferred_element_type=jnp.float32)


def _places() -> tuple[Array, Array]:
    return lax.broadcasted_iota(jnp.int32, (CHUNK, CHUNK), 0), lax.broadcasted_iota(jnp.int32, (CHUNK, CHUNK), 1)


def _decays(tokens: ByToken) -> Array:
    """From token j to token i."""
    coarse, fine, (i, j) = tokens.coarse[...], tokens.fine[...], _places()
    between = (coarse[:, None] - coarse[None, :]) + (fine[:, None] - fine[None, :])
    return jnp.exp(jnp.where(i >= j, between, -jnp.inf))


def pairs(q_ref: Any, k_ref: Any, tokens: ByToken, out: Pairs) -> None:
    k, decays, (i, j) = k_ref[...], _decays(tokens), _places()
    out.scores[...] = (_dot(q_ref[...], k.T) * decays).astype(k.dtype)
    if out.inverse is not None:
        below = jnp.where(i > j, _dot(k, k.T) * decays * tokens.strength[...][:, None], 0.0)
        inverse = jnp.where(i == j, 1.0, jnp.where(i ^ j == 1, -below, 0.0))
        for level in range(1, CHUNK.bit_length() - 1):
            inverse -= _dot(_dot(inverse, jnp.where((i ^ j) >> level == 1, below, 0.0)), inverse)
        out.inverse[...] = inverse.astype(k.dtype)


def states(k_ref: Any, v_ref: Any, tokens: ByToken, inverse_ref: Any, first_ref: Any, *out: Any) -> None:
    """For a block of a state's rows: the state before each chunk, what each chunk writes, and the last state."""
    (states_ref, written_ref, last_ref), dtype = out, k_ref.dtype

    def one_chunk(n: Array, state: Array) -> Array:
        own = pl.ds(n * CHUNK, CHUNK)
        states_ref[n, :, :] = rounded = state.astype(dtype)
        k, written = k_ref[own, :], v_ref[own, :].T.astype(jnp.float32)
        if inverse_ref is not None:
            errors = (written - _dot(rounded, k.T) * tokens.since_start[own][None, :]) * tokens.strength[own][None, :]
            written = _dot(errors.astype(dtype), inverse_ref[n, :, :].T)
        written_ref[n, :, :] = written.astype(dtype)
        whole = tokens.since_start[n * CHUNK + CHUNK - 1]
        return state * whole + _dot((written * tokens.until_end[own][None, :]).astype(dtype), k)

    last_ref[...] = lax.fori_loop(0, states_ref.shape[0], one_chunk, first_ref[...])


def outputs(q_ref: Any, since_start_ref: Any, scores_ref: Any, state_ref: Any, written_ref: Any, out_ref: Any) -> None:
    from_state = _dot(q_ref[...], state_ref[...].T) * since_start_ref[...][:, None]
    out_ref[...] = (from_state + _dot(scores_ref[...], written_ref[...].T)).astype(out_ref.dtype)


def state_gradients(
    q_ref: Any, k_ref: Any, d_out_ref: Any, tokens: ByToken, within: Pairs, d_last_ref: Any, *out: Any
) -> None:
    """The gradients of the state after each chunk, of its errors times their strengths, and of the first state."""
    (d_states_ref, d_errors_ref, d_first_ref), dtype = out, k_ref.dtype
    count = d_states_ref.shape[0]

    def one_chunk(done: Array, d_state: Array) -> Array:
        n = count - 1 - done
        own = pl.ds(n * CHUNK, CHUNK)
        d_states_ref[n, :, :] = rounded = d_state.astype(dtype)
        k, d_out, since_start = k_ref[own, :], d_out_ref[own, :].T, tokens.since_start[own][None, :]
        d_errors = _dot(rounded, k.T) * tokens.until_end[own][None, :] + _dot(d_out, within.scores[n, :, :])
        d_state = d_state * tokens.since_start[n * CHUNK + CHUNK - 1]
        d_state += _dot((d_out * since_start).astype(dtype), q_ref[own, :])
        if within.inverse is not None:
            d_errors = _dot(d_errors.astype(dtype), within.inverse[n, :, :])
            d_state += _dot((d_errors * -(since_start * tokens.strength[own][None, :])).astype(dtype), k)
        d_errors_ref[n, :, :] = d_errors.astype(dtype)
        return d_state

    d_first_ref[...] = lax.fori_loop(0, count, one_chunk, d_last_ref[...])


def token_gradients(operands: tuple[Any, ...], tokens: ByToken, walked: tuple[Any, ...], *out: Any) -> None:
    """Of a chunk's queries, keys and values, and of all in `tokens` but the coarse sums."""
    (q_ref, k_ref, v_ref, d_out_ref), (state_ref, written_ref, d_state_ref, d_errors_ref) = operands, walked
    (d_q_ref, d_k_ref, d_v_ref, d_tokens), dtype, (i, j) = out, k_ref.dtype, _places()
    q, k, d_out, state, written = (ref[...] for ref in (q_ref, k_ref, d_out_ref, state_ref, written_ref))
    decays, since_start = _decays(tokens), tokens.since_start[...]

    d_products = _dot(d_out, written) * decays
    d_between, d_products = jnp.where(i > j, d_products * _dot(q, k.T), 0.0), d_products.astype(dtype)
    d_read = _dot(d_out, state)
    d_since_start = (d_read * q).sum(1)
    d_q_ref[...] = (d_read * since_start[:, None] + _dot(d_products, k)).astype(dtype)

    d_state = d_state_ref[...]
    d_whole = (state.astype(jnp.float32) * d_state).sum(1).sum(0)
    d_written = _dot(written.T, d_state)
    d_tokens.until_end[...] = (d_written * k).sum(1)
    d_k, d_v = d_written * tokens.until_end[...][:, None] + _dot(d_products.T, q), d_errors_ref[...].T

    if tokens.strength is not None:
        strength, d_errors = tokens.strength[...], d_v
        d_v, d_read = d_errors * strength[:, None], _dot(d_errors, state)
        by_state = (d_read * k).sum(1)
        d_since_start -= strength * by_state
        d_k -= d_read * (strength * since_start)[:, None]
        d_products = jnp.where(i > j, -_dot(d_errors, written) * decays, 0.0)
        by_pair = d_products * _dot(k, k.T)
        by_value = (d_errors.astype(jnp.float32) * v_ref[...]).sum(1)
        d_tokens.strength[...] = by_value - since_start * by_state + by_pair.sum(1)
        d_between, d_products = d_between + by_pair * strength[:, None], (d_products * strength[:, None]).astype(dtype)
        d_k += _dot(d_products, k) + _dot(d_products.T, k)

    d_k_ref[...], d_v_ref[...] = d_k.astype(dtype), d_v.astype(dtype)
    d_tokens.fine[...] = d_between.sum(1) - d_between.sum(0)
    is_last = lax.broadcasted_iota(jnp.int32, (CHUNK,), 0) == CHUNK - 1
    d_tokens.since_start[...] = d_since_start + jnp.where(is_last, d_whole, 0.0)
