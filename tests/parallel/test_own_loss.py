"""A per-token loss of the user's own, and `train.z_loss`, against autodiff through whole logits."""

import jax.numpy as jnp
import pytest

from jaxtrain.engine.verification import compare
from jaxtrain.step.program import StepProgram
from tests.layouts import answer_of, awkward_batch, place_weights, placed, random_weights, small_config
from tests.reference_model import as_tensors, forward, reference_answer


def plain(log_prob, log_z):
    return -((1 - log_prob.exp()) ** 2) * log_prob + 0.3 * log_z * log_prob + 0.05 * log_z**2


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["dp=1", "dp=2,tp=2,cp=2,pp=2"])
def test_the_gradient_is_the_losss_and_the_logged_loss_stays_the_cross_entropy(mesh):
    def own(log_prob, log_z):
        return -((1 - jnp.exp(log_prob)) ** 2) * log_prob + 0.3 * log_z * log_prob

    config = small_config(mesh, "train.z_loss=0.05 model.layers=2")
    program, batch, weights = StepProgram(config, loss=own), awkward_batch(config), random_weights(config)
    found = compare(mesh, answer_of(program, batch, weights), reference_answer(config.model, weights, batch, plain))
    assert found.ok, str(found)
    metrics = program.gradients(place_weights(program, weights), placed(program, batch))[1]
    objective = forward(config.model, as_tensors(weights), batch, plain)[1].item()
    assert metrics["means"]["objective"] == pytest.approx(objective, rel=1e-5)
