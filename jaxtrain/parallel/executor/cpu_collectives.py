"""Gathers and scatters for CPU devices, which keep rows whole.

XLA's CPU backend gathers and scatters only along the dimension that is outermost in memory. For any other it transposes
the array entry by entry, before and after. Stacking the shards and moving them into place copies whole runs of entries.
A GPU needs neither: its matmuls read a transposed array as it is.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn


def faster_form(eqn: JaxprEqn) -> Callable[[Array], Array] | None:
    """A function with the same result as this collective, if it is one that XLA would transpose for."""
    axes, ranks = eqn.params.get("axis_name"), eqn.params.get("axis_size")
    dimension = eqn.params.get("all_gather_dimension") or eqn.params.get("scatter_dimension")
    if not dimension or not eqn.params["tiled"]:
        return None

    def gather(shard: Array) -> Array:
        return lax.collapse(jnp.moveaxis(lax.all_gather(shard, axes), 0, dimension), dimension, dimension + 2)

    def scatter(whole: Array) -> Array:
        shards = whole.reshape(*whole.shape[:dimension], ranks, -1, *whole.shape[dimension + 1 :])
        return lax.psum_scatter(jnp.moveaxis(shards, dimension, 0), axes)

    return gather if eqn.primitive.name == "all_gather" else scatter
