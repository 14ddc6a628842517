"""One device's part of a step: training, evaluating or scoring its micro-batches inside `shard_map`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxtrain.kernels.cross_entropy import Criterion
from jaxtrain.model.predictors import ahead
from jaxtrain.model.weights import Reports, Weights
from jaxtrain.objectives.objective import TOKEN_WEIGHTS
from jaxtrain.parallel import collectives
from jaxtrain.parallel.executor import ticks
from jaxtrain.parallel.layout import BATCH, TENSOR, Layout
from jaxtrain.parallel.operations import Methods
from jaxtrain.parallel.tensor import vocabulary
from jaxtrain.schedules import assign_slots
from jaxtrain.step import weighing
from jaxtrain.step.losses import WEIGHT, Losses
from jaxtrain.step.model_stage import Batch, ModelStage, StageState
from jaxtrain.tracing.loops import Index, add_at, at

# The axes whose ranks hold different tokens. Between blocks, `tp` ranks do too.
TOKENS = (*BATCH, "cp")
_Score = Callable[[vocabulary.SplitHead, Array, Array], Any]
"""From the head, its input and the targets."""


class Totals(NamedTuple):
    """Sums over the whole step."""

    loss: Array
    """The cross-entropy."""
    labels: Array
    tokens: Array
    attended_keys: Array
    objective: Array
    """The per-token loss that the gradient is of."""
    figures: Mapping[str, Array]
    """What the objective's `weigh` logs, and the predictors' mean loss."""


def run_step(
    layout: Layout,
    methods: Methods,
    losses: Losses | None,
    flops_by_window: Mapping[int, float],
    master: Weights,
    batch: Batch,
    loss_scale: Array,
) -> tuple[Weights, Totals, dict[str, Reports]]:
    """This device's shard of the scaled gradient, the totals, and each group's reports.

    With no `losses` it only evaluates the cross-entropy, and the gradient is empty.
    """
    config, backward = layout.config, losses is not None
    figures: Mapping[str, Array] = {}
    temperature = losses.objective.temperature if losses else 1.0
    if losses and losses.weighs:
        scores = score_tokens(layout, methods, master, batch, temperature) if losses.scores else None
        weighed = weighing.weigh(losses.objective, batch, scores)
        assert weighed
        batch, figures = batch | {WEIGHT: weighed[0]}, weighed[1]
    if backward and config.model.counts_load_first:
        methods = dataclasses.replace(methods, load=_expert_load(layout, methods, master, batch))
    table = config.table_for(len(batch["inputs"]) * config.mesh.batch_ranks)
    slots = assign_slots(table)
    predictors = config.model.predictors * backward
    labelled = [(batch[ahead("targets", depth)] >= 0).sum() for depth in range(1 + predictors)]
    tokens, labels, *further = collectives.all_reduce(jnp.stack([(batch["segments"] > 0).sum(), *labelled]), TOKENS)
    micro_batches = _split(batch, table.micro_batches)
    # Every micro-batch is divided by the whole step's counts, so how the tokens are split up cannot matter.
    per_label, per_token = (loss_scale / jnp.maximum(count, 1) for count in (labels, tokens))
    stage = _Stage(layout, methods, master, micro_batches, per_token, defer=table.splits_backward)
    stage.losses, stage.per_label, stage.loss_scale, stage.temperature = losses, per_label, loss_scale, temperature
    stage.per_label_ahead = [1 / (predictors * jnp.maximum(count, 1)) for count in further]

    sums = stage.zero.zero_sums() if backward else {}
    reduces = any(stage.zero.reduces_at_end(name) for name in sums if stage.zero.is_large_and_stacked(name))
    saved, deferred = (each.depth + table.aligned if backward else 0 for each in (slots.activations, slots.deferred))
    last_apart = backward and table.stages == 1 and (reduces or table.micro_batches == 1)
    start = stage.start(sums, jnp.zeros(2 + bool(predictors)), saved, deferred)
    done = ticks.run(config, table, slots, stage, start, stage.activations, backward=backward, last_apart=last_apart)

    gradients = stage.gradients(done)
    own_losses = stage.losses_of(done)[: 3 if predictors else 2 if losses and losses.logs_objective else 1]
    *summed, keys = collectives.all_reduce(jnp.append(own_losses, _attended_keys(flops_by_window, batch)), TOKENS)
    if predictors:
        figures = {**figures, "mtp_loss": summed.pop()}
    return (
        gradients,
        Totals(summed[0], labels, tokens, keys, summed[-1], figures),
        collectives.all_reduce(stage.reports(done), TOKENS + TENSOR),
    )


def score_tokens(layout: Layout, methods: Methods, master: Weights, batch: Batch, temperature: float = 1.0) -> Array:
    """The log-probability of each of this device's targets, and 0 where there is none."""
    blank = jnp.zeros(batch["targets"].shape)
    return _scores(layout, methods, master, batch, vocabulary.SplitHead.log_probabilities, blank, temperature)


