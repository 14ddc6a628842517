"""The gated delta rule and Mamba-2's scan, as matmuls over chunks of tokens. Only one state a chunk is made.

Both keep a matrix S, [value width, key width], for each value head, in fp32. At each token S decays, gains u·kᵀ, and is
read as S·q. In Mamba-2, u is the value; in the delta rule, it is strength × (value − S·k).

In the names, b is batch, s sequence, h value heads, g key heads, r the value heads of a key head, and k and v the
widths of a key and a value. n is the chunks, and c, i and j the tokens of one. Values have their tokens last, so that a
key head's value heads share each matmul with the state.
"""

import abc
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtrain.kernels import chunk_decays
from jaxtrain.kernels.stretches import Stretch, Summarised

CHUNK = 64


class LinearRecurrence(Stretch):
    """A log decay is [b, s, h], or [b, s, h, k] for one of each channel. Without strengths, it is Mamba-2's."""

    def __init__(
        self,
        starts_bs: Array,
        q_bsgk: Array,
        k_bsgk: Array,
        log_decay: Array,
        strength_bsh: Array | None,
        v_bshv: Array,
    ) -> None:
        forgets = starts_bs.reshape(*starts_bs.shape, *[1] * (log_decay.ndim - 2)) | (log_decay < chunk_decays.FORGET)
        self._dtype = jnp.promote_types(v_bshv.dtype, jnp.float32)
        self._log_decay = jnp.where(forgets, chunk_decays.FORGET, log_decay).astype(self._dtype)
        self._v_bshv, self._key_width, self._is_delta_rule = v_bshv, k_bsgk.shape[3], strength_bsh is not None
        self._prepare(q_bsgk, k_bsgk, strength_bsh)

    @abc.abstractmethod
    def _prepare(self, q_bsgk: Array, k_bsgk: Array, strength_bsh: Array | None) -> None: ...

    @abc.abstractmethod
    def _run(self, state: Array, v_bshv: Array) -> tuple[Array, Array]:
        """With values of any width."""

    def _after(self, state: Array, v_bshv: Array) -> Array:
        return self._run(state, v_bshv)[0]

    def run(self, state: Array) -> tuple[Array, Array]:
        return self._run(state, self._v_bshv)

    def blank(self) -> Array:
        rows, _, heads, width = self._v_bshv.shape
        return jnp.zeros((rows, heads, width, self._key_width), self._dtype)

    def summary(self) -> Array:
        """A stretch turns S into S·M + U. This is U above M, or above the diagonal of Mamba-2's M."""
        v_bshv, width, blank = self._v_bshv, self._key_width, self.blank()
        if self._is_delta_rule:
            identity = jnp.broadcast_to(jnp.eye(width, dtype=self._dtype), (*blank.shape[:2], width, width))
            kept = self._after(identity, jnp.zeros((*v_bshv.shape[:3], width), v_bshv.dtype))
        else:
            kept = jnp.exp(self._log_decay.sum(1)).reshape(*blank.shape[:2], 1, -1) * jnp.ones(width, self._dtype)
        return jnp.concatenate([self._after(blank, v_bshv), kept], 2)

    def advance(self, state: Array, summary: Array) -> Array:
        added, kept = jnp.split(summary, [len(state)])
        return added + (state @ kept if self._is_delta_rule else state * kept)


class _Chunk(NamedTuple):
    """As in `chunk_decays.Decayed`, with the queries as the first reader. The delta rule's keys are the second."""

    readers_ck: list[Array]
    since_start_r1c: Array
    writers_ck: Array
    until_end_r1c: Array
    whole_r1k: Array
    mixing_rij: Array | None
    """Gives the delta rule's u from each token's value less its key's reading of the incoming state."""


