"""Stacks whose rows are arrays of their own, for layers that are unrolled.

A loop copies each weight, saved activation and gradient out of its stack, and back. On a GPU no matmul hides that.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Apart:
    """Each row is a stack of one. A dynamic slice clips its index, so any row's number finds that row in it."""

    rows: tuple[Array, ...]

    @classmethod
    def of(cls, stack: Array) -> "Apart":
        return cls(tuple(lax.split(stack, [1] * len(stack))))

    @classmethod
    def made(cls, make: Callable[..., Array], shape: tuple[int, ...], dtype: DTypeLike) -> "Apart":
        return cls(tuple(make((1, *shape[1:]), dtype) for _ in range(shape[0])))

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.rows[0].shape[1:]

    @property
    def dtype(self) -> DTypeLike:
        return self.rows[0].dtype


def _is_apart(value: Any) -> bool:
    return isinstance(value, Apart)


def stacked(tree: Any) -> Any:
    """Without the barrier, XLA fuses the rows into the optimizer's update, which then no longer works in place."""

    def join(stack: Any) -> Array:
        return lax.optimization_barrier(jnp.concatenate(stack.rows)) if _is_apart(stack) else stack

    return jax.tree.map(join, tree, is_leaf=_is_apart)


def narrowed(tree: Any, row: int) -> Any:
    """With that row in place of each stack that is apart."""
    return jax.tree.map(lambda it: it.rows[row] if _is_apart(it) else it, tree, is_leaf=_is_apart)


def with_row(tree: Any, row: int, narrow: Any) -> Any:
    """The inverse of `narrowed`, with the new values in `narrow`."""

    def put_back(old: Any, new: Array) -> Any:
        return Apart((*old.rows[:row], new, *old.rows[row + 1 :])) if _is_apart(old) else new

    return jax.tree.map(put_back, tree, narrow, is_leaf=_is_apart)
