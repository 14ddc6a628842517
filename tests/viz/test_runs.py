import json
import re
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from jaxtrain import viz
from jaxtrain.checkpoints import lineage
from jaxtrain.monitoring import history
from jaxtrain.monitoring.divergence import find_divergence
from jaxtrain.report import main
from tests.viz.samples import write_diverged_run, write_family_of_runs, write_long_run


@pytest.fixture
def runs(tmp_path):
    return write_family_of_runs(tmp_path / "runs", 100)


def series(page):
    return {run["name"]: run for run in page.series}


def write_rows(path, steps, changes):
    rows = ({"step": step, "loss": 3 + step % 7 / 100, "grad_norm": 1.0} | changes.get(step, {}) for step in steps)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_a_folder_of_runs_and_a_list_of_them_give_the_same_page(runs):
    page = viz.report(runs)
    assert (
        page.series == viz.report([runs / "anneal", runs / "base/metrics.jsonl", runs / "other", runs / "base"]).series
    )
    assert [column.key for column in page.filters] == ["name", "mesh", "optimizer.lr", "parallel.zero"]
    assert [row["steps"] for row in page.rows] == [30, 100, 60]


def test_restarts_and_changes_of_mesh_are_marked(runs):
    events = series(viz.report(runs / "base"))["base"]["events"]
    assert [(event["step"], event["label"], event["changes_mesh"]) for event in events] == [
        (30, "resumed", False),
        (50, "dp=2", True),
    ]
    assert events[1]["text"] == "base resumed from step 50 on dp=2, after dp=4; 7 or more steps were trained again"


def test_a_branch_of_a_branch_goes_on_from_its_parent_wherever_the_folders_are_moved(runs, tmp_path):
    write_long_run(runs / "twig", 10, parent=(runs / "anneal", 20))
    drawn = series(viz.report(runs.rename(tmp_path / "moved")))
    assert {name: (run["steps"][0], run["steps"][-1]) for name, run in drawn.items()} == {
        "anneal": (81, 110),
        "base": (1, 100),
        "other": (1, 60),
        "twig": (101, 110),
    }
    (alone,) = viz.report(tmp_path / "moved/anneal").series
    assert alone["steps"][0] == 1 and alone["events"][0]["text"] == "anneal branched from step 80 of base"


@pytest.mark.parametrize(
    ("load", "first"), [("gone/base@40", 41), ("gone/base/checkpoints/step_00000020/", 21), ("gone/base", 101)]
)
def test_a_branch_with_no_record_is_placed_by_its_config(runs, load, first):
    write_long_run(runs / "old", 10, f"checkpoint.load={load}")
    page = viz.report(runs)
    assert series(page)["old"]["steps"][0] == first
    assert any("did not record" in note for note in page.notes) == (first == 101)


def test_a_folder_with_an_at_sign_is_no_step_and_a_fresh_start_forgets_the_parent(runs):
    parent = (runs / "base").rename(runs / "base@2")
    lineage.record_branch(runs / "other", parent, 7)
    assert series(viz.report(runs))["other"]["steps"][0] == 8
    lineage.record_branch(runs / "other", None, None)
    assert series(viz.report(runs))["other"]["steps"][0] == 1


def test_runs_that_name_each_other_as_parents_are_still_drawn(runs):
    lineage.record_branch(runs / "base", runs / "anneal", 5)
    assert len(viz.report(runs).series) == 3


def test_namesakes_are_told_apart_and_what_is_no_run_is_named(runs, tmp_path, capsys):
    shutil.copytree(runs / "base", tmp_path / "old/base")
    for name in ("new/metrics.jsonl", "sweep/results.csv"):
        (runs / name).parent.mkdir()
        (runs / name).touch()
    page = viz.report([runs, tmp_path / "old/base"])
    assert list(series(page)) == ["old/base", "runs/anneal", "runs/base", "runs/other"]
    assert "sweep is left out" in page.notes[0] and "runs/new is left out" in page.notes[1]
    assert main([str(runs / "new"), "--out", str(tmp_path / "page.html")]) == 2
    assert "holds no step yet" in capsys.readouterr().err


def test_a_released_run_has_a_page():
    page = viz.report(Path(__file__).parents[1] / "released/stored/dense")
    assert page.figures["Steps"] == "3" and "mesh dp=2" in page.subtitle


def test_a_spike_is_marked_and_leaves_the_scale_to_the_curve(runs):
    loss = viz.report(runs / "base").pictures[0].svg()
    assert float(re.findall(r"Y-axis for a linear scale with values from \S+ to ([\d.]+)", loss)[0]) < 12
    assert "Step: 61;" in re.findall("spikes_marks.*?</g>", loss)[0]


@pytest.mark.parametrize("batch_bytes", [20_000, 10**9])
def test_thinning_keeps_spikes_dips_gaps_and_evaluations_whatever_the_batches(tmp_path, monkeypatch, batch_bytes):
    monkeypatch.setattr(history, "BATCH_BYTES", batch_bytes)
    changes = {1234: {"loss": 9.0}, 1235: {"loss": 0.1}, 1236: {"grad_norm": 7.0}, 7777: {"loss": None}}
    changes[15_001] = {"eval/web/loss": 3.5}
    path = write_rows(tmp_path / "metrics.jsonl", range(1, 20_001), changes)
    read = history.read_history(path, ["loss", "grad_norm"], 500)
    steps = read.columns["step"].tolist()
    assert len(steps) <= 500 and steps == sorted(steps) and {1, *changes, 20_000} <= set(steps)
    assert (np.nanmax(read.columns["loss"]), read.held_out("loss"), read.last["step"]) == (9, {"web": 3.5}, 20_000)


