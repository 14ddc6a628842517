"""Loops whose length is known only at run time, labelled with the length to expect for `explain` to count."""

import re
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

Carry = TypeVar("Carry")
Index = Array | int


def repeat(
    start: Array | int, stop: Array | int, body: Callable[[Array, Carry], Carry], state: Carry, *, expected: float
) -> Carry:
    with jax.named_scope(f"trips_{expected:.6f}"):
        return lax.fori_loop(start, stop, body, state)


def when(condition: Array | int, body: Callable[[Carry], Carry], state: Carry, *, chance: float) -> Carry:
    """Runs `body` if `condition` is 1. `lax.cond` would copy the buffers in `state`; a loop of one trip does not."""
    if isinstance(condition, int):
        return body(state) if condition else state
    return repeat(0, condition.astype("int32"), lambda _, state: body(state), state, expected=chance)


def expected_trips(scope: str) -> float:
    """Reads the label back from a loop's name scope. A layer's own `while_loop` has none, and counts once."""
    return float([1, *re.findall(r"trips_([\d.]+)", scope)][-1])


# Inside loops, these stand for `array[index]` and `array.at[index]`, which become gathers and scatters with bounds
# checks where a plain slice, updated in place, will do.


def at(array: Array, index: Array | int, axis: int = 0) -> Array:
    return lax.dynamic_index_in_dim(array, index, axis, keepdims=False, allow_negative_indices=False)


def put_at(array: Array, index: Array | int, value: Array) -> Array:
    return lax.dynamic_update_index_in_dim(array, value, index, 0, allow_negative_indices=False)


def add_at(array: Array, index: Array | int, value: Array) -> Array:
    """A matrix keeps the leading axis, or a GPU would copy it out to add. With it, a CPU would not fuse a vector's."""
    if value.ndim < 2:
        return put_at(array, index, at(array, index) + value)
    old = lax.dynamic_index_in_dim(array, index, 0, keepdims=True, allow_negative_indices=False)
    return put_at(array, index, old + value[None])


def unwritten(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """An uninitialised buffer. Integers are set to 0, since garbage in one could make a loop run for ever."""
    return lax.empty(shape, dtype) if jnp.issubdtype(dtype, jnp.floating) else jnp.zeros(shape, dtype)
