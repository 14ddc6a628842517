"""One group of a model's layers under many layouts: its traced costs, scaled to each layout's tokens and rows."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain import schedules
from jaxtrain.model.blueprint import Group
from jaxtrain.parallel.pipeline.stacking import deal_layers, stack_group
from jaxtrain.parallel.traced.layer_costs import Amount, Costs, LayerCosts, Product
from jaxtrain.planner.costs import experts
from jaxtrain.planner.costs.distinct import looked_up
from jaxtrain.planner.costs.shards import Shards, shards_of
from jaxtrain.planner.costs.tracing import Figures, Traces, derived_figures, traced_figures
from jaxtrain.planner.hardware.rates import Values
from jaxtrain.tracing.saving import SAVED

if TYPE_CHECKING:
    from jaxtrain.planner.costs.layouts import Layouts


class Heads(NamedTuple):
    """One attention call on one `tp` rank. Widths are entries a token."""

    queries: Values
    outputs: Values
    keys_and_values: Values
    kv_heads: Values
    windows: np.ndarray
    head_dim: int
    value_dim: int


@dataclasses.dataclass(frozen=True)
class Layers:
    layouts: "Layouts"
    group: Group

    @property
    def count(self) -> int:
        return len(self.group.layers)

    @functools.cached_property
    def _traces(self) -> Traces:
        dtype = jnp.float32 if self.layouts.itemsize == 4 else jnp.bfloat16
        config = self.layouts.config
        return Traces(self.layouts.blueprint, self.group, dtype, config.holds_fp8_weights, config.data.seq_len)

    @functools.cached_property
    def _tps(self) -> tuple[list[int], np.ndarray]:
        """The distinct sizes of `tp`, and each layout's place among them."""
        sizes, places = np.unique(self.layouts.choices.tp, return_inverse=True)
        return sizes.astype(int).tolist(), places

    @property
    def _traces_its_own_tp(self) -> bool:
        """One size of `tp` takes one trace. A search has traces that give every size, but not what is offloaded."""
        is_few = len(self._tps[0]) == 1 or self.layouts.offloads("activations").any()
        return bool(self.layouts.simulated) and is_few

    def figures_at(self, tp: int) -> Figures:
        return (traced_figures if self._traces_its_own_tp else derived_figures)(self._traces, tp)

    def products_at(self, tp: int) -> Product:
        """All of the layer's matmuls: each figure is an array of them."""
        return jax.tree.unflatten(jax.tree.structure(self._any_traced.products[0]), self.figures_at(tp).products)

    @functools.cached_property
    def _table(self) -> np.ndarray:
        """[figure, tp, kind of recomputation]"""
        return np.stack([self.figures_at(tp).costs for tp in self._tps[0]], 1)

    def _figures(self, recompute: Values) -> np.ndarray:
        return self._table.reshape(len(self._table), -1).take(self._tps[1] * len(SAVED) + recompute, axis=1)

    @functools.cached_property
    def _any_traced(self) -> LayerCosts:
        return self._traces.at(self._traced_tp)

    @property
    def _traced_tp(self) -> int:
        """One that is traced anyway."""
        return self._tps[0][0] if self._traces_its_own_tp else 1

    def _costs_of(self, figures: np.ndarray) -> Costs:
        return jax.tree.unflatten(jax.tree.structure(self._any_traced.by_recompute["none"]), figures)

    @functools.cached_property
    def costs(self) -> Costs:
        """Of the average layer, where only some are recomputed in full."""
        return self._costs_of(self.averaged(self._figures))

    def averaged(self, under: Callable[[Values], np.ndarray]) -> np.ndarray:
        """Over the layers. `under` gives each layout's figures under a kind of recomputation, by its index."""
        layouts = self.layouts
        figures = under(layouts.choices.recompute.astype(int))
        if np.any(some := layouts.choices.recompute_layers > 0):
            others = under(layouts.recomputes("selective") * list(SAVED).index("selective"))
            mixed = others + self.recomputed_share * (under(np.full(len(some), list(SAVED).index("full"))) - others)
            figures = np.where(some, mixed, figures)
        return figures

    @functools.cached_property
    def recomputed_share(self) -> Values:
        """Of its layers, those that are recomputed in full."""
        choices = self.layouts.choices
        some = np.minimum(np.ceil(choices.recompute_layers / choices.chunks) / self.depth, 1)
        return np.where(choices.recompute_layers > 0, some, self.layouts.recomputes("full"))

    def saved_under(self, recompute: str) -> Amount:
        by_tp = self._costs_of(self._table[:, :, list(SAVED).index(recompute)]).saved
        return Amount(*(each[self._tps[1]] for each in by_tp))

    def total(self, amount: Amount) -> Values:
        """Over one pass of one micro-batch."""
        return amount.per_token * self.layouts.tokens + amount.per_row * self.rows.multiplied

    @functools.cached_property
    def offloaded_bytes(self) -> Values:
        """What one layer sends to the host for one micro-batch."""
        return self.layouts.offloads("activations") * self.costs.offloadable.per_token * self.layouts.tokens

    @functools.cached_property
    def attention(self) -> list[Heads]:
        found, traced_tp, most = [], self._traced_tp, self.layouts.model.kv_heads
        for call in self._any_traced.attention:
            heads = call.heads * traced_tp / self.layouts.choices.tp
            kv_heads = call.kv_heads * min(traced_tp, most) / self.layouts.axis_sizes["tp"]
            widths = heads * call.head_dim, heads * call.value_dim, kv_heads * (call.head_dim + call.value_dim)
            found.append(Heads(*widths, kv_heads, np.array(call.windows), call.head_dim, call.value_dim))
        return found

    def attended_keys_and_values(self, heads: Heads) -> Values:
        """Ulysses repeats key/value heads until `cp` divides them."""
        if not np.any(self.layouts.uses("ulysses")):
            return heads.keys_and_values
        repeats = np.lcm(heads.kv_heads.astype(int), self.layouts.choices.cp.astype(int)) / heads.kv_heads
        return heads.keys_and_values * np.where(self.layouts.uses("ulysses"), repeats, 1)

    @functools.cached_property
    def rows(self) -> experts.Rows:
        return experts.rows_of(self.layouts, self.group, self._any_traced.choices)

    @functools.cached_property
    def _stacking(self) -> np.ndarray:
        def find(schedule: int, stages: int, chunks: int) -> tuple[float, ...]:
            dealt = deal_layers(self.layouts.model.layers, schedules.NAMES[schedule], stages, chunks)
            stacking = stack_group(self.group.layers, dealt)
            entered = sum(layer is not None for layer in stacking.slot_layers[:: stacking.depth]) / stages
            fetches = stacking.slots_per_stage if stacking.in_every_chunk else entered * (stacking.depth + 1)
            return stacking.depth, stacking.slots_per_stage, fetches

        choices = self.layouts.choices
        if self.count == self.layouts.model.layers:  # The closed form spares a search from dealing layers out.
            slots = self.layouts.chunk_layers * choices.chunks
            return np.array([self.layouts.chunk_layers, slots, slots])
        return looked_up(find, choices.schedule, choices.pp, choices.chunks)

    @property
    def depth(self) -> Values:
        """Its slots in one chunk."""
        return self._stacking[0]

    @property
    def slots(self) -> Values:
        return self._stacking[1]

    @property
    def fetches(self) -> Values:
        """How many layers ZeRO-3 gathers in one micro-batch's forward. Spare slots are gathered too."""
        return self._stacking[2]

    @functools.cached_property
    def useful_passes(self) -> Values:
        """Of each kind in a step, on average over the stages."""
        return self.layouts.choices.micro_batches * self.count / self.layouts.choices.pp

    def passes(self, kind: str) -> Values:
        """With those that an aligned table runs and then discards."""
        turns = getattr(self.layouts.outline, f"{kind}_turns")
        return self.layouts.runs_of(kind) * np.where(self.layouts.aligned, turns * self.depth, self.useful_passes)

    @functools.cached_property
    def shards(self) -> list[Shards]:
        return shards_of(self.layouts, map(self.layouts.blueprint.weights.__getitem__, self.group.layer.names))

    @property
    def experts_train(self) -> bool:
        return any(it.like.trains and "expert" in it.like.axes for it in self.shards)

    @functools.cached_property
    def matrix_entries(self) -> Values:
        return sum(it.working for it in self.shards if it.large)
