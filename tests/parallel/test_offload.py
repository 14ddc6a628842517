import jax
import numpy as np
import pytest

from jaxtrain.config import load_config
from jaxtrain.engine.loop import train
from jaxtrain.step.program import StepProgram
from tests.layouts import assert_matches, small_config, stacks_of
from tests.training import SMALL, column


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "settings"),
    [
        ("dp=1", "model.layers=3 train.recompute_layers=1 train.micro_batch=4"),
        ("dp=2,tp=2,pp=2", "model.layers=5 parallel.zero=3 parallel.schedule=zero_bubble train.recompute=selective"),
        ("cp=2,pp=2,ep=2", "model.layers=3 model.experts=4 train.recompute=full train.micro_batch=2"),
    ],
)
def test_activations_on_the_host_give_the_same_gradients(mesh, settings):
    assert_matches(small_config(mesh, f"{settings} train.offload=activations"))


def on_host(config):
    """The last dimensions of the buffers that a step keeps on the host."""
    avals = stacks_of(StepProgram(config))
    return sorted(aval.size // aval.shape[0] for aval in avals if aval.memory_space == jax.memory.Space.Host)


def test_only_what_is_no_wider_than_the_model_goes_to_the_host():
    settings, tokens = "model.mlp=64 train.offload=activations", 8 * 16
    assert on_host(small_config(settings=f"{settings} train.recompute=full")) == [tokens * 32]
    selective = on_host(small_config(settings=f"{settings} train.recompute=selective"))
    # The input, q, attention's output and the block's; k and v; and the log-sum-exp of 4 heads.
    assert selective == [tokens * width for width in (4, 16, 16, 32, 32, 32, 32)]
    assert on_host(small_config(settings="train.offload=optimizer")) == []


def test_the_optimizers_state_waits_on_the_host_and_the_weights_do_not():
    state = StepProgram(small_config("dp=2", "train.offload=optimizer")).init_state()
    assert {leaf.sharding.memory_kind for leaf in jax.tree.leaves(state.optimizer) if leaf.ndim} == {"pinned_host"}
    assert {leaf.sharding.memory_kind for leaf in state.weights.values()} == {"device"}


@pytest.mark.slow
def test_an_offloaded_run_is_saved_and_resumes_to_the_same_losses(tmp_path):
    train(load_config(*SMALL), tmp_path / "plain", quiet=True)
    train(load_config(*SMALL, "train.steps=2", "train.offload=both", mesh="dp=2"), tmp_path / "run", quiet=True)
    train(load_config(*SMALL, "train.offload=optimizer", mesh="pp=3"), tmp_path / "run", quiet=True)
    np.testing.assert_allclose(column(tmp_path / "run", "loss"), column(tmp_path / "plain", "loss"), rtol=1e-5)
