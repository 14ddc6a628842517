"""A part of a model, run with `PlainOperations` at the sizes that one device would have."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxtrain.model.blueprint import Blueprint, Group
from jaxtrain.model.decoder import Stream
from jaxtrain.model.weights import Weights
from jaxtrain.parallel import stream
from jaxtrain.parallel.one_rule.plain_operations import PlainOperations, RunStep, on_whole_rows
from jaxtrain.parallel.operations import like_its_input
from jaxtrain.parallel.stream import DeviceSizes
from jaxtrain.tracing import sources, splits
from jaxtrain.tracing.editions import running_own_code
from jaxtrain.tracing.equations import all_equations
from jaxtrain.tracing.splits import exchange

# By the axis of its width, the exchange through which a value of the stream leaves a part.
OUTPUTS = {"hidden": "output", "heads": "output heads", "kv_heads": "output kv_heads"}


class ModelPart(NamedTuple):
    blueprint: Blueprint
    name: str
    """`embed`, with `enter`; a group, for its layer; or `final_norm`, with the head."""
    length: int
    """Of the run's rows."""

    @property
    def group(self) -> Group | None:
        return next((group for group in self.blueprint.groups if group.name == self.name), None)

    @property
    def whole(self) -> DeviceSizes:
        return DeviceSizes(self.length, self.length)

    def arguments(self, sizes: DeviceSizes) -> tuple[Any, ...]:
        """The shapes that `run` takes."""
        blueprint, is_entry = self.blueprint, self.name == "embed"
        outer = blueprint.dense_names("embed") if is_entry else blueprint.dense_names("final_norm", "head")
        weights = {
            name: sizes.struct(blueprint.weights[name]) for name in (self.group.layer.names if self.group else outer)
        }
        number = jax.ShapeDtypeStruct((), jnp.int32)
        positions = jax.ShapeDtypeStruct((sizes.rows, sizes.piece if is_entry else sizes.length), jnp.int32)
        given = (stream.looked_up_shapes if is_entry else stream.stream_shapes)(blueprint, sizes, jnp.float32)
        return weights, number, positions, jax.ShapeDtypeStruct((sizes.rows, sizes.piece), bool), given

    def run(
        self,
        sizes: DeviceSizes,
        weights: Weights,
        number: Array,
        positions: Array,
        is_token: Array,
        given: Stream,
        run_step: RunStep = on_whole_rows,
    ) -> tuple[Stream, list[Array]]:
        """What it passes on, and its reports."""
        blueprint, reports = self.blueprint, []
        if self.name == "final_norm":
            return [exchange("output", x) for x in stream.leave(blueprint, weights, given)], []
        if group := self.group:
            ops = PlainOperations(
                blueprint.model, number, group.layers, positions, is_token, sizes, self.length, run_step
            )
            result = like_its_input(self.name, group.run(weights, given, ops), given)
            reports = [*ops.totals, exchange("report", ops.extra_loss)]
        else:
            result = stream.enter(blueprint, sizes, weights, given, positions)
        axes = stream.width_axes(blueprint, self.length)
        return jax.tree.map(lambda axis, value: exchange(OUTPUTS[axis], value), axes, result), reports


def parts_of(blueprint: Blueprint, length: int) -> list[ModelPart]:
    return [ModelPart(blueprint, name, length) for name in ("embed", *blueprint.layers_by_group, "final_norm")]


@functools.lru_cache(maxsize=128)
def traced(part: ModelPart, sizes: DeviceSizes) -> Any:
    return jax.make_jaxpr(functools.partial(part.run, sizes))(*part.arguments(sizes))


def traced_whole(part: ModelPart) -> Any:
    """Any error in the user's code raises here."""
    has_adapters = bool(part.group and part.group.layer.adapted)
    adapted = " and with adapters, under which only `weight[...]` is an array," * has_adapters
    with running_own_code(), sources.blaming_own_code(f"tracing `{part.name}` on {part.length:,} tokens{adapted}"):
        return traced(part, part.whole)


def exchanges_in(trace: Any, name: str) -> list[Any]:
    return [eqn for eqn in all_equations(trace.jaxpr) if splits.exchange_at((eqn,)) == name]


@functools.lru_cache(maxsize=256)
def recurs(part: ModelPart) -> bool:
    """With a step of its own."""
    return bool(exchanges_in(traced_whole(part), "recur output"))


@functools.lru_cache(maxsize=256)
def recurs_by_summaries(part: ModelPart) -> bool:
    return bool(exchanges_in(traced_whole(part), "summarised output"))
