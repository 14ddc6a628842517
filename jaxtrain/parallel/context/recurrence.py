"""Runs the step of `ops.recur`: on whole rows, or a token at a time."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtrain.kernels.recurrence_uses import with_kernel
from jaxtrain.kernels.stretches import Summarised
from jaxtrain.model.operations import Step
from jaxtrain.parallel import collectives
from jaxtrain.parallel.context import by_heads, by_summaries
from jaxtrain.parallel.layout import CP
from jaxtrain.tracing.saving import keep


def recur(step: Step, starts_bs: Array, arrays: Sequence[Array], weights: Sequence[Array], kernel: Any = None) -> Array:
    """Under `cp`, a step that has no summaries gets the whole rows of a share of the heads."""
    if isinstance(step, Summarised):
        return by_summaries.recur(with_kernel(kernel, step, arrays), starts_bs, arrays, weights)
    # Backward runs the step again. Otherwise a layer would save the state of every token, or of every chunk.
    on_whole_rows = jax.checkpoint(lambda *operands: step(None, *operands)[1])
    if collectives.ranks(CP) == 1:
        return keep(on_whole_rows(starts_bs, *keep(arrays, "cheap"), *weights), "costly")
    operands = by_heads.gather_rows(starts_bs), *map(by_heads.to_whole_rows, arrays), *map(by_heads.own_heads, weights)
    return by_heads.to_pieces(on_whole_rows(*operands))


def blank_state(step: Step, starts_bs: Array, arrays: Sequence[Array], weights: Sequence[Array]) -> Any:
    """Any state will do before a row's first token, since a document starts there."""
    first = (each[:, :1] for each in (starts_bs, *arrays))
    shapes = jax.eval_shape(lambda *operands: step(None, *operands)[0], *first, *weights)
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)


def by_token(
    step: Step, state: Any, count: Array | int, starts_bs: Array, arrays: Sequence[Array], weights: Sequence[Array]
) -> tuple[Any, Array]:
    """The state after the first `count` tokens, and the output. The other tokens are padding."""

    def one_token(state: Any, token: tuple[Array, ...]) -> tuple[Any, Array]:
        after, out = step(state, *(each[:, None] for each in token[1:]), *weights)
        return jax.tree.map(lambda new, old: jnp.where(token[0] < count, new, old).astype(old.dtype), after, state), out

    tokens = jnp.arange(starts_bs.shape[1]), *(each.swapaxes(0, 1) for each in (starts_bs, *arrays))
    state, out_sb1 = lax.scan(one_token, state, tokens)
    return state, out_sb1[:, :, 0].swapaxes(0, 1)
