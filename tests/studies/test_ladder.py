"""The fits of a ladder whose laws are known."""

import itertools
import json
import math

import numpy as np
import pytest

from jaxtrain import plan, viz
from jaxtrain.planner.laws import fits
from jaxtrain.planner.laws.ladder import LadderRun, fit_runs
from tests.viz.samples import known_law, write_ladder

TRUTH = {"E": 1.7, "A": 400, "alpha": 0.34, "B": 410, "beta": 0.28}
SIZES, BUDGETS = np.array(list(itertools.product([1e7, 4e7, 1.6e8, 6.4e8], [2e8, 1e9, 5e9, 2.5e10]))).T


def holds(estimate, truth):
    return estimate.low <= truth <= estimate.high


@pytest.mark.slow
@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(("ladders", "draws", "least"), [(12, 150, 0.75), (150, fits.DRAWS, 0.89)])
@pytest.mark.timeout(1200)
def test_the_loss_law_is_recovered_and_its_intervals_cover_the_truth(monkeypatch, ladders, draws, least):
    monkeypatch.setattr(fits, "DRAWS", draws)
    rng, covered, errors = np.random.default_rng(0), [], []
    for _ in range(ladders):
        law = fits.fit_loss(SIZES, BUDGETS, known_law(SIZES, BUDGETS) * rng.normal(1, 0.003, len(SIZES)))
        far = law.loss(1e10, 1e12)
        covered.append(
            [*(holds(law.estimates[name], it) for name, it in TRUTH.items()), holds(far, known_law(1e10, 1e12))]
        )
        errors.append([law.estimates[name].value / TRUTH[name] - 1 for name in ("E", "alpha", "beta")])
        assert far.high - far.low < 0.3
    print(np.mean(covered, 0), np.sqrt(np.square(errors).mean(0)))
    assert np.mean(covered, 0).min() >= least and np.sqrt(np.square(errors).mean(0)).max() < 0.06


def test_a_power_laws_intervals_cover_its_exponent_and_a_new_run():
    rng, flops, covered = np.random.default_rng(0), np.geomspace(1e15, 1e18, 5), []
    for _ in range(1000):
        law = fits.PowerLaw(flops, 0.3 * flops**-0.125 * rng.lognormal(0, 0.2, 5))
        covered.append([holds(law.exponent, -0.125), holds(law.at(1e21), 0.3 * 1e21**-0.125 * rng.lognormal(0, 0.2))])
    assert np.mean(covered, 0) == pytest.approx([0.95, 0.95], abs=0.02)


def test_what_a_ladder_cannot_show_is_not_fitted():
    def runs(rates, diverging=()):
        return [
            LadderRun(size, 20 * size, 120 * size**2, math.inf if lr in diverging else 3 - lr, lr, 512)
            for size, lr in itertools.product(np.geomspace(1e6, 1e8, 7), rates)
        ]

    ladder = fit_runs(runs([0.01, 0.02, 0.04]), "here", "loss")
    assert not ladder.loss and not ladder.laws
    assert all(
        it in str(ladder) for it in ("merely grow together", "In 7 of 7 pairs, no learning", "batch was not swept")
    )
    assert fit_runs(runs([0.01, 0.02, 0.04], diverging=[0.04]), "here", "loss").laws["lr"].at(
        1e16
    ).value == pytest.approx(0.02)
    assert fit_runs(runs([0.01])[:2], "here", "loss") is None


@pytest.mark.slow
def test_a_sweeps_fit_reaches_its_report_and_the_plan(tmp_path, capsys):
    (tmp_path / "sweep.yaml").write_text(
        "base: {model.layers: 1, data.seq_len: 64}\ngpus: 1\nruns: [{model.hidden: 64}, {model.hidden: 256}, "
        "{model.hidden: 1024}]\ngrid: {train.tokens: [1e7, 1e8, 1e9], optimizer.lr: [1e-3, 3e-3, 1e-2, 3e-2], "
        "train.global_batch: [8, 32, 128, 512, 2048]}"
    )
    out = write_ladder(tmp_path / "sweep.yaml", tmp_path / "ladder")
    assert [it.title for it in viz.report(out).pictures][3:] == [
        "Held-out loss against train.global_batch",
        "Loss by parameters and tokens",
        "The best learning rate by compute",
        "The best batch by compute",
    ]
    command = ["model.hidden=2048", "train.tokens=1e10", "data.seq_len=64", "--gpus", "1", "--fit", str(out)]
    assert plan.main([*command, "--json"]) == 0
    advice = json.loads(capsys.readouterr().out)["hyperparameters"]
    for key, truth in (("lr", 0.1 * advice["flops"] ** -0.1), ("batch_tokens", 0.3 * advice["flops"] ** 0.3)):
        assert advice[key] == pytest.approx(truth, rel=0.15)
        assert advice["intervals"][key][1] < truth < advice["intervals"][key][2]
    assert advice["extrapolation"]["tokens"] == 10 and "10 times the ladder's most tokens" in advice["validity"]
    assert plan.main([*command[:-1], str(tmp_path / "missing")]) == 2
