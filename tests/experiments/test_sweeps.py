import os
import subprocess
import sys

import pytest

from jaxtrain import planner, report
from jaxtrain.files.locks import locked
from tests.experiments import scripted_train as endings

TWO_TRIALS = "gpus: 2\ngrid: {parallel.zero: [0, 1]}"


def test_every_ending_is_a_result(sweep, scripted):
    seeds = [endings.FINISH, endings.OUT_OF_MEMORY, endings.RAISE, endings.REFUSE, endings.KILLED, endings.LOG_NOTHING]
    assert sweep(f"gpus: 2\ngrid: {{train.seed: {seeds}}}") == 0
    assert sweep.column("status") == ["ok", "oom", "crash", "invalid", "crash", "crash"]
    causes = [
        "",
        "RESOURCE_EXHAUSTED",
        "exit status 1: ValueError: a fault",
        "no such file",
        "SIGKILL",
        "without logging",
    ]
    assert all(cause in reason for cause, reason in zip(causes, sweep.column("reason"), strict=True))
    assert sweep.column("tokens_per_s_per_gpu") == ["1500.0"] + [""] * 5
    figures = [sweep.rows[0][name] for name in ("mfu", "peak_reserved_gib", "loss", "eval_loss")]
    assert list(map(float, figures)) == [0.3, 6, 3.5, 3.75]


def test_a_trial_that_hangs_is_stopped(sweep, scripted):
    assert sweep(f"timeout_s: 0.3\ngrid: {{train.seed: {endings.HANG}}}") == 1
    assert sweep.column("status") == ["timeout"]


def test_an_invalid_layout_is_skipped_with_its_reason(sweep, scripted, capsys):
    assert sweep("grid: {mesh: [tp=3, tp=2]}") == 0
    assert sweep.column("status") == ["invalid", "ok"]
    assert "tp=2 would work" in sweep.rows[0]["reason"]
    assert "Skipping tp=3: tp=3 does not divide" in capsys.readouterr().out


def test_a_stopped_sweep_ends_its_trial_and_continues_there(sweep, scripted, monkeypatch):
    text = f"grid: {{train.seed: {[endings.RAISE, endings.INTERRUPT_SWEEP, endings.FINISH]}}}"
    assert sweep(text) == 130
    assert sweep.column("status") == ["crash", "pending", "pending"]
    with pytest.raises(ProcessLookupError):
        os.kill(sweep.starts(1)[0][0], 0)
    monkeypatch.setenv("ENDING", str(endings.FINISH))
    assert sweep(text) == 0
    assert sweep.column("status") == ["crash", "ok", "ok"]
    assert sweep(text, "--retry") == 0
    assert sweep.column("status") == ["ok"] * 3
    assert [len(sweep.starts(index)) for index in range(3)] == [2, 2, 1]


def test_a_retry_is_not_judged_by_the_log_of_an_earlier_attempt(sweep, scripted, monkeypatch):
    text = f"grid: {{train.seed: {endings.OUT_OF_MEMORY}}}"
    sweep(text)
    monkeypatch.setenv("ENDING", str(endings.RAISE))
    sweep(text, "--retry")
    assert sweep.column("status") == ["crash"]


def test_editing_the_file_runs_only_what_changed(sweep, scripted):
    sweep(TWO_TRIALS)
    sweep("gpus: 2\ngrid: {parallel.zero: [3, 1], mesh.tp: 1}")
    assert sweep.column("zero") == ["3", "1"]
    assert [len(sweep.starts(index)) for index in range(2)] == [1, 1]
    assert len(list(sweep.out.glob("trials/*/result.json"))) == 3


