"""Flash attention for packed documents, in Pallas for Triton.

Each program owns one block of one head's queries (or keys) and walks the blocks of the other side that it can see.
Blocks above the causal diagonal, beyond the window or in other documents are never loaded. Backward is one kernel for
the queries and one for the keys and values, so it needs no atomic adds and is deterministic.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from jaxtrain.kernels.attention import MASKED, NO_WINDOW, Documents, Mask, Options

LOG2_E = math.log2(math.e)  # The softmax is in base 2, which the GPU has an instruction for.
# Ids for the padding that fills the last block. They match no document, nor each other.
NO_QUERY, NO_KEY = 2**31 - 1, 2**31 - 2


@dataclasses.dataclass(frozen=True)
class _Tiling:
    own: int  # Rows of the block that a program owns,
    other: int  # and of the blocks that it walks. It divides `own`.
    causal: bool
    windowed: bool
    halo: int
    scale: float
    soft_cap: float | None


@dataclasses.dataclass(frozen=True)
class PallasAttention:
    """`blocks` overrides the two block sizes. `interpret` runs the kernels on any platform, slowly."""

    interpret: bool = False
    blocks: tuple[int, int] | None = None
    name: str = "pallas"

    def forward(self, q: Array, k: Array, v: Array, mask: Mask, options: Options) -> tuple[Array, Array]:
        (batch, length, heads, _), value_dim = q.shape, v.shape[3]
        tiling = self._tiling(q, v, mask, options)
        mask = mask._replace(documents=_padded_ids(mask.documents, q, k, tiling.own))
        q, k, v = (_pad_heads(x, tiling.own) for x in (q, k, v))
        out_like = jax.ShapeDtypeStruct((*q.shape[:3], v.shape[3]), q.dtype)
        lse_like = jax.ShapeDtypeStruct((batch, heads, q.shape[1]), jnp.float32)
        out, lse = self._launch(_forward, tiling, [q], [k, v], mask, [out_like, lse_like], owns_queries=True)
        return out[:, :length, :, :value_dim], lse[..., :length]

    def backward(
        self, q: Array, k: Array, v: Array, mask: Mask, options: Options, out: Array, lse: Array, d_out: Array
    ) -> tuple[Array, Array, Array]:
        (_, length, heads, head_dim), (batch, key_length, key_heads, value_dim) = q.shape, v.shape
        tiling = self._tiling(q, v, mask, options)
        mask = mask._replace(documents=_padded_ids(mask.documents, q, k, tiling.own))
        lse = _pad(lse, 2, tiling.own)
        q, k, v, out, d_out = (_pad_heads(x.astype(q.dtype), tiling.own) for x in (q, k, v, out, d_out))
        keys, queries = [k, v], [q, out, d_out, lse]
        d_q, delta = self._launch(_query_gradient, tiling, queries, keys, mask, [q, lse], owns_queries=True)
        # One share per query head, summed below: with few key heads, a program for each would leave the GPU idle.
        likes = [jax.ShapeDtypeStruct((*x.shape[:2], heads, x.shape[3]), x.dtype) for x in keys]
        shares = self._launch(_key_gradients, tiling, keys, [q, d_out, lse, delta], mask, likes, owns_queries=False)
        grouped = (
            share[:, :key_length, :, :width].reshape(batch, key_length, key_heads, -1, width)
            for share, width in zip(shares, (head_dim, value_dim), strict=True)
        )
        d_k, d_v = (x.sum(axis=3, dtype=jnp.float32).astype(k.dtype) for x in grouped)
        return d_q[:, :length, :, :head_dim], d_k, d_v

    def _tiling(self, q: Array, v: Array, mask: Mask, options: Options) -> _Tiling:
        row_bytes = max(q.shape[-1], v.shape[-1]) * q.dtype.itemsize
        # On an H100, blocks of 128 are up to 30% slower at heads of 64, and no faster at 128.
        fits_shared_memory = (64, 64) if row_bytes <= 256 else (64, 32) if row_bytes <= 512 else (32, 16)
        windowed, halo = mask.window is not None, v.shape[1] - q.shape[1]
        own, other = self.blocks or fits_shared_memory
        return _Tiling(own, other, mask.causal, windowed, halo, options.scale_for(q), options.soft_cap)

    def _launch(
        self,
        kernel: Callable[..., None],
        tiling: _Tiling,
        own: list[Array],
        other: list[Array],
        mask: Mask,
        results: list[Any],
        owns_queries: bool,
    ) -> list[Array]:
        """Run `kernel` for each block of `own`, head and row, with that head's whole `other` within reach."""
        (batch, length), ids = own[0].shape[:2], mask.documents
        heads = max(own[0].shape[2], other[0].shape[2])
        own_ids, other_ids = (None, None) if ids is None else ids if owns_queries else ids[::-1]
        spans = visible_spans(own_ids, other_ids, (batch, length), other[0].shape[1], tiling.own, tiling.other)
        if tiling.causal:
            spans = _causal_spans(spans, tiling, mask.window.size if mask.window else NO_WINDOW, owns_queries)

        def spec(x: Any, blocked: bool) -> pl.BlockSpec:
            place = (lambda i: i) if blocked else (lambda i: 0)
            rows = tiling.own if blocked else x.shape[1 if x.ndim == 4 else -1]
            if x.ndim == 2:
                return pl.BlockSpec((None, rows), lambda i, h, b: (b, place(i)))
            if x.ndim == 3:
                return pl.BlockSpec((None, None, rows), lambda i, h, b: (b, h, place(i)))
            group = heads // x.shape[2]
            return pl.BlockSpec((None, rows, None, x.shape[3]), lambda i, h, b: (b, place(i), lax.div(h, group), 0))

        mine, theirs = [*own, own_ids], [*other, other_ids]
        return pl.pallas_call(
            functools.partial(kernel, tiling),
            grid=(length // tiling.own, heads, batch),
            in_specs=[
                pl.BlockSpec((None, None, spans.shape[2]), lambda i, h, b: (b, i, 0)),
                jax.tree.map(lambda x: spec(x, blocked=True), mine),
                jax.tree.map(lambda x: spec(x, blocked=False), theirs),
            ],
            out_specs=[spec(x, blocked=True) for x in results],
            out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results],
            compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
            interpret=self.interpret,
            name=f"attention{kernel.__name__}",
        )(spans, mine, theirs)


