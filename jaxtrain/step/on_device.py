"""One device's part of a step: the model as a pipeline stage, run over the micro-batches inside `shard_map`."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxtrain.kernels.cross_entropy import Objective, TokenLoss
from jaxtrain.model.token_rows import ROWS
from jaxtrain.model.weights import Reports, Weights
from jaxtrain.parallel import collectives
from jaxtrain.parallel.data.zero import Zero
from jaxtrain.parallel.executor import ticks
from jaxtrain.parallel.executor.layer_stack import Stack, layers_of
from jaxtrain.parallel.executor.ticks import Index, Turn
from jaxtrain.parallel.layout import BATCH, TENSOR, Layout
from jaxtrain.parallel.operations import Methods, Tokens
from jaxtrain.parallel.placement import DTYPES
from jaxtrain.parallel.tensor import vocabulary
from jaxtrain.schedules import assign_slots
from jaxtrain.tracing.loops import add_at, at

Batch = dict[str, Array]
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


class _Carried(NamedTuple):
    """What a stage carries from tick to tick."""

    stacks: tuple[Stack, ...]
    """One for each group of layers."""
    outer_sums: Weights
    """The gradients so far of the weights outside the layers."""
    losses: Array
    """The cross-entropy and the objective so far; when scoring, each token's log-probability."""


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
    objective = Objective(token_loss or _cross_entropy, per_label) if backward else None
    stage = _ModelStage(layout, methods, master, micro_batches, objective, per_token, defer=table.splits_backward)

    sums = stage.zero.zero_sums() if backward else {}
    reduces = any(stage.zero.reduces_at_end(name) for name in sums if stage.zero.is_large_and_stacked(name))
    saved, deferred = (each.depth + table.aligned if backward else 0 for each in (slots.activations, slots.deferred))
    stacks = tuple(
        layers.start({name: sums.pop(name) for name in layers.weights if name in sums}, saved, deferred)
        for layers in stage.groups.values()
    )
    last_apart = backward and table.stages == 1 and (reduces or table.micro_batches == 1)
    start = _Carried(stacks, sums, jnp.zeros(2))
    done = ticks.run(table, slots, stage, start, stage.activations, backward=backward, last_apart=last_apart)

    summed = {name: total for stack in done.stacks for name, total in stack.sums.items()} | done.outer_sums
    gradients = stage.zero.reduce_all(summed) | {name: g for stack in done.stacks for name, g in stack.reduced.items()}
    own_losses = done.losses if token_loss else done.losses[:1]
    *losses, keys = collectives.all_reduce(jnp.append(own_losses, _attended_keys(flops_by_window, batch)), TOKENS)
    reports = {name: stack.reports for name, stack in zip(stage.groups, done.stacks, strict=True)}
    return (
        gradients,
        Totals(losses[0], labels, tokens, keys, losses[-1]),
        collectives.all_reduce(reports, TOKENS + TENSOR),
    )


def score_tokens(layout: Layout, methods: Methods, master: Weights, batch: Batch) -> Array:
    """The log-probability of each of this device's targets, and 0 where there is none."""
    table = layout.config.table_for(len(batch["inputs"]) * layout.config.mesh.batch_ranks)
    micro_batches = {key: value.reshape(table.micro_batches, -1, value.shape[1]) for key, value in batch.items()}
    stage = _ScoringStage(layout, methods, master, micro_batches, None, jnp.zeros(()), defer=table.splits_backward)
    stacks = tuple(layers.start({}, 0, 0) for layers in stage.groups.values())
    start = _Carried(stacks, {}, jnp.zeros(micro_batches["targets"].shape))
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


