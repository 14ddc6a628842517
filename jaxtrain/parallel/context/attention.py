"""Context parallelism: causal attention over a sequence that is split across `cp` in zig-zag order.

Rank r holds pieces r and 2·cp−1−r, here "early" and "late". Its own keys need a causal mask. Any other rank's keys
make exactly two unmasked pairs of pieces, so every rank does the same work and none of it on a masked block.

A layer with a window needs only the keys just before each piece, and fetches no others: see `halo`.

The backward pass is written out, because JAX's attention silently drops the gradient of its log-sum-exp.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtrain.kernels.attention import NO_WINDOW, AttentionKernel, Documents, Mask, Options, Window
from jaxtrain.parallel import collectives
from jaxtrain.parallel.context import by_heads, halo
from jaxtrain.parallel.layout import CP, zigzag_pieces
from jaxtrain.tracing.loops import Index, add_at, at, put_at, unwritten, when
from jaxtrain.tracing.saving import keep

SEQUENCE, HEADS, WIDTH = 1, 2, -1
EARLY, LATE = 0, 1
_Carry = TypeVar("_Carry")
_Pair = tuple[Array, Array]


class Keys(NamedTuple):
    k: Array
    v: Array
    document_ids: Array | None


def zigzag_order(length: int, cp: int) -> np.ndarray:
    """The positions of a row in the order that the ranks hold them."""
    if cp == 1:
        return np.arange(length)
    return np.arange(length).reshape(2 * cp, -1)[np.ravel(zigzag_pieces(cp))].ravel()


class _Method(NamedTuple):
    kernel: AttentionKernel
    options: Options
    variant: str | None
    """None where this rank holds all the keys that its queries can see."""


def attend(
    kernel: AttentionKernel,
    variant: str | None,
    q: Array,
    k: Array,
    v: Array,
    document_ids: Array | None,
    window: Window | None,
    options: Options,
    sinks: Array | None,
) -> Array:
    """Causal attention within documents; arrays are [batch, this rank's sequence, heads, width].

    With no `variant`, the rows are whole, whatever `cp` is.
    """
    own, variant = Keys(k, v, document_ids), variant if collectives.ranks(CP) > 1 else None
    if variant == "ulysses":
        return _ulysses(_Method(kernel, options, None), q, own, window, sinks)
    return _attention(_Method(kernel, options, variant), q, own, window, sinks)


def _own_mask(own: Keys, window: Window | None = None) -> Mask:
    return Mask(True, None if own.document_ids is None else Documents(own.document_ids, own.document_ids), window)


def _visits(own: Keys, keys: Keys, source: Array) -> Iterator[tuple[Index, Index, Keys, Mask]]:
    """For each query piece that sees a key piece of rank `source`: the two indices, those keys, and the mask."""
    for q_half, k_half in _pairs(source):
        visible, query_ids = _half(keys, k_half), _half(own.document_ids, q_half)
        documents = (
            None if query_ids is None or visible.document_ids is None else Documents(query_ids, visible.document_ids)
        )
        yield q_half, k_half, visible, Mask(False, documents)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(method: _Method, q: Array, own: Keys, window: Window | None, sinks: Array | None) -> Array:
    return _forward(method, q, own, window, sinks)[0]


def _forward(method: _Method, q: Array, own: Keys, window: Window | None, sinks: Array | None) -> tuple[Array, Any]:
    kernel, options, variant = method
    if variant is None:
        out, lse = kernel.forward(q, own.k, own.v, _own_mask(own, window), options)
    else:
        out, lse = _by_reach(
            variant,
            window,
            lambda window: halo.forward(kernel, variant, q, own.k, own.v, own.document_ids, window, options),
            lambda: _forward_over_all(method, q, own),
        )
    if sinks is not None:
        out, lse = out * jax.nn.sigmoid(lse.mT - sinks)[..., None], jnp.logaddexp(lse, sinks[:, None])
    out, lse = keep((out.astype(q.dtype), lse), "costly")
    return out, (q, own, window, sinks, out, lse)


def _backward(method: _Method, saved: Any, d_out: Array) -> tuple[Array, Keys, None, Array | None]:
    (kernel, options, variant), (q, own, window, sinks, out, lse) = method, saved
    d_sinks = None
    if sinks is not None:
        d_sinks = -(jnp.exp(sinks - lse.mT) * (out.astype(jnp.float32) * d_out).sum(-1)).sum((0, 1))
    if variant is None:
        d_q, d_k, d_v = kernel.backward(q, own.k, own.v, _own_mask(own, window), options, out, lse, d_out)
    else:
        d_q, d_k, d_v = _by_reach(
            variant,
            window,
            lambda window: halo.backward(
                kernel, variant, q, own.k, own.v, own.document_ids, window, options, out, lse, d_out
            ),
            lambda: _backward_over_all(method, q, own, out, lse, d_out),
        )
    return d_q, Keys(d_k, d_v, None), None, d_sinks


_attention.defvjp(_forward, _backward)


def _by_reach(
    variant: str, window: Window | None, near: Callable[[Window], _Carry], far: Callable[[], _Carry]
) -> _Carry:
    """`near` in a layer with a window, and `far` in one without."""
    if window is None:
        return far()
    sizes = tuple(size for size in window.sizes if size != NO_WINDOW)
    if sizes == window.sizes:
        return near(window)
    narrowed, share = Window(sizes, jnp.minimum(window.size, max(sizes))), len(sizes) / len(window.sizes)
    is_near = jnp.asarray(window.size != NO_WINDOW)
    # All stages must enter a `ppermute` together, so each runs whatever any of them needs.
    stages = ("pp",) if variant == "ring" else ()
    needed = collectives.all_max(jnp.stack([is_near, ~is_near]).astype(jnp.int32), stages)

    def then_far(so_far: _Carry) -> _Carry:
        if collectives.ranks(stages) == 1:
            return far()
        return jax.tree.map(functools.partial(jnp.where, is_near), so_far, far())

    result = jax.tree.map(lambda x: unwritten(x.shape, x.dtype), jax.eval_shape(near, narrowed))
    result = when(needed[0], lambda _: near(narrowed), result, chance=share)
    return when(needed[1], then_far, result, chance=1 - share)


def _forward_over_all(method: _Method, q: Array, own: Keys) -> _Pair:
    kernel, options, variant = method

    def start() -> _Pair:
        out, lse = kernel.forward(q, own.k, own.v, _own_mask(own), options)
        return _halves(out.astype(jnp.float32)), _halves(lse.mT)

    def attend_other(running: _Pair, keys: Keys, source: Array) -> _Pair:
        outs, lses = running
        for q_half, _, visible, mask in _visits(own, keys, source):
            out, lse = kernel.forward(_half(q, q_half), visible.k, visible.v, mask, options)
            # The new keys' share of the softmax so far. It is exactly 0 where they are all masked.
            share = jax.nn.sigmoid(lse.mT - at(lses, q_half))[..., None]
            outs = put_at(outs, q_half, at(outs, q_half) * (1 - share) + out * share)
            lses = put_at(lses, q_half, jnp.logaddexp(at(lses, q_half), lse.mT))
        return outs, lses

    outs, lses = (_ring if variant == "ring" else _gathered)(own, start, attend_other)
    return _whole(outs).astype(q.dtype), _whole(lses).mT


def _backward_over_all(
    method: _Method, q: Array, own: Keys, out: Array, lse: Array, d_out: Array
) -> tuple[Array, Array, Array]:
    kernel, options, variant = method

    def other_gradients(d_q: Array, keys: Keys, source: Array) -> _Pair:
        d_kv = _halves(jnp.zeros_like(jnp.concatenate([own.k, own.v], WIDTH), jnp.float32))
        for q_half, k_half, visible, mask in _visits(own, keys, source):
            queries, outs, lses, d_outs = _half((q, out, lse.mT, d_out), q_half)
            parts = kernel.backward(queries, visible.k, visible.v, mask, options, outs, lses.mT, d_outs)
            d_q, d_kv = add_at(d_q, q_half, parts[0]), add_at(d_kv, k_half, jnp.concatenate(parts[1:], WIDTH))
        return d_q, d_kv

    def start() -> _Pair:
        parts = kernel.backward(q, own.k, own.v, _own_mask(own), options, out, lse, d_out)
        d_q, d_k, d_v = (_halves(part.astype(jnp.float32)) for part in parts)
        return d_q, jnp.concatenate([d_k, d_v], WIDTH)

    d_q, d_kv = (_ring_backward if variant == "ring" else _gathered_backward)(own, start, other_gradients)
    d_k, d_v = jnp.split(_whole(d_kv).astype(q.dtype), [q.shape[WIDTH]], WIDTH)
    return _whole(d_q).astype(q.dtype), d_k, d_v


def _pairs(source: Array) -> list[tuple[Array | int, Array | int]]:
    """The (query half, key half) pairs that are visible between this rank and another."""
    both = jnp.where(source < collectives.rank(CP), EARLY, LATE)
    return [(LATE, EARLY), (both, both)]


def _halves(x: Array) -> Array:
    return jnp.stack(jnp.split(x, 2, SEQUENCE))


def _whole(halves: Array) -> Array:
    return jnp.concatenate([halves[EARLY], halves[LATE]], SEQUENCE)


def _half(arrays: _Carry, which: Array | int) -> _Carry:
    return jax.tree.map(lambda x: at(x.reshape(len(x), 2, -1, *x.shape[2:]), which, SEQUENCE), arrays)


def _source(hop: Array | int) -> Array:
    return jnp.asarray((collectives.rank(CP) - hop) % collectives.ranks(CP))


def _ring(own: Keys, start: Callable[[], _Carry], visit: Callable[[_Carry, Keys, Array], _Carry]) -> _Carry:
    """Each hop sends the keys on before it uses them, so that the transfer overlaps the work."""
    last = collectives.ranks(CP) - 1

    def hop(index: Array, carry: tuple[_Carry, Keys]) -> tuple[_Carry, Keys]:
        state, keys = carry
        arriving, state = collectives.during(collectives.shift(keys, CP), visit(state, keys, _source(index)))
        return state, arriving

    keys, state = collectives.during(collectives.shift(own, CP), start())
    if last > 1:
        state, keys = lax.fori_loop(1, last, hop, (state, keys))
    return visit(state, keys, _source(last))


def _ring_backward(own: Keys, start: Callable[[], _Pair], visit: Callable[[Array, Keys, Array], _Pair]) -> _Pair:
    """The keys' gradient follows them round the ring, one hop behind, so no rank keeps another's keys."""

    def hop(sums: _Pair, keys: Keys, source: Array) -> _Pair:
        earlier, (d_q, d_kv) = collectives.during(collectives.shift(sums[1], CP), visit(sums[0], keys, source))
        return d_q, earlier + d_kv

    d_q, d_kv = _ring(own, start, hop)
    # No compute is left to hide the last hop. The keys' gradient is complete, so it travels in their narrower type.
    return d_q, collectives.shift(d_kv.astype(own.k.dtype), CP)


def _gathered(own: Keys, start: Callable[[], _Carry], visit: Callable[[_Carry, Keys, Array], _Carry]) -> _Carry:
    everyone = jax.tree.map(lambda x: collectives.all_gather(x[None], CP, 0), own)

    def hop(index: Array, state: _Carry) -> _Carry:
        return visit(state, jax.tree.map(lambda x: at(x, _source(index)), everyone), _source(index))

    return lax.fori_loop(1, collectives.ranks(CP), hop, start())


def _gathered_backward(own: Keys, start: Callable[[], _Pair], visit: Callable[[Array, Keys, Array], _Pair]) -> _Pair:
    def start_all() -> _Pair:
        d_q, d_kv = start()
        return d_q, put_at(jnp.zeros((collectives.ranks(CP), *d_kv.shape), d_kv.dtype), _source(0), d_kv)

    def hop(sums: _Pair, keys: Keys, source: Array) -> _Pair:
        d_q, d_kv = visit(sums[0], keys, source)
        return d_q, put_at(sums[1], source, d_kv)

    d_q, partial = _gathered(own, start_all, hop)
    return d_q, collectives.reduce_scatter(partial, CP, 0)[0]


def _ulysses(method: _Method, q: Array, own: Keys, window: Window | None, sinks: Array | None) -> Array:
    def whole_rows(x: Array) -> Array:
        # Key/value heads are repeated until the ranks divide them.
        heads = x.shape[HEADS]
        return by_heads.to_whole_rows(jnp.repeat(x, math.lcm(heads, collectives.ranks(CP)) // heads, HEADS))

    ids = None if own.document_ids is None else by_heads.gather_rows(own.document_ids)
    sinks = None if sinks is None else by_heads.own_heads(sinks)
    out = _attention(method, whole_rows(q), Keys(whole_rows(own.k), whole_rows(own.v), ids), window, sinks)
    return by_heads.to_pieces(out)
