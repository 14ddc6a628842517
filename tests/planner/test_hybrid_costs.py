"""The planner on models with rounds of layers, a wide stream, several tables and recurrences."""

import math

import pytest

from jaxtrain import planner
from jaxtrain.analysis.counting import equations
from jaxtrain.config import load_config, resolve
from jaxtrain.parallel.layout import Layout
from jaxtrain.parallel.pipeline.costs import chunk_loads
from jaxtrain.parallel.pipeline.stages import deal_layers
from jaxtrain.parallel.traced.flops import layer_loads
from jaxtrain.planner.candidates import Space
from jaxtrain.step.program import StepProgram
from tests.families import hybrids  # noqa: F401
from tests.planner.test_stated_traffic import assert_is_as_stated

PLOVER, OWN_ENDS = "model.family=plover model.layers=11", "model.family=own-ends model.layers=7"


def config_of(settings, mesh=None):
    return load_config(*settings.split(), mesh=mesh)


@pytest.mark.slow
@pytest.mark.sampled(every=3)
@pytest.mark.parametrize(
    ("mesh", "settings"),
    [
        ("cp=2,pp=3", f"{PLOVER} parallel.zero=3"),
        ("cp=2", f"{PLOVER} train.recompute=full"),
        ("cp=2,tp=2", f"{PLOVER} train.recompute=selective"),
        ("dp=2,tp=2,pp=2", f"{OWN_ENDS} parallel.zero=3"),
        ("tp=4,pp=2", f"{PLOVER} parallel.schedule=zero_bubble"),
        ("dp=2,pp=4", f"{PLOVER} parallel.zero=3 parallel.schedule=interleaved"),
        ("cp=2,pp=4", f"{PLOVER} parallel.zero=3 parallel.schedule=dualpipe_v"),
        ("cp=2", f"{PLOVER} train.recompute_layers=4"),
        ("dp=2,pp=2", f"{OWN_ENDS} parallel.zero=2 model.tied=true"),
        ("dp=2,pp=4", "model.layers=6 parallel.zero=3 parallel.schedule=interleaved"),
    ],
)
def test_traffic_flops_and_weights_are_those_of_the_traced_step(mesh, settings):
    config, counted = assert_is_as_stated(mesh, settings)
    predicted, entries = planner.predict(config), (math.prod(it.shard_shape) for it in Layout(config).splits.values())
    assert predicted.flops == pytest.approx(counted.flops, rel=0.005)
    assert predicted.memory["master_weights"] == 4 * sum(entries)


@pytest.mark.slow
def test_a_recurrence_holds_its_state_at_every_token_in_backward():
    config = resolve(config_of(f"{PLOVER} model.pattern=R model.layers=1 model.head_dim=64 train.micro_batch=4"))
    jaxpr = StepProgram(config).trace_step().jaxpr
    scans = (eqn for eqn, _ in equations(jaxpr) if eqn.primitive.name == "scan")
    along_rows = (eqn for eqn in scans if eqn.params["length"] == config.data.seq_len)
    stacked = max(sum(var.aval.size * var.aval.dtype.itemsize for var in eqn.outvars) for eqn in along_rows)
    assert stacked <= planner.predict(config).memory["buffers"] <= 1.3 * stacked


def test_a_stage_with_costlier_layers_lengthens_the_bubble():
    def config(pattern):
        return resolve(config_of(f"{PLOVER} model.layers=4 model.pattern={pattern} data.seq_len=4096", "pp=2"))

    even, uneven = config("RARA"), config("RRAA")
    dealt = deal_layers(uneven.model.layers, "1f1b", 2, 1)
    first, second = chunk_loads(layer_loads(uneven.model, None, 4096), dealt)[:, 0]
    assert first + second == pytest.approx(4) and second > 2 * first
    times = [planner.predict(it).time for it in (even, uneven)]
    assert times[1]["compute"] == pytest.approx(times[0]["compute"], rel=1e-3)
    assert times[1]["idle"] > 2 * times[0]["idle"]


@pytest.mark.slow
def test_the_search_leaves_out_a_cp_that_does_not_divide_the_recurring_heads():
    config = config_of(f"{PLOVER} model.layers=2 train.global_batch=1")
    assert {(mesh.tp, mesh.cp) for mesh in Space(config, 8, {"pp": 2}).meshes} == {(1, 4), (2, 2), (4, 1)}
    found = planner.plan(config, 8, top=20)
    assert all(4 % (row.config.mesh.tp * row.config.mesh.cp) == 0 for row in found.rows)
    assert any(row.config.mesh.cp > 1 for row in found.rows)
    assert "ops.recur" in " ".join(found.ruled_out)
