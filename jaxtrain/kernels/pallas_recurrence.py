"""The delta rule and Mamba-2's scan with one decay a head, in Pallas for Triton.

Two programs walk a head's chunks, forward and backward, with the state in registers. Three others each take one chunk.
Matmuls round their operands to the values' type, and sum in fp32. Nothing is added atomically, so it is deterministic.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from jaxtrain.kernels import pallas_recurrence_kernels as kernels
from jaxtrain.kernels.chunk_decays import RunningSums
from jaxtrain.kernels.linear_recurrences import CHUNK, LinearRecurrence
from jaxtrain.kernels.pallas_recurrence_kernels import ByToken, Pairs
from jaxtrain.kernels.recurrence_uses import padded_width

# The rows of a state that one walk takes: those of one tensor-core instruction.
STATE_ROWS = 64
# By program: its warps and its stages.
TUNING = {"pairs": (4, 2), "states": (4, 2), "outputs": (4, 2), "state_gradients": (4, 2), "token_gradients": (8, 2)}


@dataclasses.dataclass(frozen=True)
class PallasRecurrence:
    """Makes a `LinearRecurrence`. `interpret` runs the kernels on any platform, slowly."""

    interpret: bool = False
    name: str = "pallas"

    def __call__(self, *operands: Any) -> LinearRecurrence:
        return _Fused(self.interpret, *operands)


class _Fused(LinearRecurrence):
    def __init__(self, interpret: bool, *operands: Any) -> None:
        self._interpret = interpret
        super().__init__(*operands)

    def _prepare(self, q_bsgk: Array, k_bsgk: Array, strength_bsh: Array | None) -> None:
        rows, _, heads = self._log_decay.shape
        self._q, self._k = (_padded(it.astype(self._v_bshv.dtype)) for it in (q_bsgk, k_bsgk))
        sums = RunningSums.of(_tokens_last(self._log_decay).reshape(rows, heads, -1, CHUNK), -1)
        by_chunk = (
            *sums,
            jnp.exp(sums.coarse + sums.fine),
            jnp.exp(sums.between(lambda it: it, lambda it: it[..., -1:])),
        )
        strength = None if strength_bsh is None else _tokens_last(strength_bsh)
        self._tokens = ByToken._make([*(it.reshape(rows, heads, -1) for it in by_chunk), strength])
        # `token_gradients` differentiates through these.
        given = lax.stop_gradient((self._q, self._k, self._tokens))
        pair = jax.ShapeDtypeStruct((*sums.fine.shape, CHUNK), self._k.dtype)
        (self._pairs,) = _by_chunk(
            self._interpret, kernels.pairs, given, [Pairs(pair, pair if self._is_delta_rule else None)]
        )

    def _run(self, state: Array, v_bshv: Array) -> tuple[Array, Array]:
        (_, length, _, width), v = v_bshv.shape, _padded(v_bshv)
        first = jnp.pad(state, ((0, 0), (0, 0), (0, v.shape[3] - width), (0, self._k.shape[3] - self._key_width)))
        last, out = _recur(self._interpret, self._q, self._k, v, self._tokens, self._pairs, first)
        return last[:, :, :width, : self._key_width], out[:, :length, :, :width]


def _padded(x_bshd: Array) -> Array:
    _, length, _, width = x_bshd.shape
    return jnp.pad(x_bshd, ((0, 0), (0, -length % CHUNK), (0, 0), (0, padded_width(width) - width)))


def _tokens_last(x_bsh: Array) -> Array:
    return jnp.pad(x_bsh.astype(jnp.float32).mT, ((0, 0), (0, 0), (0, -x_bsh.shape[1] % CHUNK)))


def _forward(interpret: bool, q: Array, k: Array, v: Array, tokens: ByToken, pairs: Pairs, first: Array) -> Any:
    given = k, v, tokens, pairs.inverse, first
    states, written, last = _walk(interpret, kernels.states, given, "k v token pair state", first, pairs)
    (out,) = _by_chunk(interpret, kernels.outputs, (q, tokens.since_start, pairs.scores, states, written), [v])
    return (last, out), (q, k, v, tokens, pairs, states, written)


def _backward(interpret: bool, saved: Any, cotangents: tuple[Array, Array]) -> tuple[Any, ...]:
    (q, k, v, tokens, pairs, states, written), (d_last, d_out) = saved, cotangents
    given = q, k, d_out, tokens, pairs, d_last
    d_states, d_errors, d_first = _walk(
        interpret, kernels.state_gradients, given, "k k v token pair state", d_last, pairs
    )
    share = jax.ShapeDtypeStruct((*v.shape[:3], k.shape[3]), k.dtype)  # Each value head's, of its key head's gradient.
    operands, likes = (q, k, v, d_out), [share, share, v, tokens._replace(coarse=None)]
    walked = states, written, d_states, d_errors
    *shares, d_v, d_tokens = _by_chunk(interpret, kernels.token_gradients, (operands, tokens, walked), likes)
    d_q, d_k = (it.reshape(*k.shape[:3], -1, k.shape[3]).sum(3, dtype=jnp.float32).astype(k.dtype) for it in shares)
    return d_q, d_k, d_v, d_tokens._replace(coarse=jnp.zeros_like(tokens.coarse)), None, d_first


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _recur(interpret: bool, *operands: Any) -> tuple[Array, Array]:
    return _forward(interpret, *operands)[0]


_recur.defvjp(_forward, _backward)


def _by_chunk(interpret: bool, kernel: Callable[..., None], given: Any, likes: list[Any]) -> list[Any]:
    """Arrays are [b, h, s], [b, s, h or g, d] or [b, h, n, ...]."""
    rows, heads, length = next(it.shape for it in jax.tree.leaves(given) if it.ndim == 3)

    def spec(x: Any) -> pl.BlockSpec:
        if x.ndim == 3:
            return pl.BlockSpec((None, None, CHUNK), lambda h, n, b: (b, h, n))
        if x.ndim == 4:
            return pl.BlockSpec(
                (None, CHUNK, None, x.shape[3]), lambda h, n, b: (b, n, lax.div(h, heads // x.shape[2]), 0)
            )
        return pl.BlockSpec((None, None, None, *x.shape[3:]), lambda h, n, b: (b, h, n, 0, 0))

    return _launch(interpret, kernel, (heads, length // CHUNK, rows), given, likes, *jax.tree.map(spec, (given, likes)))


def _walk(
    interpret: bool, kernel: Callable[..., None], given: Any, kinds: str, state: Array, pairs: Pairs
) -> list[Any]:
    """`kinds` names each operand's layout. It gives a state and a [v, c] for each chunk, and one more state."""
    (rows, heads, values, keys), chunks = state.shape, pairs.scores.shape[2]
    length, group = chunks * CHUNK, heads // given[0].shape[2]
    specs: Mapping[str, pl.BlockSpec] = {
        "k": pl.BlockSpec((None, length, None, keys), lambda i, h, b: (b, 0, lax.div(h, group), 0)),
        "v": pl.BlockSpec((None, length, None, STATE_ROWS), lambda i, h, b: (b, 0, h, i)),
        "token": pl.BlockSpec((None, None, length), lambda i, h, b: (b, h, 0)),
        "pair": pl.BlockSpec((None, None, chunks, CHUNK, CHUNK), lambda i, h, b: (b, h, 0, 0, 0)),
        "state": pl.BlockSpec((None, None, STATE_ROWS, keys), lambda i, h, b: (b, h, i, 0)),
    }
    ins = jax.tree.broadcast(tuple(specs[kind] for kind in kinds.split()), given)
    outs = [pl.BlockSpec((None, None, chunks, STATE_ROWS, it), lambda i, h, b: (b, h, 0, i, 0)) for it in (keys, CHUNK)]
    likes = [jax.ShapeDtypeStruct((rows, heads, chunks, values, it), pairs.scores.dtype) for it in (keys, CHUNK)]
    return _launch(
        interpret, kernel, (values // STATE_ROWS, heads, rows), given, [*likes, state], ins, [*outs, specs["state"]]
    )


def _launch(
    interpret: bool, kernel: Callable[..., None], grid: tuple[int, ...], given: Any, likes: Any, ins: Any, outs: Any
) -> list[Any]:
    warps, stages = TUNING[kernel.__name__]
    return pl.pallas_call(
        kernel,
        grid=grid,
        in_specs=ins,
        out_specs=outs,
        out_shape=jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), likes),
        compiler_params=triton.CompilerParams(num_warps=warps, num_stages=stages),
        interpret=interpret,
        name=f"recurrence_{kernel.__name__}",
    )(*given)
