"""DPO on one device of the mesh. Documents 1 and 2 of a row are its first pair, the chosen one first, and so on.

A pair's loss needs both of its sides whole, and these may lie on several ranks. So one forward pass scores the pairs,
and then the ordinary step runs with a weight on each token's cross-entropy that gives it the gradient of DPO.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtrain.model.weights import Reports, Weights
from jaxtrain.parallel import collectives
from jaxtrain.parallel.layout import Layout
from jaxtrain.parallel.operations import Methods
from jaxtrain.step.on_device import TOKEN_WEIGHTS, TOKENS, Batch, Totals, score_tokens

Outcome = tuple[Weights, Totals, dict[str, Reports]]
Ids = TypeVar("Ids", Array, np.ndarray)


def pair_of(segments: Ids) -> Ids:
    """Counted from 0. Padding joins the first pair, to which it adds nothing."""
    return (segments - 1).clip(0) // 2


def _sign(segments: Array) -> Array:
    return jnp.where(segments % 2 == 1, 1.0, -1.0)


def without_rejected(batch: Batch) -> Batch:
    return batch | {"targets": jnp.where(_sign(batch["segments"]) > 0, batch["targets"], -1)}


def pair_margins(layout: Layout, methods: Methods, master: Weights, batch: Batch) -> Array:
    """For each row and pair, the log-probability of the chosen answer less that of the rejected one."""
    signed = _sign(batch["segments"]) * score_tokens(layout, methods, master, batch)
    most_pairs = (layout.config.data.seq_len + 1) // 2
    sums = jax.vmap(lambda row, pairs: jax.ops.segment_sum(row, pairs, most_pairs))(signed, pair_of(batch["segments"]))
    return collectives.all_reduce(sums, ("cp",))


def run_step(
    layout: Layout, methods: Methods, weighted_step: Callable[..., Outcome], master: Weights, batch: Batch, scale: Array
) -> tuple[Weights, Totals, dict[str, Reports], dict[str, Array]]:
    """What `weighted_step` gives, and the means over the step's pairs of their `loss`, `margin` and `accuracy`."""
    beta, segments = layout.config.train.dpo_beta, batch["segments"]
    margins = jnp.take_along_axis(pair_margins(layout, methods, master, batch), pair_of(segments), axis=1)
    rewards = beta * (margins - batch["reference"])
    begins_pair = (segments % 2 == 1) & (batch["positions"] == 0)
    per_pair = jnp.stack([jnp.ones_like(rewards), -jax.nn.log_sigmoid(rewards), rewards, rewards > 0])
    sums = jnp.append(jnp.where(begins_pair, per_pair, 0).sum((1, 2)), (batch["targets"] >= 0).sum())
    pairs, loss, margin, wins, labels = collectives.all_reduce(sums, TOKENS)
    pairs = jnp.maximum(pairs, 1)
    # The step takes a mean over the labels, and DPO one over the pairs.
    weights = beta * jax.nn.sigmoid(-rewards) * _sign(segments) * (labels / pairs)
    means = {"loss": loss / pairs, "margin": margin / pairs, "accuracy": wins / pairs}
    return (*weighted_step(master, batch | {TOKEN_WEIGHTS: weights}, scale), means)