def top_tokens(layout: Layout, methods: Methods, count: int, known_ids: int, master: Weights, batch: Batch) -> Any:
    """After each of this device's tokens, the likeliest ids and their log-probabilities."""
    blank = tuple(jnp.zeros((*batch["targets"].shape, count), it) for it in (jnp.int32, jnp.float32))
    return _scores(layout, methods, master, batch, lambda head, x, _: head.top(x, count, known_ids), blank, 1.0)


def _scores(
    layout: Layout, methods: Methods, master: Weights, batch: Batch, score: _Score, blank: Any, temperature: float
) -> Any:
    """`blank` has zeros in the shapes of the result."""
    stage, done = _forward(layout, methods, master, batch, score, blank, temperature)
    return jax.tree.map(lambda it: jax.lax.collapse(it, 0, 2), stage.losses_of(done))


def _expert_load(layout: Layout, methods: Methods, master: Weights, batch: Batch) -> Array:
    """[layer, expert], over all ranks' tokens. Only the rows of this stage's layers are filled."""
    stage, done = _forward(layout, methods, master, batch, lambda head, x, targets: (), (), 1.0)
    model = layout.config.model
    load = jnp.zeros((model.depth, model.experts), jnp.int32)
    for group, reports in stage.reports(done).items():
        if "expert_load" in reports:
            by_stage = layout.layer_slots[group].layers.reshape(layout.config.mesh.pp, -1)
            layers = at(jnp.asarray(by_stage, jnp.int32), collectives.rank(ticks.PP))
            # An empty slot has counted nothing.
            load = load.at[layers].add(reports["expert_load"].astype(jnp.int32))
    return collectives.all_reduce(load, TOKENS + TENSOR)


def _forward(
    layout: Layout, methods: Methods, master: Weights, batch: Batch, score: _Score, blank: Any, temperature: float
) -> tuple[ModelStage, StageState]:
    table = layout.config.table_for(len(batch["inputs"]) * layout.config.mesh.batch_ranks)
    micro_batches = _split(batch, table.micro_batches)
    stage = _ScoringStage(layout, methods, master, micro_batches, jnp.zeros(()), defer=table.splits_backward)
    stage.score, stage.temperature = score, temperature
    start, slots = stage.start({}, _split(blank, table.micro_batches)), assign_slots(table)
    done = ticks.run(layout.config, table, slots, stage, start, stage.activations, backward=False, last_apart=False)
    return stage, done


def _split(by_row: Any, count: int) -> Any:
    return jax.tree.map(lambda column: column.reshape(count, -1, *column.shape[1:]), by_row)


def _attended_keys(by_window: Mapping[int, float], batch: Batch) -> Array:
    """Summed over this device's queries, and averaged over the layers, whose windows may differ."""
    keys, total = jnp.where(batch["segments"] > 0, batch["positions"] + 1.0, 0), sum(by_window.values())
    return sum(
        (jnp.minimum(keys, window).sum() * (share / total) for window, share in by_window.items()), jnp.zeros(())
    )


class _Stage(ModelStage):
    losses: Losses | None
    """With none, it evaluates."""
    per_label: Array
    per_label_ahead: list[Array]
    """For each predictor, one label's share of their mean loss."""
    loss_scale: Array

    def add_losses(
        self, losses: Array, head: vocabulary.SplitHead, xs: list[Array], micro_batch: Index, d_table: Array | None
    ) -> tuple[Array, list[Array] | None, Array | None]:
        targets = self.column("targets", micro_batch)
        if self.losses is None:
            return losses + head.loss(xs[0], targets), None, None
        criterion = self.losses.criterion(self.per_label, lambda name: self.column(name, micro_batch))
        own, d_x, d_table = head.loss_and_gradients(xs[0], targets, criterion, d_table)
        d_xs, further = [d_x], list[Array]()
        for depth, share in enumerate(self.per_label_ahead, 1):
            targets = self.column(ahead("targets", depth), micro_batch)
            name = ahead(TOKEN_WEIGHTS, depth)
            columns = {TOKEN_WEIGHTS: self.column(name, micro_batch).ravel()} if self.losses.is_weighted else {}
            criterion = Criterion(_cross_entropy, self.config.model.mtp_weight * self.loss_scale * share, columns)
            (summed, _), d_x, d_table = head.loss_and_gradients(xs[depth], targets, criterion, d_table)
            d_xs, further = [*d_xs, d_x], [*further, summed * share]
        return losses + (jnp.append(own, sum(further)) if further else own), d_xs, d_table


def _cross_entropy(log_prob: Array, log_z: Array, columns: Mapping[str, Array]) -> Array:
    return -log_prob * columns.get(TOKEN_WEIGHTS, 1)


class _ScoringStage(ModelStage):
    score: _Score

    def add_losses(
        self, losses: Array, head: vocabulary.SplitHead, xs: list[Array], micro_batch: Index, d_table: Array | None
    ) -> tuple[Array, None, None]:
        scores = self.score(head, xs[0], self.column("targets", micro_batch))
        return jax.tree.map(lambda total, own: add_at(total, micro_batch, own), losses, scores), None, None
