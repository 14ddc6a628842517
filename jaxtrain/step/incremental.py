"""Runs a model on one device, a few tokens at a time, with a key/value cache.

In the names, b is batch, s the new tokens, t the cache's length, g key/value heads, r the query heads of each, and k a
head's width.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxtrain.errors import InputError
from jaxtrain.kernels.attention import MASKED, Options, Window
from jaxtrain.model.blueprint import Blueprint, Group
from jaxtrain.model.weights import Weights
from jaxtrain.parallel.one_rule import mixing
from jaxtrain.parallel.operations import Methods, Tokens, run_layer
from jaxtrain.parallel.traced.layer_costs import trace_costs

# For each attention call of a group's layer, the keys and the values: [layers, b, t, g, k].
GroupCache = list[tuple[Array, Array]]
Cache = dict[str, GroupCache]


def check_can_decode(blueprint: Blueprint, length: int) -> None:
    """The cache holds keys and values, so a new token knows the earlier ones through `attend` alone."""
    if fault := mixing.first_fault(blueprint, length, mixing.in_decoding):
        raise InputError(
            f"this model cannot generate, since that runs it on one new token at a time.\n{fault.explained()}\n"
            "With the model as it is, `jaxtrain evaluate` would work, since it runs whole rows."
        )


def empty_cache(blueprint: Blueprint, batch: int, length: int, dtype: DTypeLike) -> Cache:
    check_can_decode(blueprint, length)

    def blank(group: Group, heads: int, width: int) -> Array:
        return jnp.zeros((len(group.layers), batch, length, heads, width), dtype)

    return {
        group.name: [
            (blank(group, call.kv_heads, call.head_dim), blank(group, call.kv_heads, call.value_dim))
            for call in trace_costs(blueprint, group, length=length).attention
        ]
        for group in blueprint.groups
    }


@functools.partial(jax.jit, static_argnames="blueprint", donate_argnames="cache")
def extend(blueprint: Blueprint, weights: Weights, cache: Cache, ids_bs: Array, start: int) -> tuple[Array, Cache]:
    """The fp32 logits of tokens that stand from position `start` on, and the cache with them in it.

    No token sees a later slot, so padding at the end of `ids_bs` is harmless: later tokens overwrite it first.
    """
    x_bsd, cache = weights[blueprint.embedding][ids_bs] * blueprint.embedding_scale, dict(cache)
    for group in blueprint.groups:
        stacked = {name: weights[name] for name in group.layer.names}
        layer, steps = functools.partial(_one_layer, group, start), (jnp.arange(len(group.layers)), stacked)
        (x_bsd, cache[group.name]), _ = lax.scan(layer, (x_bsd, cache[group.name]), steps)
    x_bsd = blueprint.final_norm.bind(weights)(x_bsd).astype(x_bsd.dtype)
    logits = jnp.einsum("bsd,vd->bsv", x_bsd, weights[blueprint.head], preferred_element_type=jnp.float32)
    return _capped(logits, blueprint.logit_cap), cache


def _one_layer(
    group: Group, start: int, carry: tuple[Array, GroupCache], step: tuple[Array, Weights]
) -> tuple[tuple[Array, GroupCache], None]:
    x_bsd, cache, (index, weights) = carry[0], list(carry[1]), step
    positions_s, calls = start + jnp.arange(x_bsd.shape[1]), itertools.count()

    def attend(
        q: Array, k: Array, v: Array, _: Array | None, window: Window | None, options: Options, sinks: Array | None
    ) -> Array:
        call, where = next(calls), (index, 0, start, 0, 0)
        keys, values = cache[call] = jax.tree.map(
            lambda old, new: lax.dynamic_update_slice(old, new[None].astype(old.dtype), where), cache[call], (k, v)
        )
        distance_st = positions_s[:, None] - jnp.arange(keys.shape[2])
        visible_st = (distance_st >= 0) & (distance_st < window.size) if window else distance_st >= 0
        return _attention(q, keys[index], values[index], visible_st, options, sinks)

    tokens = Tokens(
        jnp.broadcast_to(positions_s, x_bsd.shape[:2]), None, jnp.ones(x_bsd.shape[:2], bool), jnp.zeros(())
    )
    methods = Methods(attend, longest_row=cache[0][0].shape[2] if cache else 0)
    (x_bsd, _), _ = run_layer(group, methods, weights, group.layers.start + index, tokens, x_bsd)
    return (x_bsd, cache), None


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
