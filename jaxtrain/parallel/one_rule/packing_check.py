"""Refuses rows of several documents for a model whose own code lets one document reach another.

A layer that mixes tokens outside `ops` may still start afresh wherever `ops.positions` is 0, which no reading of its
trace can tell. So such a layer is run, with random weights, on one row of documents; and again with each document in
another place, among other neighbours.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtrain.errors import InputError
from jaxtrain.families.registry import blueprint_of
from jaxtrain.model.weights import Weight
from jaxtrain.objectives.registry import rows_hold_many_documents, takes_pairs
from jaxtrain.parallel.one_rule import mixing
from jaxtrain.settings.run import Config
from jaxtrain.tracing.editions import running_own_code

# Relative to a token's largest result. A chunked scan rounds differently when a document starts elsewhere in a chunk.
TOLERANCE = 1e-4
# Longer rows are halved, as far as the layer takes that.
LONG_ENOUGH = 256
# A recurrence may explode on matrices that are larger than its own, so they are halved until its results are tame.
SCALES, TAME = [0.5**halvings for halvings in range(6)], 1e3


def check_documents_stay_apart(config: Config) -> None:
    """For a model that keeps the one rule, this runs nothing and needs no device."""
    if not rows_hold_many_documents(config):
        return
    for part in mixing.parts_of(blueprint_of(config.model, config.tuning), config.data.seq_len):
        if (fault := mixing.across_tokens(part)) and not _keeps_documents_apart(part):
            setting, way_out = (
                "data.packing=true",
                (
                    "With the model as it is, data.packing=false would work; for texts that are longer than a row, "
                    "add data.long_documents=split."
                ),
            )
            if takes_pairs(config):
                setting, way_out = f"train.objective={config.train.objective}", "A pair's two sides always share a row."
            raise InputError(
                f"{setting} puts several documents in a row, and this model would not keep them apart.\n"
                f"{fault.explained()} Or start afresh wherever `ops.positions` is 0.\n{way_out}"
            )


@functools.lru_cache(maxsize=64)
def _keeps_documents_apart(part: mixing.ModelPart) -> bool:
    while part.length >= 2 * LONG_ENOUGH and not mixing.of_this_length(
        shorter := part._replace(length=part.length // 2)
    ):
        part = shorter
    shapes, _, _, _, stream = part.arguments(part.whole)
    random = np.random.default_rng(0)
    inputs, others = (jax.tree.map(lambda it: random.standard_normal(it.shape, np.float32), stream) for _ in range(2))
    documents = np.split(np.arange(part.length), _starts(part.length))

    @jax.jit
    def run(layer: Array, scale: Array, positions: Array, inputs: Any) -> Any:
        declared = part.blueprint.weights
        weights = {name: _random_like(declared[name], shapes[name].shape, at, scale) for at, name in enumerate(shapes)}
        return part.run(part.whole, weights, layer, positions, jnp.ones(positions.shape, bool), inputs)[0]

    def results(layer: int, scale: float, documents: list[np.ndarray], kept: np.ndarray) -> np.ndarray:
        """[token, entry], with other inputs for the tokens that are not `kept`."""
        order, positions = np.concatenate(documents), np.concatenate([np.arange(len(it)) for it in documents])
        given = jax.tree.map(lambda x, other: np.where(kept, x[0].T, other[0].T).T[None, order], inputs, others)
        found = jax.tree.leaves(run(layer, scale, positions[None].astype(np.int32), given))
        return np.concatenate([np.reshape(it, (part.length, -1)) for it in found], 1)[np.argsort(order)]

    is_odd = np.concatenate([np.full(len(it), number % 2 == 1) for number, it in enumerate(documents)])
    with running_own_code(), jax.default_matmul_precision("highest"):
        # `of_this_layer` may switch the mixing on in only some layers.
        for layer in part.group.layers if part.group else [0]:
            for scale in SCALES:
                if np.abs(expected := results(layer, scale, documents, is_odd | ~is_odd)).max() < TAME:
                    break
            for kept in (is_odd, ~is_odd):
                errors = np.abs(results(layer, scale, documents[::-1], kept) - expected).max(1)
                if not (errors <= TOLERANCE * np.abs(expected).max(1))[kept].all():  # NaN fails too.
                    return False
    return True


def _starts(length: int) -> list[int]:
    """Of documents that are shorter than any window, and of long ones, at odd places in any chunk."""
    return sorted(start for start in {1, 3, length // 3 | 1, 3 * length // 4 | 1} if start < length)


def _random_like(weight: Weight, shape: tuple[int, ...], seed: int, scale: Array) -> Array:
    """Large enough that every path through the layer shows, also one that starts at zero.

    Each entry is a hash of its index, so the compiler makes no more of the experts than the one that is read.
    """
    index = sum(jax.lax.broadcasted_iota(jnp.float32, shape, axis) * math.sqrt(axis + 2) for axis in range(len(shape)))
    noise = jnp.sin(1e4 * jnp.sin(index + seed + 1))
    if weight.low_precision and len(shape) > 1:
        return scale * noise / math.sqrt(shape[-2])
    # Upwards only, for a weight whose root or logarithm is taken.
    return (weight.draw(jax.random.key(seed)) if weight.draw else weight.mean) + 0.2 * jnp.abs(noise)
