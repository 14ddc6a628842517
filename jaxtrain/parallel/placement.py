"""Puts weights and batches on the mesh, and takes weights off it again in their one-device ("portable") form."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxtrain.model.predictors import ahead
from jaxtrain.model.token_rows import ROWS
from jaxtrain.objectives.objective import BATCH_KEYS, TOKEN_WEIGHTS, Column, ReadRows
from jaxtrain.objectives.registry import objective_of
from jaxtrain.parallel.context.attention import zigzag_order
from jaxtrain.parallel.layout import BATCH, Axes, Layout

DTYPES = {"fp32": jnp.float32, "bf16": jnp.bfloat16, "fp16": jnp.float16, "fp8": jnp.bfloat16}
_NO_TOKEN = -100
# What a row of padding holds, where that is not 0.
_PADDING = {"targets": _NO_TOKEN, TOKEN_WEIGHTS: 1}


def full_precision(precision: str) -> contextlib.AbstractContextManager[None]:
    """Left alone, a GPU multiplies fp32 matrices in TF32, whose rounding would show through any layout."""
    return jax.default_matmul_precision("highest") if precision == "fp32" else contextlib.nullcontext()


def partition(spec: Sequence[Axes]) -> PartitionSpec:
    return PartitionSpec(*(axes or None for axes in spec))


def _mesh(devices: Any, sizes: dict[str, int]) -> Mesh:
    return Mesh(np.reshape(devices, tuple(sizes.values())), tuple(sizes), axis_types=(AxisType.Auto,) * len(sizes))


def _prime_factors(number: int) -> list[int]:
    smallest = next((prime for prime in range(2, number + 1) if number % prime == 0), None)
    return [smallest, *_prime_factors(number // smallest)] if smallest else []


def _within_documents(arrays: Mapping[str, np.ndarray], key: str, depth: int) -> np.ndarray:
    """A column's value that many tokens later, where the document has them."""
    values, segments = (np.pad(arrays[name], [(0, 0), (0, depth)])[:, depth:] for name in (key, "segments"))
    return np.where((segments == arrays["segments"]) & (segments > 0), values, _NO_TOKEN)


