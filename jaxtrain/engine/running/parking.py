"""Holds a state in the hosts' memory while a run changes its layout.

The devices are then empty for the next layout's trials, and the state outlives a step that runs out of memory.
"""

from typing import Any

import jax
import numpy as np

from jaxtrain.checkpoints.snapshot import is_random_key
from jaxtrain.step.program import StepProgram, TrainState


class ParkedState:
    """Takes over `state`'s memory. Each host keeps only its own devices' shards."""

    def __init__(self, program: StepProgram, state: TrainState) -> None:
        self._program = program
        self._leaves = [(path, self._park(leaf)) for path, leaf in jax.tree.leaves_with_path(state)]

    def placed_for(self, program: StepProgram) -> TrainState:
        """`program` has the same model and devices, in any layout. The state moves a leaf at a time, bit for bit."""
        wanted, structure = jax.tree.flatten(program.abstract_state())
        pairs = zip(self._leaves, wanted, strict=True)
        return jax.tree.unflatten(structure, [self._place(*parked, struct, program) for parked, struct in pairs])

    @staticmethod
    def _park(leaf: jax.Array) -> tuple[Any, ...]:
        numbers = jax.random.key_data(leaf) if is_random_key(leaf) else leaf
        shards = {str(shard.index): np.array(shard.data) for shard in _distinct(numbers)}
        parked = numbers.shape, shards, jax.random.key_impl(leaf) if is_random_key(leaf) else None
        leaf.delete()
        return parked

    def _place(self, path: Any, parked: tuple[Any, ...], struct: jax.ShapeDtypeStruct, program: StepProgram) -> Any:
        (shape, shards, key_kind), before, name = parked, self._program.placement, program.weight_name(path)
        sharding = before.shardings[name] if name else struct.sharding
        array = jax.make_array_from_callback(shape, sharding, lambda index: shards[str(index)])
        if name:
            array = jax.device_put(
                program.placement.from_portable(name, before.to_portable(name, array)), struct.sharding
            )
        return jax.block_until_ready(jax.random.wrap_key_data(array, impl=key_kind) if key_kind else array)


def _distinct(array: jax.Array) -> list[jax.Shard]:
    return list({str(shard.index): shard for shard in array.addressable_shards}.values())
