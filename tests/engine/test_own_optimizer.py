"""A user's Optax optimizer gives what plain Optax gives on one-device arrays, on any layout and across a resume."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxtrain.checkpoints import folders
from jaxtrain.config import load_config, resolve
from jaxtrain.engine.explanation import explain
from jaxtrain.engine.verification import verify
from jaxtrain.errors import InputError
from jaxtrain.step.own_optimizer import OwnOptimizer
from jaxtrain.step.program import StepProgram
from tests.engine.saved_runs import SMALL, Bench, assert_same, contents
from tests.layouts import answer_of, awkward_batch, place_weights, placed, random_weights, small_config

# ZeRO pads the hidden axis, the stages pad the vocabulary, and five layers lie out of order in eight slots.
AWKWARD = "dp=3,pp=2", ("model.layers=5", "train.global_batch=6", "parallel.schedule=interleaved", "parallel.chunks=2")
OTHER = "tp=2", ("model.layers=5", "train.global_batch=6")


def nested(lr):
    """Its state lies below the weight's name, starts at one, and its update is 0/0 in the padding."""

    def update(gradients, state, weights):
        state = {name: {"sum": state[name]["sum"] + g * g} for name, g in gradients.items()}
        return {name: -lr * g / jnp.abs(g) / state[name]["sum"] for name, g in gradients.items()}, state

    return optax.GradientTransformation(lambda ws: {name: {"sum": jnp.ones_like(w)} for name, w in ws.items()}, update)


def by_size(lr):
    """Every operation is elementwise, but a shape enters as a number."""
    return optax.stateless(lambda gradients, _: jax.tree.map(lambda g: -lr * g * (100 / g.size), gradients))


def adafactor(lr):
    return optax.adafactor(lr, min_dim_size_to_factor=4, momentum=0.9)


OPTIMIZERS = {
    "nested": (nested, True),
    "bf16_moments": (lambda lr: optax.adamw(lr, mu_dtype=jnp.bfloat16), True),
    "adagrad": (optax.adagrad, True),
    "schedule_free": (lambda lr: optax.contrib.schedule_free(optax.sgd(lr), lr), True),
    "injected": (lambda lr: optax.inject_hyperparams(optax.sgd)(lambda step: lr), True),
    "by_size": (by_size, False),
    "adafactor": (adafactor, False),
    "lamb": (optax.lamb, False),
    "muon": (optax.contrib.muon, False),
    "noise": (lambda lr: optax.noisy_sgd(lr, key=0), False),
}


def bench(optimizer=None, *settings, layout=("dp=1", ()), loss=None):
    return Bench(*layout[1], *settings, mesh=layout[0], optimizer=optimizer, loss=loss)


def assert_close_change(found, expected, before, tolerance):
    for name, start in before.items():
        assert np.linalg.norm(found[name] - expected[name]) <= tolerance * np.linalg.norm(expected[name] - start), name