class Placement:
    def __init__(self, layout: Layout, devices: Sequence[Any], weighted: bool = False) -> None:
        self.layout, self._weighted = layout, weighted
        self.mesh = _mesh(devices, layout.axis_sizes)
        self.specs = {name: partition(split.spec) for name, split in layout.splits.items()}
        self.shardings = {name: NamedSharding(self.mesh, spec) for name, spec in self.specs.items()}
        self.replicated = NamedSharding(self.mesh, PartitionSpec())
        self.batch_sharding = NamedSharding(self.mesh, partition([layout.live(BATCH), layout.live(("cp",))]))
        self._converters: dict[tuple[str, str], Callable[[Array], Array]] = {}

    def stored_dtype(self, name: str) -> Any:
        is_frozen = self.layout.splits[name].weight.is_large_and_frozen
        return DTYPES[self.layout.config.train.precision] if is_frozen else jnp.float32

    def initial_weights(self, seed: Array) -> dict[str, Array]:
        """Drawn at their true shape, keyed by name and layer, and padded afterwards, so that no layout moves them."""
        weights: dict[str, Array] = {}
        for name, split in self.layout.splits.items():
            weight, key = split.weight, jax.random.fold_in(jax.random.key(seed), zlib.crc32(name.encode()))
            if weight.group:
                layers = self.layout.layer_slots[weight.group].layers.ravel()
                values = jax.vmap(weight.initial_value)(jax.vmap(jax.random.fold_in, (None, 0))(key, layers.clip(0)))
                values = jnp.where(layers.reshape(-1, *[1] * (values.ndim - 1)) >= 0, values, 0.0)
            elif name.endswith(ROWS):
                ids = np.array(self.layout.blueprint.trained_tokens)
                values = weights[name.removesuffix(ROWS)][ids, : weight.shape[1]]
            else:
                values = weight.initial_value(key)
            weights[name] = self._pad(name, values).astype(self.stored_dtype(name))
        return weights

    def strip(self, name: str, placed: Array) -> Array:
        """The one-device form, inside a traced function."""
        weight = self.layout.splits[name].weight
        return (self.in_layer_order(weight.group, placed) if weight.group else placed)[tuple(map(slice, weight.shape))]

    def pad(self, name: str, true: Array) -> Array:
        """The inverse of `strip`."""
        return self._pad(name, self._to_slots(name, true))

    def zero_padding(self, name: str, placed: Array) -> Array:
        """As `pad(strip(placed))`, but no data moves between devices."""
        weight = self.layout.splits[name].weight
        for axis, (size, full) in enumerate(zip(weight.shape, placed.shape, strict=True)):
            if size < full:
                if weight.group and axis == 0:
                    used = jnp.array([row is not None for row in self._slot_rows(weight.group)])
                else:
                    used = jnp.arange(full) < size
                placed = jnp.where(used.reshape(-1, *[1] * (placed.ndim - 1 - axis)), placed, jnp.zeros_like(placed))
        return placed

    def portable_struct(self, name: str) -> jax.ShapeDtypeStruct:
        """The true shape, spread over every prime factor of the weight's mesh axes that divides some dimension."""
        shape = self.layout.splits[name].weight.shape
        return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=self._portable_shardings(name)[1])

    def _portable_shardings(self, name: str) -> tuple[NamedSharding, NamedSharding]:
        """Two shardings of the true shape: by the mesh factors that divide their own dimension, and by all that fit.

        A conversion passes through the first, so that it only all-gathers and slices.
        JAX 0.12 aborts on some direct moves.
        """
        split, mesh = self.layout.splits[name], self._factored_mesh
        left, moved = list(split.weight.shape), []
        spec: list[Axes] = [() for _ in left]

        def place(factor: str, dimension: int) -> bool:
            if fits := left[dimension] % mesh.shape[factor] == 0:
                left[dimension] //= mesh.shape[factor]
                spec[dimension] += (factor,)
            return fits

        for home, axes in enumerate(split.spec):
            factors = [factor for axis in axes for factor in mesh.axis_names if factor.partition("_of_")[2] == axis]
            while factors and place(factors[0], home):
                factors.pop(0)
            moved += factors
        staying = NamedSharding(mesh, partition(spec))
        for factor in moved:
            for dimension in range(len(left)):
                if place(factor, dimension):
                    break
        return staying, NamedSharding(mesh, partition(spec))

    @functools.cached_property
    def _factored_mesh(self) -> Mesh:
        sizes = {
            f"{index}_of_{axis}": prime
            for axis, size in self.layout.axis_sizes.items()
            for index, prime in enumerate(_prime_factors(size))
        } or {"alone": 1}
        return _mesh(self.mesh.devices, sizes)

    def to_portable(self, name: str, placed: Array) -> Array:
        def strip(placed: Array) -> Array:
            return self._halfway(name, self.strip(name, placed))

        on_devices = jax.device_put(placed, self.shardings[name])  # It may have been offloaded.
        return self._convert(("out", name), strip, on_devices, self.portable_struct(name).sharding)

    def from_portable(self, name: str, portable: Array | np.ndarray) -> Array:
        if not isinstance(portable, Array):
            struct, host = self.portable_struct(name), portable
            portable = jax.make_array_from_callback(
                struct.shape, struct.sharding, lambda index: np.asarray(host[index], np.float32)
            )
        return self._convert(
            ("in", name),
            lambda x: self._pad(name, self._to_slots(name, self._halfway(name, x))),
            portable,
            self.shardings[name],
        )

    def from_regions(self, name: str, read: Callable[[Any], np.ndarray], dtype: Any = None) -> Array:
        """`read` gives each device's region of the one-device form. Waiting keeps one such form in memory at a time."""
        struct = self.portable_struct(name)
        portable = jax.make_array_from_callback(struct.shape, struct.sharding, read)
        placed = self.from_portable(name, portable)
        return jax.block_until_ready(placed.astype(self.stored_dtype(name) if dtype is None else dtype))

    def _halfway(self, name: str, true: Array) -> Array:
        return jax.lax.with_sharding_constraint(true, self._portable_shardings(name)[0])

    def _convert(self, key: tuple[str, str], function: Callable[[Array], Array], x: Array, sharding: Any) -> Array:
        """Most leaves need no conversion, and so no compiled program."""
        split = self.layout.splits[key[1]]
        same_order = not split.weight.group or self._slots_are_layers(split.weight.group)
        if same_order and split.padded_shape == split.weight.shape and x.sharding.is_equivalent_to(sharding, x.ndim):
            # Under a sharding that is only equivalent to the step's, each program would compile again after step 1.
            shards = [it.data for it in x.addressable_shards]
            return jax.make_array_from_single_device_arrays(x.shape, sharding, shards, dtype=x.dtype)
        if key not in self._converters:
            self._converters[key] = jax.jit(function, out_shardings=sharding)
        return self._converters[key](x)

    def _slot_rows(self, group: str) -> list[int | None]:
        """For each slot, its layer's row in the group's one-device form."""
        rows = {layer: row for row, layer in enumerate(self.layout.blueprint.layers_of(group))}
        return [rows.get(layer) for layer in self.layout.layer_slots[group].layers.flat]

    def _slots_are_layers(self, group: str) -> bool:
        return all(row == slot for slot, row in enumerate(self._slot_rows(group)))

    def in_layer_order(self, group: str, by_slot: Array) -> Array:
        if self._slots_are_layers(group):
            return by_slot
        slots = {row: slot for slot, row in enumerate(self._slot_rows(group)) if row is not None}
        return by_slot[np.array([slots[row] for row in range(len(slots))])]

    def _to_slots(self, name: str, by_layer: Array) -> Array:
        group = self.layout.splits[name].weight.group
        if not group or self._slots_are_layers(group):
            return by_layer
        rows = np.array([len(by_layer) if row is None else row for row in self._slot_rows(group)])
        return by_layer.at[rows].get(mode="fill", fill_value=0)

    def _pad(self, name: str, x: Array) -> Array:
        target = self.layout.splits[name].padded_shape
        return jnp.pad(x, [(0, full - size) for size, full in zip(x.shape, target, strict=True)])

    @functools.cached_property
    def _columns(self) -> dict[str, Column]:
        columns = dict.fromkeys(BATCH_KEYS, Column(np.int32)) | dict(objective_of(self.layout.config).columns)
        columns |= {TOKEN_WEIGHTS: Column()} if self._weighted else {}
        return columns | {name: columns[key] for name, (key, _) in self._shifted.items()}

    @functools.cached_property
    def _shifted(self) -> dict[str, tuple[str, int]]:
        """The predictors' columns, each with the one that it is made from and how far it looks ahead."""
        depths = range(1, 1 + self.layout.config.model.predictors)
        return {
            ahead(key, depth): (key, depth)
            for key in ("inputs", "targets", *[TOKEN_WEIGHTS] * self._weighted)
            for depth in depths
        }

    def batch_struct(self, rows: int) -> dict[str, jax.ShapeDtypeStruct]:
        shape = (self.layout.config.padded_rows(rows), self.layout.config.data.seq_len)
        return {
            key: jax.ShapeDtypeStruct((*shape, *column.shape), column.dtype, sharding=self.batch_sharding)
            for key, column in self._columns.items()
        }

    def place_batch(self, read: ReadRows, rows: int, room: int | None = None) -> dict[str, Array]:
        """Reads each range of rows that this host's devices hold, once. Runs no program, so any thread may call it.

        Empty rows fill it up to `room`.
        """
        config, structs = self.layout.config, self.batch_struct(room or rows)
        order = zigzag_order(config.data.seq_len, config.mesh.cp)
        read_once = functools.cache(read)

        def shard(key: str, index: Any) -> np.ndarray:
            shape, dtype = structs[key].shape, structs[key].dtype
            (start, stop, _), tokens = index[0].indices(shape[0]), order[index[1]]
            values = np.full(
                (stop - start, len(tokens), *shape[2:]),
                _NO_TOKEN if key in self._shifted else _PADDING.get(key, 0),
                dtype,
            )
            if start < rows:
                arrays = read_once(start, min(stop, rows))
                if key in self._shifted:
                    source, depth = self._shifted[key]
                    if source not in arrays:  # Only some rows of weighted data have weights.
                        arrays = {**arrays, source: np.full(np.shape(arrays["targets"]), _PADDING[source])}
                    values[: rows - start] = _within_documents(arrays, source, depth)[:, tokens]
                # Rows that are only scored or evaluated lack the objective's columns.
                elif key in BATCH_KEYS or key in arrays:
                    values[: rows - start] = np.asarray(arrays[key])[:, tokens]
            return values

        return {
            key: jax.make_array_from_callback(struct.shape, self.batch_sharding, functools.partial(shard, key))
            for key, struct in structs.items()
        }
