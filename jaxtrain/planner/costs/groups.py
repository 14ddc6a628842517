"""What a layer of one group costs under many layouts: its traced costs, scaled to each layout's tokens and rows."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.methods import recurrences
from jaxtrain.model.blueprint import Group
from jaxtrain.model.weights import Weight
from jaxtrain.parallel.context.costs import AttentionCosts, RecurrenceCosts
from jaxtrain.parallel.costing.layouts import FP32, RECOMPUTE, Layouts, Values
from jaxtrain.parallel.data.costs import Shards, shards_of
from jaxtrain.parallel.expert import costs as expert
from jaxtrain.parallel.pipeline.costs import GroupSlots, group_slots
from jaxtrain.parallel.traced.layer_costs import Amount, Costs, LayerCosts, Product
from jaxtrain.planner.costs.tracing import Figures, Traces, derived_figures, traced_figures
from jaxtrain.planner.hardware.profiles import Cluster
from jaxtrain.planner.hardware.rates import ranks_in_node


@dataclasses.dataclass(frozen=True)
class GroupCosts:
    layouts: Layouts
    group: Group
    cluster: Cluster
    in_search: bool

    @property
    def count(self) -> int:
        return len(self.group.layers)

    @functools.cached_property
    def useful_passes(self) -> Values:
        """How many of its layers the average stage runs forward in a step, and so backward."""
        return self.layouts.choices.micro_batches * self.count / self.layouts.choices.pp

    @functools.cached_property
    def slots(self) -> GroupSlots:
        return group_slots(self.layouts, self.group)

    @functools.cached_property
    def shards(self) -> list[Shards]:
        return shards_of(self.layouts, self.group.layer.names)

    @functools.cached_property
    def costs(self) -> Costs:
        """Those of the average layer, since `train.recompute_layers` recomputes only some."""
        return self._costs_of(self.averaged(self._figures))

    def averaged(self, under: Callable[[Values], np.ndarray]) -> np.ndarray:
        """The mean over the layers of `under(recompute)`, which takes each layout's index into `RECOMPUTE`."""
        layouts = self.layouts
        figures = under(layouts.choices.recompute.astype(int))
        if np.any(some := layouts.choices.recompute_layers > 0):
            others = under((layouts.choices.recompute * ~layouts.recomputes("full")).astype(int))
            mixed = others + self.slots.recomputed * (under(np.full(len(some), RECOMPUTE.index("full"))) - others)
            figures = np.where(some, mixed, figures)
        return figures

    @property
    def experts_recomputed(self) -> Values:
        """The share of the layers whose backward runs the routed experts again."""
        return np.where(self.layouts.recomputes("experts"), 1, self.slots.recomputed)

    def total(self, amount: Amount) -> Values:
        """For one micro-batch."""
        return amount.per_token * self.layouts.tokens + amount.per_row * self.rows.multiplied

    def saved_under(self, recompute: str) -> Amount:
        by_tp = self._costs_of(self._table[:, :, RECOMPUTE.index(recompute)]).saved
        return Amount(*(each[self._tps[1]] for each in by_tp))

    @functools.cached_property
    def offloaded_bytes(self) -> Values:
        """What one layer copies to the host for one micro-batch."""
        return self.layouts.offloads("activations") * self.costs.offloadable.per_token * self.layouts.tokens

    def products_at(self, tp: int) -> Product:
        """The layer's matmuls: each field is an array with one entry a matmul."""
        return jax.tree.unflatten(jax.tree.structure(self._any_traced.products[0]), self._figures_at(tp).products)

    @functools.cached_property
    def attention(self) -> list[AttentionCosts]:
        layouts, traced_tp, found = self.layouts, self._traced_tp, []
        for call in self._any_traced.attention:
            heads = call.heads * traced_tp / layouts.choices.tp
            kv_heads = call.kv_heads * min(traced_tp, layouts.model.kv_heads) / layouts.axis_sizes["tp"]
            found.append(
                AttentionCosts(layouts, heads, kv_heads, call.head_dim, call.value_dim, np.array(call.windows))
            )
        return found

    @functools.cached_property
    def recurrences(self) -> list[RecurrenceCosts]:
        if not self._any_traced.recurrences:
            return []
        sizes, places = self._tps  # A layer with a recurrence is traced at each of them in any case.
        calls = jax.tree.map(lambda *each: np.array(each)[places], *(self._traces.at(tp).recurrences for tp in sizes))
        return [RecurrenceCosts(self.layouts, *call) for call in calls]

    @property
    def expert_matrices(self) -> list[Weight]:
        weights = map(self.layouts.blueprint.weights.__getitem__, self.group.layer.names)
        return [weight for weight in weights if weight.role == "expert"]

    @property
    def experts_train(self) -> bool:
        return any(it.like.trains and "expert" in it.like.axes for it in self.shards)

    @functools.cached_property
    def rows(self) -> expert.ExpertRows:
        if not (per_token := round(self._any_traced.choices)):
            return expert.ExpertRows()
        layouts, cluster, choices = self.layouts, self.cluster, self.layouts.choices
        local = ranks_in_node(cluster, choices.ep, choices.tp * choices.cp)
        local = np.where(
            layouts.gpus > cluster.gpus_per_node, np.gcd(local.astype(int), choices.ep.astype(int)), choices.ep
        )
        return expert.rows_of(layouts, self.expert_matrices, per_token, cluster.kernels.has_grouped_matmul, local)

    @functools.cached_property
    def dispatched_bytes(self) -> Values:
        """What the experts' dispatch saves for backward, beyond the traced layer."""
        return expert.saved_bytes(self.layouts, self.rows, self.costs.saved.per_row, self.experts_train)

    @functools.cached_property
    def _traces(self) -> Traces:
        dtype, config = jnp.float32 if self.layouts.itemsize == FP32 else jnp.bfloat16, self.layouts.config
        methods = config.holds_fp8_weights, config.data.seq_len, recurrences.is_fused(config)
        return Traces(self.layouts.blueprint, self.group, dtype, *methods)

    @functools.cached_property
    def _tps(self) -> tuple[list[int], np.ndarray]:
        """The distinct sizes of `tp`, and each layout's index among them."""
        sizes, places = np.unique(self.layouts.choices.tp, return_inverse=True)
        return sizes.astype(int).tolist(), places

    @property
    def _traces_each_tp(self) -> bool:
        """Deriving one size of `tp` from others saves traces, but only approximates what can be offloaded."""
        return not self.in_search and (len(self._tps[0]) == 1 or self.layouts.offloads("activations").any())

    @property
    def _traced_tp(self) -> int:
        """A size of `tp` that is traced in any case."""
        return self._tps[0][0] if self._traces_each_tp else 1

    @functools.cached_property
    def _any_traced(self) -> LayerCosts:
        return self._traces.at(self._traced_tp)

    def _figures_at(self, tp: int) -> Figures:
        return (traced_figures if self._traces_each_tp else derived_figures)(self._traces, tp)

    @functools.cached_property
    def _table(self) -> np.ndarray:
        """[leaf of `Costs`, tp, recompute]"""
        return np.stack([self._figures_at(tp).costs for tp in self._tps[0]], 1)

    def _figures(self, recompute: Values) -> np.ndarray:
        return self._table.reshape(len(self._table), -1).take(self._tps[1] * len(RECOMPUTE) + recompute, axis=1)

    def _costs_of(self, figures: np.ndarray) -> Costs:
        return jax.tree.unflatten(jax.tree.structure(self._any_traced.by_recompute["none"]), figures)
