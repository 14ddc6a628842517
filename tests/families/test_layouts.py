"""A family from outside the package gets every layout and the planner, with no edit to the package."""

import jax
import numpy as np
import pytest

from jaxtrain import planner
from jaxtrain.analysis.counting import count
from jaxtrain.parallel.layout import Layout
from jaxtrain.parallel.traced.flops import hardware_flops_per_token
from jaxtrain.schedules import NAMES
from jaxtrain.step.program import StepProgram
from tests.families import own  # noqa: F401  (It registers them.)
from tests.layouts import assert_matches, awkward_batch, counts_of, placed, random_weights, small_config
from tests.parallel.test_pipeline import unwritten_memory_holds_nan  # noqa: F401
from tests.planner.random_layouts import random_layout
from tests.reference_model import LOGITS, as_tensors, with_tensors
from tests.sampled import logits_of

HERON = "model.family=heron model.local_window=5"
DENSE_FIRST = "model.family=dense-first model.experts=4 model.balance_loss=0.1"
EVERY_OPTION = "model.family=every-option"


@pytest.mark.slow
@pytest.mark.parametrize("schedule", NAMES)
@pytest.mark.sampled(every=6)
def test_the_example_matches_on_five_axes_under_every_schedule(schedule):
    index = NAMES.index(schedule)
    layout = f"parallel.context={['ring', 'all_gather', 'ulysses'][index % 3]} parallel.zero={index % 4}"
    settings = f"{HERON} model.experts=4 model.layers=5 {layout} parallel.schedule={schedule}"
    assert_matches(small_config("dp=2,tp=2,cp=2,pp=2,ep=2", settings))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "settings"),
    [
        ("dp=1", "train.recompute=full"),
        ("dp=3,tp=4", "train.global_batch=6 parallel.zero=3 model.tied=true"),
        ("cp=4,pp=2", "parallel.schedule=zero_bubble"),
    ],
)
@pytest.mark.sampled(every=3)
def test_every_option_matches(mesh, settings):
    assert_matches(small_config(mesh, f"{EVERY_OPTION} {settings}"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "dense", "settings"),
    [
        ("dp=2", 2, "parallel.zero=3"),
        ("pp=2", 1, "parallel.zero=0"),  # The stages' edge comes after the change,
        ("pp=2,dp=2", 2, "parallel.zero=3 parallel.schedule=zero_bubble"),  # at it,
        ("pp=2,ep=2", 3, "parallel.zero=2 train.recompute=full"),  # and before it.
        ("pp=2,dp=2", 3, "parallel.zero=3 parallel.schedule=dualpipe_v model.layers=7"),
        ("dp=2,tp=2,cp=2,pp=2,ep=2", 1, "parallel.zero=3 parallel.schedule=interleaved model.layers=5"),
    ],
)
@pytest.mark.sampled(every=6)
def test_dense_layers_before_expert_layers_match(mesh, dense, settings):
    assert_matches(small_config(mesh, f"{DENSE_FIRST} model.layers=4 model.dense_layers={dense} {settings}"))


def test_only_the_chunks_that_hold_a_group_have_slots_for_it():
    settings = f"{DENSE_FIRST} model.layers=8 model.dense_layers=3 parallel.schedule=interleaved"
    slots = Layout(small_config("pp=2", settings)).layer_slots
    assert slots["dense"].layers.tolist() == [[[0, 1]], [[2, -1]]]
    assert slots["layers"].layers.tolist() == [[[-1, -1], [4, 5]], [[3, -1], [6, 7]]]


@pytest.mark.slow
@pytest.mark.parametrize("family", [DENSE_FIRST, EVERY_OPTION])
def test_the_seed_gives_the_same_weights_on_any_mesh(family):
    def seeded(mesh, settings):
        program = StepProgram(small_config(mesh, f"{family} model.layers=3 {settings}"))
        return jax.jit(
            lambda: {n: program.placement.strip(n, w) for n, w in program.placement.initial_weights(0).items()}
        )()

    alone, split = seeded("dp=1", ""), seeded("dp=3,pp=2", "train.global_batch=6 parallel.schedule=interleaved")
    for name, values in alone.items():
        np.testing.assert_array_equal(values, split[name])
    if family == EVERY_OPTION:
        kernels = np.asarray(alone["layers.narrow.kernel"])  # Flax's own initialiser, drawn anew for each layer.
        assert kernels.std() == pytest.approx(32**-0.5, rel=0.1) and not np.array_equal(*kernels[:2])


def test_zero_splits_a_matrix_that_has_no_hidden_axis():
    splits = Layout(small_config("dp=2", EVERY_OPTION)).splits
    assert (splits["layers.v"].shard_shape, splits["layers.narrow.kernel"].shard_shape) == ((2, 5, 12), (2, 16, 10))


def test_an_unmarked_matmul_is_not_run_twice():
    none, selective = (
        counts_of(small_config("dp=1", f"{EVERY_OPTION} train.recompute={mode}")) for mode in ("none", "selective")
    )
    model, layer = small_config("dp=1", EVERY_OPTION).model, 32 * (10 + 32 + 16 + 24) + 10 * (10 + 12)
    attention = 2 * 4 * 16 * (4 * 8 + 3 * 6)  # The row is one block, which is computed whole.
    assert none.flops == selective.flops == 8 * 16 * (2 * (6 * layer + attention) + 6 * 67 * 32)
    assert hardware_flops_per_token(model, 16, "none") == none.flops / (8 * 16)


@pytest.mark.slow
def test_a_layers_report_is_logged_as_a_mean_per_token():
    config = small_config("tp=2,cp=2", EVERY_OPTION)
    program, batch = StepProgram(config), awkward_batch(config)
    weights = program.init_weights()
    whole = {name: np.asarray(program.placement.to_portable(name, weight)) for name, weight in weights.items()}
    reports = LOGITS["every-option"](config.model, as_tensors(whole), with_tensors(batch))[1]
    expected = sum(report["extra_loss"].item() for report in reports) / 0.1
    assert program.gradients(weights, placed(program, batch))[1]["reports"]["spread"] == pytest.approx(
        expected, rel=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", [HERON, f"{DENSE_FIRST} model.layers=3", EVERY_OPTION, "model.sliding_window=5"])
def test_decoding_a_token_at_a_time_gives_the_logits_of_the_whole_row(family):
    config = small_config("dp=1", family)
    weights = random_weights(config)
    ids = np.random.default_rng(0).integers(0, 67, (1, 16))
    row = with_tensors({"inputs": ids, "positions": np.arange(16)[None], "segments": np.ones_like(ids)})
    expected = LOGITS[config.model.family](config.model, as_tensors(weights), row)[0].detach().numpy()
    np.testing.assert_allclose(logits_of(config.model, weights, ids, by_token=True), expected, atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    "family", [{"family": "heron", "local_window": 100}, {"family": "dense-first", "experts": 4}], ids=str
)
@pytest.mark.sampled(every=3)
def test_the_planner_agrees_with_the_traced_step_as_closely_as_on_llama(family, seed):
    config = random_layout(seed, family)
    counted, predicted = count(StepProgram(config).trace_step().jaxpr), planner.predict(config)
    entries = sum(np.prod(split.shard_shape) for split in Layout(config).splits.values())
    assert predicted.memory["master_weights"] == 4 * entries
    assert predicted.flops == pytest.approx(counted.flops, rel=0.05)
    moved = sum(entry.bytes for entry in counted.collectives)
    assert predicted.collective_bytes == pytest.approx(moved, rel=0.05)
