import numpy as np
import pytest

from jaxtrain.engine.verification import compare
from jaxtrain.step.program import StepProgram
from tests.layouts import (
    answer_of,
    assert_matches,
    awkward_batch,
    counts_of,
    place_weights,
    placed,
    random_weights,
    small_config,
    state_bytes,
)
from tests.parallel.test_pipeline import unwritten_memory_holds_nan  # noqa: F401
from tests.reference_model import as_tensors, forward, reference_answer

BALANCED = "model.experts=8 model.balance_loss=0.1 model.router_z_loss=0.01"
DEEPSEEK = "model.router=sigmoid model.expert_groups=4 model.top_groups=2 model.top_k=3 model.shared_experts=2"


def test_experts_on_one_device():
    assert_matches(small_config("dp=1", f"{BALANCED} model.normalize_top_k=false train.micro_batch=2"))


@pytest.mark.slow
def test_more_padding_changes_neither_the_balance_loss_nor_its_gradient():
    config = small_config("dp=1", f"{BALANCED} model.layers=1")
    wider = small_config("ep=2", f"{BALANCED} model.layers=1 data.seq_len=32 train.global_batch=12")
    batch, weights, program = awkward_batch(config), random_weights(config), StepProgram(wider)
    padded = {
        key: np.pad(rows, ((0, 4), (0, 16)), constant_values=-100 * (key == "targets")) for key, rows in batch.items()
    }
    verification = compare("ep=2", answer_of(program, padded, weights), reference_answer(config.model, weights, batch))
    assert verification.ok, str(verification)
    reports = program.gradients(place_weights(program, weights), placed(program, padded))[1]["reports"]
    expected = forward(config.model, as_tensors(weights), batch)[2]
    for loss in ("balance_loss", "router_z_loss"):
        assert reports[loss] == pytest.approx(expected[loss].item(), rel=1e-5)


@pytest.mark.slow
def test_deepseek_routing_across_ranks():
    assert_matches(small_config("ep=2,tp=2", f"{BALANCED} {DEEPSEEK} model.router_scale=2.5 train.recompute=full"))


@pytest.mark.slow
def test_no_token_is_dropped_when_all_choose_one_expert():
    config = small_config("ep=4", f"{BALANCED} model.top_k=1 model.normalize_top_k=false")
    program, batch, weights = StepProgram(config), awkward_batch(config), random_weights(config)
    for bias in (0, 10):
        weights["layers.mlp.balance_bias"][:, 5] = bias
        found = answer_of(program, batch, weights)
        verification = compare("ep=4", found, reference_answer(config.model, weights, batch))
        assert verification.ok, str(verification)
    per_expert = np.abs(found.gradients["layers.mlp.experts.up"]).sum((0, 2, 3))
    assert np.flatnonzero(per_expert).tolist() == [5]


@pytest.mark.slow
def test_routing_is_reported_in_layer_order_and_the_bias_moves_against_the_load():
    settings = f"{BALANCED} model.balance_bias_rate=0.01 model.layers=3 parallel.schedule=interleaved"
    config = small_config("pp=2,tp=2", settings)
    program, batch, weights = StepProgram(config), awkward_batch(config), random_weights(config)
    state, metrics = program.step(program.init_state(place_weights(program, weights)), placed(program, batch), 1e-3)
    expected = forward(config.model, as_tensors(weights), batch)[2]
    load, name = np.stack(expected["expert_load"]), "layers.mlp.balance_bias"
    np.testing.assert_array_equal(metrics["reports"]["expert_load"], load)
    for loss in ("balance_loss", "router_z_loss"):
        assert metrics["reports"][loss] == pytest.approx(expected[loss].item(), rel=1e-5)
    moved = program.placement.to_portable(name, state.weights[name]) - weights[name]
    np.testing.assert_allclose(moved, 0.01 * np.sign(load.mean(1, keepdims=True) - load), atol=1e-7)


@pytest.mark.slow
def test_expert_state_falls_as_one_over_ep():
    config = small_config("ep=4", "model.experts=8 parallel.zero=0 model.layers=1")
    dense = 12 * (2 * 67 * 32 + 32 * 96 + 3 * 32 + 33 * 8)
    assert state_bytes(config) - dense == pytest.approx(12 * 8 * 3 * 32 * 24 / 4, rel=0.001)


@pytest.mark.parametrize("mesh", ["ep=1", "ep=4"])
def test_flops_follow_top_k_and_not_the_number_of_experts(mesh):
    few, many = (counts_of(small_config(mesh, f"model.experts={n} model.mlp=512 data.seq_len=64")) for n in (8, 64))
    assert many.flops < 1.2 * few.flops


@pytest.mark.parametrize(("top_k", "to_each_rank"), [(1, 52), (8, 128)])
def test_a_token_is_sent_once_to_a_rank_whatever_it_chooses_there(top_k, to_each_rank):
    """Of 128 tokens: 1.6 times a quarter, or each of them."""
    config = small_config("ep=4", f"model.experts=8 model.top_k={top_k} data.seq_len=64 parallel.zero=0")
    # Dispatch and combine, in both passes; and its gates and experts, there and back.
    layers, bytes_a_token = 2, 4 * (4 * 32 + 2 * 2 * top_k)
    sent = sum(counts_of(config).bytes(kind, "ep") for kind in ("all_to_all", "all_gather", "reduce_scatter"))
    counts = layers * 2 * 4 * 4 * 4
    assert sent == layers * 4 * to_each_rank * bytes_a_token + counts
