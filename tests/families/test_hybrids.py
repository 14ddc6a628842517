"""Groups in any order, a stream of several values, a family's own two ends, and recurrences."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxtrain.engine.verification import Answer, compare
from jaxtrain.families.registry import blueprint_of
from jaxtrain.parallel.layout import Layout
from jaxtrain.parallel.operations import Tokens, run_layer
from jaxtrain.schedules import NAMES
from jaxtrain.step.program import StepProgram
from tests import reference_model as plain
from tests.families import hybrids
from tests.layouts import (
    answer_of,
    assert_matches,
    awkward_batch,
    place_weights,
    placed,
    program_size,
    random_weights,
    small_config,
    tuned_answer,
)
from tests.sampled import greedy

PLOVER, OWN_ENDS = "model.family=plover model.layers=7", "model.family=own-ends model.layers=5"


def unrolled_answer(config, weights, batch):
    """`jax.grad` of the family's own modules, one after another."""
    alone = StepProgram(small_config("dp=1", f"{PLOVER} model.experts=4"))
    blueprint, methods = alone.layout.blueprint, alone.lineup.for_layers(alone.config)
    tokens = Tokens.of(batch["positions"], batch["segments"], True, 1 / (batch["segments"] > 0).sum())
    layers = sorted((layer, row, group) for group in blueprint.groups for row, layer in enumerate(group.layers))

    def objective(weights):
        x, extra = weights["embed"][batch["inputs"]], 0
        stream = {"x": x, "values": jnp.zeros((*x.shape[:2], config.model.kv_heads * config.model.head_dim))}
        for layer, row, group in layers:
            own = {name: weights[name][row] for name in group.layer.names}
            (stream, added), _ = run_layer(group, methods, own, layer, tokens, stream)
            extra += added
        logits = blueprint.outer["final_norm"].run(weights, stream) @ weights["head"].T
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"].clip(0))
        loss = losses.mean(where=batch["targets"] >= 0)
        return loss + extra, loss

    gradients, loss = jax.jit(jax.grad(objective, has_aux=True))(weights)
    gradients = {name: np.asarray(gradients[name]) for name in blueprint.trained}
    return Answer(float(loss), float(optax.tree.norm(gradients)), gradients)


@pytest.mark.slow
@pytest.mark.parametrize("schedule", NAMES[::-1])
@pytest.mark.sampled(every=len(NAMES))
def test_the_hybrid_matches_on_five_axes(schedule):
    settings = f"{PLOVER} model.experts=4 parallel.schedule={schedule} parallel.zero=3 train.micro_batch=1"
    config = small_config("dp=2,tp=2,cp=2,pp=2,ep=2", settings)
    batch, weights = awkward_batch(config), random_weights(config)
    found = answer_of(StepProgram(config), batch, weights)
    for reference in (tuned_answer, unrolled_answer):
        verification = compare(schedule, found, reference(config, weights, batch))
        assert verification.ok, str(verification)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "settings"),
    [
        ("tp=4,pp=3", f"{PLOVER} parallel.schedule=zero_bubble train.recompute_layers=1 train.offload=activations"),
        ("dp=2,tp=2,pp=2", f"{OWN_ENDS} parallel.zero=3 parallel.schedule=interleaved"),
        ("dp=2", f"{PLOVER} parallel.zero=3 train.recompute=full train.micro_batch=2"),
        ("cp=2,pp=2", f"{OWN_ENDS} lora.rank=2 lora.tokens=3-9 model.tied=true"),
        ("dp=1", f"{PLOVER} train.offload=activations"),
        ("dp=2,cp=4", f"{PLOVER} lora.rank=2 parallel.zero=2"),
        ("tp=2,cp=2", f"{OWN_ENDS} train.freeze=embed.side,odd parallel.zero=1"),
    ],
)
@pytest.mark.sampled(every=3)
def test_other_layouts_match(mesh, settings):
    assert_matches(small_config(mesh, settings))


@pytest.mark.slow
def test_what_each_layer_reports_comes_in_the_order_of_the_layers():
    config = small_config("pp=2", "model.family=plover model.layers=3 model.experts=4")
    program, batch, weights = StepProgram(config), awkward_batch(config), random_weights(config)
    found = program.gradients(place_weights(program, weights), placed(program, batch))[1]["reports"]["expert_load"]
    np.testing.assert_array_equal(
        found, plain.forward(config.model, plain.as_tensors(weights), batch)[2]["expert_load"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("settings", [PLOVER, OWN_ENDS])
def test_greedy_decoding_equals_a_full_forward_pass(settings):
    config = small_config("dp=1", settings)
    weights, prompt = random_weights(config), np.random.default_rng(0).integers(0, 67, 70).tolist()
    drawn = greedy(config.model, weights, prompt, 12)
    ids = np.array([prompt + drawn])
    batch = plain.with_tensors({"inputs": ids, "positions": np.arange(82)[None], "segments": np.ones_like(ids)})
    logits = plain.LOGITS[config.model.family](config.model, plain.as_tensors(weights), batch)[0]
    assert drawn == logits[0, 69:-1].argmax(-1).tolist() and len(set(drawn)) > 3


@pytest.mark.parametrize("stages", [4, 8])
def test_a_stage_holds_little_more_than_its_share_of_three_layers_to_one(stages):
    layout = Layout(small_config(f"pp={stages}", "model.family=plover model.layers=48 model.pattern=RRRA"))
    layers = [split for split in layout.splits.values() if split.weight.stacked]
    held, total = sum(np.prod(it.shard_shape) for it in layers), sum(it.weight.size for it in layers)
    assert 1 <= held / (total / stages) <= {4: 1, 8: 1.2}[stages]


@pytest.mark.slow
def test_the_program_does_not_grow_with_the_layers():
    settings = "model.family=plover model.pattern=RRRA model.layers="
    few, many = (program_size(small_config("pp=2", f"{settings}{layers}")) for layers in (16, 48))
    assert few == many


def test_groups_take_the_layers_that_are_left_in_order():
    blueprint = blueprint_of(small_config("dp=1", OWN_ENDS).model)
    assert list(blueprint.layers_by_group.items()) == [("first", (0,)), ("odd", (1, 3)), ("even", (2, 4))]


def test_the_example_is_short_and_the_package_does_not_name_it():
    assert len((hybrids.EXAMPLES / "hybrid.py").read_text().splitlines()) < 120
    assert not [it for it in (hybrids.EXAMPLES.parent / "jaxtrain").rglob("*.py") if "plover" in it.read_text()]
