"""Runs a recurrence on a `cp` rank's own two pieces of each row, from the states that the earlier pieces leave.

Ranks exchange only their pieces' summaries, so the traffic does not grow with the rows' length. Each rank folds all
pieces for a share of the heads, and sends the states back. A gather would move `cp` times as much.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtrain.kernels.stretches import Stretch, Summarised
from jaxtrain.parallel import collectives
from jaxtrain.parallel.context.by_heads import piece_order
from jaxtrain.parallel.layout import CP
from jaxtrain.tracing.saving import keep

_EXCHANGED = jax.checkpoint_policies.save_only_these_names("costly")


def recur(step: Summarised, starts_bs: Array, arrays: Sequence[Array], weights: Sequence[Array]) -> Array:
    if step.is_element_wise:
        return _run(step, [starts_bs, *arrays], weights)
    # Backward runs the chunks again, but not the exchange. Otherwise a layer would save each chunk's state.
    run = jax.checkpoint(functools.partial(_run, step), policy=_EXCHANGED)
    return keep(run([starts_bs, *keep(arrays, "cheap")], weights), "costly")


def _run(step: Summarised, by_token: Sequence[Array], weights: Sequence[Array]) -> Array:
    if collectives.ranks(CP) == 1:
        return step(None, *by_token, *weights)[1]
    pieces = step.stretch(*(it.reshape(2 * len(it), -1, *it.shape[2:]) for it in by_token), *weights)
    out = pieces.run(_incoming_states(pieces))[1]
    return out.reshape(*by_token[0].shape, *out.shape[2:])


def _incoming_states(pieces: Stretch) -> Array:
    blank, summary, order = pieces.blank(), pieces.summary(), piece_order()
    rows, heads = len(blank) // 2, blank.shape[1]
    own = summary.reshape(rows, 2, heads, -1).swapaxes(0, 1).reshape(2, rows * heads, -1)
    own = jnp.pad(own, ((0, 0), (0, -rows * heads % collectives.ranks(CP)), (0, 0)))
    shares = keep(collectives.all_to_all(own, CP, split=1, join=0), "costly")
    in_order = shares[np.argsort(order)].reshape(*shares.shape[:2], *summary.shape[2:])
    first = jnp.zeros((shares.shape[1], *blank.shape[2:]), blank.dtype)
    _, states = lax.scan(lambda state, piece: (jax.vmap(pieces.advance)(state, piece), state), first, in_order)
    returned = keep(collectives.all_to_all(states[order], CP, split=0, join=1), "costly")
    return returned[:, : rows * heads].reshape(2, rows, heads, -1).swapaxes(0, 1).reshape(blank.shape)
