"""Copies a state to the host in its one-device form. This is all of a save that training waits for."""

import dataclasses
import math
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

if TYPE_CHECKING:
    from jaxtrain.step.program import StepProgram, TrainState


@dataclasses.dataclass(frozen=True)
class HostShards:
    """The shards of one array that this process writes."""

    shape: tuple[int, ...]
    shard_shape: tuple[int, ...]
    stacked_axes: tuple[int, ...]
    """Those of layers and experts."""
    shards: list[tuple[tuple[slice, ...], np.ndarray]]
    dtype: np.dtype


def key_of(path: tuple[Any, ...]) -> str:
    """A leaf's name in a checkpoint, such as `weights.embed` or `optimizer.0.mu.embed`."""
    return jax.tree_util.keystr(path, simple=True, separator=".")


def is_random_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


class Snapshots:
    """Each snapshot may overwrite the one before."""

    def __init__(self, program: "StepProgram") -> None:
        self._program = program
        self._buffers: dict[tuple[str, int], np.ndarray] = {}

    def take(
        self, state: "TrainState", leave_out: Collection[str] = ()
    ) -> tuple[dict[str, HostShards], dict[str, Any]]:
        """The arrays, and as plain numbers the single values: step counts, random keys and the loss scale."""
        program = self._program
        large: dict[str, HostShards] = {}
        small = {}
        for path, leaf in jax.tree.leaves_with_path(state):
            if (key := key_of(path)) in leave_out:
                continue
            if name := program.weight_name(path):
                axes = program.layout.splits[name].weight.axes
                stacked = tuple(number for number, axis in enumerate(axes) if axis in ("layer", "expert"))
                # The devices hold the one-device form of only this leaf.
                large[key] = self._copy(key, program.placement.to_portable(name, leaf), stacked, turn=len(large))
            elif is_random_key(leaf):
                small[key] = np.asarray(jax.random.key_data(leaf)).tolist()
            elif leaf.size > 1:
                large[key] = self._copy(key, leaf, (), turn=len(large))
            else:
                small[key] = np.asarray(leaf).tolist()
        return large, small

    def _copy(self, key: str, portable: jax.Array, stacked: tuple[int, ...], turn: int) -> HostShards:
        """Replicas take turns to be the one that is saved."""
        shard_shape = portable.sharding.shard_shape(portable.shape)
        replicas = portable.sharding.num_devices * math.prod(shard_shape) // portable.size
        mine = [shard for shard in portable.addressable_shards if shard.replica_id == turn % replicas]
        for shard in mine:
            shard.data.copy_to_host_async()
        shards = [(each.index, self._own(key, each)) for each in mine]
        return HostShards(portable.shape, shard_shape, stacked, shards, portable.dtype)

    def _own(self, key: str, shard: jax.Shard) -> np.ndarray:
        values = np.asarray(shard.data)
        if shard.device.platform != "cpu":
            return values
        # On the CPU that is a view, which would stop the next step from reusing the memory. Fresh pages cost several
        # times as much as the copy, so the buffers are kept.
        buffer = self._buffers.setdefault((key, shard.device.id), np.empty_like(values))
        np.copyto(buffer, values)
        return buffer
