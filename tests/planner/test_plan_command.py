import csv
import io
import json
import subprocess
import sys

import pytest

from jaxtrain import planner
from jaxtrain.analysis.estimate.result import Estimate
from jaxtrain.analysis.estimate.tally import TimeSheet
from jaxtrain.engine import compiled_plans
from jaxtrain.engine.gpu_target import TargetReport
from jaxtrain.plan import main

HEADER = "model,nodes,dp,tp,pp,zero,micro_batch,micro_batches,seq_len"


def test_json_holds_each_layouts_parts(capsys):
    assert main(["model.preset=llama3-8b", "--gpus", "8", "--cluster", "a100", "--mesh", "tp=1", "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    best = document["layouts"][0]
    assert sum(best["time_s"].values()) == pytest.approx(best["step_time_s"])
    assert sum(best["memory_bytes"].values()) / 2**30 == pytest.approx(best["peak_gib"])
    assert 0.3 < best["mfu"] < 0.7
    assert {layout["mesh"]["tp"] for layout in document["layouts"]} == {1}
    assert "arXiv" in document["hyperparameters"]["source"]


def test_the_command_keeps_the_users_file(tmp_path, capsys):
    (path := tmp_path / "my run.yaml").write_text("model: {preset: small}\noptimizer: {lr: 0.01}\n")
    assert main([str(path), "--gpus", "2", "--top", "1"]) == 0
    assert f"jaxtrain train '{path}' --mesh " in capsys.readouterr().out


def test_a_range_compares_gpu_counts(capsys):
    assert main(["model.preset=llama3-1b", "train.tokens=1e11", "--gpus", "2-6", "--json"]) == 0
    assert [row["gpus"] for row in json.loads(capsys.readouterr().out)["scaling"]] == [2, 4, 6]


def test_nothing_fitting_exits_1_with_advice(capsys):
    assert main(["model.preset=llama3-70b", "--gpus", "1"]) == 1
    assert "What would work" in capsys.readouterr().out


def test_predict_needs_no_measured_columns(tmp_path, capsys):
    (path := tmp_path / "runs.csv").write_text(
        f"{HEADER}\nplaybook-1b,1,8,1,1,1,1,32,4096\nplaybook-80b,1,8,1,1,1,1,32,4096\n"
    )
    assert main(["--predict", str(path), "--cluster", "playbook-fast"]) == 0
    small, large = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert ",".join(small) == f"{HEADER},predicted_tokens_per_s_per_gpu,predicted_peak_gib,predicted_fits"
    assert (small["predicted_fits"], large["predicted_fits"]) == ("true", "false")
    assert float(small["predicted_tokens_per_s_per_gpu"]) == pytest.approx(39000, rel=0.1)


@pytest.mark.slow
def test_calibrate_writes_a_profile_with_both_network_states(playbook_csv, tmp_path, capsys):
    assert main(["--calibrate", str(playbook_csv), "--cluster", "h100", "--out", str(tmp_path / "ours.yaml")]) == 0
    assert "824 runs of nanotron" in capsys.readouterr().out
    states = planner.load_cluster(tmp_path / "ours.yaml").network_states
    assert states["fast"].stall_us < 20
    assert 200 < states["slow"].stall_us < 300


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--gpus 0", "--gpus 64"),
        ("--gpus eight", "--gpus 64"),
        ("--gpus 16,384", "Write 16384"),
        ("--gpus 99999999", "1,048,576"),
        ("--gpus 8 --top 0", "--top 5"),
        ("--gpus 8 --cluster h110", "Did you mean h100"),
        ("--gpus 8 --cluster a100 train.precision=fp8", "train.precision=bf16 would work"),
        ("--gpus 8 parallel.schedule=zerobubble", "Did you mean zero_bubble"),
        ("--gpus 8 parallel.schedule=1f1b parallel.chunks=2", "parallel.chunks=1 would work"),
        ("--gpus 8 --compile 0", "--compile 3 would work"),
        ("--gpus 8,16 --compile 2", "--compile has no effect"),
        ("--predict runs.csv --compile 2", "--compile has no effect"),
        ("--gpus 8 --out x.yaml", "--out has no effect"),
        ("--predict runs.csv --gpus 8", "--gpus has no effect"),
        ("--predict absent.csv", "absent.csv: No such file"),
        ("--calibrate runs.csv", "--out cluster.yaml"),
        ("--calibrate runs.csv --out runs.csv", "would overwrite the runs"),
    ],
)
def test_bad_input_exits_2_and_names_what_works(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs.csv").write_text(f"{HEADER}\ntiny,1,1,1,1,1,1,1,128\n")
    assert main(arguments.split()) == 2
    captured = capsys.readouterr()
    assert message in captured.err
    assert not captured.out


def test_compiling_ranks_the_layouts_that_fit_first_and_then_the_fastest(monkeypatch, capsys):
    outcomes, asked = iter([(50, 2.0), (200, 1.0), (60, 1.5)] * 2), []

    def compile_for(config, target):
        asked.append((target, config.cluster.profile))
        gib, seconds = next(outcomes)
        estimate = Estimate(TimeSheet({"matmuls": seconds}), "h800", 3000, 1, 1)
        return TargetReport(target, 8, "cudnn", 0, gib * 2**30, 0, [], [], [], estimate)

    monkeypatch.setattr(compiled_plans, "compile_for", compile_for)
    monkeypatch.setattr(compiled_plans.gpu_devices, "has_cuda_plugin", lambda: True)
    arguments = ["--gpus", "8", "--cluster", "h800", "--compile", "3"]
    assert main([*arguments, "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    assert [(it["planned"], it["fits"]) for it in document["compiled"]] == [(3, True), (1, True), (2, False)]
    assert asked == [("h100", "h800")] * 3
    assert main(arguments) == 0
    assert capsys.readouterr().out.endswith(f"The best of these is #3:\n  {document['layouts'][2]['command']}\n")
    assert main([*arguments, "--top", "2"]) == 2
    assert "--top 3 would work" in capsys.readouterr().err


def test_compiling_with_no_cuda_extra_says_how_to_get_it(monkeypatch, capsys):
    monkeypatch.setattr(compiled_plans.gpu_devices, "has_cuda_plugin", lambda: False)
    assert main(["--gpus", "8", "--compile", "1"]) == 2
    assert "pip install '.[cuda]'" in capsys.readouterr().err


def test_planning_touches_no_device():
    code = "from jaxtrain import plan; from jaxtrain.job import xla; exit(plan.main(['--gpus=2']) or xla.has_started())"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, timeout=120)
