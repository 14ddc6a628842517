"""Runs a model on one device, a few tokens at a time, with a cache of keys, values and recurrent states.

In the names, b is batch, s the new tokens, t the cache's length, g key/value heads, r the query heads of each, and k a
head's width.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxtrain.errors import InputError
from jaxtrain.kernels.attention import MASKED, NO_WINDOW, Options, Window
from jaxtrain.model.blueprint import Blueprint, Group
from jaxtrain.model.decoder import Stream
from jaxtrain.model.operations import Step
from jaxtrain.model.weights import Weights
from jaxtrain.parallel import stream
from jaxtrain.parallel.context import recurrence
from jaxtrain.parallel.one_rule import mixing, probes
from jaxtrain.parallel.one_rule.model_parts import parts_of, recurs
from jaxtrain.parallel.operations import Methods, Tokens, run_layer
from jaxtrain.parallel.pipeline.stages import bands_of, slots_of
from jaxtrain.tracing.loops import Index, at, put_at

# By group, an entry for each of its layer's calls of `attend` and `recur`, stacked over the group's layers:
# the keys and values, [layers, b, t, g, k], or the step's state.
Cache = dict[str, list[Any]]


def check_can_decode(blueprint: Blueprint, length: int) -> None:
    """A new token knows the earlier ones only through the cache of `attend` and `recur`."""
    for part in parts_of(blueprint, length):
        if fault := mixing.in_decoding(part):
            cause = fault.explained()
        elif recurs(part) and not probes.recurs_alike_by_token(part):
            cause = (
                f"In `{part.name}`, the step of `ops.recur` then differs from its result on a whole row. It must "
                "look only at earlier tokens, and carry all that it needs of them in its state."
            )
        else:
            continue
        raise InputError(
            f"this model cannot generate, since that runs it on one new token at a time.\n{cause}\n"
            "With the model as it is, `jaxtrain evaluate` would work, since it runs whole rows."
        )


def empty_cache(blueprint: Blueprint, batch: int, length: int, dtype: DTypeLike) -> Cache:
    check_can_decode(blueprint, length)
    sizes = stream.DeviceSizes(1, 1, batch)

    def of_group(group: Group) -> list[Any]:
        def first_token(weights: Weights, x: Stream) -> list[Any]:
            layer = _CachedLayer([], index=0, start=0, count=1, blank=(len(group.layers), length))
            layer.run(group, weights, x)
            return layer.entries

        weights = {name: sizes.struct(blueprint.weights[name], dtype) for name in group.layer.names}
        return jax.eval_shape(first_token, weights, stream.stream_shapes(blueprint, sizes, jnp.dtype(dtype)))

    return jax.tree.map(jnp.zeros_like, {group.name: of_group(group) for group in blueprint.groups})


@functools.partial(jax.jit, static_argnames="blueprint", donate_argnames="cache")
def extend(
    blueprint: Blueprint, weights: Weights, cache: Cache, ids_bs: Array, start: int, count: int | None = None
) -> tuple[Array, Cache]:
    """The fp32 logits of tokens that stand from position `start` on, and the cache with them in it.

    Those after the first `count` are padding. No token sees their keys, since later tokens overwrite them first.
    """
    rows, length = ids_bs.shape
    looked_up = {name: weights[name][ids_bs] for name in blueprint.tables}
    sizes = stream.DeviceSizes(length, length, rows)
    carry = stream.enter(blueprint, sizes, weights, looked_up, _positions(start, rows, length)), cache
    groups = {group.name: group for group in blueprint.groups}
    slots = slots_of(blueprint.layers_by_group, {(0, 0): range(blueprint.model.layers)})

    def one_layer(group: Group, index: Array, carry: tuple[Stream, Cache]) -> tuple[Stream, Cache]:
        x, cache = carry
        layer = _CachedLayer(list(cache[group.name]), index, start, length if count is None else count)
        y = layer.run(group, {name: at(weights[name], index) for name in group.layer.names}, x)
        return y, cache | {group.name: layer.entries}

    def one_round(band: list[str], number: Array, carry: tuple[Stream, Cache]) -> tuple[Stream, Cache]:
        for name in band:
            edges = jnp.array([0, *slots[name].per_round[0, 0].cumsum()])
            carry = lax.fori_loop(edges[number], edges[number + 1], functools.partial(one_layer, groups[name]), carry)
        return carry

    for band in bands_of(blueprint.layers_by_group):
        carry = lax.fori_loop(0, slots[band[0]].rounds, functools.partial(one_round, band), carry)
    x_bsd = stream.leave(blueprint, weights, carry[0])[0]
    logits = jnp.einsum("bsd,vd->bsv", x_bsd, weights[blueprint.head], preferred_element_type=jnp.float32)
    return _capped(logits, blueprint.logit_cap), carry[1]


def _positions(start: Index, rows: int, length: int) -> Array:
    return jnp.broadcast_to(start + jnp.arange(length), (rows, length))


@dataclasses.dataclass
class _CachedLayer:
    """One run of a layer, whose calls of `attend` and `recur` take its group's entries of the cache in turn."""

    entries: list[Any]
    index: Index
    """Of the layer in its group."""
    start: Index
    count: Index
    blank: tuple[int, int] | None = None
    """To make the entries in place of taking them: the group's layers, and the cache's length."""
    _calls: int = 0

    def run(self, group: Group, weights: Weights, x: Stream) -> Stream:
        positions = _positions(self.start, *jax.tree.leaves(x)[0].shape[:2])
        tokens = Tokens(positions, None, jnp.ones(positions.shape, bool), jnp.zeros(()))
        methods = Methods(self._attend, NO_WINDOW, recur=self._recur)
        return run_layer(group, methods, weights, at(jnp.array(group.layers), self.index), tokens, x)[0][0]

    def _attend(
        self,
        q: Array,
        k: Array,
        v: Array,
        _: Array | None,
        window: Window | None,
        options: Options,
        sinks: Array | None,
    ) -> Array:
        if self.blank:
            layers, length = self.blank
            self.entries.append([jnp.zeros((layers, len(it), length, *it.shape[2:]), it.dtype) for it in (k, v)])
        where = self.index, 0, self.start, 0, 0
        keys, values = self.entries[self._calls] = [
            lax.dynamic_update_slice(old, new[None].astype(old.dtype), where)
            for old, new in zip(self.entries[self._calls], (k, v), strict=True)
        ]
        self._calls += 1
        distance_st = self.start + jnp.arange(q.shape[1])[:, None] - jnp.arange(keys.shape[2])
        visible_st = (distance_st >= 0) & (distance_st < window.size) if window else distance_st >= 0
        if options.chunk:
            visible_st &= distance_st <= (self.start + jnp.arange(q.shape[1])[:, None]) % options.chunk
        return _attention(q, at(keys, self.index), at(values, self.index), visible_st, options, sinks)

    def _recur(self, step: Step, starts_bs: Array, arrays: Sequence[Array], weights: Sequence[Array]) -> Array:
        if blank := self.blank:
            state = recurrence.blank_state(step, starts_bs, arrays, weights)
            self.entries.append(jax.tree.map(lambda it: jnp.broadcast_to(it, (blank[0], *it.shape)), state))
        stacked = self.entries[self._calls]
        before = jax.tree.map(lambda it: at(it, self.index), stacked)
        after, out = recurrence.by_token(step, before, self.count, starts_bs, arrays, weights)
        self.entries[self._calls] = jax.tree.map(lambda old, new: put_at(old, self.index, new), stacked, after)
        self._calls += 1
        return out


def _attention(
    q: Array, k_btgk: Array, v_btgk: Array, visible_st: Array, options: Options, sinks: Array | None
) -> Array:
    q_bsgrk = q.reshape(*q.shape[:2], k_btgk.shape[2], -1, q.shape[3]).astype(jnp.float32)
    scores = jnp.einsum("bsgrk,btgk->bgrst", q_bsgrk, k_btgk) * options.scale_for(q)
    scores = jnp.where(visible_st, _capped(scores, options.soft_cap), MASKED)
    lse = jax.nn.logsumexp(scores, -1, keepdims=True)
    if sinks is not None:
        lse = jnp.logaddexp(lse, sinks.reshape(*scores.shape[1:3], 1, 1))
    return jnp.einsum("bgrst,btgk->bsgrk", jnp.exp(scores - lse), v_btgk).reshape(*q.shape[:3], -1).astype(q.dtype)


def _capped(x: Array, cap: float | None) -> Array:
    return x if cap is None else cap * jnp.tanh(x / cap)