def in_one_device_form(program, weights):
    """Also checks that all padding is zero."""
    whole = {name: np.asarray(program.placement.to_portable(name, weight)) for name, weight in weights.items()}
    for name, padded in place_weights(program, whole).items():
        np.testing.assert_array_equal(weights[name], padded)
    return whole


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_only_an_elementwise_optimizer_runs_on_the_padded_arrays(name):
    make, is_elementwise = OPTIMIZERS[name]
    assert bench(make, layout=AWKWARD).program.optimizer.is_elementwise == is_elementwise


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nested", "bf16_moments", "schedule_free", "adafactor", "muon", "noise"])
@pytest.mark.sampled(every=3)
def test_updates_match_plain_optax_across_a_resume_on_another_mesh(name, tmp_path):
    make, draw = OPTIMIZERS[name][0], np.random.default_rng(0)
    first, second = bench(make, layout=AWKWARD), bench(make, layout=OTHER)
    start = random_weights(first.config)
    steps = [
        (jax.tree.map(lambda w: draw.normal(size=w.shape).astype(np.float32), start), np.float32(lr))
        for lr in (0.01, 0.03, 0.02, 0.01)
    ]

    def run(update, weights, state, steps, place=lambda gradients: gradients, shardings=None):
        def step(weights, state, gradients, lr):
            updates, state = update(gradients, state, weights, lr)
            return optax.apply_updates(weights, updates), state

        step = jax.jit(step, out_shardings=shardings)
        for gradients, lr in steps:
            weights, state = step(weights, state, place(gradients), lr)
        return weights, state

    def on_mesh(program, state, steps):
        shardings = jax.tree.map(lambda leaf: leaf.sharding, program.abstract_state())[:2]
        after = run(program.optimizer.update, *state[:2], steps, lambda g: place_weights(program, g), shardings)
        return type(state)(*after, state.loss_scale)

    expected, _ = run(lambda *args: make(args[3]).update(*args[:3]), start, jax.jit(make(0.01).init)(start), steps)
    state = on_mesh(first.program, first.program.init_state(place_weights(first.program, start)), steps[:2])
    in_one_device_form(first.program, state.weights)
    assert not any(np.isnan(x).any() for x in jax.tree.leaves(state) if jnp.issubdtype(x.dtype, jnp.floating))
    with first.open(tmp_path) as saving:
        saving.save(state, first.progress(2))
    state = on_mesh(second.program, second.restore(tmp_path)[0], steps[2:])
    assert_close_change(in_one_device_form(second.program, state.weights), expected, start, 1e-4)
    assert not any("warning" in line for line in second.said)
    small_leaves = folders.find_checkpoint(tmp_path, notify=print).manifest["small_leaves"]
    assert max(map(np.size, small_leaves.values())) <= 3


@pytest.mark.slow
def test_whole_steps_with_adafactor_match_plain_optax_on_clipped_gradients():
    settings = "model.layers=3 train.global_batch=6 optimizer.clip_norm=0.5"
    config = small_config("dp=3,pp=2", f"{settings} parallel.zero=3")
    program, alone = StepProgram(config, optimizer=adafactor), StepProgram(small_config("dp=1", settings))
    expected = start = random_weights(config)
    state, plain = program.init_state(place_weights(program, start)), adafactor(0.0).init(start)

    @jax.jit
    def update(gradients, plain, weights, lr):
        gradients, _ = optax.clip_by_global_norm(0.5).update(gradients, None)
        updates, plain = adafactor(lr).update(gradients, plain, weights)
        return optax.apply_updates(weights, updates), plain

    for step, lr in enumerate((0.01, 0.03, 0.02)):
        batch = awkward_batch(config, step)
        state, _ = program.step(state, placed(program, batch), lr)
        expected, plain = jax.device_get(update(answer_of(alone, batch, expected).gradients, plain, expected, lr))
    assert_close_change(in_one_device_form(program, state.weights), expected, start, 1e-3)


@pytest.mark.parametrize("name", ["nested", "bf16_moments", "lamb"])
def test_the_state_is_sharded_like_its_weight(name):
    state = bench(OPTIMIZERS[name][0], layout=AWKWARD).program.abstract_state()
    like_weights = {(weight.shape, weight.sharding) for weight in state.weights.values()}
    assert {(leaf.shape, leaf.sharding) for leaf in jax.tree.leaves(state.optimizer) if leaf.shape} == like_weights


def test_an_elementwise_update_moves_no_data_between_devices():
    program = bench(optax.adagrad, layout=AWKWARD).program
    weights, state, *_ = program.abstract_state()
    update = jax.jit(program.optimizer.update, out_shardings=jax.tree.map(lambda x: x.sharding, (weights, state)))
    compiled = update.lower(weights, state, weights, np.float32(0.1)).compile().as_text()
    assert not re.search("all-gather|all-reduce|all-to-all|collective-permute", compiled)