def test_a_trial_sees_only_the_gpus_that_it_needs(sweep, scripted, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    sweep("grid: {mesh: [dp=2, dp=-1]}", "--platform", "gpu")
    assert [sweep.starts(index)[0][1:] for index in range(2)] == [
        ["4,5", ["--platform", "gpu"]],
        ["4,5,6,7", ["--platform", "gpu"]],
    ]
    assert sweep.column("gpus") == ["2", "2"], "a mesh of -1 takes the size that the run resolved"


def test_names_stay_text(sweep, scripted, capsys):
    names = ["=1+1", "<script>", "[bold]x[/red]", "../up", 'a,"b"']
    sweep(f"runs: {[{'name': name} for name in names]}")
    assert sweep.column("name") == ["'=1+1", *names[1:]]
    assert [row.cells["name"] for row in planner.read_table(sweep.out / "results.csv").rows] == names
    assert "[bold]x[/red]" in capsys.readouterr().out.partition("Fastest")[2]
    assert len(sweep.starts(0)) == 1, "equal configs run once"


def test_the_planner_reads_back_the_configs_that_ran(sweep, scripted):
    base = "{model.preset: small, model.layers: 4, train.global_batch: 16, parallel.schedule: interleaved}"
    sweep(f"base: {base}\ngpus: 4\ngrid: {{mesh.pp: [2, 3], train.recompute: [none, full]}}")
    runs = list(planner.read_runs(sweep.out / "results.csv"))
    assert [run.status for run in runs] == ["ok", "ok", "invalid", "invalid"]
    config = runs[1].config
    assert (str(config.mesh), config.model.layers, config.model.hidden) == ("dp=2,pp=2", 4, 384)
    assert (config.train.global_batch, config.train.recompute, config.chunks) == (16, "full", 2)
    assert (runs[1].tokens_per_s_per_gpu, runs[1].peak_gib) == (750, 6)


def test_predicting_runs_nothing_and_agrees_with_the_planner(sweep, scripted):
    text = "base: {model.preset: llama3-8b, train.recompute: full}\ngpus: 8\ngrid: {parallel.zero: [0, 3]}"
    assert sweep(text, "--predict", "--cluster", "h100") == 0
    assert not (sweep.out / "trials").exists()
    assert sweep.column("predicted_fits") == ["false", "true"]
    assert sweep.column("tokens_per_s_per_gpu") == ["", ""]
    config = list(planner.read_runs(sweep.out / "results.csv"))[1].config
    expected = planner.predict(config, planner.load_cluster("h100")).tokens_per_s_per_gpu
    assert float(sweep.rows[1]["predicted_tokens_per_s_per_gpu"]) == pytest.approx(expected)


def test_predicting_keeps_the_measurements(sweep, scripted):
    sweep(TWO_TRIALS)
    sweep(TWO_TRIALS, "--predict", "--cluster", "h100")
    assert sweep.column("tokens_per_s_per_gpu") == ["1500.0"] * 2
    assert sweep.column("predicted_fits") == ["true"] * 2


def test_a_dry_run_starts_nothing(sweep, scripted, capsys):
    assert sweep(TWO_TRIALS, "--dry-run") == 0
    assert "Would run zero=1" in capsys.readouterr().out
    assert sweep.starts(0) == sweep.starts(1) == []


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (TWO_TRIALS, ["--predict"], "--cluster h100"),
        (TWO_TRIALS, ["--predict", "--cluster", "h10"], "Did you mean h100"),
        (TWO_TRIALS, ["--predict", "--cluster", "h100", "--slurm"], "no effect"),
        ("grid: {parallel.zero: 1}", ["--slurm"], "gpus: 8"),
    ],
)
def test_bad_flags_leave_no_folder(sweep, capsys, text, flags, message):
    assert sweep(text, *flags) == 2
    assert message in capsys.readouterr().err
    assert not sweep.out.exists()


def test_a_results_file_of_the_users_own_is_left_alone(sweep, capsys):
    sweep.out.mkdir()
    (sweep.out / "results.csv").write_text("mine")
    assert sweep(TWO_TRIALS) == 2
    assert (sweep.out / "results.csv").read_text() == "mine"


