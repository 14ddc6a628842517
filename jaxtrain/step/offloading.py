"""Moves the part of a state that waits in the host's memory onto the devices for an update, and back."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax import Array, lax

HOST_MEMORY = "pinned_host"
AnyState = TypeVar("AnyState")
# Of a leaf's path.
WaitsOnHost = Callable[[Sequence[Any]], bool]


def to_devices(state: AnyState, waits_on_host: WaitsOnHost, after: Array) -> AnyState:
    """Not before `after` is known. Give a value that needs all gradients, so that the activations' memory is free."""

    def move(path: Any, leaf: Array) -> Array:
        if not waits_on_host(path):
            return leaf
        return jax.device_put(lax.optimization_barrier((leaf, after))[0], jax.memory.Space.Device)

    return jax.tree.map_with_path(move, state)


def to_host(state: AnyState, waits_on_host: WaitsOnHost) -> AnyState:
    return jax.tree.map_with_path(
        lambda path, leaf: jax.device_put(leaf, jax.memory.Space.Host) if waits_on_host(path) else leaf, state
    )