@pytest.mark.parametrize(
    ("given", "settings", "message"),
    [
        ({"optimizer": optax.lion}, ["optimizer.b1=0.8"], r"optimizer.b1=0.8 would have no effect.*optimizer.b1=0.9"),
        ({"optimizer": optax.lion}, ["optimizer.name=muon"], "optimizer.name=muon would have no effect"),
        ({"optimizer": optax.lion(0.1)}, [], "must be a function of the learning rate"),
        ({"optimizer": lambda lr: optax.lion(0.1)}, [], "does not use the learning rate"),
        ({"optimizer": optax.inject_hyperparams(optax.sgd)}, [], "keeps its first learning rate"),
        ({"optimizer": optax.polyak_sgd}, [], "cannot be run: TypeError.*value"),
        ({"loss": lambda log_prob, log_z: -log_prob.mean()}, [], "one float for each token"),
        ({"loss": lambda log_prob: -log_prob}, [], "loss cannot be traced"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(given, settings, message):
    with pytest.raises(InputError, match=message):
        StepProgram(resolve(load_config(*SMALL, *settings)), **given)


def test_an_optimizer_that_keeps_its_first_learning_rate_works_without_a_schedule():
    program = bench(optax.rprop, "optimizer.schedule=constant", "optimizer.warmup_steps=0").program
    step_sizes = program.optimizer.init(random_weights(program.config))[0].step_sizes
    np.testing.assert_array_equal(step_sizes["embed"], np.float32(0.01))


def plain_loss(log_prob, log_z):
    return -log_prob


@pytest.mark.slow
def test_a_resume_with_other_code_is_refused_or_announced(tmp_path):
    bench(optax.adam, loss=plain_loss).save(tmp_path / "own", 1)
    bench().save(tmp_path / "built_in", 1)
    before = contents(tmp_path)
    for folder, other, message in [
        ("own", bench(optax.lion, loss=plain_loss), "was ScaleByAdamState .* is now ScaleByLionState"),
        ("own", bench(optax.sgd, loss=plain_loss), "is now absent"),
        ("own", bench(loss=plain_loss), "own optimizer, and now none"),
        ("own", bench(optax.adam), "own loss, and now none"),
        ("built_in", bench(optax.adam), "built-in adamw"),
    ]:
        with pytest.raises(InputError, match=message):
            other.restore(tmp_path / folder)
    assert contents(tmp_path) == before

    changed = bench(lambda lr: optax.adam(lr, b1=0.5), loss=lambda log_prob, log_z: log_z**2 - log_prob)
    assert_same(changed.restore(tmp_path / "own")[0], changed.state(1))
    assert [line.split()[2] for line in changed.said if line.startswith("warning")] == ["optimizer", "loss"]

    load = f"checkpoint.load={tmp_path / 'own'}"
    with pytest.raises(InputError, match=r"checkpoint\.load_optimizer=false would work"):
        bench(optax.lion, load).restore(tmp_path / "branch")
    state, _ = bench(optax.lion, load, "checkpoint.load_optimizer=false").restore(tmp_path / "branch")
    assert_same(state.weights, changed.state(1).weights)


@pytest.mark.parametrize("optimizer", [None, optax.lion])
def test_the_saved_state_of_a_weight_that_no_longer_trains_is_ignored(optimizer, tmp_path, monkeypatch):
    saver = bench(optimizer)
    saver.save(tmp_path, 1)
    expected = saver.state(1)
    monkeypatch.setattr(StepProgram, "trained", ("embed",))
    state, _ = bench(optimizer).restore(tmp_path)
    assert_same(state.weights, expected.weights)
    assert_same(state.optimizer[0].mu, {"embed": expected.optimizer[0].mu["embed"]})


@pytest.mark.slow
def test_verify_compares_the_update_too(monkeypatch):
    config = resolve(load_config(*SMALL, "model.layers=1", "train.global_batch=3", mesh="dp=3"))
    verification = verify(config, optimizer=by_size)
    assert verification.ok and list(verification.update_errors) == list(StepProgram(config).trained)
    monkeypatch.setattr(OwnOptimizer, "_ignores_shapes", lambda *_: True)
    wrong = verify(config, optimizer=by_size)
    assert "update of embed" in wrong.mismatches and wrong.first_mismatch is None


@pytest.mark.slow
def test_explain_counts_the_state_of_the_given_optimizer():
    config = resolve(load_config(*SMALL, "model.layers=1"))
    weights = 4 * sum(weight.size for weight in random_weights(config).values())
    assert explain(config, optimizer=optax.lion).state_bytes == pytest.approx(2 * weights, abs=64)
