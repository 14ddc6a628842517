"""Runs a part of a model on random weights, to test what no reading of its trace can tell."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtrain.model.operations import Step
from jaxtrain.model.weights import Weight
from jaxtrain.parallel.context import recurrence
from jaxtrain.parallel.one_rule import mixing
from jaxtrain.parallel.one_rule.model_parts import ModelPart
from jaxtrain.parallel.one_rule.plain_operations import RunStep, on_whole_rows
from jaxtrain.tracing.editions import running_own_code
from jaxtrain.tracing.sources import blaming_own_code

# Relative to a token's largest result. A chunked scan rounds differently when a document starts elsewhere in a chunk.
TOLERANCE = 1e-4
# Longer rows are halved, as far as the layer takes that.
LONG_ENOUGH = 256
# A recurrence may explode on matrices that are larger than its own, so they are halved until its results are tame.
SCALES, TAME = [0.5**halvings for halvings in range(6)], 1e3


@functools.lru_cache(maxsize=64)
def keeps_documents_apart(part: ModelPart) -> bool:
    """Each document of a row is run again in another place, among other neighbours."""
    probe = _Probe(part)
    documents = np.split(np.arange(probe.length), _starts(probe.length))
    is_odd = np.concatenate([np.full(len(it), number % 2 == 1) for number, it in enumerate(documents)])
    return all(
        _agree(probe.results(layer, scale, documents[::-1], ~kept), expected)[kept].all()
        for layer, scale, expected in probe.tame_results(documents)
        for kept in (is_odd, ~is_odd)
    )


@functools.lru_cache(maxsize=64)
def recurs_alike_by_token(part: ModelPart) -> bool:
    """Whether the steps of `ops.recur` give a token at a time what they give on a whole row."""
    whole, by_token = _Probe(part), _Probe(part, _by_token)
    row = [np.arange(whole.length)]
    return all(_agree(by_token.results(layer, scale, row), it).all() for layer, scale, it in whole.tame_results(row))


class _Probe:
    def __init__(self, part: ModelPart, run_step: RunStep = on_whole_rows) -> None:
        while part.length >= 2 * LONG_ENOUGH and not mixing.of_this_length(
            half := part._replace(length=part.length // 2)
        ):
            part = half
        shapes, *_, given = part.arguments(part.whole)
        self._part, self.length, draw = part, part.length, np.random.default_rng(0).standard_normal
        self._inputs, self._others = (jax.tree.map(lambda it: draw(it.shape, np.float32), given) for _ in range(2))

        def run(layer: Array, scale: Array, positions: Array, inputs: Any) -> Any:
            declared, is_token = part.blueprint.weights, jnp.ones(positions.shape, bool)
            weights = {
                name: _random_like(declared[name], shapes[name].shape, n, scale) for n, name in enumerate(shapes)
            }
            return part.run(part.whole, weights, layer, positions, is_token, inputs, run_step)[0]

        self._run = jax.jit(run)

    def results(self, layer: int, scale: float, documents: list[np.ndarray], changed: Any = False) -> np.ndarray:
        """[token, entry], for a row of these documents. The `changed` tokens get other inputs."""
        order, positions = np.concatenate(documents), np.concatenate([np.arange(len(it)) for it in documents])
        given = jax.tree.map(lambda x, y: np.where(changed, y[0].T, x[0].T).T[None, order], self._inputs, self._others)
        doing = blaming_own_code(f"running `{self._part.name}` on random weights")
        with running_own_code(), doing, jax.default_matmul_precision("highest"):
            found = jax.tree.leaves(self._run(layer, scale, positions[None].astype(np.int32), given))
        return np.concatenate([np.reshape(it, (self.length, -1)) for it in found], 1)[np.argsort(order)]

    def tame_results(self, documents: list[np.ndarray]) -> Iterator[tuple[int, float, np.ndarray]]:
        """With the layer and the scale. `of_this_layer` may switch the mixing on in only some layers."""
        for layer in self._part.group.layers if self._part.group else [0]:
            for scale in SCALES:
                if np.abs(found := self.results(layer, scale, documents)).max() < TAME:
                    break
            yield layer, scale, found


def _agree(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """For each token. NaN does not."""
    return np.abs(found - expected).max(1) <= TOLERANCE * np.abs(expected).max(1)


def _by_token(step: Step, starts_bs: Array, arrays: Sequence[Array], weights: Sequence[Array]) -> Array:
    state = recurrence.blank_state(step, starts_bs, arrays, weights)
    return recurrence.by_token(step, state, starts_bs.shape[1], starts_bs, arrays, weights)[1]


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
