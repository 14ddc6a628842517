"""Data parallelism and ZeRO: when a weight is gathered, and when its gradient is reduced.

    stage   working weights         gradient sums                  reduced
    0       whole                   whole                          all-reduce, once a step
    1       gathered once a step    whole                          reduce-scatter, once a step
    2       gathered once a step    sharded                        reduce-scatter, every micro-batch
    3       gathered at each use    sharded                        reduce-scatter, every micro-batch

Small weights (norm scales, biases, routers) are always gathered once a step, and their gradients reduced together.
Whatever ZeRO leaves replicated, across `zero_group`s or `tp` ranks say, is all-reduced once a step.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxtrain.kernels import fp8
from jaxtrain.model.weights import Weight, Weights
from jaxtrain.parallel import collectives
from jaxtrain.parallel.layout import Layout, zero_dimension
from jaxtrain.tracing.apart import Apart
from jaxtrain.tracing.loops import at

# Ends the name under which an FP8 weight's scale is held. No attribute has a slash in its name.
SCALE = "/scale"


def is_held_in_fp8(weight: Weight) -> bool:
    return weight.role == "matrix" and weight.stacked


def widen(held: Weights) -> Weights:
    """One layer's weights as it computes with them."""
    weights = {name: value for name, value in held.items() if not name.endswith(SCALE)}
    return weights | {name: fp8.widen(held[name], held[name + SCALE]) for name in weights if name + SCALE in held}


