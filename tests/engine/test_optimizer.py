import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from jaxtrain.settings.training import OptimizerConfig
from jaxtrain.step.narrow_moments import rounded_with_dither
from jaxtrain.step.optimizer import BuiltInOptimizer, learning_rate
from tests.layouts import random_weights, small_config


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"schedule": "constant", "warmup_steps": 4}, {1: 0.25, 4: 1, 100: 1}),
        ({"schedule": "constant", "warmup_steps": 0}, {1: 1}),
        ({"schedule": "cosine"}, {5: 0.5, 10: 1, 55: 0.55, 100: 0.1}),
        ({"schedule": "cosine", "warmup_steps": 0, "final_lr": 0}, {1: 1, 100: 0}),
        ({"schedule": "cosine", "warmup_steps": 10, "decay_steps": 20}, {20: 0.55, 30: 0.1, 100: 0.1}),
        ({"schedule": "wsd", "final_lr": 0}, {10: 1, 80: 1, 90: 0.5, 100: 0}),
        ({"schedule": "wsd", "decay_steps": 10, "final_lr": 0.5}, {90: 1, 95: 0.75, 100: 0.5}),
    ],
)
def test_learning_rates_over_100_steps(settings, expected):
    optimizer = OptimizerConfig(lr=1, **settings)
    assert {step: learning_rate(optimizer, step, 100) for step in expected} == pytest.approx(expected)


def test_a_moment_in_bf16_follows_a_decay_too_slow_for_its_precision():
    def decay(moment, step):
        return rounded_with_dither(0.999 * moment.astype(jnp.float32), step), None

    start = jnp.concatenate([jnp.geomspace(1e-20, 1e3, 500), -jnp.geomspace(1e-20, 1e3, 500)]).astype(jnp.bfloat16)
    end = jax.lax.scan(decay, start, jnp.arange(2000))[0]
    errors = np.float64(end) / np.float64(start) / 0.999**2000 - 1  # Rounded to the nearest, they would be 6.4.
    assert abs(errors.mean()) < 0.01 and abs(errors).max() < 0.1
    assert not rounded_with_dither(jnp.zeros(()), jnp.arange(100)).any()


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_bf16_moments_take_half_the_bytes_and_give_nearly_the_same_updates(name):
    def three_updates(moments):
        optimizer = BuiltInOptimizer(small_config("dp=1", f"optimizer.name={name} optimizer.moments={moments}"), shapes)
        state, update = optimizer.init(weights), jax.jit(optimizer.update)
        for step in range(3):
            updates, state = update(
                jax.tree.map(lambda x, step=step: jnp.sin(x * 9 + step), weights), state, weights, 1.0
            )
        return ravel_pytree(updates)[0], sum(leaf.nbytes for leaf in jax.tree.leaves(state) if leaf.size > 3)

    weights = {name: it for name, it in random_weights(small_config()).items() if name in ("embed", "layers.mlp.up")}
    shapes = jax.eval_shape(lambda: weights)
    (wide, wide_bytes), (narrow, narrow_bytes) = three_updates("fp32"), three_updates("bf16")
    assert narrow_bytes == wide_bytes / 2
    assert 0 < np.linalg.norm(narrow - wide) < 0.02 * np.linalg.norm(wide)
