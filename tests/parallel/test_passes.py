"""Recomputation, and the split of backward."""

import jax.numpy as jnp
import pytest

from jaxtrain.families.registry import blueprint_of
from jaxtrain.kernels.blockwise_attention import block_size
from jaxtrain.parallel.traced.flops import hardware_flops_per_token, layer_weights_per_token, model_flops_per_token
from jaxtrain.parallel.traced.layer_costs import trace_costs
from tests.layouts import assert_matches, counts_of, small_config, temp_bytes


def flops_per_token(config):
    return counts_of(config).flops * config.mesh.devices / (config.train.global_batch * config.data.seq_len)


@pytest.mark.parametrize("recompute", ["none", "selective", "widening", "full"])
def test_the_step_runs_exactly_the_flops_that_hfu_counts(recompute):
    config = small_config("dp=1", f"train.recompute={recompute} data.seq_len=512 model.mlp=48")
    # The blocks on the diagonal are computed whole.
    keys_per_query = (512 + block_size(512)) / 2
    assert flops_per_token(config) == pytest.approx(hardware_flops_per_token(config.model, keys_per_query, recompute))


def test_mfu_counts_no_look_up_masked_attention_or_idle_expert():
    model = small_config("dp=1", "model.experts=8 model.top_k=2 model.vocab=100000").model
    attention, router, active_experts = 32 * (32 + 16 + 16 + 32), 32 * 8, 2 * 3 * 32 * 24
    assert layer_weights_per_token(model) == 2 * (attention + router + active_experts)
    assert model_flops_per_token(model, 8.5) == 6 * (layer_weights_per_token(model) + 32e5) + 12 * 2 * 32 * 8.5


@pytest.mark.parametrize("recompute", ["none", "full"])
@pytest.mark.parametrize("schedule", ["zero_bubble", "dualpipe_v"])
def test_splitting_backward_adds_no_flops(schedule, recompute):
    settings = f"model.layers=4 model.vocab=64 train.recompute={recompute}"
    split = flops_per_token(small_config("pp=2,tp=2", f"{settings} parallel.schedule={schedule}"))
    assert split == pytest.approx(flops_per_token(small_config("dp=1", settings)), rel=1e-4)


@pytest.mark.slow
def test_recomputation_trades_memory_in_order():
    settings = "model.layers=32 model.mlp=128 data.seq_len=256"
    none, selective, full = (
        temp_bytes(small_config("dp=1", f"{settings} train.recompute={mode}")) for mode in ("none", "selective", "full")
    )
    assert selective < 0.75 * none
    assert full < 0.15 * none


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "settings"),
    [
        ("dp=2,tp=2", "parallel.zero=3 model.layers=3 train.recompute=full"),
        ("pp=2,cp=2", "parallel.schedule=dualpipe_v model.layers=7 train.recompute=selective model.experts=4"),
    ],
)
@pytest.mark.sampled(every=2)
def test_recomputing_only_some_layers_changes_no_gradient(mesh, settings):
    assert_matches(small_config(mesh, f"{settings} train.recompute_layers=1"))


@pytest.mark.slow
def test_each_layer_that_is_recomputed_costs_its_flops_and_frees_its_memory():
    model = "model.layers=16 model.mlp=128 data.seq_len=128"
    modes = ("", "train.recompute_layers=4", "train.recompute=full")
    for measure, tolerance in ((flops_per_token, 1e-6), (temp_bytes, 0.1)):
        none, some, full = (measure(small_config("dp=1", f"{model} {mode}")) for mode in modes)
        assert some == pytest.approx(0.75 * none + 0.25 * full, rel=tolerance)


def test_a_split_backward_defers_only_the_operands_of_its_matmuls():
    blueprint = blueprint_of(small_config().model)
    costs = trace_costs(blueprint, blueprint.groups[0], 1, jnp.bfloat16).by_recompute
    inputs, output_gradients = 32 + 32 + 32 + 24, (32 + 16 + 16) + 32 + 2 * 24 + 32
    assert {mode.deferred.per_token for mode in costs.values()} == {2 * (inputs + output_gradients)}


def test_each_part_that_is_recomputed_costs_its_matmuls_and_frees_their_results():
    blueprint = blueprint_of(small_config("dp=1", "model.experts=4 model.head_dim=16").model)
    costs = trace_costs(blueprint, blueprint.groups[0], 1, jnp.bfloat16).by_recompute
    selective, widening, experts = (costs[name] for name in ("selective", "widening", "experts"))
    queries_keys_values, gate_and_up = 64 + 32 + 32, 2 * 24
    assert selective.saved.per_token - widening.saved.per_token == 2 * queries_keys_values
    assert widening.backward.flops.per_token - selective.backward.flops.per_token == 2 * 32 * queries_keys_values
    assert widening.saved.per_row >= 2 * gate_and_up and experts.saved.per_row == 0
    assert experts.backward.flops.per_row - widening.backward.flops.per_row == 2 * 32 * gate_and_up
    assert experts.backward.attention_forward == 0
