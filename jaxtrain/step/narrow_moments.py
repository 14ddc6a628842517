"""`optimizer.moments=bf16`: an update rule whose moments wait in bf16 between steps. It still computes in fp32."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

# 2³² over the golden ratio. Its multiples spread more evenly than those of any other number.
_GOLDEN = 0x9E3779B9


def with_bf16_moments(rule: optax.GradientTransformation) -> optax.GradientTransformation:
    """The state keeps its structure, so a checkpoint of either precision opens under the other."""

    def update(gradients: Any, state: optax.OptState, weights: Any = None) -> tuple[Any, optax.OptState]:
        directions, state = rule.update(gradients, _map_moments(lambda it: it.astype(jnp.float32), state), weights)
        step = next(leaf for leaf in jax.tree.leaves(state) if jnp.issubdtype(leaf.dtype, jnp.integer))
        return directions, _map_moments(lambda it: rounded_with_dither(it, step), state)

    return optax.GradientTransformation(
        lambda weights: _map_moments(lambda it: it.astype(jnp.bfloat16), rule.init(weights)), update
    )


def rounded_with_dither(x: Array, step: Array) -> Array:
    """Rounds up or down, so that the mean over steps is exact. To the nearest, a decay of 0.999 would never show.

    The dither follows from the step alone, so it is the same on every layout and after a resume.
    """
    dither = (step.astype(jnp.uint32) * jnp.uint32(_GOLDEN)) >> 16
    upper_half = (lax.bitcast_convert_type(x, jnp.uint32) + dither) >> 16
    return lax.bitcast_convert_type(upper_half.astype(jnp.uint16), jnp.bfloat16)


def _map_moments(function: Any, state: optax.OptState) -> optax.OptState:
    """A moment lies under its weight's name. Muon's coefficients, say, do not."""
    return jax.tree.map_with_path(
        lambda path, leaf: function(leaf) if isinstance(path[-1], jax.tree_util.DictKey) else leaf, state
    )
