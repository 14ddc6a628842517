"""The output head and its loss, a chunk of tokens at a time, so that all logits never exist at once.

The loss's scale is known beforehand, so each chunk's gradients are made while its logits are at hand and nothing is
computed twice. A token's loss is any function of its target's log-probability and its log-partition, so its gradient
with respect to the logits is always a·softmax + b·onehot.
In the names, t is tokens, d the hidden width and v this device's rows of the table.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtrain.kernels.attention import MASKED

# (log-probability, log-partition) → loss, each a scalar
TokenLoss = Callable[[Array, Array], Array]


class Objective(NamedTuple):
    """The gradients are those of `scale` times the sum of `token_loss` over the labelled tokens."""

    token_loss: TokenLoss
    scale: Array
    """One for all tokens, or one for each."""


class Replaced(NamedTuple):
    """n rows that stand in for some of a table's, and get the gradient in its place. The table is never copied."""

    places_n: Array
    """In this device's rows of the table. Those of other devices point past its end."""
    rows_nd: Array


@dataclasses.dataclass(frozen=True)
class HeadSlice:
    """This device's rows of the head."""

    table_vd: Array
    first_id: Array | int
    vocab: int | None
    """Rows from this id on are padding; None if there are none."""
    soft_cap: float | None
    merge: Callable[[Array, Array], tuple[Array, Array]]
    """From this slice's log-sum-exp and target logit (0 if the target is elsewhere) to the whole vocabulary's."""
    replaced: Replaced | None = None


def chunk_size(tokens: Any, hidden: int) -> Any:
    """About `hidden` tokens: the logits then take no more room than the table's gradient, which each chunk updates."""
    chunks = -(-tokens // max(hidden, 512))  # The planner passes an array of `tokens`.
    return -(-tokens // chunks)


def _chunks(x_td: Array, targets_t: Array) -> tuple[Array, Array]:
    size = chunk_size(*x_td.shape)
    if padding := -len(targets_t) % size:
        x_td, targets_t = jnp.pad(x_td, ((0, padding), (0, 0))), jnp.pad(targets_t, (0, padding), constant_values=-1)
    return x_td.reshape(-1, size, x_td.shape[1]), targets_t.reshape(-1, size)


def _score(x_td: Array, targets_t: Array, head: HeadSlice) -> tuple[Array, Array, Callable[[Array, Array], Array]]:
    """Each token's log-probability and log-partition, and the map from their gradients to that of the logits."""
    # They are read three times, so under bf16 they are stored in it. The barrier keeps XLA from widening them first.
    stored = jnp.bfloat16 if x_td.dtype == jnp.bfloat16 else jnp.float32
    logits_tv = lax.dot_general(x_td, head.table_vd, (((1,), (1,)), ((), ())), preferred_element_type=stored)
    if head.replaced:
        places_n, rows_nd = head.replaced
        logits_tv = logits_tv.at[:, places_n].set(jnp.dot(x_td, rows_nd.T, preferred_element_type=stored), mode="drop")
    if stored != jnp.float32:
        logits_tv = lax.optimization_barrier(logits_tv).astype(jnp.float32)
    slope_tv = None
    if cap := head.soft_cap:
        bounded_tv = jnp.tanh(logits_tv / cap)
        logits_tv, slope_tv = cap * bounded_tv, 1 - bounded_tv**2
    rows, own = len(head.table_vd), targets_t - head.first_id
    picked = jnp.take_along_axis(logits_tv, own[:, None], 1, mode="clip")[:, 0]
    if head.vocab is not None:
        logits_tv = jnp.where(head.first_id + lax.iota(jnp.int32, rows) < head.vocab, logits_tv, MASKED)
    peak = logits_tv.max(1)
    weights_tv = jnp.exp(logits_tv - peak[:, None])
    log_z, picked = head.merge(peak + jnp.log(weights_tv.sum(1)), jnp.where((own >= 0) & (own < rows), picked, 0.0))

    def pull_back(d_log_prob: Array, d_log_z: Array) -> Array:
        at_target_tv = jnp.where(own[:, None] == lax.iota(jnp.int32, rows), d_log_prob[:, None], 0.0)
        d_logits_tv = weights_tv * ((d_log_z - d_log_prob) * jnp.exp(peak - log_z))[:, None] + at_target_tv
        return d_logits_tv if slope_tv is None else d_logits_tv * slope_tv

    return picked - log_z, log_z, pull_back


def loss(x_td: Array, targets_t: Array, head: HeadSlice) -> Array:
    """The cross-entropy, summed over the tokens whose target is not negative."""

    def one_chunk(chunk: tuple[Array, Array]) -> Array:
        return -jnp.where(chunk[1] >= 0, _score(*chunk, head)[0], 0.0).sum()

    return lax.map(one_chunk, _chunks(x_td, targets_t)).sum()


def log_probabilities(x_td: Array, targets_t: Array, head: HeadSlice) -> Array:
    """Of each token's target, and 0 where that is negative."""
    by_chunk = lax.map(lambda chunk: _score(chunk[0], chunk[1], head)[0], _chunks(x_td, targets_t))
    return jnp.where(targets_t >= 0, by_chunk.ravel()[: len(targets_t)], 0.0)


def loss_and_gradients(
    x_td: Array, targets_t: Array, head: HeadSlice, objective: Objective, d_table_vd: Array | None
) -> tuple[Array, Array, Array | None]:
    """The summed cross-entropy and objective, this slice's share of x's gradient, and the table's, if any."""

    def one_chunk(d_table: Array | None, chunk: tuple[Array, ...]) -> tuple[Array | None, tuple[Array, Array]]:
        x, targets, scale = chunk
        log_prob, log_z, pull_back = _score(x, targets, head)
        # Mapped over the tokens, so that no loss can mix them and thereby depend on the layout.
        losses, slopes = jax.vmap(jax.value_and_grad(objective.token_loss, (0, 1)))(log_prob, log_z)
        d_logits = pull_back(*(jnp.where(targets >= 0, slope * scale, 0.0) for slope in slopes))
        d_logits = d_logits.astype(x.dtype)
        d_x = lax.dot(d_logits, head.table_vd)
        if head.replaced:
            places_n, rows_nd = head.replaced
            d_logits = d_logits.at[:, places_n].get(mode="fill", fill_value=0)
            d_x += lax.dot(d_logits, rows_nd - head.table_vd.at[places_n].get(mode="clip"))
        if d_table is not None:
            d_table += lax.dot_general(d_logits, x, (((0,), (0,)), ((), ())), preferred_element_type=jnp.float32)
        totals = jnp.where(targets >= 0, jnp.stack([-log_prob, losses]), 0.0).sum(1)
        return d_table, (totals, d_x)

    x, targets = _chunks(x_td, targets_t)
    scales = (
        _chunks(x_td, objective.scale.ravel())[1] if jnp.ndim(objective.scale) else jnp.full(len(x), objective.scale)
    )
    d_table_vd, by_chunk = lax.scan(one_chunk, d_table_vd, (x, targets, scales))
    totals, d_x = by_chunk
    return totals.sum(0), d_x.reshape(-1, x_td.shape[1])[: len(x_td)], d_table_vd
