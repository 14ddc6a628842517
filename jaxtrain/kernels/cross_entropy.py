"""The output head and its loss, a chunk of tokens at a time, so that all logits never exist at once.

The loss's scale is known beforehand, so each chunk's gradients are made while its logits are at hand and nothing is
computed twice. A token's loss is any function of its log-partition and of the log-probabilities of a few ids, so its
gradient with respect to the logits is always a multiple of the softmax, plus an entry at each of those ids.
In the names, t is tokens, d the hidden width and v this device's rows of the table.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtrain.kernels.attention import MASKED

# (the target's log-probability, the log-partition, the columns) of one token → its loss
TokenLoss = Callable[[Array, Array, Mapping[str, Array]], Array]


class Criterion(NamedTuple):
    """The gradients are those of `scale` times the sum of `token_loss` over the labelled tokens."""

    token_loss: TokenLoss
    scale: Array
    columns: Mapping[str, Array] = {}
    """Each has one entry for each token."""
    scored: tuple[str, ...] = ()
    """The columns that hold ids. `token_loss` is given their log-probabilities."""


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


def _chunks(x_td: Array, targets_t: Array, *more: Mapping[str, Array]) -> tuple[Any, ...]:
    size = chunk_size(*x_td.shape)

    def cut(array: Array, fill: int = 0) -> Array:
        if padding := -len(array) % size:
            array = jnp.pad(array, [(0, padding)] + [(0, 0)] * (array.ndim - 1), constant_values=fill)
        return array.reshape(-1, size, *array.shape[1:])

    return cut(x_td), cut(targets_t, -1), *jax.tree.map(cut, more)


def _logits(x_td: Array, head: HeadSlice) -> tuple[Array, Array | None]:
    """In fp32, and their slope by the products, if they are capped."""
    # They are read three times, so under bf16 they are stored in it. The barrier keeps XLA from widening them first.
    stored = jnp.bfloat16 if x_td.dtype == jnp.bfloat16 else jnp.float32
    logits_tv = lax.dot_general(x_td, head.table_vd, (((1,), (1,)), ((), ())), preferred_element_type=stored)
    if head.replaced:
        places_n, rows_nd = head.replaced
        logits_tv = logits_tv.at[:, places_n].set(jnp.dot(x_td, rows_nd.T, preferred_element_type=stored), mode="drop")
    if stored != jnp.float32:
        logits_tv = lax.optimization_barrier(logits_tv).astype(jnp.float32)
    if not (cap := head.soft_cap):
        return logits_tv, None
    bounded_tv = jnp.tanh(logits_tv / cap)
    return cap * bounded_tv, 1 - bounded_tv**2


def _without_padding(logits_tv: Array, head: HeadSlice) -> Array:
    if head.vocab is None:
        return logits_tv
    return jnp.where(head.first_id + lax.iota(jnp.int32, len(head.table_vd)) < head.vocab, logits_tv, MASKED)


def logits(x_td: Array, head: HeadSlice) -> Array:
    """Of this slice, for a few tokens."""
    return _without_padding(_logits(x_td, head)[0], head)


def _score(
    x_td: Array, targets_t: Array, head: HeadSlice, ids: Mapping[str, Array]
) -> tuple[Any, Callable[..., Array]]:
    """Each token's log-probability, its log-partition and the log-probabilities of its `ids`, which are [t, k] each.

    And the map from the gradients of those three to that of the logits.
    """
    (unmasked_tv, slope_tv), rows = _logits(x_td, head), len(head.table_vd)

    def pick(ids_tk: Array) -> Array:
        own = ids_tk - head.first_id
        return jnp.where((own >= 0) & (own < rows), jnp.take_along_axis(unmasked_tv, own, 1, mode="clip"), 0.0)

    logits_tv = _without_padding(unmasked_tv, head)
    peak = logits_tv.max(1)
    weights_tv = jnp.exp(logits_tv - peak[:, None])
    own_log_z = peak + jnp.log(weights_tv.sum(1))
    log_z, picked = head.merge(own_log_z, pick(targets_t[:, None])[:, 0])
    merge_each = jax.vmap(lambda picked_t: head.merge(own_log_z, picked_t)[1] - log_z, 1, 1)

    def pull_back(d_log_prob: Array, d_log_z: Array, d_ids: Mapping[str, Array]) -> Array:
        is_target_tv = (targets_t - head.first_id)[:, None] == lax.iota(jnp.int32, rows)
        d_softmax = sum((-d_tk.sum(1) for d_tk in d_ids.values()), d_log_z - d_log_prob) * jnp.exp(peak - log_z)
        d_logits_tv = weights_tv * d_softmax[:, None] + jnp.where(is_target_tv, d_log_prob[:, None], 0.0)
        for name, d_tk in d_ids.items():
            at_ids = d_logits_tv.at[jnp.arange(len(d_tk))[:, None], ids[name] - head.first_id]
            d_logits_tv = at_ids.add(d_tk, mode="drop", wrap_negative_indices=False)
        return d_logits_tv if slope_tv is None else d_logits_tv * slope_tv

    return (picked - log_z, log_z, {name: merge_each(pick(ids_tk)) for name, ids_tk in ids.items()}), pull_back


def _log_probabilities(x_td: Array, targets_t: Array, head: HeadSlice) -> Array:
    (log_prob, _, _), _ = _score(x_td, targets_t, head, {})
    return jnp.where(targets_t >= 0, log_prob, 0.0)


def loss(x_td: Array, targets_t: Array, head: HeadSlice) -> Array:
    """The cross-entropy, summed over the tokens whose target is not negative."""
    return -lax.map(lambda chunk: _log_probabilities(chunk[0], chunk[1], head).sum(), _chunks(x_td, targets_t)).sum()


def log_probabilities(x_td: Array, targets_t: Array, head: HeadSlice) -> Array:
    """Of each token's target, and 0 where that is negative."""
    by_chunk = lax.map(lambda chunk: _log_probabilities(chunk[0], chunk[1], head), _chunks(x_td, targets_t))
    return by_chunk.ravel()[: len(targets_t)]


