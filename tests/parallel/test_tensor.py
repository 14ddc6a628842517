import jax
import numpy as np
import pytest

from jaxtrain.parallel.executor import cpu_collectives
from jaxtrain.step.program import StepProgram
from tests.layouts import assert_matches, bodies, small_config, temp_bytes

LONG = "model.layers=8 model.hidden=64 model.heads=8 model.kv_heads=8 model.mlp=256 train.global_batch=1"


def test_one_key_value_head_and_an_odd_vocabulary_on_four_ranks():
    assert_matches(small_config("tp=4", "model.kv_heads=1 model.vocab=257 model.qk_norm=true"))


@pytest.mark.slow
def test_ranks_whose_whole_vocabulary_is_padding():
    assert_matches(small_config("tp=4", "model.vocab=2 model.tied=true"))


@pytest.mark.parametrize("settings", ["train.precision=bf16", "train.precision=fp8", "lora.rank=2", "model.experts=4"])
def test_activations_travel_along_their_first_dimension(settings, monkeypatch):
    """Along any other, XLA's GPU compiler transposes every stack of them, such as a pipeline's inbox."""
    monkeypatch.setattr(cpu_collectives, "faster_form", lambda eqn: None)  # It would hide what a GPU is given.
    traced = StepProgram(small_config("tp=2,pp=2", f"train.micro_batch=2 {settings}")).trace_step().jaxpr.jaxpr
    dimensions = {
        eqn.params[name]
        for body in bodies(traced)
        for eqn in body
        for name in ("all_gather_dimension", "scatter_dimension")
        if name in eqn.params and eqn.params["axis_name"] == ("tp",)
    }
    assert dimensions == {0}


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["dp=3,tp=2", "pp=3,tp=4"])
def test_initial_weights_are_the_same_on_every_mesh(mesh):
    def initial(mesh, settings=""):
        program = StepProgram(small_config(mesh, f"model.vocab=257 model.layers=4 train.global_batch=6 {settings}"))
        weights = program.init_state().weights
        portable = {name: program.placement.to_portable(name, weight) for name, weight in weights.items()}
        for name, weight in weights.items():
            np.testing.assert_array_equal(program.placement.from_portable(name, portable[name]), weight)
        return jax.device_get(portable)

    alone = initial("dp=1")
    for name, weight in initial(mesh, "parallel.schedule=dualpipe_v").items():
        np.testing.assert_allclose(weight, alone[name], rtol=1e-6)
    assert alone["embed"].shape == (257, 32)
    assert not np.array_equal(*alone["layers.mlp.up"][:2])
    assert not np.array_equal(alone["layers.mlp.up"], alone["layers.mlp.gate"])


@pytest.mark.slow
def test_activations_shrink_with_tp():
    one, four = (temp_bytes(small_config(f"tp={tp}", f"{LONG} data.seq_len=1024")) for tp in (1, 4))
    assert four < 0.3 * one


@pytest.mark.slow
def test_memory_grows_linearly_with_the_sequence():
    short, long = (temp_bytes(small_config("tp=1", f"{LONG} data.seq_len={length}")) for length in (1024, 16384))
    assert long == pytest.approx(16 * short, rel=0.15)


@pytest.mark.slow
def test_all_logits_never_exist_at_once():
    config = small_config("tp=1", "model.vocab=8192 data.seq_len=1024")
    assert temp_bytes(config) < 4 * 8 * 1024 * 8192 / 4
