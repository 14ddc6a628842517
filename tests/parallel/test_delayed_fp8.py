"""FP8 with scales from earlier steps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxtrain.parallel.tensor import delayed_fp8
from jaxtrain.step.program import StepProgram
from tests.layouts import awkward_batch, place_weights, placed, random_weights, small_config
from tests.parallel.test_pipeline import unwritten_memory_holds_nan  # noqa: F401

# The inputs of a layer's four ends of blocks, and the gradients of its seven matmuls' results.
SITES_IN_USE = 11


def steps(mesh, settings, count=2):
    """At a learning rate of 0. The second step has the first one's ranges."""
    config = small_config(mesh, f"train.precision=fp8 model.layers=3 optimizer.b1=0 {settings}")
    program, norms = StepProgram(config), []
    state = program.init_state(place_weights(program, random_weights(config)))
    for _ in range(count):
        state, metrics = program.step(state, placed(program, awkward_batch(config)), 0.0)
        norms.append(float(metrics["grad_norm"]))
    gradient = program.placement.to_portable("layers.mlp.up", state.optimizer[0].mu["layers.mlp.up"])
    return np.asarray(gradient), norms, state.fp8_ranges


@pytest.mark.slow
@pytest.mark.usefixtures("every_collective_is_paired")
def test_the_ranges_are_the_same_on_every_layout_and_round_as_the_values_own_do():
    own, (own_norm,), _ = steps("dp=1", "", count=1)
    alone, norms, ranges = steps("dp=1", "train.fp8_scaling=delayed")
    assert ((ranges > delayed_fp8.NONE) == (np.arange(delayed_fp8.SITES) < SITES_IN_USE)).all()
    assert norms == pytest.approx([own_norm] * 2, rel=0.02)
    layout = "parallel.tp_overlap=true train.micro_batch=2 parallel.schedule=zero_bubble train.recompute=selective"
    spread, _, spread_ranges = steps("dp=2,tp=2,pp=2", f"train.fp8_scaling=delayed {layout}")
    # A largest value next to a power of two may fall on either side of it.
    differences = np.abs(np.ceil(spread_ranges[:, :SITES_IN_USE]) - np.ceil(ranges[:, :SITES_IN_USE]))
    assert differences.max() <= 1 and differences.mean() < 0.2
    assert np.linalg.norm(alone - own) < 0.15 * np.linalg.norm(own)
    assert np.linalg.norm(spread - own) < 0.3 * np.linalg.norm(own)


def one_projection(ranges, x):
    def project(probe):
        projections = delayed_fp8.DelayedFp8(ranges=ranges).of_layer(0, probe, jnp.float32(1))
        return projections.project_and_scatter(x, jnp.eye(4, dtype=x.dtype))

    out, pull_back = jax.vjp(project, jnp.zeros(delayed_fp8.DelayedFp8.probe.shape))
    return out.ravel().tolist(), pull_back(jnp.ones_like(out))[0][None]


def test_a_value_beyond_its_range_is_clipped_once_and_the_range_then_falls_slowly():
    x, ranges = jnp.array([[[1, 3, -5120, 16]]], jnp.bfloat16), delayed_fp8.first_ranges(1)
    out, counts = one_projection(ranges, x)
    assert out == [1, 3, -448, 16] and delayed_fp8.are_finite(counts)
    ranges = delayed_fp8.next_ranges(ranges, counts)
    assert one_projection(ranges, x)[0] == [1, 3, -5120, 16]
    assert delayed_fp8.next_ranges(ranges, one_projection(ranges, x / 1024)[1])[0, 0] == 13 - delayed_fp8.FALL


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_an_operand_that_is_not_finite_is_reported(bad):
    x = jnp.array([[[1, bad, 0, 0]]], jnp.bfloat16)
    assert not delayed_fp8.are_finite(one_projection(delayed_fp8.first_ranges(1), x)[1])
