"""Attention under a window, over a sequence that is split across `cp` in zig-zag order.

Each of a rank's two pieces fetches its halo: the keys before it that its window reaches. Then the pieces are two rows
of one call of the kernel, so both traffic and work follow the window, not the sequence.
Here arrays are [2 · batch, piece, ...], with all the early pieces first.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtrain.kernels.attention import AttentionKernel, Documents, Mask, Options, Window
from jaxtrain.parallel import collectives
from jaxtrain.parallel.layout import zigzag_pieces

CP = ("cp",)
# The document id of the places before a row's start, which the first pieces' halos reach.
BEFORE_THE_ROW = -1


def length_of(window: int, piece: Any, cp: Any) -> Any:
    return np.minimum(window - 1, (2 * cp - 1) * piece)


def forward(
    kernel: AttentionKernel,
    variant: str,
    q: Array,
    k: Array,
    v: Array,
    document_ids: Array | None,
    window: Window,
    options: Options,
) -> tuple[Array, Array]:
    """Takes and returns whole rows, as a kernel does."""
    extend = functools.partial(_with_halo, variant, window)
    mask = _mask(variant, q, document_ids, window)
    out, lse = kernel.forward(_pieces(q), extend(k), extend(v), mask, options)
    return _rows(out), _rows(lse.mT).mT


def backward(
    kernel: AttentionKernel,
    variant: str,
    q: Array,
    k: Array,
    v: Array,
    document_ids: Array | None,
    window: Window,
    options: Options,
    out: Array,
    lse: Array,
    d_out: Array,
) -> tuple[Array, Array, Array]:
    """The halos are fetched again, and their gradients go back the way they came."""
    extend = functools.partial(_with_halo, variant, window)
    keys, send_back = jax.vjp(lambda k, v: (extend(k), extend(v)), k, v)
    mask = _mask(variant, q, document_ids, window)
    d_q, d_k, d_v = kernel.backward(_pieces(q), *keys, mask, options, _pieces(out), _pieces(lse.mT).mT, _pieces(d_out))
    d_k, d_v = send_back((d_k, d_v))
    return _rows(d_q), d_k, d_v


def _pieces(rows: Array) -> Array:
    return jnp.concatenate(jnp.split(rows, 2, 1))


def _rows(pieces: Array) -> Array:
    return jnp.concatenate(jnp.split(pieces, 2), 1)


def _own_pieces() -> Array:
    rank = collectives.rank(CP)
    return jnp.stack([rank, 2 * collectives.ranks(CP) - 1 - rank])


def _mask(variant: str, q: Array, document_ids: Array | None, window: Window) -> Mask:
    batch, piece = len(q), q.shape[1] // 2
    halo = length_of(max(window.sizes), piece, collectives.ranks(CP))
    places = _own_pieces().repeat(batch)[:, None] * piece + jnp.arange(-halo, piece)
    ids = jnp.where(
        places < 0, BEFORE_THE_ROW, 1 if document_ids is None else _with_halo(variant, window, document_ids)
    )
    return Mask(True, Documents(ids[:, halo:], ids), window)


def _with_halo(variant: str, window: Window, rows: Array) -> Array:
    pieces = _pieces(rows)
    halo = length_of(max(window.sizes), pieces.shape[1], collectives.ranks(CP))
    if not halo:
        return pieces
    fetch = _from_neighbours if variant == "ring" else _from_everyone
    return jnp.concatenate([fetch(pieces, halo), pieces], 1)


def _from_neighbours(pieces: Array, halo: int) -> Array:
    """The piece before an early one is on the rank below, and that before a late one on the rank above."""
    parts: list[Array] = []
    is_last = collectives.rank(CP) == collectives.ranks(CP) - 1
    for missing in range(halo, 0, -pieces.shape[1]):
        early, late = jnp.split(pieces[:, -missing:], 2)
        from_below, from_above = collectives.shift(early, CP), collectives.shift(late, CP, -1)
        # The last rank's two pieces meet in the middle of the row.
        pieces = jnp.concatenate([from_below, jnp.where(is_last, early, from_above)])
        parts.insert(0, pieces)
    return jnp.concatenate(parts, 1)


def _from_everyone(pieces: Array, halo: int) -> Array:
    """The halos from an all-gather. Unlike a `ppermute`, that lets an idle pipeline stage skip the layer."""
    ends = collectives.all_gather(jnp.stack(jnp.split(pieces[:, -halo:], 2)), CP, 0)
    order = np.argsort(np.ravel(zigzag_pieces(collectives.ranks(CP))))
    blank = jnp.zeros((ends.shape[1], halo, *ends.shape[3:]), ends.dtype)
    in_order = jnp.concatenate([blank, *(ends[index] for index in order)], 1)
    return jnp.concatenate([lax.dynamic_slice_in_dim(in_order, own * ends.shape[2], halo, 1) for own in _own_pieces()])
