"""The two ends of the stream that runs through the layers, and its shapes on one device."""

import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxtrain.errors import InputError
from jaxtrain.model.blueprint import Blueprint
from jaxtrain.model.decoder import Stream
from jaxtrain.model.operations import Lookup, SplitTable
from jaxtrain.model.predictors import Queued, ahead
from jaxtrain.model.weights import Weight, Weights
from jaxtrain.parallel.layout import RULES, TENSOR, tensor_axis_sizes
from jaxtrain.tracing.editions import running_own_code
from jaxtrain.tracing.equations import inputs_of, needed_equations
from jaxtrain.tracing.sources import blaming_own_code


class DeviceSizes(NamedTuple):
    """Of what one device holds. The fractions are of a weight's axis."""

    length: int
    """Of a row inside a block."""
    piece: int
    """Of a row between blocks, where `tp` splits it."""
    rows: int = 1
    heads: Fraction = Fraction(1)
    kv_heads: Fraction = Fraction(1)
    experts: Fraction = Fraction(1)
    expert_rows: int = 2
    recurring_heads: Fraction = Fraction(1)
    """Of the heads that it gives `ops.recur`, those whose whole rows it runs under `cp`."""

    @classmethod
    def under_tp(cls, blueprint: Blueprint, rows: int, length: int, tp: int) -> Self:
        kv_ranks = tensor_axis_sizes(tp, blueprint.model.kv_heads)["tp"]
        return cls(length, length // tp, rows, Fraction(1, tp), Fraction(1, kv_ranks))

    def of_axis(self, axis: str, size: int) -> int:
        shares = {TENSOR: self.heads, RULES["kv_heads"]: self.kv_heads, RULES["expert"]: self.experts}
        return math.ceil(size * shares.get(RULES.get(axis, ()), 1))

    def struct(self, weight: Weight, dtype: Any = jnp.float32) -> jax.ShapeDtypeStruct:
        """Of one layer, if the weight is stacked."""
        shape = list(map(self.of_axis, weight.axes, weight.shape))[weight.stacked :]
        return jax.ShapeDtypeStruct(shape, dtype if weight.low_precision else jnp.float32)


def enter(blueprint: Blueprint, sizes: DeviceSizes, weights: Weights, looked_up: Weights, positions: Array) -> Stream:
    """The first layer's input. `looked_up` has the rows of the blueprint's `look_ups`, for this rank's piece."""
    stream, *queue = (
        _entered(blueprint, sizes, weights, {it: looked_up[ahead(it, n)] for it in blueprint.tables}, positions)
        for n in range(1 + blueprint.model.predictors)
    )
    if queue and not isinstance(stream, Array):
        raise InputError(
            f"multi-token prediction needs layers that pass on one array, and those of model.family="
            f"{blueprint.model.family} pass on several. model.mtp_layers=0 would work."
        )
    return Queued(stream, tuple(queue)) if queue else stream


def _entered(
    blueprint: Blueprint, sizes: DeviceSizes, weights: Weights, looked_up: Weights, positions: Array
) -> Stream:
    dtype = looked_up[blueprint.embedding].dtype

    def zeros(axis: str, size: int) -> Array:
        is_inside_blocks = set(RULES.get(axis, ())) & set(TENSOR)
        return jnp.zeros(
            (sizes.rows, sizes.length if is_inside_blocks else sizes.piece, sizes.of_axis(axis, size)), dtype
        )

    tables: Any = {name: SplitTable(name, rows) for name, rows in looked_up.items()}
    stream = blueprint.outer["embed"].run(weights | tables, Lookup(positions))
    stream = blueprint.enter(stream, zeros) if blueprint.enter else stream
    for leaf in jax.tree.leaves(stream) or [None]:
        shape = jnp.shape(leaf) if isinstance(leaf, Array) and jnp.issubdtype(leaf.dtype, jnp.floating) else ()
        if shape[:2] not in {(sizes.rows, sizes.piece), (sizes.rows, sizes.length)}:
            raise InputError(
                f"the embedding and `enter` make a stream that holds {leaf!r}. Each of its values must be an array of "
                "floats, [rows, tokens, ...]: the embedded tokens, something made of them, or `zeros(axis, size)`."
            )
    return jax.tree.map(lambda leaf: leaf.astype(dtype), stream)


def pull_back_entry(
    blueprint: Blueprint,
    sizes: DeviceSizes,
    weights: Weights,
    look_up: Callable[[], Weights],
    positions: Array,
    d_stream: Stream,
) -> tuple[Weights, Weights]:
    """The gradients of `enter`'s weights and looked-up rows. `look_up` is called only if those need the rows."""

    def gradients(looked_up: Weights) -> tuple[Weights, Weights]:
        def entered(trained: Weights, rows: Weights) -> Stream:
            return enter(blueprint, sizes, weights | trained, rows, positions)

        trained = {name: value for name, value in weights.items() if blueprint.weights[name].trains}
        return jax.vjp(entered, trained, looked_up)[1](d_stream)

    shapes = looked_up_shapes(blueprint, sizes, jax.tree.leaves(d_stream)[0].dtype)
    jaxpr = jax.make_jaxpr(gradients)(shapes).jaxpr
    needs_rows = set(jaxpr.invars) & set(inputs_of(needed_equations(jaxpr.eqns, jaxpr.outvars), jaxpr.outvars))
    return gradients(look_up() if needs_rows else jax.tree.map(jnp.zeros_like, shapes))


def leave(blueprint: Blueprint, weights: Weights, stream: Stream) -> list[Array]:
    """From the last layer's output to what the head's table multiplies: for the next token, and each one further."""
    dtype = jax.tree.leaves(stream)[0].dtype
    if isinstance(stream, Queued):
        return [_through_head(blueprint, weights, x).astype(dtype) for x in (*stream.queue, stream.x)]
    return [_through_head(blueprint, weights, blueprint.outer["final_norm"].run(weights, stream)).astype(dtype)]


def _through_head(blueprint: Blueprint, weights: Weights, normed: Any) -> Array:
    tables: Any = {blueprint.head: SplitTable(blueprint.head)}
    x = blueprint.outer["head"].run(weights | tables, normed)
    if not isinstance(x, Array) or x.shape[2:] != (blueprint.model.hidden,):
        raise InputError(
            f"`final_norm` and the head make {jax.tree.map(jnp.shape, x)} of the stream, and must make one array of "
            f"[rows, tokens, {blueprint.model.hidden}]. jaxtrain multiplies that by the head's table."
        )
    return x


def looked_up_shapes(blueprint: Blueprint, sizes: DeviceSizes, dtype: Any) -> dict[str, jax.ShapeDtypeStruct]:
    widths = {name: blueprint.weights[table].shape[1] for name, (table, _) in blueprint.look_ups.items()}
    return {name: jax.ShapeDtypeStruct((sizes.rows, sizes.piece, width), dtype) for name, width in widths.items()}


@functools.lru_cache(maxsize=256)
def stream_shapes(blueprint: Blueprint, sizes: DeviceSizes, dtype: Any) -> Stream:
    weights = {name: sizes.struct(blueprint.weights[name], dtype) for name in blueprint.dense_names("embed")}
    positions = jax.ShapeDtypeStruct((sizes.rows, sizes.piece), jnp.int32)
    with running_own_code(), blaming_own_code("tracing the embedding"):
        made = functools.partial(enter, blueprint, sizes)
        found = jax.eval_shape(made, weights, looked_up_shapes(blueprint, sizes, dtype), positions)
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), found)


def width_axes(blueprint: Blueprint, length: int) -> Any:
    """For each value of the stream, `heads` or `kv_heads` if `tp` splits its width so, and otherwise `hidden`."""
    whole = DeviceSizes(length, length)
    # Only `enter` can add such a value.
    wider = whole._replace(heads=Fraction(2), kv_heads=Fraction(3)) if blueprint.enter else whole
    usual, grown = (stream_shapes(blueprint, sizes, jnp.float32) for sizes in (whole, wider))
    return jax.tree.map(lambda a, b: {2: "heads", 3: "kv_heads"}.get(b.size // a.size, "hidden"), usual, grown)
