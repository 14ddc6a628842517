"""The two ends of the model, which every stage runs for each micro-batch: the embedding and the head."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxtrain.model.blueprint import Blueprint
from jaxtrain.parallel import stream
from jaxtrain.parallel.costing.layouts import Layouts
from jaxtrain.parallel.pipeline.costs import StreamBytes
from jaxtrain.tracing.equations import inputs_of, needed_equations


class Uses(NamedTuple):
    """How often one micro-batch reads each kind of weight outside the layers."""

    tables: int
    """The embedding's tables."""
    embedding: int
    """The embedding's other weights."""
    head: int


@functools.lru_cache(maxsize=64)
def uses_of(blueprint: Blueprint, length: int, forwards: int) -> Uses:
    """The embedding saves nothing, so its gradient looks the tokens up again if it needs their rows."""
    sizes, looked_up = stream.DeviceSizes(length, length), []

    def look_up() -> Any:
        looked_up.append(True)
        return jax.tree.map(jnp.zeros_like, stream.looked_up_shapes(blueprint, sizes, jnp.float32))

    def gradients(weights: Any, *given: Any) -> Any:
        return stream.pull_back_entry(blueprint, sizes, weights, look_up, *given)

    if blueprint.embedding_trains:
        weights = {name: sizes.struct(blueprint.weights[name]) for name in blueprint.dense_names("embed")}
        positions = jax.ShapeDtypeStruct((1, length), jnp.int32)
        jax.eval_shape(gradients, weights, positions, stream.stream_shapes(blueprint, sizes, jnp.float32))
    return Uses(forwards + len(looked_up), forwards + blueprint.embedding_trains, forwards)


def stream_bytes(layouts: Layouts) -> StreamBytes:
    """`tp` splits each of the stream's values evenly, by tokens or by heads, but for one of key/value heads."""
    ranks, whole, read_by_head = {"kv_heads": layouts.axis_sizes["tp"]}, 0, 0
    for entries, axis, is_read in _stream_values(layouts.blueprint, layouts.config.data.seq_len):
        size = entries * layouts.tokens * layouts.itemsize / ranks.get(axis, layouts.choices.tp)
        whole, read_by_head = whole + size, read_by_head + is_read * size
    return StreamBytes(whole, read_by_head)


@functools.lru_cache(maxsize=64)
def _stream_values(blueprint: Blueprint, length: int) -> list[tuple[float, str, bool]]:
    """For each value of the stream: its entries a token, the axis of its width, and whether the head reads it."""
    sizes = stream.DeviceSizes(length, length)
    weights = {name: sizes.struct(blueprint.weights[name]) for name in blueprint.dense_names("final_norm", "head")}
    shapes = stream.stream_shapes(blueprint, sizes, jnp.float32)
    jaxpr: Any = jax.make_jaxpr(functools.partial(stream.leave, blueprint))(weights, shapes).jaxpr
    read = set(inputs_of(needed_equations(jaxpr.eqns, jaxpr.outvars), jaxpr.outvars))
    values = zip(jaxpr.invars[len(weights) :], jax.tree.leaves(stream.width_axes(blueprint, length)), strict=True)
    return [(var.aval.size / length, axis, var in read) for var, axis in values]
