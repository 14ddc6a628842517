"""The noise scale against the textbook estimator, on each example's gradient from the independent model."""

import itertools

import jax
import numpy as np
import pytest

from jaxtrain.config import load_config
from jaxtrain.engine.loop import train
from jaxtrain.errors import InputError
from jaxtrain.step import noise_scale
from jaxtrain.step.noise_scale import MeanGradient
from jaxtrain.step.program import StepProgram
from tests.layouts import awkward_batch, place_weights, placed, random_weights, reader, small_config
from tests.reference_model import reference_answer
from tests.training import SMALL, column, rows_of

EXPERTS = "model.experts=4 model.balance_loss=0 train.micro_batch=1"


def from_examples(config, weights, batch):
    labels, gradients = (batch["targets"] >= 0).sum(1), []
    for row in range(len(labels)):
        answer = labels[row] and reference_answer(config.model, weights, reader(batch)(row, row + 1))
        gradients.append(answer and np.concatenate([it.ravel() for it in answer.gradients.values()]))
    edges = [len(labels) * part // 8 for part in range(9)]
    parts = [range(*ends) for ends in itertools.pairwise(edges) if labels[slice(*ends)].any()]
    sizes = np.array([labels[part].sum() for part in parts])
    means = np.array([sum(labels[row] * gradients[row] for row in part) for part in parts]) / sizes[:, None]
    whole = sizes @ means / sizes.sum()
    noise = sizes @ np.square(means - whole).sum(1) / (len(parts) - 1)
    return noise / (whole @ whole - noise / sizes.sum())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "settings"),
    [
        ("dp=1", "train.global_batch=11 train.noise_scale_every=1 train.spike_guard=5 optimizer.ema=0.5"),
        ("dp=2,tp=2,cp=2,pp=2,ep=2", f"{EXPERTS} parallel.zero=3"),
    ],
)
def test_it_is_the_estimator_of_each_examples_gradient_and_leaves_the_state(mesh, settings):
    config = small_config(mesh, settings)
    program, weights, batch = StepProgram(config), random_weights(config), awkward_batch(config)
    batch["targets"] = np.where(batch["targets"] >= 0, batch["targets"] % 5, -100)  # Something to learn.
    state = program.init_state(place_weights(program, weights))
    before, rows = jax.tree.map(np.array, state), config.train.global_batch
    state, parts = noise_scale.of_parts(program, state, reader(batch), rows, lambda activity: None)
    jax.tree.map(np.testing.assert_array_equal, before, state)
    figures = program.step(state, placed(program, batch), 0.1)[1]
    found = noise_scale.estimate(parts, MeanGradient(int(figures["labels"]), float(figures["grad_norm"])))
    assert found["noise_scale"] == pytest.approx(from_examples(config, weights, batch), rel=1e-3)


def test_both_terms_are_unbiased_for_parts_of_unequal_size():
    rng, sizes, found = np.random.default_rng(0), np.array([5, 40, 0, 17, 90]), []
    for _ in range(2000):
        means = 0.3 + 2 * rng.standard_normal((5, 10)) / np.sqrt(sizes.clip(1))[:, None]
        parts = list(map(MeanGradient, sizes, np.linalg.norm(means, axis=1)))
        found.append(noise_scale.estimate(parts, MeanGradient(152, np.linalg.norm(sizes @ means / 152))))
    means = [np.mean([it[key] for it in found]) for key in ("gradient_noise", "gradient_signal")]
    assert means == pytest.approx([10 * 2**2, 10 * 0.3**2], rel=0.03)


def test_what_cannot_be_known_is_not_logged():
    assert noise_scale.estimate([MeanGradient(9, 1.0), MeanGradient(0, 0.0)], MeanGradient(9, 1.0)) == {}
    assert noise_scale.estimate([MeanGradient(9, 1.0), MeanGradient(9, np.inf)], MeanGradient(18, 1.0)) == {}
    assert noise_scale.estimate([MeanGradient(9, 1.0)] * 2, MeanGradient(18, 0.1))["noise_scale"] is None


@pytest.mark.slow
def test_a_run_logs_it_at_its_steps_and_trains_as_without(tmp_path):
    def run(name, *more):
        return train(load_config(*SMALL, "model.layers=1", "train.log_every=3", *more), tmp_path / name, quiet=True).out

    measured, plain = rows_of(run("measured", "train.noise_scale_every=2")), run("plain")
    assert [row["step"] for row in measured if row.get("gradient_noise", 0) > 0] == [2, 4, 6]
    assert [row["loss"] for row in measured if row["step"] % 3 == 0] == column(plain, "loss")
    with pytest.raises(InputError, match=r"train.global_batch=8 would work"):
        run("alone", "train.noise_scale_every=2", "train.global_batch=1")
