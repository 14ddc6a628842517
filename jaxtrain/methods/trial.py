"""A few of a run's own layers, forward and backward on its mesh, at its sizes and with its transfers.

Faults and costs that follow the size, or the order that the compiler gives a whole layer, show only here.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxtrain import schedules
from jaxtrain.config import Config
from jaxtrain.methods.lineup import Lineup
from jaxtrain.model.blueprint import Group
from jaxtrain.objectives.registry import rows_hold_many_documents
from jaxtrain.parallel import collectives
from jaxtrain.parallel.data.zero import Zero
from jaxtrain.parallel.executor.layer_stack import layers_of
from jaxtrain.parallel.executor.ordering import in_order
from jaxtrain.parallel.executor.ticks import Turn
from jaxtrain.parallel.expert import dispatch
from jaxtrain.parallel.expert.sizes import skewed_loads
from jaxtrain.parallel.layout import MESH_AXES, Layout
from jaxtrain.parallel.operations import Tokens
from jaxtrain.parallel.pipeline.stacking import Stacking
from jaxtrain.parallel.placement import DTYPES, Placement, full_precision
from jaxtrain.parallel.traced.layer_costs import trace_costs

Results = dict[str, Array]
# Relative to each result's norm. Two right methods round differently in every layer, forward and backward.
TOLERANCE = {"fp32": 0.01, "fp16": 0.02, "bf16": 0.1, "fp8": 0.3}


@dataclasses.dataclass(frozen=True)
class _FewLayers(Layout):
    """Every stage holds the same few layers of each group."""

    @functools.cached_property
    def stackings(self) -> dict[str, Stacking]:
        chosen = {group.name: self._sample(group) for group in self.blueprint.groups}
        return {name: Stacking(len(it), range(1), it * self.config.mesh.pp, True) for name, it in chosen.items()}

    def _sample(self, group: Group) -> tuple[int, ...]:
        """One for each size of window; and at least two, so that they form a loop as in the step."""
        costs = trace_costs(self.blueprint, group, length=self.config.data.seq_len)
        windows = [call.windows for call in costs.attention]
        by_kind = {tuple(each[index] for each in windows): layer for index, layer in enumerate(group.layers)}
        return tuple(sorted(by_kind.values()) if len(by_kind) > 1 else group.layers[:2])


class Trial:
    """`segments` reads the document ids of some rows of the data: short documents slow one kernel more than another."""

    def __init__(self, config: Config, devices: Sequence[Any], segments: Callable[[], np.ndarray]) -> None:
        self._config, self._segments = config, segments
        self._placement = Placement(_FewLayers(config), devices)
        self.mesh = self._placement.mesh
        self._by_device = NamedSharding(self.mesh, PartitionSpec(MESH_AXES))

    def lower(self, lineup: Lineup, inputs: Any = None) -> jax.stages.Lowered:
        """Allocates nothing if it is given `inputs` as shapes."""
        passes = functools.partial(_both_passes, _FewLayers(lineup.applied_to(self._config)), lineup)
        mesh, inputs = self.mesh, inputs or self.inputs
        on_each_device = jax.shard_map(
            in_order(passes) if mesh.devices.flat[0].platform == "cpu" else passes,
            mesh=mesh,
            in_specs=jax.tree.map(lambda array: array.sharding.spec, inputs),
            out_specs=self._by_device.spec,
            check_vma=False,
        )
        with full_precision(self._config.train.precision):
            return jax.jit(on_each_device).lower(*inputs)

    @functools.cached_property
    def inputs(self) -> tuple[Any, ...]:
        """The layers' weights, one micro-batch, its activations and their gradient."""
        config = self._config
        segments = np.resize(self._segments(), (config.micro_batch * config.mesh.batch_ranks, config.data.seq_len))
        column = np.arange(config.data.seq_len)
        positions = column - np.maximum.accumulate(column * (np.diff(segments, prepend=-1) != 0), axis=1)
        columns = {"inputs": segments, "targets": segments, "positions": positions, "segments": segments}
        batch = self._placement.place_batch(lambda a, b: {key: it[a:b] for key, it in columns.items()}, len(segments))
        return *self._draw()(), batch

    def release(self) -> None:
        """Frees the devices' memory."""
        vars(self).pop("inputs", None)

    def input_shapes(self) -> tuple[Any, ...]:
        rows = self._config.micro_batch * self._config.mesh.batch_ranks
        return *self._draw().eval_shape(), self._placement.batch_struct(rows)

    def _draw(self) -> Any:
        config, mesh, placement = self._config, self._config.mesh, self._placement
        names = [name for name, weight in placement.layout.blueprint.weights.items() if weight.group]
        shape = mesh.devices * config.micro_batch, config.data.seq_len // (mesh.cp * mesh.tp), config.model.hidden

        def draw() -> tuple[Any, ...]:
            weights, keys = placement.initial_weights(jnp.uint32(0)), jax.random.split(jax.random.key(1))
            x, dy = (jax.random.normal(key, shape, DTYPES[config.train.precision]) for key in keys)
            return {name: weights[name] for name in names}, x, dy

        return jax.jit(
            draw, out_shardings=({name: placement.shardings[name] for name in names}, *[self._by_device] * 2)
        )

    def disagreement(self, found: Results, expected: Results) -> str | None:
        """All ranks get the same answer."""
        errors = jax.device_get(jax.jit(_relative_errors, out_shardings=self._placement.replicated)(found, expected))
        for name, error in errors.items():
            if not error <= TOLERANCE[self._config.train.precision]:
                return f"its {name} is " + (f"off by {error:.0%}" if np.isfinite(error) else "not finite")
        return None

    def busy_share(self, lineup: Lineup) -> float:
        """Of a pipeline's time. A trial runs no pipeline, but `tp`'s overlap makes its stages wait for each other."""
        config = lineup.applied_to(self._config)
        return 1 / (1 + schedules.idle_fraction(config.table_for(config.train.global_batch)))


