"""The compiled step of one config on one mesh, and the state that it updates."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import PartitionSpec

from jaxtrain.config import Config, check_layout
from jaxtrain.errors import InputError
from jaxtrain.job import xla
from jaxtrain.methods.lineup import Lineup
from jaxtrain.methods.racing import checked_lineup
from jaxtrain.model.weights import PROBE, Reports, Weights
from jaxtrain.objectives.objective import PerRow, ReadRows
from jaxtrain.parallel.executor.ordering import in_order
from jaxtrain.parallel.layout import Layout
from jaxtrain.parallel.placement import DTYPES, Placement, full_precision, partition
from jaxtrain.parallel.tensor import delayed_fp8
from jaxtrain.parallel.traced.flops import attention_flops_by_window
from jaxtrain.step import offloading, weighing
from jaxtrain.step.averaging import Average
from jaxtrain.step.loss_scale import LossScale
from jaxtrain.step.losses import Losses, OwnLoss
from jaxtrain.step.on_device import Batch, Totals, run_step, score_tokens, top_tokens
from jaxtrain.step.optimizer import BuiltInOptimizer, WeightShapes, mirrored_weight
from jaxtrain.step.own_optimizer import MakeOptimizer, OwnOptimizer
from jaxtrain.step.spike_guard import SpikeGuard

Metrics = dict[str, Any]


class TrainState(NamedTuple):
    weights: Weights
    """The fp32 master weights, padded and sharded. Large frozen ones are in the working precision."""
    optimizer: optax.OptState
    loss_scale: LossScale
    spike_guard: SpikeGuard | None = None
    """Only with `train.spike_guard`."""
    fp8_ranges: Array | None = None
    """Only with `train.fp8_scaling=delayed`."""
    reference: Weights | None = None
    """The first values of the weights that change, large ones in the working precision, if the objective keeps them."""
    average: Average | None = None
    """Of the weights that change. Only with `optimizer.ema`."""


class StepProgram:
    """`config` is resolved (see `config.resolve`). `devices` fill the mesh in order, `tp` fastest.

    With no `lineup`, it takes the usual methods that pass their check on these devices. If it is `weighted`, its
    batches have the data's `token_weights`.
    """

    def __init__(
        self,
        config: Config,
        devices: Sequence[Any] | None = None,
        lineup: Lineup | None = None,
        *,
        optimizer: MakeOptimizer | None = None,
        loss: OwnLoss | None = None,
        weighted: bool = False,
    ) -> None:
        check_layout(config)
        devices = jax.devices()[: config.mesh.devices] if devices is None else devices
        if not config.mesh.is_concrete or len(devices) != config.mesh.devices:
            config.mesh.filled(len(devices))
            raise InputError(f"mesh {config.mesh} has an axis of -1. Pass the config through `resolve` first.")
        self.lineup, self.notices = (lineup, []) if lineup else checked_lineup(config, devices)
        self.config = config = self.lineup.applied_to(config)
        self.layout = Layout(config)
        self.placement = Placement(self.layout, devices, weighted)
        self.mesh = self.placement.mesh
        usual_options = xla.compiler_options(devices[0].platform, config.train.precision)
        self.compiler_options = usual_options | self.lineup.compiler_options
        self._on_cpus = devices[0].platform == "cpu" and len(devices) > 1
        self._losses = Losses(config, loss, self.placement.batch_struct(1))
        self.own_code = dict(self._losses.identity)
        """What identifies the user's objective, loss and optimizer, if there are any, as JSON."""
        self.optimizer: BuiltInOptimizer | OwnOptimizer
        shapes = self._trained_part(self._true_shapes)
        if optimizer is None:
            self.optimizer = BuiltInOptimizer(config, shapes)
        else:
            self.optimizer = own = OwnOptimizer(optimizer, config.optimizer, self.placement, shapes)
            self.own_code |= {"optimizer": own.fingerprint, "optimizer_state": own.describe_state()}
        self._compiled: dict[int, jax.stages.Compiled] = {}
        self._jit = jit = functools.partial(jax.jit, compiler_options=self.compiler_options)
        self._evaluate = jit(self._loss_and_labels)
        self._score = jit(self._scores_by_row, static_argnums=(0, 1), out_shardings=self.placement.replicated)
        self._top = jit(self._top_of_rows, static_argnums=(0, 1), out_shardings=self.placement.replicated)
        self._gradients_alone = jit(lambda weights, batch: self._gradients(weights, batch, LossScale.initial())[:2])

    @property
    def trained(self) -> tuple[str, ...]:
        """The weights that the optimizer updates, in the model's order."""
        return tuple(self.layout.blueprint.trained)

    @property
    def keeps_reference(self) -> bool:
        return self._losses.objective.keeps_reference

    def reference_from(self, weights: Weights) -> Weights | None:
        copy = jax.jit(self._reference, out_shardings=self._state_shardings.reference)
        return copy(weights) if self.keeps_reference else None

    def average_from(self, weights: Weights) -> Average | None:
        start = jax.jit(self._first_average, out_shardings=self._state_shardings.average)
        return start(weights) if self.config.optimizer.ema else None

    def weight_name(self, path: Sequence[Any]) -> str | None:
        """The weight that the leaf at this path of `TrainState` is sharded and padded like, if any."""
        return self._mirrors[tuple(path)]

    def waits_on_host(self, path: Sequence[Any]) -> bool:
        """Whether the leaf at this path of `TrainState` is offloaded between updates."""
        return self.config.train.offloads("optimizer") and path[0].name == "optimizer" and bool(self.weight_name(path))

    def init_weights(self, names: Sequence[str] | None = None) -> Weights:
        """From the seed, without the optimizer's state. By default, all of them."""
        shardings = {name: it for name, it in self.placement.shardings.items() if names is None or name in names}

        def chosen(seed: Array) -> Weights:
            return {name: it for name, it in self.placement.initial_weights(seed).items() if name in shardings}

        draw = self._jit(chosen, out_shardings=shardings)
        return draw(np.uint32(self.config.train.seed))

    def init_state(self, weights: Weights | None = None) -> TrainState:
        """From the seed, or around the given placed weights."""
        shardings = self._state_shardings
        if weights is None:
            return self._jit(self._seeded_state, out_shardings=shardings)(np.uint32(self.config.train.seed))
        rest = jax.jit(lambda weights: self._state_of(weights)[1:], out_shardings=tuple(shardings[1:]))(weights)
        return TrainState(weights, *rest)

    def init_safeguards(self) -> tuple[LossScale, SpikeGuard | None, Array | None]:
        return jax.jit(self._safeguards, out_shardings=self.placement.replicated)()

    def abstract_state(self) -> TrainState:
        return self._abstract_state

    def place_batch(self, read: ReadRows, rows: int, room: int | None = None) -> Batch:
        """`read(start, stop)` is asked only for the rows that this host's devices hold."""
        return self.placement.place_batch(read, rows, room)

    def step(self, state: TrainState, batch: Batch, lr: float | None) -> tuple[TrainState, Metrics]:
        """One update. It takes over `state`'s memory, and returns without waiting for the devices.

        With no `lr` it only measures, and the state comes back as it was.
        """
        return self.compile_step(len(batch["inputs"]))(state, batch, np.float32(lr or 0), np.bool_(lr is not None))

    def trace_step(self, rows: int | None = None) -> jax.stages.Traced:
        step = jax.jit(self._step, donate_argnums=0, out_shardings=(self._state_shardings, self.placement.replicated))
        batch = self.placement.batch_struct(rows or self.config.train.global_batch)
        lr, trains = (jax.ShapeDtypeStruct((), it, sharding=self.placement.replicated) for it in (jnp.float32, bool))
        return step.trace(self._abstract_state, batch, lr, trains)

    def compile_step(self, rows: int | None = None) -> jax.stages.Compiled:
        """Allocates nothing."""
        rows = self.config.padded_rows(rows or self.config.train.global_batch)
        if rows not in self._compiled:
            self._compiled[rows] = self.trace_step(rows).lower().compile(self.compiler_options)
        return self._compiled[rows]

    def gradients(self, weights: Weights, batch: Batch) -> tuple[Weights, Metrics]:
        """Before clipping."""
        return self._gradients_alone(weights, batch)

    def first_updates(self, weights: Weights, gradients: Weights, lr: float) -> Weights:
        """The sum of a new optimizer's first two updates, both for these gradients. The second reads its state."""

        def twice(weights: Weights, gradients: Weights, lr: Array) -> Weights:
            with full_precision(self.config.train.precision):
                first, state = self.optimizer.update(gradients, self.optimizer.init(weights), weights, lr)
                second, _ = self.optimizer.update(gradients, state, optax.tree.add(weights, first), lr)
            return optax.tree.add(first, second)

        part = self._trained_part
        run = self._jit(twice, out_shardings=part(self.placement.shardings))
        return run(part(weights), part(gradients), np.float32(lr))

    def evaluate(self, weights: Weights, batch: Batch) -> tuple[Array, Array]:
        """The summed loss and the number of labels."""
        return self._evaluate(weights, batch)

    def score(self, weights: Weights, batch: Batch, per_row: PerRow, temperature: float | None = None) -> Any:
        """What `per_row` makes of each row and its targets' log-probabilities. Every process gets all rows.

        The temperature is by default the objective's.
        """
        return self._score(per_row, temperature or self._losses.objective.temperature, weights, batch)

    def top(self, weights: Weights, batch: Batch, count: int, known_ids: int) -> tuple[Array, Array]:
        """The likeliest next ids among the first `known_ids`, and their log-probabilities, in `cp`'s order."""
        return self._top(count, known_ids, weights, batch)

    def _reference(self, weights: Weights) -> Weights | None:
        if not self.keeps_reference:
            return None
        low = DTYPES[self.config.train.precision]
        return {
            name: jnp.array(weights[name], low if it.low_precision else jnp.float32)
            for name, it in self.layout.blueprint.changing.items()
        }

    def _first_average(self, weights: Weights) -> Average | None:
        changing = {name: weights[name] for name in self.layout.blueprint.changing}
        return Average.starting_at(changing) if self.config.optimizer.ema else None

    def _trained_part(self, by_weight: dict[str, Any]) -> dict[str, Any]:
        return {name: by_weight[name] for name in self.trained}

    def _state_of(self, weights: Weights) -> TrainState:
        optimizer = self.optimizer.init(self._trained_part(weights))
        return TrainState(
            weights, optimizer, *self._safeguards(), self._reference(weights), self._first_average(weights)
        )

    def _safeguards(self) -> tuple[LossScale, SpikeGuard | None, Array | None]:
        train = self.config.train
        ranges = delayed_fp8.first_ranges(self.config.model.depth) if train.fp8_scaling == "delayed" else None
        return LossScale.initial(), SpikeGuard.initial() if train.spike_guard else None, ranges

    def _seeded_state(self, seed: Array) -> TrainState:
        return self._state_of(self.placement.initial_weights(seed))

    @functools.cached_property
    def _true_shapes(self) -> WeightShapes:
        splits = self.layout.splits
        return {
            name: jax.ShapeDtypeStruct(split.weight.shape, self.placement.stored_dtype(name))
            for name, split in splits.items()
        }

    @functools.cached_property
    def portable_state(self) -> TrainState:
        """The shapes and types of the state's one-device form, which a checkpoint holds."""
        weights: Any = self._true_shapes
        loss_scale, guard, ranges = jax.eval_shape(self._safeguards)
        reference, average = (jax.eval_shape(made, weights) for made in (self._reference, self._first_average))
        return TrainState(weights, self.optimizer.state_shapes, loss_scale, guard, ranges, reference, average)

    @functools.cached_property
    def _mirrors(self) -> dict[tuple[Any, ...], str | None]:
        leaves = jax.tree.leaves_with_path(self.portable_state)
        return {path: mirrored_weight(path, leaf, self._true_shapes) for path, leaf in leaves}

    @functools.cached_property
    def _abstract_state(self) -> TrainState:
        def placed(path: Any, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            if name := self.weight_name(path):
                shape, sharding = self.layout.splits[name].padded_shape, self.placement.shardings[name]
                if self.waits_on_host(path):
                    sharding = sharding.with_memory_kind(offloading.HOST_MEMORY)
                return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=sharding)
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=self.placement.replicated)

        return jax.tree.map_with_path(placed, self.portable_state)

    @property
    def _state_shardings(self) -> TrainState:
        return jax.tree.map(lambda leaf: leaf.sharding, self._abstract_state)

    def _on_mesh(
        self, function: Callable[..., Any], out_specs: Any, weights: Weights, batch: Batch, *scalars: Array | None
    ) -> Any:
        on_each_device = jax.shard_map(
            in_order(function) if self._on_cpus else function,
            mesh=self.mesh,
            in_specs=(self.placement.specs, self.placement.batch_sharding.spec, *[PartitionSpec()] * len(scalars)),
            out_specs=out_specs,
            check_vma=False,  # See "Replication is tested, not typed" in docs/architecture.md.
        )
        with full_precision(self.config.train.precision):
            return on_each_device(weights, batch, *scalars)

    def _device_step(self, backward: bool) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """One device's step, and how its results are sharded."""
        by_window = attention_flops_by_window(self.config.model, self.config.data.seq_len)

        def step(master: Weights, batch: Batch, loss_scale: Array, fp8_ranges: Array | None = None) -> Any:
            methods, losses = self.lineup.for_layers(self.config, fp8_ranges), self._losses if backward else None
            return run_step(self.layout, methods, losses, by_window, master, batch, loss_scale)

        gradients = self._trained_part(self.placement.specs) if backward else {}
        return step, (gradients, PartitionSpec(), partition([self.layout.live(("pp",))]))

    def _loss_and_labels(self, weights: Weights, batch: Batch) -> tuple[Array, Array]:
        if self._losses.objective.rows == "pairs":  # Only the chosen answers count.
            batch = batch | {"targets": jnp.where(batch["segments"] % 2 == 1, batch["targets"], -1)}
        totals: Totals = self._on_mesh(*self._device_step(backward=False), weights, batch, jnp.float32(1))[1]
        return totals.loss, totals.labels

    def _scores_by_row(self, per_row: PerRow, temperature: float, weights: Weights, batch: Batch) -> Any:
        def on_device(master: Weights, batch: Batch) -> Any:
            methods = self.lineup.for_layers(self.config)
            return weighing.for_each_row(per_row, batch, score_tokens(self.layout, methods, master, batch, temperature))

        return self._on_mesh(on_device, PartitionSpec(*self.placement.batch_sharding.spec[:1]), weights, batch)

    def _top_of_rows(self, count: int, known_ids: int, weights: Weights, batch: Batch) -> Any:
        on_device = functools.partial(top_tokens, self.layout, self.lineup.for_layers(self.config), count, known_ids)
        return self._on_mesh(on_device, self.placement.batch_sharding.spec, weights, batch)

    def _gradients(
        self, weights: Weights, batch: Batch, loss_scale: LossScale, fp8_ranges: Array | None = None
    ) -> tuple[Weights, Metrics, Any]:
        scale = loss_scale.scale if self.config.train.precision == "fp16" else jnp.float32(1)
        step, specs = self._device_step(backward=True)
        scaled, totals, reports = self._on_mesh(step, specs, weights, batch, jnp.float32(scale), fp8_ranges)
        gradients = jax.tree.map(lambda gradient: gradient / scale, scaled)
        tokens = jnp.maximum(totals.tokens, 1)
        metrics = {
            "loss": totals.loss / jnp.maximum(totals.labels, 1),
            # Over global arrays, so each weight counts once, however many devices hold it.
            "grad_norm": optax.tree.norm(gradients),
            "labels": totals.labels,
            "tokens": totals.tokens,
            "keys_per_query": totals.attended_keys / tokens,
            "loss_scale": scale,
        }
        means = {"objective": totals.objective / jnp.maximum(totals.labels, 1)} if self._losses.logs_objective else {}
        means |= totals.figures
        metrics["loss"] = means.pop("loss", metrics["loss"])
        return gradients, metrics | {"reports": self._over_layers(reports, tokens), "means": means}, reports

    def _over_layers(self, reports: dict[str, Reports], tokens: Array) -> Reports:
        """A scalar as its mean per token, summed over layers; anything else layer by layer."""
        scalars: Reports = {}
        by_layer: dict[str, dict[tuple[int, ...], Array]] = {}
        for group in self.layout.blueprint.groups:
            for name, by_slot in reports[group.name].items():
                if by_slot.ndim == 1:
                    scalars[name] = scalars.get(name, 0) + by_slot.sum() / tokens
                else:
                    by_layer.setdefault(name, {})[group.layers] = self.placement.in_layer_order(group.name, by_slot)
        return scalars | {
            name: jnp.concatenate(list(parts.values()))[np.argsort(np.concatenate(list(parts)))]
            for name, parts in by_layer.items()
        }

    def _step(self, state: TrainState, batch: Batch, lr: Array, trains: Array) -> tuple[TrainState, Metrics]:
        gradients, metrics, reports = self._gradients(state.weights, batch, state.loss_scale, state.fp8_ranges)
        norm = metrics["grad_norm"]
        if limit := self.config.optimizer.clip_norm:
            gradients = optax.tree.scale(limit / jnp.maximum(norm, limit), gradients)
        state = offloading.to_devices(state, self.waits_on_host, after=norm)
        trained = self._trained_part(state.weights)
        with full_precision(self.config.train.precision):
            updates, optimizer = self.optimizer.update(self._trained_part(gradients), state.optimizer, trained, lr)
        weights = optax.apply_updates(trained, updates)
        for name, weight in self.layout.blueprint.weights.items():
            if weight.steer and weight.group:
                weights[name] = weights.get(name, state.weights[name]) + jax.vmap(weight.steer)(reports[weight.group])
        finite = jnp.isfinite(norm) & jnp.isfinite(metrics["loss"])
        if (ranges := state.fp8_ranges) is not None:
            finite &= delayed_fp8.are_finite(counts := metrics["reports"].pop(PROBE))
            ranges = jnp.where(finite, delayed_fp8.next_ranges(ranges, counts), ranges)
        applied, guard = trains & finite & (metrics["labels"] > 0), state.spike_guard
        if guard and (factor := self.config.train.spike_guard):
            metrics["spike"] = applied & guard.is_spike(norm, factor)
            applied, guard = applied & ~metrics["spike"], guard.after(norm)
        before = {name: state.weights[name] for name in weights}
        weights, optimizer = optax.tree.where(applied, (weights, optimizer), (before, state.optimizer))
        loss_scale = state.loss_scale.after(finite) if self.config.train.precision == "fp16" else state.loss_scale
        unchanged = state.loss_scale, state.spike_guard, state.fp8_ranges
        loss_scale, guard, ranges = optax.tree.where(trains, (loss_scale, guard, ranges), unchanged)
        average = state.average and state.average.after(weights, self.config.optimizer.ema or 0, applied)
        state = TrainState(state.weights | weights, optimizer, loss_scale, guard, ranges, state.reference, average)
        return offloading.to_host(state, self.waits_on_host), metrics | {"applied": applied}