def top(x_td: Array, head: HeadSlice, count: int, known_ids: int, gather: Callable[[Array], Array]) -> list[Array]:
    """Each token's likeliest ids and their log-probabilities. `gather` joins all slices' candidates."""

    def of_chunk(x: Array) -> tuple[Array, Array]:
        logits_tv = logits(x, head)
        log_z, _ = head.merge(own_log_z := jax.nn.logsumexp(logits_tv, 1), own_log_z)
        is_known_v = head.first_id + lax.iota(jnp.int32, logits_tv.shape[1]) < known_ids
        own, places = lax.top_k(jnp.where(is_known_v, logits_tv, MASKED), min(count, len(is_known_v)))
        best, chosen = lax.top_k(gather(own), count)
        return jnp.take_along_axis(gather(head.first_id + places), chosen, 1), best - log_z[:, None]

    by_chunk = lax.map(of_chunk, _chunks(x_td, jnp.zeros(len(x_td), jnp.int32))[0])
    return [it.reshape(-1, count)[: len(x_td)] for it in by_chunk]


def loss_and_gradients(
    x_td: Array, targets_t: Array, head: HeadSlice, criterion: Criterion, d_table_vd: Array | None
) -> tuple[Array, Array, Array | None]:
    """The summed cross-entropy and `token_loss`, this slice's share of x's gradient, and the table's, if any."""

    def one_token(scores: Any, columns: dict[str, Array], target: Array) -> tuple[Array, Any]:
        value, slopes = jax.value_and_grad(lambda it: criterion.token_loss(it[0], it[1], columns | it[2]))(scores)
        return value, jax.tree.map(lambda slope: jnp.where(target >= 0, slope * criterion.scale, 0.0), slopes)

    def one_chunk(d_table: Array | None, chunk: tuple[Any, ...]) -> tuple[Array | None, tuple[Array, Array]]:
        x, targets, columns = chunk
        scores, pull_back = _score(x, targets, head, {name: columns[name] for name in criterion.scored})
        # Mapped over the tokens, so that no loss can mix them and thereby depend on the layout.
        losses, slopes = jax.vmap(one_token)(scores, columns, targets)
        d_logits = pull_back(*slopes).astype(x.dtype)
        d_x = lax.dot(d_logits, head.table_vd)
        if head.replaced:
            places_n, rows_nd = head.replaced
            d_logits = d_logits.at[:, places_n].get(mode="fill", fill_value=0)
            d_x += lax.dot(d_logits, rows_nd - head.table_vd.at[places_n].get(mode="clip"))
        if d_table is not None:
            d_table += lax.dot_general(d_logits, x, (((0,), (0,)), ((), ())), preferred_element_type=jnp.float32)
        totals = jnp.where(targets >= 0, jnp.stack([-scores[0], losses]), 0.0).sum(1)
        return d_table, (totals, d_x)

    d_table_vd, by_chunk = lax.scan(one_chunk, d_table_vd, _chunks(x_td, targets_t, dict(criterion.columns)))
    totals, d_x = by_chunk
    return totals.sum(0), d_x.reshape(-1, x_td.shape[1])[: len(x_td)], d_table_vd
