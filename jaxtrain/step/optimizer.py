"""The learning rate and the update rule. Each weight is treated by its declared role, never by its array's rank."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import optax
from jax import Array

from jaxtrain.config import Config
from jaxtrain.families.registry import blueprint_of, trained_matching
from jaxtrain.model.weights import Weight, Weights
from jaxtrain.settings.rate_warnings import warmup_steps
from jaxtrain.settings.training import OptimizerConfig
from jaxtrain.step.narrow_moments import with_bf16_moments

WeightShapes = dict[str, jax.ShapeDtypeStruct]

DECAYED_ROLES = ("embedding", "matrix", "expert", "router", "adapter")
MUON_ROLES = ("matrix", "expert")
# The typical size of an entry of AdamW's update. Muon is scaled to it, so that one learning rate suits both.
ADAMW_UPDATE_RMS = 0.2


def learning_rate(optimizer: OptimizerConfig, step: int, total_steps: int) -> float:
    """For a step counted from 1. It is an argument of the compiled step, so changing it compiles nothing."""
    warmup = warmup_steps(optimizer, total_steps)
    if step <= warmup:
        return optimizer.lr * step / warmup
    if optimizer.schedule == "constant":
        return optimizer.lr
    # The fall starts on the step after the peak; without a warm-up, the first step is the peak.
    peak = max(warmup, 1)
    if optimizer.schedule == "cosine":
        fallen = min(1.0, (step - peak) / (optimizer.decay_steps or max(total_steps - peak, 1)))
        left = (1 + math.cos(math.pi * fallen)) / 2
    else:
        left = min(1.0, max(0.0, (total_steps - step) / (optimizer.decay_steps or max(total_steps // 5, 1))))
    final = optimizer.lr / 10 if optimizer.final_lr is None else optimizer.final_lr
    return final + (optimizer.lr - final) * left


def mirrored_weight(path: Sequence[Any], leaf: jax.ShapeDtypeStruct, weights: WeightShapes) -> str | None:
    """The weight that a leaf is sharded and padded like: one named on its path, with the same one-device shape."""
    names = (getattr(entry, "key", None) for entry in reversed(path))
    return next((name for name in names if name in weights and weights[name].shape == leaf.shape), None)


class BuiltInOptimizer:
    """AdamW or Muon. Both leave padding at zero by themselves. `shapes` are those of the weights that train."""

    def __init__(self, config: Config, shapes: WeightShapes) -> None:
        self._rule, self._shapes = _update_rule(config, list(shapes)), shapes

    @property
    def state_shapes(self) -> optax.OptState:
        """In the one-device form."""
        return jax.eval_shape(self._rule.init, self._shapes)

    def init(self, weights: Weights) -> optax.OptState:
        return self._rule.init(weights)

    def update(
        self, gradients: Weights, state: optax.OptState, weights: Weights, lr: Array
    ) -> tuple[Weights, optax.OptState]:
        """What to add to the weights, and the next state."""
        directions, state = self._rule.update(gradients, state, weights)
        return optax.tree.scale(-lr, directions), state


def _update_rule(config: Config, trained: list[str]) -> optax.GradientTransformation:
    """From a clipped gradient to the direction that the weights move against, per unit of learning rate."""
    settings, declared = config.optimizer, blueprint_of(config.model, config.tuning).weights
    weights = {name: declared[name] for name in trained}
    direction = optax.scale_by_adam(settings.b1, settings.b2, settings.eps / config.model.mup_width)
    if settings.name == "muon":
        labels = {name: "muon" if weight.role in MUON_ROLES else "adam" for name, weight in weights.items()}
        direction = optax.partition({"muon": _muon(weights), "adam": direction}, labels)
    spared = trained_matching("optimizer.no_decay", settings.no_decay, config.model, config.tuning)
    decayed = {name: weight.role in DECAYED_ROLES and name not in spared for name, weight in weights.items()}
    # Muon's updates are orthogonal, so their spectral norm grows only with the root of the width.
    by_width = {
        name: math.sqrt(it.rate) if settings.name == "muon" and it.role in MUON_ROLES else it.rate
        for name, it in weights.items()
    }
    # muP's factors come before the decay, so that a weight decays by the same share at every width.
    decay = optax.add_decayed_weights(settings.weight_decay, decayed)
    rule = optax.chain(direction, _times(by_width), decay, _times(_lr_scales(config)))
    return with_bf16_moments(rule) if settings.moments == "bf16" else rule


def _lr_scales(config: Config) -> dict[str, float]:
    factors: dict[str, float] = {}
    for pattern, factor in config.optimizer.lr_scales:
        names = trained_matching("optimizer.lr_scales", [pattern], config.model, config.tuning)
        factors |= {name: factors.get(name, 1) * factor for name in names}
    return factors


def _times(factors: dict[str, float]) -> optax.GradientTransformation:
    def scaled(updates: Any, _: optax.Params | None) -> optax.Updates:
        return {name: it if factors.get(name, 1) == 1 else it * factors[name] for name, it in updates.items()}

    return optax.stateless(scaled)


def _muon(weights: dict[str, Weight]) -> optax.GradientTransformation:
    def last_two_axes(updates: optax.Updates) -> optax.Updates:
        return jax.tree.map(lambda x: optax.contrib.MuonDimensionNumbers(x.ndim - 2, x.ndim - 1), updates)

    def match_adamw(updates: optax.Updates, _: optax.Params | None) -> optax.Updates:
        # By the true shape: ZeRO's padding stays zero through the orthogonalisation, and must not count here either.
        return jax.tree.map_with_path(
            lambda path, x: x * ADAMW_UPDATE_RMS * math.sqrt(max(weights[path[-1].key].shape[-2:])), updates
        )

    muon = optax.contrib.scale_by_muon(weight_dimension_numbers=last_two_axes)
    # This unrolls Newton-Schulz. The compiler puts collectives in it, which `parallel.ordering` could not order.
    unrolled = optax.GradientTransformation(muon.init, jax.disable_jit()(muon.update))
    return optax.chain(unrolled, optax.stateless(match_adamw))
