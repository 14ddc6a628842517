"""The model as one device's pipeline stage: what the executor calls for in each tick."""

import abc
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxtrain.model.token_rows import ROWS
from jaxtrain.model.weights import Reports, Weights
from jaxtrain.objectives.registry import rows_hold_many_documents
from jaxtrain.parallel.data.zero import Zero
from jaxtrain.parallel.executor.layer_stack import Stack, layers_of
from jaxtrain.parallel.executor.ticks import Index, Turn
from jaxtrain.parallel.layout import Layout
from jaxtrain.parallel.operations import Methods, Tokens
from jaxtrain.parallel.placement import DTYPES
from jaxtrain.parallel.tensor import vocabulary
from jaxtrain.tracing.loops import at

Batch = dict[str, Array]


class StageState(NamedTuple):
    """What a stage carries from tick to tick."""

    stacks: tuple[Stack, ...]
    """One for each group of layers."""
    outer_sums: Weights
    """The gradients so far of the weights outside the layers."""
    losses: Array
    """The cross-entropy and the objective so far; when scoring, each token's log-probability."""


class ModelStage(abc.ABC):
    """The embedding, this stage's layers and the head, as the executor calls them."""

    def __init__(
        self,
        layout: Layout,
        methods: Methods,
        master: Weights,
        micro_batches: Batch,
        per_token: Array,
        *,
        defer: bool,
    ) -> None:
        self.config = config = layout.config
        self.blueprint, self.micro_batches = layout.blueprint, micro_batches
        self.per_token = per_token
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

    def start(self, sums: Weights, losses: Array, saved_slots: int = 0, deferred_slots: int = 0) -> StageState:
        """`sums` are the gradients' accumulators. There are none, and no slots, if nothing trains."""
        outer = dict(sums)
        stacks = tuple(
            layers.start(
                {name: outer.pop(name) for name in layers.weights if name in outer}, saved_slots, deferred_slots
            )
            for layers in self.groups.values()
        )
        return StageState(stacks, outer, losses)

    def gradients(self, done: StageState) -> Weights:
        """This device's shards of the step's."""
        summed = {name: total for stack in done.stacks for name, total in stack.sums.items()} | done.outer_sums
        return self.zero.reduce_all(summed) | {name: it for stack in done.stacks for name, it in stack.reduced.items()}

    def reports(self, done: StageState) -> dict[str, Reports]:
        return {name: stack.reports for name, stack in zip(self.groups, done.stacks, strict=True)}

    def column(self, key: str, micro_batch: Index) -> Array:
        return at(self.micro_batches[key], micro_batch)

    def _tokens(self, micro_batch: Index, active: Array | None) -> Tokens:
        columns = self.column("positions", micro_batch), self.column("segments", micro_batch)
        tokens = Tokens.of(*columns, rows_hold_many_documents(self.config), self.per_token)
        return tokens if active is None else tokens._replace(is_token=tokens.is_token & active)

    def _use(self, name: str) -> Array:
        return self.zero.for_use(name, self.weights[name])

    def _table(self, name: str) -> vocabulary.Table:
        return vocabulary.Table(self._use(name), self.blueprint.trained_tokens, self.weights.get(name + ROWS))

    def _scaled(self, x: Array) -> Array:
        return x if self.blueprint.embedding_scale == 1 else x * self.blueprint.embedding_scale

    def embed(self, micro_batch: Index) -> Array:
        return self._scaled(vocabulary.embed(self._table(self.blueprint.embedding), self.column("inputs", micro_batch)))

    def forward(self, state: StageState, turn: Turn, x: Array) -> tuple[StageState, Array]:
        stacks = list(state.stacks)
        for index, layers in enumerate(self.groups.values()):
            stacks[index], x = layers.forward(stacks[index], turn, x)
        return state._replace(stacks=tuple(stacks)), x

    @abc.abstractmethod
    def add_losses(
        self, losses: Array, head: vocabulary.Head, x_bsd: Array, micro_batch: Index, d_table: Array | None
    ) -> tuple[Array, Array | None, Array | None]:
        """`losses` with this micro-batch's; and if it trains, its share of x's gradient, and `d_table` with its own."""

    def head(self, state: StageState, micro_batch: Index, x: Array) -> tuple[StageState, Array | None]:
        blueprint = self.blueprint
        head = vocabulary.Head(self._table(blueprint.head), self.config.model.vocab, blueprint.logit_cap)
        norm = {name: self._use(name) for name in blueprint.final_norm.names}
        normed, pull_back = jax.vjp(lambda norm, x: blueprint.final_norm.bind(norm)(x).astype(x.dtype), norm, x)
        trained = blueprint.trained_part(blueprint.head)
        d_table = self._table_sum(state, trained) if trained and trained in state.outer_sums else None
        losses, d_normed, d_table = self.add_losses(state.losses, head, normed, micro_batch, d_table)
        if d_normed is None:
            return state._replace(losses=losses), None
        # This is linear in the stage's share, so summing its results over stages later gives the whole.
        d_norm, dx = pull_back(d_normed)
        sums = self._with_table_sum(state, trained, d_table).outer_sums
        sums = sums | {name: sums[name] + self.zero.for_sum(name, d_norm[name]) for name in d_norm if name in sums}
        return state._replace(outer_sums=sums, losses=losses), dx

    def backward(self, state: StageState, turn: Turn, dy: Array) -> tuple[StageState, Array]:
        stacks = list(state.stacks)
        for index, layers in reversed(list(enumerate(self.groups.values()))):
            stacks[index], dy = layers.backward(stacks[index], turn, dy)
        return state._replace(stacks=tuple(stacks)), dy

    def weight(self, state: StageState, turn: Turn) -> StageState:
        pairs = zip(self.groups.values(), state.stacks, strict=True)
        return state._replace(stacks=tuple(layers.weight(stack, turn) for layers, stack in pairs))

    def embed_gradient(self, state: StageState, micro_batch: Index, dx: Array) -> StageState:
        blueprint, ids = self.blueprint, self.column("inputs", micro_batch)
        if not (name := blueprint.trained_part(blueprint.embedding)):
            return state
        so_far, rows = self._table_sum(state, name), self.zero.layout.splits[blueprint.embedding].working_shape[0]
        total = vocabulary.add_embed_gradient(so_far, rows, blueprint.trained_tokens, ids, self._scaled(dx))
        return self._with_table_sum(state, name, total)

    def _table_sum(self, state: StageState, name: str) -> Array:
        """What to add a table's gradient to: the step's sum itself, unless ZeRO keeps only a shard of that."""
        if self.zero.sums_shards(name):
            return jnp.zeros(self.zero.layout.splits[name].working_shape, jnp.float32)
        return state.outer_sums[name]

    def _with_table_sum(self, state: StageState, name: str | None, total: Array | None) -> StageState:
        if name is None or total is None:
            return state
        if self.zero.sums_shards(name):
            total = state.outer_sums[name] + self.zero.for_sum(name, total)
        return state._replace(outer_sums=state.outer_sums | {name: total})
