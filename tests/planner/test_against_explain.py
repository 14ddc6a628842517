"""The planner's arithmetic against the step that jaxtrain really builds."""

import math

import numpy as np
import pytest

from jaxtrain import planner, schedules
from jaxtrain.analysis.counting import count
from jaxtrain.config import load_config, resolve
from jaxtrain.engine.explanation import explain
from jaxtrain.families.registry import blueprint_of
from jaxtrain.parallel.layout import Layout
from jaxtrain.parallel.pipeline import costs as pipelines
from jaxtrain.planner.costs import tracing
from jaxtrain.step.program import StepProgram
from tests.planner.random_layouts import random_layout

TRACED = range(16)
# What is traced here multiplies the experts' rows in the portable loop, and pads them otherwise than the kernel.
H100 = planner.load_cluster("h100")
WITH_THE_LOOP = H100.model_copy(update={"kernels": H100.kernels.model_copy(update={"has_grouped_matmul": False})})


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 100, 25))
@pytest.mark.sampled(every=4)
def test_master_weights_are_exactly_the_layouts_shards(first):
    for config in map(random_layout, range(first, first + 25)):
        entries = sum(math.prod(split.shard_shape) for split in Layout(config).splits.values())
        assert planner.predict(config).memory["master_weights"] == 4 * entries, config


@pytest.mark.slow
@pytest.mark.parametrize("seed", TRACED)
@pytest.mark.sampled(every=2)
def test_flops_and_collective_bytes_match_the_traced_step(seed):
    config = random_layout(seed)
    counted, predicted = count(StepProgram(config).trace_step().jaxpr), planner.predict(config, WITH_THE_LOOP)
    assert predicted.flops == pytest.approx(counted.flops, rel=0.05)
    assert predicted.collective_bytes == pytest.approx(sum(entry.bytes for entry in counted.collectives), rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.parametrize("train", [{"recompute_layers": 1}, {"precision": "fp8"}], ids=str)
def test_they_match_with_some_layers_recomputed_and_in_fp8(seed, train):
    config = random_layout(seed).replace(train=train, model={"layers": 24})
    counted, predicted = count(StepProgram(config).trace_step().jaxpr), planner.predict(config, WITH_THE_LOOP)
    assert predicted.flops == pytest.approx(counted.flops, rel=0.05)
    assert predicted.collective_bytes == pytest.approx(sum(entry.bytes for entry in counted.collectives), rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize(
    "tuning", [{"lora": {"rank": 4}}, {"train": {"freeze": ["mlp"]}}, {"train": {"objective": "dpo"}}], ids=str
)
def test_they_match_with_adapters_frozen_weights_and_dpo(seed, tuning):
    config = random_layout(seed).replace(**tuning)
    counted, predicted = count(StepProgram(config).trace_step().jaxpr), planner.predict(config, WITH_THE_LOOP)
    assert predicted.flops == pytest.approx(counted.flops, rel=0.05)
    assert predicted.collective_bytes == pytest.approx(sum(entry.bytes for entry in counted.collectives), rel=0.05)


def test_the_traced_layouts_use_every_axis_and_zero_stage():
    configs = [random_layout(seed) for seed in TRACED]
    assert {axis for config in configs for axis, size in config.mesh.sizes.items() if size > 1} == set(
        configs[0].mesh.sizes
    )
    assert {config.parallel.zero for config in configs} == {0, 1, 2, 3}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "settings"),
    [("dp=3,tp=2,pp=2", "model.layers=3 train.global_batch=12"), ("dp=2,ep=2", "model.experts=4 optimizer.name=muon")],
)
def test_state_bytes_match_the_compiler(mesh, settings):
    config = resolve(load_config("data.seq_len=16", *settings.split(), mesh=mesh))
    explained = explain(config).to_json()
    assert planner.predict(config).state_bytes == pytest.approx(explained["memory"]["state_bytes"], rel=0.01)


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("name", schedules.NAMES)
def test_the_closed_forms_match_the_simulator(name, aligned):
    for chunks in {schedules.default_chunks(name), 3 if name in ("interleaved", "zero_bubble") else 0} - {0}:
        for stages, micro_batches in [(2, 4), (2, 7), (3, 9), (4, 8), (5, 15), (8, 24)]:
            table = (name, stages, micro_batches, chunks, aligned)
            assert tuple(pipelines.extrapolated(*table)) == tuple(pipelines.simulated(*table)), table


@pytest.mark.parametrize("name", schedules.NAMES)
def test_the_closed_forms_never_flatter_a_pipeline_that_does_not_fill(name):
    for stages, micro_batches in [(4, 1), (4, 3), (4, 6), (8, 4), (8, 8), (8, 13)]:
        table = (name, stages, micro_batches, schedules.default_chunks(name), False)
        estimate, exact = pipelines.extrapolated(*table), pipelines.simulated(*table)
        assert np.dot(estimate[:3], pipelines.TYPICAL_COSTS) >= 0.98 * np.dot(exact[:3], pipelines.TYPICAL_COSTS)
        assert estimate.activation_slots >= exact.activation_slots, table
        assert estimate.deferred_slots >= exact.deferred_slots, table


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "tp"),
    [
        ("model.heads=32 model.kv_heads=8 model.experts=4 model.qk_norm=true", 4),
        ("model.heads=32 model.kv_heads=2 lora.rank=2", 32),
        ("model.preset=tiny-deepseek model.heads=16 model.kv_heads=16", 8),
    ],
)
def test_costs_derived_from_other_sizes_of_tp_are_the_traced_ones(settings, tp):
    config = load_config(*settings.split())
    blueprint = blueprint_of(config.model, config.tuning)
    traces = tracing.Traces(blueprint, blueprint.groups[-1], "bfloat16", False)
    derived = tracing.derived_figures(traces, tp)
    assert derived is not tracing.traced_figures(traces, tp)
    traced, but_offloadable = tracing.traced_figures(traces, tp), slice(-2)
    np.testing.assert_allclose(derived.costs[but_offloadable], traced.costs[but_offloadable], atol=1e-5)
    np.testing.assert_allclose(derived.products, traced.products, atol=1e-5)
