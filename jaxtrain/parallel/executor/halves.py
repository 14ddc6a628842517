"""Runs a micro-batch as two halves of its rows, so that one can compute while the other's activations travel."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxtrain.model.decoder import Stream
from jaxtrain.model.weights import Reports, Weights
from jaxtrain.parallel.executor.passes import Passes


def half_shapes(by_row: Any) -> Any:
    return jax.eval_shape(lambda tree: _split(tree)[0], by_row)


def in_halves(half: Passes) -> Passes:
    """The passes of a whole micro-batch, from those of half of one. The first half's saved values come first."""

    def forward(weights: Weights, layer: Array, contexts: Any, x: Stream) -> tuple[Stream, Reports, list[Array]]:
        ys, reports, saved = zip(
            *map(lambda *own: half.forward(weights, layer, *own), contexts, _split(x)), strict=True
        )
        return _joined(ys), _summed(reports), saved[0] + saved[1]

    def backward(
        weights: Weights, layer: Array, contexts: Any, saved: list[Array], dy: Stream
    ) -> tuple[Stream, Weights, list[Array]]:
        each = map(lambda *own: half.backward(weights, layer, *own), contexts, _of_each(saved), _split(dy))
        dxs, gradients, deferred = zip(*each, strict=True)
        return _joined(dxs), _summed(gradients), deferred[0] + deferred[1]

    return dataclasses.replace(
        half,
        prepare=lambda tokens: [half.prepare(own) for own in _split(tokens)],
        forward=forward,
        backward=backward,
        weight=lambda deferred: _summed([half.weight(own) for own in _of_each(deferred)]),
        saved=2 * half.saved,
        offloadable=[*half.offloadable, *(len(half.saved) + number for number in half.offloadable)],
        deferred=2 * half.deferred,
    )


def _split(by_row: Any) -> list[Any]:
    """A scalar belongs to both halves."""
    return [jax.tree.map(lambda x, at=at: jnp.split(x, 2)[at] if jnp.ndim(x) else x, by_row) for at in (0, 1)]


def _of_each(values: list[Array]) -> tuple[list[Array], list[Array]]:
    return values[: len(values) // 2], values[len(values) // 2 :]


def _joined(halves: Any) -> Any:
    return jax.tree.map(lambda *each: jnp.concatenate(each), *halves)


def _summed(halves: Any) -> Any:
    return jax.tree.map(jnp.add, *halves)
