"""Flash attention in plain JAX: the portable twin of the fused kernels.

It visits one block of queries and one of keys at a time, and skips the pairs that the mask hides whole.
In the names, n is batch × key/value heads, q a block's queries of all heads in a group, k its keys, and d a head.
"""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtrain.kernels.attention import MASKED, Mask, Options
from jaxtrain.tracing.loops import add_at, at, repeat


def attention_blocks(length: Any) -> Any:
    """How many blocks a row is cut into: small ones waste less on the diagonal, large ones multiply faster.

    `length` may be an array.
    """
    return np.ceil(length / np.clip(length // 8, 128, 512))


def blocks_met(count: Any, size: Any, window: Any) -> Any:
    """The pairs of blocks that a causal row of `count` blocks of `size` computes under a window. Takes arrays too."""
    reach = np.minimum(np.ceil((window - 1) / size) + 1, count)
    return reach * count - reach * (reach - 1) / 2


def blocks_met_after_halo(queries: Any, keys: Any, window: Any) -> Any:
    """For each block of queries, about how many blocks of keys it computes. Takes arrays too."""
    q_size, k_size = (np.ceil(length / attention_blocks(length)) for length in (queries, keys))
    halo = keys - queries
    in_step = (halo + q_size - 1) // k_size - (halo - window + 1) // k_size
    return np.minimum(np.where(q_size == k_size, in_step, (q_size + window - 2) / k_size) + 1, attention_blocks(keys))


def block_size(length: int) -> int:
    return math.ceil(length / attention_blocks(length))


def _product(left: Array, right: Array) -> Array:
    return lax.dot_general(left, right, (((2,), (1,)), ((0,), (0,))), preferred_element_type=jnp.float32)


def _row_products(left: Array, right: Array) -> Array:
    return lax.dot_general(left, right, (((2,), (2,)), ((0,), (0,))), preferred_element_type=jnp.float32)


def _capped(scores: Array, options: Options) -> Array:
    return scores if options.soft_cap is None else options.soft_cap * jnp.tanh(scores / options.soft_cap)


@dataclasses.dataclass(frozen=True)
class _Blocks:
    """Cuts arrays into blocks along the sequence, and knows which pairs of blocks meet."""

    batch: int
    kv_heads: int
    queries: int
    keys: int
    given: Mask

    @classmethod
    def of(cls, q: Array, k: Array, mask: Mask) -> "_Blocks":
        return cls(q.shape[0], k.shape[2], q.shape[1], k.shape[1], mask)

    @staticmethod
    def _cut(x: Array, mode: str = "constant") -> Array:
        """[batch, sequence, ...] → [batch, blocks, block, ...]"""
        size = block_size(x.shape[1])
        padding = [(0, 0), (0, -x.shape[1] % size)] + [(0, 0)] * (x.ndim - 2)
        return (jnp.pad(x, padding, mode) if padding[1][1] else x).reshape(x.shape[0], -1, size, *x.shape[2:])

    def split(self, x_bshd: Array) -> Array:
        """→ [blocks, n, q or k, d]"""
        cut = self._cut(x_bshd)
        grouped = cut.reshape(*cut.shape[:3], self.kv_heads, -1, cut.shape[-1]).transpose(1, 0, 3, 4, 2, 5)
        return grouped.reshape(cut.shape[1], self.batch * self.kv_heads, -1, cut.shape[-1])

    def join(self, blocks: Array, length: int) -> Array:
        count, size, width = blocks.shape[0], block_size(length), blocks.shape[-1]
        grouped = blocks.reshape(count, self.batch, self.kv_heads, -1, size, width).transpose(1, 0, 4, 2, 3, 5)
        return grouped.reshape(self.batch, count * size, -1, width)[:, :length]

    def mask(self, scores_nqk: Array, i: Array, j: Array) -> Array:
        """The mask is built in the scores' own shape: a reshape of the scores would cost a pass over them."""
        q_size, k_size = block_size(self.queries), block_size(self.keys)
        group = scores_nqk.shape[1] // q_size
        key = j * k_size + lax.iota(jnp.int32, k_size)
        query = self.keys - self.queries + i * q_size + jnp.tile(lax.iota(jnp.int32, q_size), group)
        visible = key <= (query[:, None] if self.given.causal else self.keys - 1)
        if self.given.documents is not None:
            q_ids, k_ids = (self._cut(ids, "edge").repeat(self.kv_heads, 0) for ids in self.given.documents)
            visible = visible & (jnp.tile(at(q_ids, i, 1), (1, group))[:, :, None] == at(k_ids, j, 1)[:, None, :])
        if window := self.given.window:
            visible = visible & (query[:, None] - key < window.size)
        return jnp.where(visible, scores_nqk, MASKED)

    def key_ranges(self) -> tuple[Array, Array, float]:
        """For each query block, the first key block it meets and the one past the last; and their mean distance."""
        q_size, k_size = block_size(self.queries), block_size(self.keys)
        q_count, k_count = math.ceil(self.queries / q_size), math.ceil(self.keys / k_size)
        # From each key block's first token to each query block's.
        distance = self.keys - self.queries + jnp.arange(q_count)[:, None] * q_size - jnp.arange(k_count) * k_size
        meet = distance > -q_size if self.given.causal else jnp.ones((q_count, k_count), bool)
        if self.given.documents is not None:
            q_ids, k_ids = (self._cut(ids, "edge") for ids in self.given.documents)
            overlap = (q_ids.min(2)[:, :, None] <= k_ids.max(2)[:, None]) & (
                q_ids.max(2)[:, :, None] >= k_ids.min(2)[:, None]
            )
            meet &= overlap.any(0)
        expected = (k_count + 1) / 2 if self.given.causal else k_count
        if window := self.given.window:
            meet &= distance - (k_size - 1) < window.size
            if self.keys > self.queries:
                expected = blocks_met_after_halo(self.queries, self.keys, np.array(window.sizes)).mean()
            else:
                expected = blocks_met(k_count, k_size, np.array(window.sizes)).mean() / k_count
        index = lax.iota(jnp.int32, k_count)
        first, stop = jnp.where(meet, index, k_count).min(1), jnp.where(meet, index + 1, 0).max(1)
        return first, stop, expected


@dataclasses.dataclass(frozen=True)
class BlockwiseAttention:
    name: str = "blockwise"

    def forward(self, q: Array, k: Array, v: Array, mask: Mask, options: Options) -> tuple[Array, Array]:
        blocks, scale = _Blocks.of(q, k, mask), options.scale_for(q)
        keys_ndk, values_nkd = blocks.split(k).mT, blocks.split(v)
        firsts, stops, expected = blocks.key_ranges()

        def query_block(arguments: tuple[Array, ...]) -> tuple[Array, Array]:
            i, first, stop, q_nqd = arguments

            def key_block(j: Array, running: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
                peak, total, out = running
                scores = blocks.mask(_capped(_product(q_nqd, at(keys_ndk, j)) * scale, options), i, j)
                new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
                weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
                out = out * fade + _product(weights.astype(v.dtype), at(values_nkd, j))
                return new_peak, total * fade + weights.sum(-1, keepdims=True), out

            out = jnp.zeros((*q_nqd.shape[:2], v.shape[3]), jnp.float32)
            start = (out[..., :1] + MASKED, out[..., :1] + 1e-30, out)
            peak, total, out = repeat(first, stop, key_block, start, expected=expected)
            return (out / total).astype(q.dtype), peak + jnp.log(total)

        out, lse = lax.map(query_block, (lax.iota(jnp.int32, len(firsts)), firsts, stops, blocks.split(q)))
        return blocks.join(out, q.shape[1]), blocks.join(lse, q.shape[1])[..., 0].mT

    def backward(
        self, q: Array, k: Array, v: Array, mask: Mask, options: Options, out: Array, lse: Array, d_out: Array
    ) -> tuple[Array, Array, Array]:
        blocks, scale = _Blocks.of(q, k, mask), options.scale_for(q)
        keys_nkd, values_nkd = blocks.split(k), blocks.split(v)
        firsts, stops, expected = blocks.key_ranges()

        def query_block(sums: tuple[Array, Array], arguments: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
            i, first, stop, q_nqd, d_out_nqd, lse_nq1, out_nqd = arguments
            centre_nq1 = (out_nqd.astype(jnp.float32) * d_out_nqd).sum(-1, keepdims=True)
            # The sums for keys and values are kept transposed, so that no score block has to be.
            q_ndq, d_out_ndq = q_nqd.mT, d_out_nqd.mT
            if len(firsts) == 1:
                # Before JAX 0.12, the CPU compiler would fold these transposes into a bf16 matmul that it cannot run.
                q_ndq, d_out_ndq = lax.optimization_barrier((q_ndq, d_out_ndq))

            def key_block(j: Array, running: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
                d_q, d_keys, d_values = running
                scores = _capped(_row_products(q_nqd, at(keys_nkd, j)) * scale, options)
                weights = jnp.exp(blocks.mask(scores - lse_nq1, i, j))
                slope = scale if options.soft_cap is None else scale * (1 - (scores / options.soft_cap) ** 2)
                d_weights = _row_products(d_out_nqd, at(values_nkd, j))
                d_scores = (weights * (d_weights - centre_nq1) * slope).astype(q.dtype)
                return (
                    d_q + _product(d_scores, at(keys_nkd, j)),
                    add_at(d_keys, j, _product(q_ndq, d_scores)),
                    add_at(d_values, j, _product(d_out_ndq, weights.astype(q.dtype))),
                )

            start = (jnp.zeros_like(q_nqd, jnp.float32), *sums)
            d_q, d_keys, d_values = repeat(first, stop, key_block, start, expected=expected)
            return (d_keys, d_values), d_q.astype(q.dtype)

        zeros = jnp.zeros_like(keys_nkd.mT, jnp.float32), jnp.zeros_like(values_nkd.mT, jnp.float32)
        per_block = [blocks.split(x) for x in (q, d_out, lse.mT[..., None], out)]
        sums, d_q = lax.scan(query_block, zeros, (lax.iota(jnp.int32, len(firsts)), firsts, stops, *per_block))
        d_k, d_v = (blocks.join(total.mT, k.shape[1]).astype(k.dtype) for total in sums)
        return blocks.join(d_q, q.shape[1]), d_k, d_v
