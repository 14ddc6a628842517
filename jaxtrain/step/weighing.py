"""Calls an objective's `weigh` inside `shard_map`, so that no layout can change what it gives.

It sees one whole row at a time, with the tokens in order. Rows meet only in `total`, which sums over all ranks' rows.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtrain.errors import InputError
from jaxtrain.objectives.objective import Arrays, Objective, Weighed
from jaxtrain.parallel import collectives
from jaxtrain.parallel.context.attention import zigzag_order
from jaxtrain.parallel.layout import BATCH

_CP = ("cp",)
_ROW, _SCORE = "row", " score"
_NOT_OF_THE_STEP = "each figure that weigh logs must be one number for the whole step. Make it from sums by `total`."


class Unscored(BaseException):
    """No error, and so no `Exception`: it tells a first trace of `weigh` that the step must score its rows."""


def for_each_row(function: Callable[..., Any], batch: Arrays, scores: Array | None, out_axes: Any = 0) -> Any:
    """`function` of each of this rank's rows and its scores. All `cp` ranks get the same result."""
    columns = {name: column for name, column in batch.items() if column.ndim == 2}
    rows = _whole_rows(columns if scores is None else columns | {_SCORE: scores})
    scores = rows.pop(_SCORE, None)
    return jax.vmap(function, out_axes=out_axes, axis_name=_ROW)(rows, scores)


def weigh(objective: Objective, batch: Arrays, scores: Array | None) -> Weighed | None:
    """The weights of this rank's tokens, and the figures to log. It raises `Unscored` if it lacks `scores`."""
    length = objective.config.data.seq_len

    def one_row(row: Arrays, log_prob: Array) -> tuple[Any, Any]:
        def score() -> Array:
            if log_prob is None:
                raise Unscored
            return log_prob

        weighed = objective.weigh(row, score, lambda values: _total(values, row))
        if weighed is None:
            return None, {}
        if not (isinstance(weighed, tuple) and len(weighed) == 2 and isinstance(weighed[1], dict)):
            raise InputError("weigh must give the weights and a dict of figures to log: `return weights, {}`.")
        if jnp.shape(weighed[0]) != (length,):
            raise InputError(
                f"weigh must give one weight for each of a row's {length} tokens, not {jnp.shape(weighed[0])}."
            )
        if any(map(jnp.ndim, weighed[1].values())):
            raise InputError(_NOT_OF_THE_STEP)
        return jax.tree.map(lambda value: jnp.asarray(value, jnp.float32), weighed)

    try:
        weights, figures = for_each_row(one_row, batch, scores, out_axes=(0, None))
    except ValueError as error:
        if "out_axes" not in str(error):
            raise
        raise InputError(_NOT_OF_THE_STEP) from None
    return None if weights is None else (_own_piece(weights), figures)


def _total(values: Any, row: Arrays) -> Any:
    """Each array's sum over the step, in one all-reduce. The empty rows that fill up a mesh add nothing."""
    leaves, tree = jax.tree.flatten(values)
    sums = _refusing_gradients(jnp.stack([jnp.sum(leaf, dtype=jnp.float32) for leaf in leaves]))
    of_rows = lax.all_gather(jnp.where(row["segments"].any(), sums, 0), _ROW)
    return jax.tree.unflatten(tree, collectives.all_reduce(of_rows.sum(0), BATCH))


@jax.custom_jvp
def _refusing_gradients(x: Array) -> Array:
    """JAX's gradient of an all-reduce would grow with the number of ranks."""
    return x


@_refusing_gradients.defjvp
def _refuse(*_: Any) -> Any:
    raise InputError("`total` has no gradient. Differentiate this row's part of the loss, and divide by totals.")


def _whole_rows(columns: dict[str, Array]) -> dict[str, Array]:
    """Undoes the zig-zag, with one all-gather for all columns."""
    if (ranks := collectives.ranks(_CP)) == 1:
        return columns
    pieces = jnp.stack([lax.bitcast_convert_type(column, jnp.int32) for column in columns.values()])
    whole = collectives.all_gather(pieces, _CP, 2)[..., np.argsort(zigzag_order(ranks * pieces.shape[2], ranks))]
    return {name: lax.bitcast_convert_type(x, columns[name].dtype) for name, x in zip(columns, whole, strict=True)}


def _own_piece(x_bs: Array) -> Array:
    if (ranks := collectives.ranks(_CP)) == 1:
        return x_bs
    return x_bs[:, jnp.asarray(zigzag_order(x_bs.shape[1], ranks).reshape(ranks, -1))[collectives.rank(_CP)]]