@dataclasses.dataclass(frozen=True)
class Zero:
    """Its methods take a whole stack of layers or one layer of it."""

    layout: Layout
    dtype: DTypeLike

    def is_small(self, name: str) -> bool:
        return not self.layout.splits[name].weight.low_precision

    def is_large_and_stacked(self, name: str) -> bool:
        return self.layout.splits[name].weight.stacked and not self.is_small(name)

    def gathers_at_use(self, name: str) -> bool:
        return self.layout.config.parallel.zero == 3 and not name.endswith(SCALE) and self._is_large_and_sharded(name)

    def sums_shards(self, name: str) -> bool:
        return self.layout.config.parallel.zero >= 2 and self._is_large_and_sharded(name)

    def reduces_at_end(self, name: str) -> bool:
        split = self.layout.splits[name]
        return bool(split.copy_axes or (split.zero_axes and not self.sums_shards(name)))

    def _is_large_and_sharded(self, name: str) -> bool:
        return bool(self.layout.splits[name].zero_axes) and not self.is_small(name)

    def for_step(self, master: Weights) -> Weights:
        """The weights as they are held through a step. Casting first halves what is gathered."""
        held: dict[str, Any] = {}
        carried = self.layout.blueprint.carried
        for name, shard in master.items():
            if name in carried:
                continue
            if self.layout.config.holds_fp8_weights and is_held_in_fp8(self.layout.splits[name].weight):
                shard, held[name + SCALE] = self._in_fp8(name, shard)
            elif not self.is_small(name):
                shard = shard.astype(self.dtype)
            shard = collectives.all_gather(shard, self.layout.splits[name].stage_axes, 0)
            if self.gathers_at_use(name):
                held[name] = shard
            elif self._is_apart(name) and (shard.dtype != master[name].dtype or self._is_large_and_sharded(name)):
                # Only a stack that is copied in any case. Frozen weights would be held twice.
                held[name] = jax.tree.map(functools.partial(self.gathered, name), Apart.of(shard))
            else:
                held[name] = self._by_layer(self.gathered, name, shard)
        return held

    def _in_fp8(self, name: str, stack: Array) -> tuple[Array, Array]:
        """With one scale for each layer, which all of ZeRO's shards share."""
        largest = jnp.abs(stack).max(range(1, stack.ndim), keepdims=True).astype(jnp.float32)
        scales = fp8.scale_for(collectives.all_max(largest, self.layout.splits[name].zero_axes), fp8.E4M3)
        return (stack / scales).astype(fp8.E4M3), scales.ravel().astype(self.dtype)

    def for_use(self, name: str, held: Array) -> Array:
        return self.gathered(name, held) if self.gathers_at_use(name) else held

    def zero_sums(self) -> Weights:
        return {
            name: self.buffer(name, jnp.zeros, self._summed_shape(name))
            for name, split in self.layout.splits.items()
            if split.weight.trains
        }

    def buffer(self, name: str, make: Callable[..., Array], shape: tuple[int, ...]) -> Any:
        """For a weight's gradient."""
        return Apart.made(make, shape, jnp.float32) if self._is_apart(name) else make(shape, jnp.float32)

    def _is_apart(self, name: str) -> bool:
        return self.layout.config.unrolls and self.is_large_and_stacked(name)

    def _summed_shape(self, name: str) -> tuple[int, ...]:
        split = self.layout.splits[name]
        shard = split.shard_shape[0] * self.layout.ranks(split.stage_axes), *split.shard_shape[1:]
        return shard if self.sums_shards(name) else split.working_shape

    def for_sum(self, name: str, gradient: Array) -> Array:
        """A micro-batch's gradient, in the form in which it is added to the step's."""
        gradient = gradient.astype(jnp.float32)
        return self._reduce_scatter(name, gradient) if self.sums_shards(name) else gradient

    def reduce(self, name: str, total: Array) -> Array:
        """From this device's sum over micro-batches to its shard of the step's gradient."""
        shard = total if self.sums_shards(name) else self._reduce_scatter(name, total)
        shard = collectives.reduce_scatter(shard, self.layout.splits[name].stage_axes, 0)
        return collectives.all_reduce(shard, self.layout.splits[name].copy_axes)

    def reduce_all(self, sums: Weights) -> Weights:
        reduced = {
            name: (self.reduce(name, total) if self.sums_shards(name) else self._by_layer(self.reduce, name, total))
            for name, total in sums.items()
            if not self.is_small(name)
        }

        def axes_of(name: str) -> tuple[str, ...]:
            split = self.layout.splits[name]
            return tuple(axis for axis in self.layout.axis_sizes if axis in split.zero_axes + split.copy_axes)

        for axes, group in itertools.groupby(sorted(filter(self.is_small, sums), key=axes_of), axes_of):
            names = list(group)
            together = collectives.all_reduce(jnp.concatenate([sums[name].ravel() for name in names]), axes)
            for name, flat in zip(names, lax.split(together, [sums[name].size for name in names]), strict=True):
                reduced[name] = self._own_shard(name, flat.reshape(sums[name].shape))
        return reduced

    def _by_layer(self, collective: Callable[[str, Array], Array], name: str, array: Array) -> Array:
        """XLA gathers and scatters along the outermost dimension, so a whole stack would need a transposed copy."""
        if self.layout.splits[name].weight.stacked and self._is_large_and_sharded(name):
            return lax.map(lambda layer: collective(name, layer), array)
        return collective(name, array)

    def _dimension(self, name: str, array: Array) -> int:
        """Of a stack or of one layer, so it is counted from the end."""
        weight = self.layout.splits[name].weight
        return (zero_dimension(weight) or 0) - len(weight.axes) + array.ndim

    def gathered(self, name: str, shard: Array) -> Array:
        if not (axes := self.layout.splits[name].zero_axes):
            return shard
        dimension = self._dimension(name, shard)
        padded = collectives.all_gather(shard, axes, dimension)
        size = self.layout.splits[name].working_shape[dimension - shard.ndim]
        return lax.slice_in_dim(padded, 0, size, axis=dimension)

    def _pad(self, name: str, whole: Array) -> tuple[Array, int]:
        dimension = self._dimension(name, whole)
        padding = [(0, 0)] * whole.ndim
        padding[dimension] = (0, -whole.shape[dimension] % self.layout.ranks(self.layout.splits[name].zero_axes))
        return (jnp.pad(whole, padding) if padding[dimension][1] else whole), dimension

    def _reduce_scatter(self, name: str, whole: Array) -> Array:
        if not (axes := self.layout.splits[name].zero_axes):
            return whole
        padded, dimension = self._pad(name, whole)
        return collectives.reduce_scatter(padded, axes, dimension)

    def _own_shard(self, name: str, whole: Array) -> Array:
        if not (axes := self.layout.splits[name].zero_axes):
            return whole
        padded, dimension = self._pad(name, whole)
        shape = (*padded.shape[:dimension], self.layout.ranks(axes), -1, *padded.shape[dimension + 1 :])
        return at(padded.reshape(shape), collectives.rank(axes), dimension)
