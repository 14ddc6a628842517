"""The model as one device's pipeline stage: what the executor calls for in each tick."""

import abc
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxtrain.model.decoder import Stream
from jaxtrain.model.predictors import ahead
from jaxtrain.model.token_rows import ROWS
from jaxtrain.model.weights import Reports, Weights
from jaxtrain.objectives.registry import rows_hold_many_documents
from jaxtrain.parallel import collectives, stream
from jaxtrain.parallel.data.zero import Zero
from jaxtrain.parallel.executor.layer_loop import LoopState, PassName, loop_of, run_pass
from jaxtrain.parallel.executor.ticks import PP, Turn
from jaxtrain.parallel.layout import Layout
from jaxtrain.parallel.operations import Methods, Tokens
from jaxtrain.parallel.pipeline.stages import bands_of
from jaxtrain.parallel.placement import DTYPES
from jaxtrain.parallel.tensor import sequence, vocabulary
from jaxtrain.tracing.apart import stacked
from jaxtrain.tracing.loops import Index, at

Batch = dict[str, Array]


class StageState(NamedTuple):
    """What a stage carries from tick to tick."""

    loops: dict[str, LoopState]
    """By group of layers."""
    outer_sums: Weights
    """The gradients so far of the weights outside the layers."""
    losses: Any
    """The cross-entropy, the objective and the predictors' loss so far; when scoring, each token's scores."""