def test_memory_does_not_grow_with_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "BATCH_BYTES", 50_000)
    monkeypatch.setattr(history, "SAMPLE_ROWS", 500)
    monkeypatch.setattr("jaxtrain.monitoring.logged_rows.BLOCK_BYTES", 10_000)
    peaks = []
    for steps in (5_000, 50_000):
        path = write_rows(tmp_path / "metrics.jsonl", range(steps), {})
        tracemalloc.start()
        history.read_history(path, ["loss"], 500)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_odd_values_are_gaps_and_the_later_row_of_a_step_counts(tmp_path):
    changes = {1: {"initial/web/loss": 4.0}, 2: {"loss": "high"}, 3: {"loss": 10**400}, 4: {"loss": float("inf")}}
    path = write_rows(tmp_path / "metrics.jsonl", [1, 2, 3, 4, 5], changes)
    path.write_text(path.read_text() + '{"step": 5, "loss": 1.5}\n')
    page = viz.report(tmp_path)
    assert page.series[0]["values"]["loss"] == [None, 3.01, None, None, None, 1.5]
    assert page.series[0]["values"]["eval/web/loss"][0] == 4 and page.figures["Last loss"] == "1.5000"


def test_a_diverged_run_says_so_first_and_agrees_with_its_summary(tmp_path):
    page = viz.report(write_diverged_run(tmp_path / "run"))
    assert page.alert == "This run diverged: from step 31, the gradient is not finite."
    assert list(page.figures.items())[:2] == [("Status", "Diverged"), ("Steps", "50")]
    assert (page.figures["Goodput"], page.figures["Held-out loss (web)"]) == ("0.0%", "none since it diverged")
    assert [event["text"] for event in page.series[0]["events"]][:2] == [
        "run skipped step 12: gradient spike",
        "run skipped steps 31 to 50: non-finite gradient",
    ]


@pytest.mark.parametrize(
    ("changes", "settings", "since"),
    [
        ({step: {"loss": 9.0} for step in range(6, 11)}, {}, 6),
        ({10: {"loss": 900.0}}, {}, None),
        ({step: {"loss": 9.0} for step in range(1, 11)}, {}, None),
        ({10: {"skipped": "non-finite gradient"}}, {}, None),
        ({step: {"skipped": "non-finite gradient"} for step in (3, 9, 10)}, {}, 9),
        ({step: {"skipped": "non-finite gradient", "loss_scale": 2} for step in (9, 10)}, {}, None),
        ({step: {"loss": None if step == 1 else 25} for step in range(1, 11)}, {"train.objective": "dpo"}, None),
    ],
)
def test_only_a_lasting_rise_or_a_lost_gradient_is_a_divergence(tmp_path, changes, settings, since):
    read = history.read_history(write_rows(tmp_path / "metrics.jsonl", range(1, 11), changes), ["loss"], 100)
    found = find_divergence(read, {"model.vocab": 257} | settings)
    assert (found and found.step) == since


def test_runs_come_in_numeric_order_under_labels_that_differ(tmp_path):
    for lr in ("0.001", "1e-05", "0.0003"):
        write_long_run(tmp_path / f"long/llama-with-a-long-name-lr{lr}-seed0", 10, f"optimizer.lr={lr}")
        write_long_run(tmp_path / f"hashed/tiny-{len(lr)}{lr[-1]}abcdef", 10, f"optimizer.lr={lr}")
    assert list(series(viz.report(tmp_path / "long"))) == ["lr1e-05", "lr0.0003", "lr0.001"]
    assert list(series(viz.report(tmp_path / "hashed"))) == ["lr=1e-05", "lr=0.0003", "lr=0.001"]


def test_the_noise_scale_tasks_and_a_callbacks_figures_are_charted(tmp_path):
    measured = {"gradient_noise": 300, "batch_tokens": 64, "eval/sums/exact_match": 0.5, "words": 3}
    changes = {2: measured | {"gradient_signal": 3}, 4: measured | {"gradient_signal": 3}}
    changes[6] = measured | {"gradient_signal": -0.1, "noise_scale": None}
    page = viz.report(write_rows(tmp_path / "metrics.jsonl", range(1, 8), changes))
    titles = {picture.title: picture.tables["points"] for picture in page.pictures}
    assert (
        [point["step"] for point in titles["words"]]
        == [point["step"] for point in titles["Exact matches"]]
        == [2, 4, 6]
    )
    scales, batches = np.reshape([point["value"] for point in titles["Gradient noise scale (tokens)"]], (2, 3))
    assert (scales > 100).all() and (scales < 250).all() and set(batches) == {64}


def test_a_runs_report_loads_no_jax(runs):
    script = f"import sys, jaxtrain.report; from jaxtrain import viz; viz.report({str(runs)!r})"
    script += "; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
