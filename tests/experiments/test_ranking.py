import json

import pytest

from jaxtrain import viz
from tests.experiments.scripted_train import BY_RATE

pytestmark = pytest.mark.usefixtures("scripted")


def rates(values, more=""):
    return f"base: {{train.seed: {BY_RATE}}}\ngpus: 1\ngrid: {{optimizer.lr: {values}}}\n{more}"


def test_rates_are_ranked_by_held_out_loss_and_a_diverged_trial_is_known(sweep, capsys):
    assert sweep(rates("[1e-3, 0.01, 0.03, 1, 100]")) == 0
    assert sweep.column("status") == ["ok"] * 3 + ["diverged"] * 2
    assert sweep.column("rank") == ["3", "1", "2", "", ""]
    assert [it.partition(",")[0] for it in sweep.column("reason")[3:]] == ["from step 3"] * 2
    row, printed = sweep.rows[0], capsys.readouterr().out
    assert int(row["tokens"]) == 500 and 5.5 < float(row["flops"]) / 500 / int(row["parameters"]) < 7
    assert printed.partition("Best trials by held-out loss")[2].splitlines()[1].startswith("lr=0.01")
    page = viz.report(sweep.out)
    assert page.notes[0] == "The best trial by held-out loss is lr=0.01." and "edge" not in printed + str(page.notes)
    assert page.figures == {"Runs": "5", "Finished": "3", "Diverged": "2", "Best held-out loss": "3.0000"}
    drawn = page.pictures[0].svg()
    assert page.pictures[0].title == "Held-out loss against optimizer.lr"
    assert 'aria-label="lr=0.01"' in drawn.partition("best_marks")[2].partition("</g>")[0]
    assert drawn.partition("diverged_marks")[2].partition("</g>")[0].count("<path") == 2
    assert sweep(rates("[1e-3, 0.01, 0.03, 1, 100]"), "--retry") == 0 and len(sweep.starts(4)) == 1


@pytest.mark.parametrize(("values", "advice"), [("[1e-3, 0.01]", "larger"), ("[0.01, 0.03, 1]", "smaller")])
def test_a_best_at_the_edge_is_said_to_be_there(sweep, capsys, values, advice):
    sweep(rates(values))
    sentence, page = f"optimizer.lr=0.01, at the edge of the grid. Try {advice}", viz.report(sweep.out)
    assert sentence in capsys.readouterr().out and sentence in page.notes[1] and sentence in page.pictures[0].svg()


def test_speed_ranks_layouts_or_what_the_file_says(sweep):
    sweep(rates("[0.01, 0.03, 1]", "rank_by: speed"))
    assert sweep.column("rank") == ["2", "1", ""] and viz.report(sweep.out).pictures[0].title == "Every run"
    sweep("gpus: 1\ngrid: {parallel.zero: [0, 1], optimizer.lr: [0.1]}")
    assert set(sweep.column("rank_by")) == {"speed"}


def test_a_pattern_is_swept_by_its_own_key(sweep):
    sweep("gpus: 1\nbase: {optimizer.lr_scales: {attention: 2}}\ngrid: {optimizer.lr_scales.attention.q: [1, 3]}")
    assert sweep.column("name") == ["lr_scales.attention.q=1", "lr_scales.attention.q=3"]
    assert "attention: 2.0\n    attention.q: 3.0" in (sweep.out / sweep.rows[1]["folder"] / "settings.yaml").read_text()


def test_results_of_version_1_are_measured_again_without_training(sweep):
    sweep(text := rates("[0.01, 1, 100]"))
    now = sweep.rows
    for row, old in zip(
        now, [{"status": "ok"}, {"status": "ok"}, {"status": "crash", "reason": "exit status 3: no"}], strict=True
    ):
        result = old | {"wall_time_s": float(row["wall_time_s"])}
        (sweep.out / row["folder"] / "result.json").write_text(json.dumps({"version": 1, "result": result}))
    sweep(text)
    assert sweep.rows == now and len(sweep.starts(2)) == 1
