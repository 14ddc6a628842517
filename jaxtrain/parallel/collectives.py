"""Collectives over named mesh axes. Axes of size 1 drop out, so one device runs the same code as a thousand."""

import math
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from jaxtrain.parallel.layout import Axes

Tree = TypeVar("Tree")
Groups = list[list[int]] | None
# By the name of their primitive in a jaxpr.
KINDS = {
    "psum": "all_reduce",
    "pmax": "all_reduce",
    "all_gather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "all_to_all": "all_to_all",
    "ragged_all_to_all": "all_to_all",
    "ppermute": "ppermute",
}


def communicates(eqn: JaxprEqn) -> bool:
    """Whether it is a collective, or holds one."""
    inner = (each for jaxpr in jaxprs_in_params(eqn.params) for each in jaxpr.eqns)
    return eqn.primitive.name in KINDS or any(map(communicates, inner))


def _live(axes: Axes) -> Axes:
    mesh = jax.sharding.get_abstract_mesh()
    return tuple(axis for axis in axes if axis in mesh.manual_axes and mesh.shape[axis] > 1)


def ranks(axes: Axes) -> int:
    return math.prod(lax.axis_size(axis) for axis in _live(axes))


def rank(axes: Axes) -> Array | int:
    return lax.axis_index(live) if (live := _live(axes)) else 0


def all_reduce(x: Tree, axes: Axes) -> Tree:
    return lax.psum(x, live) if (live := _live(axes)) else x


def all_max(x: Array, axes: Axes) -> Array:
    return lax.pmax(x, live) if (live := _live(axes)) else x


def groups_of(axes: Axes, size: int, stride: int) -> Groups:
    """Parts of those axes, for a collective among `size` ranks that lie `stride` apart."""
    parts = np.arange(ranks(axes)).reshape(-1, size, stride).swapaxes(1, 2).reshape(-1, size)
    return parts.tolist() if len(parts) > 1 else None


def all_gather(x: Array, axes: Axes, dimension: int, groups: Groups = None) -> Array:
    return lax.all_gather(x, live, axis=dimension, axis_index_groups=groups, tiled=True) if (live := _live(axes)) else x


def reduce_scatter(x: Array, axes: Axes, dimension: int, groups: Groups = None) -> Array:
    if not (live := _live(axes)):
        return x
    return lax.psum_scatter(x, live, scatter_dimension=dimension, axis_index_groups=groups, tiled=True)


def all_to_all(x: Array, axes: Axes, split: int, join: int, groups: Groups = None) -> Array:
    return lax.all_to_all(x, live, split, join, axis_index_groups=groups, tiled=True) if (live := _live(axes)) else x


def ragged_all_to_all(
    x: Array, buffer: Array, starts: Array, sizes: Array, lands: Array, arriving: Array, axes: Axes
) -> Array:
    """Each update sends `sizes` rows from `starts` in `x` to `lands` in a rank's `buffer`. Not on a CPU.

    Every rank gets the same number of updates, and the first rank's come first.
    """
    return lax.ragged_all_to_all(x, buffer, starts, sizes, lands, arriving, axis_name=_live(axes))


def shift(x: Tree, axes: Axes, distance: int = 1) -> Tree:
    """Sends `x` to the rank `distance` further round the ring."""
    size = ranks(axes)
    if distance % size == 0:
        return x
    return lax.ppermute(x, _live(axes), [(source, (source + distance) % size) for source in range(size)])


def during(message: Tree, work: Any) -> tuple[Tree, Any]:
    """Overlaps a collective with other work, by awaiting both at one barrier. XLA would often run them in turn."""
    return lax.optimization_barrier((message, work)) if jax.tree.leaves(message) else (message, work)