class ModelStage(abc.ABC):
    """The embedding, this stage's layers and the head, as the executor calls them."""

    temperature = 1.0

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
        self._embedding_stages = () if config.ends.embedding else PP
        self.zero = Zero(layout, DTYPES[config.train.precision])
        self.weights = self.zero.for_step(master)
        count, rows, length = micro_batches["inputs"].shape
        self._sizes = stream.DeviceSizes.under_tp(self.blueprint, rows, length, config.mesh.tp)
        self.activations = stream.stream_shapes(self.blueprint, self._sizes, jnp.dtype(self.zero.dtype))
        self._loops = {}
        for group in self.blueprint.groups:
            tokens = self._tokens_of_predictors if group.layer.final_norm else self._tokens
            self._loops[group.name] = loop_of(
                group, self.zero, self.weights, methods, tokens, self.activations, defer=defer, single_pass=count == 1
            )
        self._bands = [{name: self._loops[name] for name in band} for band in bands_of(self.blueprint.layers_by_group)]

    def start(self, sums: Weights, losses: Any, saved_slots: int = 0, deferred_slots: int = 0) -> StageState:
        """`sums` are the gradients' accumulators. There are none, and no slots, if nothing trains."""
        outer, loops = dict(sums), {}
        for group, loop in self._loops.items():
            own = {name: outer.pop(name) for name in loop.weights if name in outer}
            loops[group] = loop.start(own, saved_slots, deferred_slots)
        return StageState(loops, outer, losses)

    def gradients(self, done: StageState) -> Weights:
        """This device's shards of the step's gradients."""
        of_loops = (loop.sums_of(done.loops[group]) for group, loop in self._loops.items())
        summed = {name: total for sums in of_loops for name, total in sums.items()} | done.outer_sums
        reduced = {name: shard for loop in done.loops.values() for name, shard in loop.reduced.items()}
        return self.zero.reduce_all(stacked(summed)) | stacked(reduced)

    def losses_of(self, done: StageState) -> Any:
        """The same on all stages."""
        return collectives.all_reduce(done.losses, PP if self.config.ends.head else ())

    def reports(self, done: StageState) -> dict[str, Reports]:
        return {group: loop.reports for group, loop in done.loops.items()}

    def column(self, key: str, micro_batch: Index) -> Array:
        return at(self.micro_batches[key], micro_batch)

    def _tokens(self, micro_batch: Index, active: Array | None) -> Tokens:
        columns = self.column("positions", micro_batch), self.column("segments", micro_batch)
        tokens = Tokens.of(*columns, rows_hold_many_documents(self.config), self.per_token)
        return tokens if active is None else tokens._replace(is_token=tokens.is_token & active)

    def _tokens_of_predictors(self, micro_batch: Index, active: Array | None) -> Tokens:
        ids = [self.column(ahead("inputs", 1 + n), micro_batch) for n in range(self.config.model.predictors)]
        return self._tokens(micro_batch, active)._replace(has_ahead=jnp.stack(ids, 2) >= 0)

    def _use(self, name: str) -> Array:
        return self.zero.for_use(name, self.weights[name])

    def _table(self, name: str) -> vocabulary.TableSlice:
        axes, trained = self.zero.layout.vocabulary_axes(name), self.weights.get(name + ROWS)
        return vocabulary.TableSlice(self._use(name), axes, self.blueprint.trained_tokens, trained)

    def _dense(self, *modules: str) -> Weights:
        return {name: self._use(name) for name in self.blueprint.dense_names(*modules)}

    def _look_up(self, micro_batch: Index) -> Weights:
        tables = {name: self._table(name) for name in self.blueprint.tables}
        shares = {
            name: vocabulary.embed(tables[table], self.column(ahead("inputs", depth), micro_batch))
            for name, (table, depth) in self.blueprint.look_ups.items()
        }
        return collectives.all_reduce(shares, self._embedding_stages)

    def _positions(self, micro_batch: Index) -> Array:
        return sequence.own_piece(self.column("positions", micro_batch))

    def embed(self, micro_batch: Index) -> Stream:
        tokens = self._look_up(micro_batch), self._positions(micro_batch)
        return stream.enter(self.blueprint, self._sizes, self._dense("embed"), *tokens)

    def _run(self, name: PassName, state: StageState, turn: Turn, x: Stream) -> tuple[StageState, Stream]:
        loops, y = run_pass(name, self._bands, state.loops, turn, x)
        return state._replace(loops=loops), y

    def forward(self, state: StageState, turn: Turn, x: Stream) -> tuple[StageState, Stream]:
        return self._run("forward", state, turn, x)

    @abc.abstractmethod
    def add_losses(
        self, losses: Array, head: vocabulary.SplitHead, xs: list[Array], micro_batch: Index, d_table: Array | None
    ) -> tuple[Array, list[Array] | None, Array | None]:
        """`losses` with this micro-batch's; and if it trains, its share of the gradients of `xs` and of the table.

        `xs` are the head's inputs: that for the next token, and one for each predictor.
        """

    def head(self, state: StageState, micro_batch: Index, x: Stream) -> tuple[StageState, Stream | None]:
        blueprint = self.blueprint
        cap = blueprint.logit_cap and blueprint.logit_cap / self.temperature
        head = vocabulary.SplitHead(self._table(blueprint.head), self.config.model.vocab, cap)
        normed, pull_back = jax.vjp(self._leave, self._dense("final_norm", "head"), x)
        trained = blueprint.trained_part(blueprint.head)
        d_table = self._table_sum(state, trained) if trained and trained in state.outer_sums else None
        losses, d_normed, d_table = self.add_losses(state.losses, head, normed, micro_batch, d_table)
        if d_normed is None:
            return state._replace(losses=losses), None
        # This is linear in the stage's share, so summing its results over stages later gives the whole.
        d_dense, dx = pull_back(d_normed)
        state = self._with_dense_sums(self._with_table_sum(state, trained, d_table), d_dense)
        return state._replace(losses=losses), dx

    def _leave(self, weights: Weights, x: Stream) -> list[Array]:
        """Dividing these, and any cap, divides the logits."""
        xs = stream.leave(self.blueprint, weights, x)
        return (
            xs if self.temperature == 1 else [(it.astype(jnp.float32) / self.temperature).astype(it.dtype) for it in xs]
        )

    def backward(self, state: StageState, turn: Turn, dy: Stream) -> tuple[StageState, Stream]:
        return self._run("backward", state, turn, dy)

    def weight(self, state: StageState, turn: Turn) -> StageState:
        return self._run("weight", state, turn, None)[0]

    def embed_gradient(self, state: StageState, micro_batch: Index, share: Stream) -> StageState:
        blueprint = self.blueprint
        if not blueprint.embedding_trains:
            return state
        tokens = functools.partial(self._look_up, micro_batch), self._positions(micro_batch)
        d_dense, d_rows = stream.pull_back_entry(blueprint, self._sizes, self._dense("embed"), *tokens, share)
        for table in blueprint.tables:
            if name := blueprint.trained_part(table):
                total = self._table_sum(state, name)
                for depth in range(1 + self.config.model.predictors):
                    ids = self.column(ahead("inputs", depth), micro_batch)
                    d_x = collectives.all_reduce(d_rows[ahead(table, depth)], self._embedding_stages)
                    total = vocabulary.add_embed_gradient(total, self._table(table), ids, d_x)
                state = self._with_table_sum(state, name, total)
        return self._with_dense_sums(state, d_dense)

    def _with_dense_sums(self, state: StageState, gradients: Weights) -> StageState:
        sums = state.outer_sums
        added = {name: sums[name] + self.zero.for_sum(name, it) for name, it in gradients.items() if name in sums}
        return state._replace(outer_sums=sums | added)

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
