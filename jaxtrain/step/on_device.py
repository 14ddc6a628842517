"""One device's part of a step: training, evaluating or scoring its micro-batches inside `shard_map`."""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxtrain.kernels.cross_entropy import Objective, TokenLoss
from jaxtrain.model.weights import Reports, Weights
from jaxtrain.parallel import collectives
from jaxtrain.parallel.executor import ticks
from jaxtrain.parallel.executor.ticks import Index
from jaxtrain.parallel.layout import BATCH, TENSOR, Layout
from jaxtrain.parallel.operations import Methods
from jaxtrain.parallel.tensor import vocabulary
from jaxtrain.schedules import assign_slots
from jaxtrain.step.model_stage import Batch, ModelStage
from jaxtrain.tracing.loops import add_at

# The axes whose ranks hold different tokens. Between blocks, `tp` ranks do too.
TOKENS = (*BATCH, "cp")
# The key of a batch that, where present, multiplies the gradient of each token's loss.
TOKEN_WEIGHTS = "token_weights"


class Totals(NamedTuple):
    """Sums over the whole step."""

    loss: Array
    """The cross-entropy."""
    labels: Array
    tokens: Array
    attended_keys: Array
    objective: Array
    """The per-token loss that the gradient is of."""


def run_step(
    layout: Layout,
    methods: Methods,
    token_loss: TokenLoss | None,
    flops_by_window: Mapping[int, float],
    backward: bool,
    master: Weights,
    batch: Batch,
    loss_scale: Array,
) -> tuple[Weights, Totals, dict[str, Reports]]:
    """This device's shard of the scaled gradient (empty unless `backward`), the totals, and each group's reports."""
    config = layout.config
    table = config.table_for(len(batch["inputs"]) * config.mesh.batch_ranks)
    slots = assign_slots(table)
    counts = jnp.stack([(batch["targets"] >= 0).sum(), (batch["segments"] > 0).sum()])
    labels, tokens = collectives.all_reduce(counts, TOKENS)
    micro_batches = {key: value.reshape(table.micro_batches, -1, value.shape[1]) for key, value in batch.items()}
    # Every micro-batch is divided by the whole step's counts, so how the tokens are split up cannot matter.
    per_label, per_token = (loss_scale / jnp.maximum(count, 1) for count in (labels, tokens))
    arguments = layout, methods, master, micro_batches, per_token
    stage = _Stage(*arguments, defer=table.splits_backward)
    stage.objective = Objective(token_loss or _cross_entropy, per_label) if backward else None

    sums = stage.zero.zero_sums() if backward else {}
    reduces = any(stage.zero.reduces_at_end(name) for name in sums if stage.zero.is_large_and_stacked(name))
    saved, deferred = (each.depth + table.aligned if backward else 0 for each in (slots.activations, slots.deferred))
    last_apart = backward and table.stages == 1 and (reduces or table.micro_batches == 1)
    start = stage.start(sums, jnp.zeros(2), saved, deferred)
    done = ticks.run(table, slots, stage, start, stage.activations, backward=backward, last_apart=last_apart)

    gradients = stage.gradients(done)
    own_losses = done.losses if token_loss else done.losses[:1]
    *losses, keys = collectives.all_reduce(jnp.append(own_losses, _attended_keys(flops_by_window, batch)), TOKENS)
    return (
        gradients,
        Totals(losses[0], labels, tokens, keys, losses[-1]),
        collectives.all_reduce(stage.reports(done), TOKENS + TENSOR),
    )


def score_tokens(layout: Layout, methods: Methods, master: Weights, batch: Batch) -> Array:
    """The log-probability of each of this device's targets, and 0 where there is none."""
    table = layout.config.table_for(len(batch["inputs"]) * layout.config.mesh.batch_ranks)
    micro_batches = {key: value.reshape(table.micro_batches, -1, value.shape[1]) for key, value in batch.items()}
    stage = _ScoringStage(layout, methods, master, micro_batches, jnp.zeros(()), defer=table.splits_backward)
    start = stage.start({}, jnp.zeros(micro_batches["targets"].shape))
    done = ticks.run(table, assign_slots(table), stage, start, stage.activations, backward=False, last_apart=False)
    return done.losses.reshape(batch["targets"].shape)


def _cross_entropy(log_prob: Array, log_z: Array) -> Array:
    return -log_prob


def _attended_keys(by_window: Mapping[int, float], batch: Batch) -> Array:
    """Summed over this device's queries, and averaged over the layers, whose windows may differ."""
    keys, total = jnp.where(batch["segments"] > 0, batch["positions"] + 1.0, 0), sum(by_window.values())
    return sum(
        (jnp.minimum(keys, window).sum() * (share / total) for window, share in by_window.items()), jnp.zeros(())
    )


class _Stage(ModelStage):
    objective: Objective | None
    """With none, it evaluates."""

    def add_losses(
        self, losses: Array, head: vocabulary.Head, x_bsd: Array, micro_batch: Index, d_table: Array | None
    ) -> tuple[Array, Array | None, Array | None]:
        targets, objective = self.column("targets", micro_batch), self.objective
        if objective is None:
            return losses + head.loss(x_bsd, targets), None, None
        if TOKEN_WEIGHTS in self.micro_batches:
            objective = objective._replace(scale=objective.scale * self.column(TOKEN_WEIGHTS, micro_batch))
        own, d_x, d_table = head.loss_and_gradients(x_bsd, targets, objective, d_table)
        return losses + own, d_x, d_table


class _ScoringStage(ModelStage):
    def add_losses(
        self, losses: Array, head: vocabulary.Head, x_bsd: Array, micro_batch: Index, d_table: Array | None
    ) -> tuple[Array, None, None]:
        scores = head.log_probabilities(x_bsd, self.column("targets", micro_batch))
        return add_at(losses, micro_batch, scores), None, None
