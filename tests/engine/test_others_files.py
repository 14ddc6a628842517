"""A run in a folder, or a store, that holds files of other programs under the names that a run uses."""

import json
import shutil

import pytest

from jaxtrain.config import read_saved_config, to_yaml
from jaxtrain.errors import InputError
from jaxtrain.files.writing import run_files
from tests.engine.saved_runs import RELEASED, SUMMARY, Bench, contents, rows

THEIRS = {
    "config.yaml": "version: 3\nmesh: dp=2\nmodel: {layers: 2}\n",
    "metrics.jsonl": '{"step": 1, "loss": 0.5}\n',
    "summary.json": '{"version": 1, "status": "done", "accuracy": 0.9}',
    "run.json": '{"id": 7}',
    "timeline.json": '{"traceEvents": []}',
    "branch.json": "[]",
    "kernels.json": '{"version": 2, "python3": {}}',
    "layouts.json": '{"a": 1}\n{"a": 2}\n',
    "reference-v1.npz": "PK",
    "wandb/run_id": "two words",
    ".lease": "the flat's",
    "tensorboard": "a file",
    "summary.json/inside": "a folder",
}


@pytest.fixture(scope="module")
def bench():
    return Bench()


@pytest.fixture(scope="module")
def saved(bench, tmp_path_factory):
    bench.save(out := tmp_path_factory.mktemp("saved"), 1)
    return out


@pytest.mark.parametrize("holds_a_run", [False, True])
@pytest.mark.parametrize("name", THEIRS)
def test_a_run_is_refused_until_the_file_is_moved(name, holds_a_run, bench, saved, tmp_path):
    out = shutil.copytree(saved, tmp_path / "out") if holds_a_run else tmp_path / "out"
    for folder in ((out / name).parent, out / "checkpoints"):
        folder.mkdir(parents=True, exist_ok=True)
    (out / name).write_text(THEIRS[name])
    before = contents(out)
    with pytest.raises(InputError, match="was not written by jaxtrain") as refusal, bench.open(out):
        pass
    assert contents(out) == before
    shutil.move(str(refusal.value).partition(" was not")[0], tmp_path / "moved")
    with bench.open(out) as run:
        assert run.saved_step == (1 if holds_a_run else None)


def test_every_name_is_tried():
    assert run_files.MARKS.keys() <= THEIRS.keys()


def test_a_copy_of_a_runs_config_is_the_users(bench, tmp_path):
    shutil.copy(RELEASED / "dense/config.yaml", tmp_path)
    with pytest.raises(InputError, match=r"config\.yaml was not written"), bench.open(tmp_path):
        pass


def test_a_runs_own_config_may_be_edited_and_the_comments_are_kept(bench, saved, tmp_path):
    out = shutil.copytree(saved, tmp_path / "out")
    (out / "config.yaml").write_text(edited := "# Longer.\n" + to_yaml(bench.config))
    for _ in range(2):
        with bench.open(out):
            assert read_saved_config(out / "config.yaml") == bench.config
    assert [path.read_text() for path in out.glob("config.yaml.*")] == [edited]


@pytest.mark.parametrize(
    ("name", "left"), [("run.json", b"\0" * 30), ("timeline.json", b'{"vers'), ("config.yaml", b"")]
)
def test_a_damaged_record_does_not_stop_a_resume(name, left, saved, tmp_path):
    out, bench = shutil.copytree(saved, tmp_path / "out"), Bench()
    (out / "metrics.jsonl").write_text(rows(1))
    (out / name).write_bytes(left)
    bench.save(out, 2)
    assert (out / f"{name}.damaged").read_bytes() == left and f"{name} is damaged" in bench.said[0]
    assert json.loads((out / "run.json").read_text())["last_checkpoint"] == 2


def test_a_finished_run_with_no_checkpoint_keeps_its_records_when_the_folder_is_used_again(tmp_path):
    for lr, kept in ((0.1, None), (0.2, "earlier-run"), (0.3, "earlier-run-2")):
        bench = Bench("checkpoint.every=0", f"optimizer.lr={lr}")
        with bench.open(tmp_path):
            assert not (tmp_path / "metrics.jsonl").exists() and (not kept or kept in bench.said[0])
            (tmp_path / "metrics.jsonl").write_text(rows(int(10 * lr)))
            (tmp_path / "summary.json").write_bytes(SUMMARY)
    assert read_saved_config(tmp_path / "earlier-run/config.yaml").optimizer.lr == 0.1
    assert (tmp_path / "earlier-run-2/metrics.jsonl").read_text() == rows(2)
    assert (tmp_path / "earlier-run-2/summary.json").read_bytes() == SUMMARY
