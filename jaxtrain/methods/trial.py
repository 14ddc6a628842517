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
import optax
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxtrain.config import Config
from jaxtrain.methods.lineup import Lineup
from jaxtrain.model.blueprint import Group
from jaxtrain.model.decoder import Stream
from jaxtrain.objectives.registry import rows_hold_many_documents
from jaxtrain.parallel import collectives
from jaxtrain.parallel.data.zero import Zero
from jaxtrain.parallel.executor.layer_loop import loop_of, run_pass
from jaxtrain.parallel.executor.ordering import in_order
from jaxtrain.parallel.executor.ticks import Turn
from jaxtrain.parallel.expert import dispatch
from jaxtrain.parallel.expert.sizes import skewed_loads
from jaxtrain.parallel.layout import MESH_AXES, Layout
from jaxtrain.parallel.operations import Tokens
from jaxtrain.parallel.pipeline.stages import LayerSlots
from jaxtrain.parallel.placement import DTYPES, Placement, full_precision
from jaxtrain.parallel.stream import DeviceSizes, stream_shapes
from jaxtrain.parallel.traced.layer_costs import trace_costs
from jaxtrain.tracing.apart import stacked

TrialOutputs = dict[str, Array]
# Relative to each result's norm. Two right methods round differently in every layer, forward and backward.
TOLERANCE = {"fp32": 0.01, "fp16": 0.02, "bf16": 0.1, "fp8": 0.3}


@dataclasses.dataclass(frozen=True)
class _FewLayers(Layout):
    """Every stage holds the same few layers of each group."""

    @functools.cached_property
    def layer_slots(self) -> dict[str, LayerSlots]:
        def on_every_stage(layers: tuple[int, ...]) -> LayerSlots:
            slots = np.tile(np.array(layers, np.int32), (self.config.mesh.pp, 1, 1))
            return LayerSlots(slots, range(1), np.full((len(slots), 1, 1), len(layers)))

        return {it.name: on_every_stage(self._sample(it)) for it in self.blueprint.groups} | self._carried_slots()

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

    def lower(self, lineup: Lineup) -> jax.stages.Lowered:
        passes = functools.partial(_both_passes, _FewLayers(lineup.applied_to(self._config)), lineup)
        mesh, inputs = self.mesh, self.inputs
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
        return *self._draw(), batch

    def release(self) -> None:
        """Frees the devices' memory."""
        vars(self).pop("inputs", None)

    def _draw(self) -> tuple[Any, ...]:
        config, mesh, placement = self._config, self._config.mesh, self._placement
        names = [name for name, weight in placement.layout.blueprint.weights.items() if weight.group]
        blueprint, dtype = placement.layout.blueprint, DTYPES[config.train.precision]
        sizes = DeviceSizes.under_tp(blueprint, config.micro_batch, config.data.seq_len // mesh.cp, mesh.tp)
        stream = stream_shapes(blueprint, sizes, dtype)

        def draw() -> tuple[Any, ...]:
            weights = placement.initial_weights(jnp.uint32(0))
            keys = optax.tree.split_key_like(jax.random.key(1), [stream] * 2)
            x, dy = jax.tree.map(
                lambda key, own: jax.random.normal(key, (mesh.devices * len(own), *own.shape[1:]), dtype),
                keys,
                [stream] * 2,
            )
            return {name: weights[name] for name in names}, x, dy

        shardings = {name: placement.shardings[name] for name in names}, self._by_device, self._by_device
        return jax.jit(draw, out_shardings=shardings)()

    def disagreement(self, found: TrialOutputs, expected: TrialOutputs) -> str | None:
        """All ranks get the same answer."""
        errors = jax.device_get(jax.jit(_relative_errors, out_shardings=self._placement.replicated)(found, expected))
        for name, error in errors.items():
            if not error <= TOLERANCE[self._config.train.precision]:
                return f"its {name} is " + (f"off by {error:.0%}" if np.isfinite(error) else "not finite")
        return None


def _relative_errors(found: TrialOutputs, expected: TrialOutputs) -> TrialOutputs:
    def error(found: Array, expected: Array) -> Array:
        found, expected = found.astype(jnp.float32), expected.astype(jnp.float32)
        return jnp.sqrt(jnp.square(found - expected).sum() / jnp.maximum(jnp.square(expected).sum(), 1e-30))

    return jax.tree.map(error, found, expected)


def _both_passes(layout: Layout, lineup: Lineup, master: Any, x: Stream, dy: Stream, batch: Any) -> TrialOutputs:
    config = layout.config
    zero, methods = Zero(layout, DTYPES[config.train.precision]), lineup.for_layers(config)
    route: Callable[..., Array] = functools.partial(_with_fixed_routing, config)
    methods = dataclasses.replace(methods, experts=dataclasses.replace(methods.experts, apply_experts=route))
    tokens = Tokens.of(batch["positions"], batch["segments"], rows_hold_many_documents(config), jnp.zeros(()))
    held, sums, turn = zero.for_step(master), zero.zero_sums(), Turn(0, 0, 0, 0, 0, 0, active=None, last=False)
    common = zero, held, methods, lambda *_: tokens, x
    loops = {group.name: loop_of(group, *common, defer=False, single_pass=False) for group in layout.blueprint.groups}
    states = {
        group: loop.start({name: sums[name] for name in loop.weights if name in sums}, 1, 0)
        for group, loop in loops.items()
    }
    bands = [{group: loop} for group, loop in loops.items()]
    states, y = run_pass("forward", bands, states, turn._replace(next_is_backward=1), x)
    states, dx = run_pass("backward", bands, states, turn, dy)
    gradients = {name: total for state in states.values() for name, total in stacked(state.sums).items()}
    results = {f"gradient of {name}": total for name, total in gradients.items() if not zero.is_small(name)}
    for what, stream in {"output": y, "input gradient": dx}.items():
        results |= {what + jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(stream)}
    return results


def _with_fixed_routing(config: Config, experts: dispatch.Experts, inputs: dispatch.Inputs, chosen_tc: Array) -> Array:
    """Skewed, and the same for all methods. A router's near-ties would go another way with each one's rounding.

    All rows go alike, since some methods take a micro-batch's rows in halves.
    """
    count, piece = config.model.experts, config.data.seq_len // (config.mesh.cp * config.mesh.tp)
    key, choices = jax.random.fold_in(jax.random.key(0), collectives.rank(MESH_AXES)), chosen_tc.shape[1]
    scores_te = jax.random.gumbel(key, (piece, count)) + np.log(skewed_loads(count, 1)[0]).astype(np.float32)
    gates_tc = jax.nn.sigmoid(inputs.x_td[:, :choices]).astype(inputs.gates_tc.dtype)
    fixed_tc = jnp.where(chosen_tc < count, jnp.resize(lax.top_k(scores_te, choices)[1], chosen_tc.shape), count)
    return dispatch.apply_experts(experts, inputs._replace(gates_tc=gates_tc), fixed_tc)