def visible_spans(
    own_ids: Array | None, other_ids: Array | None, shape: tuple[int, int], other_length: int, own: int, other: int
) -> Array:
    """For each own block, the first other block that may share a document with it and one past the last."""
    batch, length = shape
    count = other_length // other
    if own_ids is None or other_ids is None:
        return jnp.broadcast_to(jnp.array([0, count], jnp.int32), (batch, length // own, 2))
    mine, theirs = own_ids.reshape(batch, -1, 1, own), other_ids.reshape(batch, 1, -1, other)
    overlap = (mine.min(-1) <= theirs.max(-1)) & (theirs.min(-1) <= mine.max(-1))
    index = jnp.arange(count, dtype=jnp.int32)
    return jnp.stack([jnp.where(overlap, index, count).min(-1), jnp.where(overlap, index + 1, 0).max(-1)], axis=-1)


def _causal_spans(spans: Array, tiling: _Tiling, window: Array | int, owns_queries: bool) -> Array:
    """Narrows `spans` to the causal mask, and appends the inner span that needs no such mask, and the window."""
    start = jnp.arange(spans.shape[1], dtype=jnp.int32) * tiling.own
    # The block's first token sees the other side's tokens `low` to `high`. Both rise by one for each later token.
    low = start + tiling.halo - (window - 1) if owns_queries else start - tiling.halo
    high = low + window - 1
    first = jnp.maximum(spans[..., 0], low // tiling.other)
    stop = jnp.maximum(jnp.minimum(spans[..., 1], (high + tiling.own - 1) // tiling.other + 1), first)
    inner_first = jnp.clip(-(-(low + tiling.own - 1) // tiling.other), first, stop)
    inner_stop = jnp.clip((high + 1) // tiling.other, inner_first, stop)
    columns = [first, stop, inner_first, inner_stop, jnp.broadcast_to(window, first.shape).astype(jnp.int32)]
    return _pad(jnp.stack(columns, axis=-1), 2, 8)  # Triton's blocks are powers of two.


def _scores(tiling: _Tiling, left: Array, right: Array) -> tuple[Array, Array | None]:
    """The scores, scaled for a base-2 softmax; and the soft cap's derivative, if there is a cap."""
    if tiling.soft_cap is None:
        return _dot(left, right.T) * (tiling.scale * LOG2_E), None
    squashed = jnp.tanh(_dot(left, right.T) * (tiling.scale / tiling.soft_cap))
    return squashed * (tiling.soft_cap * LOG2_E), 1 - squashed * squashed


def _before_cap(d_scores: Array, slope: Array | None) -> Array:
    return d_scores if slope is None else d_scores * slope


def _forward(tiling: _Tiling, span: Any, own: Any, other: Any, out_ref: Any, lse_ref: Any) -> None:
    q, (k_ref, v_ref, _) = own[0][...], other

    def visit(rows: Any, mask: Callable[[Array, float], Array], carry: Any) -> Any:
        weighted, top, total = carry
        scores = mask(_scores(tiling, q, k_ref[rows, :])[0], MASKED)
        new_top = jnp.maximum(top, scores.max(axis=1))
        weights, decay = jnp.exp2(scores - new_top[:, None]), jnp.exp2(top - new_top)
        weighted = weighted * decay[:, None] + _dot(weights.astype(q.dtype), v_ref[rows, :])
        return weighted, new_top, total * decay + weights.sum(axis=1)

    zeros = jnp.zeros(tiling.own, jnp.float32)
    start = jnp.zeros(out_ref.shape, jnp.float32), zeros + MASKED, zeros
    weighted, top, total = _walk(visit, start, tiling, span, own[-1], other[-1], owns_queries=True)
    saw_a_key = top > MASKED / 2
    out_ref[...] = (weighted * jnp.where(saw_a_key, 1 / total, 0.0)[:, None]).astype(out_ref.dtype)
    lse_ref[...] = jnp.where(saw_a_key, top / LOG2_E + jnp.log(total), MASKED)


def _query_gradient(tiling: _Tiling, span: Any, own: Any, other: Any, d_q_ref: Any, delta_ref: Any) -> None:
    (q, out, d_out, lse), (k_ref, v_ref, _) = (ref[...] for ref in own[:-1]), other
    # Summed outside the kernel, this leads XLA to transpose every layer's saved output.
    delta_ref[...] = delta = jnp.sum(out.astype(jnp.float32) * d_out.astype(jnp.float32), axis=1)
    lse = lse * LOG2_E

    def visit(rows: Any, mask: Callable[[Array, float], Array], d_q: Array) -> Array:
        k = k_ref[rows, :]
        scores, slope = _scores(tiling, q, k)
        weights = mask(jnp.exp2(scores - lse[:, None]), 0.0)
        d_scores = _before_cap(weights * (_dot(d_out, v_ref[rows, :].T) - delta[:, None]), slope)
        return d_q + _dot(d_scores.astype(k.dtype), k)

    d_q = _walk(visit, jnp.zeros(q.shape, jnp.float32), tiling, span, own[-1], other[-1], owns_queries=True)
    d_q_ref[...] = (d_q * tiling.scale).astype(d_q_ref.dtype)


def _key_gradients(tiling: _Tiling, span: Any, own: Any, other: Any, d_k_ref: Any, d_v_ref: Any) -> None:
    k, v, (q_ref, d_out_ref, lse_ref, delta_ref, _) = own[0][...], own[1][...], other

    def visit(rows: Any, mask: Callable[[Array, float], Array], carry: Any) -> Any:
        q, d_out, lse = q_ref[rows, :], d_out_ref[rows, :], lse_ref[rows] * LOG2_E
        scores, slope = _scores(tiling, k, q)
        weights = mask(jnp.exp2(scores - lse[None, :]), 0.0)
        d_scores = _before_cap(weights * (_dot(v, d_out.T) - delta_ref[rows][None, :]), slope)
        return carry[0] + _dot(d_scores.astype(q.dtype), q), carry[1] + _dot(weights.astype(q.dtype), d_out)

    zeros = jnp.zeros(k.shape, jnp.float32), jnp.zeros(v.shape, jnp.float32)
    d_k, d_v = _walk(visit, zeros, tiling, span, own[-1], other[-1], owns_queries=False)
    d_k_ref[...] = (d_k * tiling.scale).astype(d_k_ref.dtype)
    d_v_ref[...] = d_v.astype(d_v_ref.dtype)


def _walk(
    visit: Callable[..., Any], carry: Any, tiling: _Tiling, span: Any, own_ids: Any, other_ids: Any, owns_queries: bool
) -> Any:
    """Fold `visit(rows, mask, carry)` over the visible blocks. Only those at the edges apply the causal mask."""
    own_start = pl.program_id(0) * tiling.own
    own_column = None if own_ids is None else own_ids[...][:, None]

    def step(at_edge: bool, block: Array, carry: Any) -> Any:
        rows = pl.ds(pl.multiple_of(block * tiling.other, tiling.other), tiling.other)

        def mask(values: Array, fill: float) -> Array:
            if own_column is not None:
                values = jnp.where(own_column == other_ids[rows][None, :], values, fill)
            if at_edge:
                mine = own_start + jnp.arange(tiling.own)[:, None]
                theirs = block * tiling.other + jnp.arange(tiling.other)[None, :]
                distance = (mine - theirs if owns_queries else theirs - mine) + tiling.halo
                values = jnp.where(
                    (distance >= 0) & (distance < window) if tiling.windowed else distance >= 0, values, fill
                )
            return values

        return visit(rows, mask, carry)

    first, stop = span[0], span[1]
    if tiling.causal:
        inner_first, inner_stop, window = span[2], span[3], span[4]
        inner = inner_stop - inner_first

        def edge(index: Array, carry: Any) -> Any:
            return step(True, jnp.where(index < inner_first, index, index + inner), carry)

        carry = lax.fori_loop(first, stop - inner, edge, carry)
        first, stop = inner_first, inner_stop
    return lax.fori_loop(first, stop, functools.partial(step, False), carry)


def _dot(a: Array, b: Array) -> Array:
    return jnp.dot(a, b, preferred_element_type=jnp.float32)


def _pad(x: Array, axis: int, multiple: int, fill: int = 0) -> Array:
    widths = [(0, -size % multiple if index == axis else 0) for index, size in enumerate(x.shape)]
    return jnp.pad(x, widths, constant_values=fill) if x.shape[axis] % multiple else x


def _pad_heads(x: Array, block: int) -> Array:
    """Triton's blocks are powers of two, and at least 16 wide in a matmul."""
    return _pad(_pad(x, 1, block), 3, max(16, pl.next_power_of_2(x.shape[3])))


def _padded_ids(documents: Documents | None, q: Array, k: Array, block: int) -> Documents | None:
    if documents is None:
        if q.shape[1] % block == 0 and k.shape[1] % block == 0:
            return None
        documents = Documents(jnp.ones(q.shape[:2], jnp.int32), jnp.ones(k.shape[:2], jnp.int32))
    return Documents(_pad(documents.queries, 1, block, NO_QUERY), _pad(documents.keys, 1, block, NO_KEY))
