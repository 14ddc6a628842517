"""`optimizer.ema`: a running average of the weights, in which the initial ones have no share."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxtrain.model.weights import Weights


class Average(NamedTuple):
    weights: Weights
    mass: Array
    """The sum of the decayed shares of all steps so far, which tends to 1. It is what Adam corrects its bias by."""

    @classmethod
    def starting_at(cls, weights: Weights) -> "Average":
        return cls({name: jnp.array(it, jnp.float32) for name, it in weights.items()}, jnp.zeros(()))

    def after(self, weights: Weights, decay: float, applied: Array) -> "Average":
        """A step that was not `applied` does not count."""
        mass = self.mass + (1 - decay) * (1 - self.mass)
        share = jnp.where(applied, (1 - decay) / mass, 0)
        moved = {name: old + share * (weights[name] - old) for name, old in self.weights.items()}
        return Average(moved, jnp.where(applied, mass, self.mass))
