import statistics

import pytest

from benchmarks.playbook_fit import cross_validate
from jaxtrain import planner
from jaxtrain.config import load_config
from jaxtrain.errors import InputError
from jaxtrain.planner.calibration.fitting import score

# Its fastest run is labelled `slow`, but is eight times as fast as the same mesh with another micro-batch size.
MISLABELLED_GROUP = ("playbook-8b", 512)


def assert_meets_the_targets(result):
    assert result.runs == 824
    assert result.speed_error <= 0.08
    assert result.memory_error <= 0.08
    assert result.fits_right >= 0.97
    assert statistics.median(result.picks.values()) >= 0.95
    assert min(share for group, share in result.picks.items() if group != MISLABELLED_GROUP) >= 0.8


@pytest.fixture(scope="module")
def held_out(playbook):
    return cross_validate(playbook, "h100")


@pytest.mark.slow
def test_groups_left_out_of_the_fit_are_predicted(held_out):
    assert_meets_the_targets(held_out)


@pytest.mark.slow
@pytest.mark.xfail(strict=True, reason="the pick reaches 43% in MISLABELLED_GROUP")
def test_the_pick_reaches_80_percent_in_every_group(held_out):
    assert min(held_out.picks.values()) >= 0.8


def test_the_shipped_profiles_predict_the_playbook(playbook):
    pairs = []
    for state in ("fast", "slow"):
        runs = playbook.where(lambda run, state=state: (run.network or "fast") == state)
        pairs += zip(runs, planner.predict_runs(runs, f"playbook-{state}"), strict=True)
    assert_meets_the_targets(score(pairs))


def sweep_table(path, cluster):
    """jaxtrain's runs, as a cluster with this profile would measure them."""
    rows = [
        {"model": "llama3-1b", "dp": gpus // tp // pp, "tp": tp, "pp": pp, "zero": zero, "schedule": "1f1b"}
        | {"micro_batch": size, "micro_batches": 8, "seq_len": length}
        for gpus in (8, 64)
        for tp, pp, zero in ((1, 1, 1), (1, 1, 3), (4, 1, 1), (2, 2, 0))
        for size, length in ((1, 2048), (2, 8192), (16, 8192))
    ]
    return as_measured(path, rows, cluster)


def as_measured(path, rows, cluster):
    path.write_text(planner.write_csv(list(rows[0]), rows))
    for row, (speed, peak, fits) in zip(rows, planner.predict_runs(planner.read_runs(path), cluster), strict=True):
        row |= {"status": "ok" if fits else "oom"}
        row |= {"tokens_per_s_per_gpu": speed if fits else None, "peak_reserved_gib": peak if fits else None}
    path.write_text(planner.write_csv(list(rows[0]), rows))
    return planner.read_runs(path)


@pytest.mark.slow
def test_calibration_recovers_nanotrons_constants_and_both_network_states(tmp_path):
    truth = planner.load_cluster("playbook-fast").replace(efficiency={"matmul": 0.5}, nanotron={"activation_bytes": 40})
    states = {name: truth.network.model_copy(update={"stall_us": us}) for name, us in (("fast", 2), ("slow", 150))}
    rows = [
        {"model": model, "dp": gpus // tp // pp, "tp": tp, "pp": pp, "zero": zero, "network": network}
        | {"micro_batch": size, "micro_batches": 8}
        for model in ("playbook-1b", "playbook-8b")
        for gpus, network in ((8, "fast"), (64, "fast"), (128, "slow"))
        for tp, pp, zero in ((1, 1, 1), (4, 1, 0), (8, 1, 1), (2, 4, 1))
        for size in (1, 4, 16)
    ]
    runs = as_measured(tmp_path / "runs.csv", rows, truth.model_copy(update={"network_states": states}))
    fitted = planner.calibrate(runs, "h100")
    assert fitted.efficiency.matmul == pytest.approx(0.5, rel=0.05)
    assert fitted.nanotron.activation_bytes == pytest.approx(40, rel=0.05)
    assert fitted.network_states["slow"].stall_us == pytest.approx(150, rel=0.1)
    assert fitted.network_states["fast"].stall_us < 20
    held_out = cross_validate(runs, "h100")
    assert held_out.speed_error < 0.03 < 0.15 < planner.accuracy(runs, "h100").speed_error
    assert held_out.memory_error < 0.02


@pytest.mark.slow
def test_calibration_recovers_a_known_cluster(tmp_path):
    truth = planner.load_cluster("h100").replace(
        efficiency={"matmul": 0.5}, network={"cross_gbps": 9}, memory_scale=1.2
    )
    runs = sweep_table(tmp_path / "results.csv", truth)
    assert {run.status for run in runs} == {"ok", "oom"}
    fitted = planner.calibrate(runs, "h100")
    assert fitted.nanotron is None
    assert fitted.efficiency.matmul == pytest.approx(0.5, rel=0.05)
    assert fitted.network.cross_gbps == pytest.approx(9, rel=0.2)
    assert fitted.memory_scale == pytest.approx(1.2, rel=0.01)
    after = planner.accuracy(runs, fitted)
    assert after.speed_error < 0.01 < 0.15 < planner.accuracy(runs, "h100").speed_error
    assert after.fits_right == 1


def test_calibration_moves_the_rates_that_doctor_measured(tmp_path):
    (path := tmp_path / "runs.csv").write_text(
        "model,dp,micro_batch,micro_batches,status,tokens_per_s_per_gpu\nllama3-1b,8,1,4,ok,25000\n"
    )
    runs, base = planner.read_runs(path), planner.load_cluster("h100").replace(kernels={"matmul_tflops": 700})
    fitted = planner.calibrate(runs, base)
    assert fitted.kernels.matmul_tflops == pytest.approx(1000 * fitted.efficiency.matmul, rel=1e-3)
    assert fitted.kernels.matmul_tflops < 600


def test_one_run_is_enough_and_none_is_refused(tmp_path):
    path = tmp_path / "runs.csv"
    header = "model,dp,micro_batch,micro_batches,status,tokens_per_s_per_gpu\n"
    path.write_text(header + "llama3-1b,8,1,4,ok,30000\nllama3-1b,,,,invalid,\nllama3-1b,8,2,2,crash,\n")
    runs = planner.read_runs(path)
    assert planner.accuracy(runs, planner.calibrate(runs, "h100")).speed_error < 0.01
    assert planner.predict_runs(runs, "h100")[1] is None
    path.write_text(header + "llama3-1b,8,1,4,oom,\n")
    with pytest.raises(InputError, match="nothing to fit"):
        planner.calibrate(planner.read_runs(path), "h100")


def test_nanotrons_constants_never_touch_jaxtrains_predictions():
    config, cluster = load_config("model.preset=playbook-1b", mesh="dp=8,tp=2"), planner.load_cluster("playbook-fast")
    bare = cluster.model_copy(update={"nanotron": None})
    with_them, without = (planner.predict(config, profile) for profile in (cluster, bare))
    assert (with_them.time, with_them.memory) == (without.time, without.memory)