class _Portable(LinearRecurrence):
    def _prepare(self, q_bsgk: Array, k_bsgk: Array, strength_bsh: Array | None) -> None:
        (_, length, heads, _), is_by_channel = self._v_bshv.shape, self._log_decay.ndim == 4
        if is_by_channel:
            q_bsgk, k_bsgk = (jnp.repeat(it, heads // it.shape[2], 2) for it in (q_bsgk, k_bsgk))
        self._size, self._groups = min(CHUNK, 1 << (length - 1).bit_length()), k_bsgk.shape[2]
        q_ck, k_ck = self._by_key_head(q_bsgk), self._by_key_head(k_bsgk)
        readers = [q_ck] if strength_bsh is None else [q_ck, k_ck]
        if is_by_channel:
            decayed = chunk_decays.by_channel(readers, k_ck, self._by_key_head(self._log_decay))
        else:
            decayed = chunk_decays.by_head(readers, k_ck, self._by_value_head(self._log_decay))
        self._scores_rij, mixing_rij = decayed.scores_rij[0], None
        if strength_bsh is not None:
            strength_rc = self._by_value_head(strength_bsh)
            mixing_rij = (
                _inverse_of_one_plus(decayed.scores_rij[1] * strength_rc[..., None]) * strength_rc[..., None, :]
            )
        self._chunks = _Chunk(*decayed[1:], mixing_rij)

    def _in_chunks(self, x_bs: Array) -> Array:
        """[n, b, c, ...]. Padding neither decays the state nor writes to it."""
        padding = [(0, 0), (0, -x_bs.shape[1] % self._size)] + [(0, 0)] * (x_bs.ndim - 2)
        padded = jnp.pad(x_bs.astype(self._dtype), padding)
        return padded.reshape(len(x_bs), -1, self._size, *x_bs.shape[2:]).swapaxes(0, 1)

    def _by_key_head(self, x_bsgk: Array) -> Array:
        return self._in_chunks(x_bsgk).swapaxes(2, 3)

    def _by_value_head(self, x_bsh: Array) -> Array:
        x_bsgr = x_bsh.reshape(*x_bsh.shape[:2], self._groups, -1, *x_bsh.shape[3:])
        return jnp.moveaxis(self._in_chunks(x_bsgr), 2, -1)

    def _scan(self, one_chunk: Callable[..., Any], state: Array, v_bshv: Array, *more: Array) -> tuple[Array, Any]:
        state_rvk = state.reshape(len(state), self._groups, -1, *state.shape[2:])
        chunks = self._chunks, self._by_value_head(v_bshv), *more
        after, results = lax.scan(lambda state, inputs: one_chunk(state, *inputs), state_rvk, chunks)
        return after.reshape(state.shape), results

    def _run(self, state: Array, v_bshv: Array) -> tuple[Array, Array]:
        def one_chunk(state_rvk: Array, chunk: _Chunk, v_rvc: Array, scores_rij: Array) -> tuple[Array, Array]:
            after, written_rvc = _write(state_rvk, chunk, v_rvc)
            return after, _read(state_rvk, chunk, 0) + written_rvc @ scores_rij.mT

        after, out_rvc = self._scan(one_chunk, state, v_bshv, self._scores_rij)
        rows, length, *widths = v_bshv.shape
        return after, jnp.moveaxis(out_rvc, (0, -1), (1, 2)).reshape(rows, -1, *widths)[:, :length].astype(v_bshv.dtype)

    def _after(self, state: Array, v_bshv: Array) -> Array:
        return self._scan(lambda *given: (_write(*given)[0], None), state, v_bshv)[0]


def _read(state_rvk: Array, chunk: _Chunk, reader: int) -> Array:
    return jnp.einsum("bgrvk,bgck->bgrvc", state_rvk, chunk.readers_ck[reader]) * chunk.since_start_r1c


def _write(state_rvk: Array, chunk: _Chunk, written_rvc: Array) -> tuple[Array, Array]:
    """From the values to the state after the chunk, and each token's u."""
    if chunk.mixing_rij is not None:
        written_rvc = (written_rvc - _read(state_rvk, chunk, 1)) @ chunk.mixing_rij.mT
    gained_rvk = jnp.einsum("bgrvc,bgck->bgrvk", written_rvc * chunk.until_end_r1c, chunk.writers_ck)
    return state_rvk * chunk.whole_r1k + gained_rvk, written_rvc


@jax.custom_vjp
def _inverse_of_one_plus(a_ij: Array) -> Array:
    """Of the part below the diagonal. It is found by halves, since a sum of powers would overflow."""
    if not (half := a_ij.shape[-1] // 2):
        return jnp.ones_like(a_ij)
    early, late = jnp.unstack(_inverse_of_one_plus(jnp.stack([a_ij[..., :half, :half], a_ij[..., half:, half:]])))
    corner = _product(_product(late, a_ij[..., half:, :half]), early)
    return jnp.block([[early, jnp.zeros_like(early)], [-corner, late]])


def _product(left: Array, right: Array) -> Array:
    """Matrices of up to 4 × 4 are multiplied faster entry by entry than by a library."""
    if (size := left.shape[-1]) > 4:
        return left @ right
    return functools.reduce(jnp.add, (left[..., :, n, None] * right[..., None, n, :] for n in range(size)))


_inverse_of_one_plus.defvjp(
    lambda a_ij: (_inverse_of_one_plus(a_ij),) * 2,
    lambda inverse, d_inverse: (-jnp.tril(inverse.mT @ d_inverse @ inverse.mT, -1),),
)


def without_strengths(make: Callable[..., LinearRecurrence]) -> Callable[..., LinearRecurrence]:
    return lambda starts, q, k, log_decay, v: make(starts, q, k, log_decay, None, v)


delta_rule, state_space = Summarised(_Portable), Summarised(without_strengths(_Portable))