class _ModelStage:
    """The embedding, this stage's layers and the head, as the executor calls them. With no objective, it evaluates."""

    def __init__(
        self,
        layout: Layout,
        methods: Methods,
        master: Weights,
        micro_batches: Batch,
        objective: Objective | None,
        per_token: Array,
        *,
        defer: bool,
    ) -> None:
        self.config = config = layout.config
        self.blueprint, self.micro_batches = layout.blueprint, micro_batches
        self.objective, self.per_token = objective, per_token
        self.zero = Zero(layout, DTYPES[config.train.precision])
        self.weights = self.zero.for_step(master)
        count, rows, length = micro_batches["inputs"].shape
        self.activations = jax.ShapeDtypeStruct((rows, length // config.mesh.tp, config.model.hidden), self.zero.dtype)
        self.groups = {
            group.name: layers_of(
                group,
                self.zero,
                self.weights,
                methods,
                self._tokens,
                self.activations,
                defer=defer,
                single_pass=count == 1,
            )
            for group in self.blueprint.groups
        }

    def _column(self, key: str, micro_batch: Index) -> Array:
        return at(self.micro_batches[key], micro_batch)

    def _tokens(self, micro_batch: Index, active: Array | None) -> Tokens:
        columns = self._column("positions", micro_batch), self._column("segments", micro_batch)
        tokens = Tokens.of(*columns, self.config.rows_hold_many_documents, self.per_token)
        return tokens if active is None else tokens._replace(is_token=tokens.is_token & active)

    def _use(self, name: str) -> Array:
        return self.zero.for_use(name, self.weights[name])

    def _table(self, name: str) -> vocabulary.Table:
        return vocabulary.Table(self._use(name), self.blueprint.trained_tokens, self.weights.get(name + ROWS))

    def _scaled(self, x: Array) -> Array:
        return x if self.blueprint.embedding_scale == 1 else x * self.blueprint.embedding_scale

    def embed(self, micro_batch: Index) -> Array:
        return self._scaled(
            vocabulary.embed(self._table(self.blueprint.embedding), self._column("inputs", micro_batch))
        )

    def forward(self, state: _Carried, turn: Turn, x: Array) -> tuple[_Carried, Array]:
        stacks = list(state.stacks)
        for index, layers in enumerate(self.groups.values()):
            stacks[index], x = layers.forward(stacks[index], turn, x)
        return state._replace(stacks=tuple(stacks)), x

    def _evaluated(self, so_far: Array, head: vocabulary.Head, normed: Array, micro_batch: Index) -> Array:
        return so_far + head.loss(normed, self._column("targets", micro_batch))

    def head(self, state: _Carried, micro_batch: Index, x: Array) -> tuple[_Carried, Array | None]:
        blueprint, targets = self.blueprint, self._column("targets", micro_batch)
        head = vocabulary.Head(self._table(blueprint.head), self.config.model.vocab, blueprint.logit_cap)
        norm = {name: self._use(name) for name in blueprint.final_norm.names}
        normed, pull_back = jax.vjp(lambda norm, x: blueprint.final_norm.bind(norm)(x).astype(x.dtype), norm, x)
        if self.objective is None:
            return state._replace(losses=self._evaluated(state.losses, head, normed, micro_batch)), None
        objective, trained = self.objective, blueprint.trained_part(blueprint.head)
        d_table = self._table_sum(state, trained) if trained else None
        if TOKEN_WEIGHTS in self.micro_batches:
            objective = objective._replace(scale=objective.scale * self._column(TOKEN_WEIGHTS, micro_batch))
        losses, d_normed, d_table = head.loss_and_gradients(normed, targets, objective, d_table)
        # This is linear in the stage's share, so summing its results over stages later gives the whole.
        d_norm, dx = pull_back(d_normed)
        sums = self._with_table_sum(state, trained, d_table).outer_sums
        sums = sums | {name: sums[name] + self.zero.for_sum(name, d_norm[name]) for name in d_norm if name in sums}
        return state._replace(outer_sums=sums, losses=state.losses + losses), dx

    def backward(self, state: _Carried, turn: Turn, dy: Array) -> tuple[_Carried, Array]:
        stacks = list(state.stacks)
        for index, layers in reversed(list(enumerate(self.groups.values()))):
            stacks[index], dy = layers.backward(stacks[index], turn, dy)
        return state._replace(stacks=tuple(stacks)), dy

    def weight(self, state: _Carried, turn: Turn) -> _Carried:
        pairs = zip(self.groups.values(), state.stacks, strict=True)
        return state._replace(stacks=tuple(layers.weight(stack, turn) for layers, stack in pairs))

    def embed_gradient(self, state: _Carried, micro_batch: Index, dx: Array) -> _Carried:
        blueprint, ids = self.blueprint, self._column("inputs", micro_batch)
        if not (name := blueprint.trained_part(blueprint.embedding)):
            return state
        so_far, rows = self._table_sum(state, name), self.zero.layout.splits[blueprint.embedding].working_shape[0]
        total = vocabulary.add_embed_gradient(so_far, rows, blueprint.trained_tokens, ids, self._scaled(dx))
        return self._with_table_sum(state, name, total)

    def _table_sum(self, state: _Carried, name: str) -> Array:
        """What to add a table's gradient to: the step's sum itself, unless ZeRO keeps only a shard of that."""
        if self.zero.sums_shards(name):
            return jnp.zeros(self.zero.layout.splits[name].working_shape, jnp.float32)
        return state.outer_sums[name]

    def _with_table_sum(self, state: _Carried, name: str | None, total: Array | None) -> _Carried:
        if name is None or total is None:
            return state
        if self.zero.sums_shards(name):
            total = state.outer_sums[name] + self.zero.for_sum(name, total)
        return state._replace(outer_sums=state.outer_sums | {name: total})


class _ScoringStage(_ModelStage):
    def _evaluated(self, so_far: Array, head: vocabulary.Head, normed: Array, micro_batch: Index) -> Array:
        return add_at(so_far, micro_batch, head.log_probabilities(normed, self._column("targets", micro_batch)))
