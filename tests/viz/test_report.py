import sys
from pathlib import Path

import pytest

import jaxtrain
from jaxtrain import viz
from jaxtrain.errors import InputError
from jaxtrain.report import main
from tests.viz.samples import RUNS, write_run

PLAYBOOK = Path(__file__).parents[3] / "shared/playbook/runs.csv"
HEADER, *LINES = RUNS.splitlines()


@pytest.fixture
def csv(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "runs.csv").write_text(text, encoding=encoding)
        return tmp_path / "runs.csv"

    return write


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_spreadsheets_csv_gives_the_same_rows_as_a_clean_one(csv, encoding):
    clean = viz.results(csv(RUNS))
    saved = ["Läufe;;", "", HEADER.upper().replace(",", ";")]
    saved += [line.replace(",", ";").replace(".", ",").replace(";ok;", ";OK;") for line in LINES]
    again = viz.results(csv("\r\n".join(saved), encoding), encoding="windows-1252")
    assert (again.rows, again.notes) == (clean.rows, clean.notes)


def test_a_row_of_totals_is_not_a_run(csv):
    assert viz.results(csv(RUNS + "Total,,8,,,,,,,,,56501.75,")).rows == viz.results(csv(RUNS)).rows


def test_mfu_is_worked_out_from_the_model_and_the_gpu(csv):
    matrices = 16 * (4 * 2048**2 + 3 * 2048 * 8192) + 131072 * 2048
    per_token = 6 * matrices + 6 * 16 * 2048 * 4097
    for cluster, peak in ((None, 989.4e12), ("a100", 312e12)):
        runs = viz.results(csv(RUNS), cluster)
        assert runs.rows[4]["mfu"] == pytest.approx(40000.5 * per_token / peak, rel=1e-3)
        assert (cluster or "h100") in runs.notes[0]


def test_mfu_counts_only_the_keys_inside_a_window(csv):
    (row,) = viz.results(csv(f"{HEADER},model.sliding_window\n{LINES[4]},256\n")).rows
    matrices = 16 * (4 * 2048**2 + 3 * 2048 * 8192) + 131072 * 2048
    keys = sum(min(position, 256) for position in range(1, 4097)) / 4096
    assert row["mfu"] == pytest.approx(40000.5 * (6 * matrices + 12 * 16 * 2048 * keys) / 989.4e12, rel=1e-3)


def test_an_empty_mfu_column_is_not_filled_with_a_guess(csv):
    runs = viz.results(csv("\n".join([f"{HEADER},mfu", *LINES])))
    assert {row["mfu"] for row in runs.rows} == {None}


def test_unknown_models_and_few_columns_are_enough(csv):
    runs = viz.results(csv("model,gpus,tokens_per_s_per_gpu,mfu\nmine,8,100,41.5%\nmine,16,80,0.3\n"))
    assert [(row["gpus"], row["share"], row["mfu"]) for row in runs.rows] == [(8, 1, 0.415), (16, 0.8, 0.3)]
    assert "Scaling" in [picture.title for picture in runs.page().pictures]


def test_predictions_are_labelled_as_such(csv):
    columns = "model,gpus,status,tokens_per_s_per_gpu,predicted_tokens_per_s_per_gpu,predicted_fits"
    runs = viz.results(csv(f"{columns}\ntiny,8,pending,,900,true\ntiny,8,pending,,950,false\n"))
    assert [(row["speed"], row["outcome"]) for row in runs.rows] == [(900, "fits"), (None, "out of memory")]
    assert "Nothing here was measured" in runs.notes[0]


def test_where_narrows_the_runs(csv):
    runs = viz.results(csv(RUNS))
    assert [row["name"] for row in runs.where(model="playbook-8b", tp=[2, 8]).rows] == ["second", "fourth"]
    with pytest.raises(InputError, match="There are: 1, 2, 4, 8"):
        runs.where(tp=3)
    with pytest.raises(InputError, match="Did you mean model"):
        runs.where(modle="x")


@pytest.mark.skipif(not PLAYBOOK.exists(), reason="the playbook's measurements are not here")
def test_the_playbooks_runs_are_all_read():
    figures = viz.report(PLAYBOOK).figures
    assert (figures["Finished"], figures["Out of memory"]) == ("629", "195")


def test_a_run_that_is_still_writing_is_summed_up(tmp_path):
    run = write_run(tmp_path / "run")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('\0\0\n{"step": 41, "lo')
    page = viz.report(run)
    assert page.figures.items() >= {"Steps": "40", "Last loss": "2.6325", "Median MFU": "40.0%"}.items()
    assert page.notes == [
        "Left out of metrics.jsonl: 1 line(s) that are not a step's row, from line 41.",
        "Steps with no update: 1 for non-finite gradient.",
    ]


def test_the_headline_can_be_worked_out_again_for_any_filter(csv):
    page = viz.report(csv(RUNS))
    on_four_nodes = [row for row in page.rows if row["nodes"] == 4]
    assert "nodes" in [column.key for column in page.filters]
    assert [(tally.label, tally.of(on_four_nodes)) for tally in page.tallies[:3]] == [
        ("Finished", "1"),
        ("Out of memory", "1"),
        ("Best tokens/s per GPU", "5,500"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header row"),
        (HEADER, "no runs"),
        ("model,dp\ntiny,1", "no column tokens_per_s_per_gpu"),
        ("model,tokens_per_s_per_gpu\ntiny,1", "how many GPUs"),
        (RUNS.replace("5000.5", "fast"), "line 3: tokens_per_s_per_gpu is 'fast'"),
        (RUNS.replace("5000.5", "-5"), "line 3: tokens_per_s_per_gpu is -5"),
        (RUNS.replace(",2,4,1,", ",2,4.5,1,"), "line 2: tp is 4.5"),
        (RUNS + "all six,,8,,,,,,,,,56501.75,", "line 8: model is empty"),
        (RUNS + "See the wiki", "line 8: nothing says how many GPUs"),
        ("gpus,tokens_per_s_per_gpu,mfu\n8,1,41", "0.41 or 41% would work"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_bad_csv_is_explained(csv, tmp_path, capsys, text, message):
    assert main([str(csv(text)), "--out", str(tmp_path / "page.html")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "page.html").exists()


def test_bad_paths_are_explained_and_the_input_is_never_overwritten(csv, tmp_path, capsys):
    runs = str(csv(RUNS))
    (tmp_path / "empty").mkdir()
    cases = {
        "does not exist": [str(tmp_path / "absent")],
        "holds neither": [str(tmp_path / "empty")],
        "runs.html would work": [runs, "--out", runs],
        "Give a file that you can write": [runs, "--out", f"{runs}/page.html"],
        "--cluster has no effect": [str(write_run(tmp_path / "run")), "--cluster", "h100"],
    }
    for message, arguments in cases.items():
        assert main(arguments) == 2
        assert message in capsys.readouterr().err
    assert Path(runs).read_text() == RUNS


def test_without_the_extra_the_command_says_what_to_install(csv, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "vl_convert", None)
    monkeypatch.delitem(sys.modules, "jaxtrain.viz")
    monkeypatch.delattr(jaxtrain, "viz")
    assert main([str(csv(RUNS))]) == 2
    assert "pip install '.[viz]'" in capsys.readouterr().err