def test_two_sweeps_do_not_share_a_folder(sweep, capsys):
    sweep.out.mkdir()
    with locked(sweep.out / ".sweep.lock"):
        assert sweep(TWO_TRIALS) == 2
    assert "another sweep is running" in capsys.readouterr().err


@pytest.mark.parametrize(("content", "message"), [('{"vers', "is damaged"), ('{"version": 3}', "format version 3")])
def test_an_unreadable_result_is_named(sweep, scripted, capsys, content, message):
    sweep(TWO_TRIALS)
    next(sweep.out.glob("trials/*/result.json")).write_text(content)
    assert sweep(TWO_TRIALS) == 2
    assert message in capsys.readouterr().err


def test_a_sweep_does_not_load_the_charts():
    check = "import sys, jaxtrain.experiments, jaxtrain.report; sys.exit('altair' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


@pytest.mark.slow
def test_a_real_run_reaches_the_results_and_the_report(sweep):
    model = "{layers: 1, hidden: 16, heads: 2, kv_heads: 2, mlp: 16}"
    base = f"{{model: {model}, data: {{train: synthetic, seq_len: 8}}, train.steps: 4, checkpoint.every: 0}}"
    assert sweep(f"base: {base}\ngrid: {{mesh: dp=2}}", "--platform", "cpu") == 0
    (row,) = sweep.rows
    assert (row["status"], row["gpus"]) == ("ok", "2")
    assert float(row["tokens_per_s_per_gpu"]) > 0
    assert float(row["loss"]) == pytest.approx(5.5, abs=0.2)
    assert report.main([str(sweep.out / row["folder"] / "run"), "--out", str(sweep.out / "run.html")]) == 0
    assert f"{float(row['loss']):.4f}" in (sweep.out / "run.html").read_text()


def test_every_trial_imports_the_users_code(sweep, scripted, capsys):
    assert sweep(TWO_TRIALS, "--import", "json") == 0
    assert [sweep.starts(index)[0][2] for index in range(2)] == [["--import", "json"]] * 2
    assert "jaxtrain report --import json" in capsys.readouterr().out


def test_an_unknown_model_key_is_judged_with_the_trials_family(sweep, capsys):
    assert sweep("grid: {model.layer: [1, 2]}") == 2
    assert "The first, layer=1: unknown key model.layer. Did you mean model.layers?" in capsys.readouterr().err


@pytest.mark.parametrize("swept_before", [False, True])
@pytest.mark.parametrize(("name", "text"), [("results.csv", "name,score\na,1\n"), ("sweep.json", '{"version": 1}')])
def test_anothers_file_is_not_replaced(sweep, name, text, swept_before):
    grid = "grid: {optimizer.lr: [0.1]}"
    sweep(grid, "--dry-run") if swept_before else sweep.out.mkdir()
    (sweep.out / name).write_text(text)
    assert sweep(grid, "--dry-run") == 2 and (sweep.out / name).read_text() == text


@pytest.mark.parametrize("changed", ["text.txt", "swept.py"])
def test_results_on_other_data_or_code_are_not_mixed(sweep, scripted, changed, tmp_path, capsys):
    def run(rates):
        text = f"base: {{data.train: {tmp_path}/text.txt}}\ngrid: {{optimizer.lr: {rates}}}"
        return sweep(text, "--import", str(tmp_path / "swept.py"))

    for name in ("text.txt", "swept.py"):
        (tmp_path / name).write_text("a = 1")
    assert run([0.1]) == 0
    (tmp_path / changed).write_text("a = 2")
    assert run([0.1, 0.2]) == 2 and f"{changed} has changed" in capsys.readouterr().err
    assert sweep.column("status") == ["ok"]
    (sweep.out / "inputs.json").unlink()
    assert run([0.1, 0.2]) == 0 and sweep.column("status") == ["ok", "ok"]