def _relative_errors(found: Results, expected: Results) -> Results:
    def error(found: Array, expected: Array) -> Array:
        found, expected = found.astype(jnp.float32), expected.astype(jnp.float32)
        return jnp.sqrt(jnp.square(found - expected).sum() / jnp.maximum(jnp.square(expected).sum(), 1e-30))

    return jax.tree.map(error, found, expected)


def _both_passes(layout: Layout, lineup: Lineup, master: Any, x: Array, dy: Array, batch: Any) -> Results:
    config = layout.config
    zero, methods = Zero(layout, DTYPES[config.train.precision]), lineup.for_layers(config)
    route: Callable[..., Array] = functools.partial(_with_fixed_routing, config.model.experts)
    methods = dataclasses.replace(methods, experts=dataclasses.replace(methods.experts, apply_experts=route))
    tokens = Tokens.of(batch["positions"], batch["segments"], rows_hold_many_documents(config), jnp.zeros(()))
    held, sums, turn = zero.for_step(master), zero.zero_sums(), Turn(0, 0, 0, 0, 0, 0, active=None, last=False)
    ran = []
    for group in layout.blueprint.groups:
        layers = layers_of(group, zero, held, methods, lambda *_: tokens, x, defer=False, single_pass=False)
        stack = layers.start({name: sums[name] for name in layers.weights if name in sums}, 1, 0)
        stack, x = layers.forward(stack, turn._replace(next_is_backward=1), x)
        ran.append((layers, stack))
    results = {"output": x}
    for layers, stack in reversed(ran):
        stack, dy = layers.backward(stack, turn, dy)
        results |= {f"gradient of {name}": total for name, total in stack.sums.items() if not zero.is_small(name)}
    return results | {"input gradient": dy}


def _with_fixed_routing(count: int, experts: dispatch.Experts, inputs: dispatch.Inputs, chosen_tc: Array) -> Array:
    """Skewed, and the same for all methods. A router's near-ties would go another way with each one's rounding."""
    key, choices = jax.random.fold_in(jax.random.key(0), collectives.rank(MESH_AXES)), chosen_tc.shape[1]
    scores_te = jax.random.gumbel(key, (len(chosen_tc), count)) + np.log(skewed_loads(count, 1)[0]).astype(np.float32)
    gates_tc = jax.nn.sigmoid(inputs.x_td[:, :choices]).astype(inputs.gates_tc.dtype)
    fixed_tc = jnp.where(chosen_tc < count, lax.top_k(scores_te, choices)[1], count)
    return dispatch.apply_experts(experts, inputs._replace(gates_tc=gates_tc), fixed_tc)
