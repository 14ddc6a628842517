"""The weights as sampling holds them: in the working precision, and with each layer's in arrays of their own.

A decoding step does little but read its weights, and XLA would copy each layer's out of a stack first.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jaxtrain.parallel.data.zero import Zero
from jaxtrain.parallel.placement import DTYPES, Placement, partition

Working = dict[str, Any]
"""A stacked weight is a list, with an array of one layer for each of a stage's slots."""


class WorkingWeights:
    """With `stays_sharded`, ZeRO-3's shards are gathered at each use, as in training. Otherwise they are, once."""

    def __init__(self, placement: Placement, stays_sharded: bool = False) -> None:
        layout, self._placement, self._stays_sharded = placement.layout, placement, stays_sharded
        self._zero = Zero(layout, DTYPES[layout.config.train.precision])
        self.names = [name for name in layout.splits if not layout.blueprint.is_of_predictors(name)]
        self._converters = {name: self._converter(name) for name in self.names}

    @property
    def dtype(self) -> Any:
        return self._zero.dtype

    @functools.cached_property
    def specs(self) -> dict[str, Any]:
        return {name: self._spec(name) for name in self.names}

    @property
    def structs(self) -> Working:
        placement, splits = self._placement, self._placement.layout.splits
        stored = {
            name: jax.ShapeDtypeStruct(splits[name].padded_shape, placement.stored_dtype(name)) for name in splits
        }
        return jax.tree.map(
            lambda spec, arrays: jax.tree.map(
                lambda it: it.update(sharding=jax.NamedSharding(placement.mesh, spec)), arrays
            ),
            self.specs,
            jax.eval_shape(lambda stored: self.of(stored.__getitem__), stored),
        )

    def of(self, placed: Callable[[str], Array]) -> Working:
        """`placed` gives each weight as a step holds it. It may make them one at a time."""
        return {name: jax.block_until_ready(convert(placed(name))) for name, convert in self._converters.items()}

    def for_use(self, name: str, held: Array) -> Array:
        """On one device."""
        return self._zero.gathered(name, held) if self._is_gathered_at_use(name) else held

    def _is_gathered_at_use(self, name: str) -> bool:
        return self._stays_sharded and self._zero.gathers_at_use(name)

    def _spec(self, name: str) -> Any:
        split = self._placement.layout.splits[name]
        is_whole = not self._is_gathered_at_use(name)
        return partition([() if is_whole and axes == split.zero_axes else axes for axes in split.spec])

    def _converter(self, name: str) -> Callable[[Array], Any]:
        placement, split = self._placement, self._placement.layout.splits[name]
        dtype = self.dtype if split.weight.low_precision else placement.stored_dtype(name)

        def working(shard: Array) -> Array:
            return (
                shard.astype(dtype)
                if self._is_gathered_at_use(name)
                else self._zero.gathered(name, shard.astype(dtype))
            )

        def on_device(shard: Array) -> Any:
            return [working(layer[None]) for layer in shard] if split.weight.stacked else working(shard)

        specs = {"in_specs": placement.specs[name], "out_specs": self._spec(name)}
        convert = jax.jit(jax.shard_map(on_device, mesh=placement.mesh, check_vma=False, **specs))
        is_in_place = not split.weight.stacked and not split.zero_axes
        return lambda placed: placed if is_in_place and placed.dtype == dtype else convert(placed)
