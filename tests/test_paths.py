"""However a folder is spelt, it is the same folder; and one that cannot hold a checkpoint is refused at once."""

import os
import shutil
from pathlib import Path

import pytest

from jaxtrain import convert, evaluate, generate
from jaxtrain.checkpoints import orbax_writing
from jaxtrain.checkpoints.folders import find_checkpoint
from jaxtrain.errors import InputError
from jaxtrain.experiments import sweep
from jaxtrain.files.paths import cache_folder
from tests.engine.saved_runs import SMALL, Bench, assert_same, logged, run_train, saved_steps
from tests.training import write_text

ODD = "a b%20#?é日[x]@1"
SPELLINGS = [f"../{ODD}", f"~/{ODD}/", f"new/../../{ODD}//.", f"link/../../{ODD}", "dangling"]


@pytest.fixture
def place(tmp_path, monkeypatch):
    """Where each of the spellings leads. `link/..` is not the folder that holds the link."""
    for name in ("here", "deep/er"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "here/link").symlink_to(tmp_path / "deep/er")
    (tmp_path / "here/dangling").symlink_to(tmp_path / ODD)
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path / ODD


@pytest.fixture(scope="module")
def bench():
    return Bench()


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_checkpoint_is_saved_and_found(spelling, place, bench):
    bench.save(spelling, 1)
    assert saved_steps(place) == [1]
    assert_same(bench.restore(spelling)[0], bench.state(1))
    assert find_checkpoint(spelling, notify=print).folder == place / "checkpoints/step_00000001"
    assert bench.config.checkpoint.model_copy(update={"load": f"{spelling}@1"}).load_from()[1] == 1


def test_links_to_and_from_a_checkpoint(place, bench):
    bench.save(place, 1, 2)
    first = place / "checkpoints/step_00000001"
    Path("best").symlink_to(first)
    assert find_checkpoint("best", notify=print).step == 1
    first.symlink_to(first.rename(place.parent / "elsewhere"))
    assert find_checkpoint(first, notify=print).step == 1


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_sweep_and_the_cache(spelling, place, monkeypatch):
    Path("sweep.yaml").write_text("grid: {optimizer.lr: [0.1]}")
    sweep("sweep.yaml", spelling, dry_run=True, platform="cpu")
    monkeypatch.setenv("JAXTRAIN_CACHE", spelling)
    assert (place / "results.csv").exists() and cache_folder() == place


@pytest.mark.slow
def test_every_command(place, monkeypatch):
    monkeypatch.setenv("JAXTRAIN_CACHE", f"../cache {ODD}")
    write_text(place.parent / "text.jsonl")
    settings = (*SMALL, "data.train=../text.jsonl", "train.steps=1")
    assert run_train(SPELLINGS[2], *settings) == 0
    assert saved_steps(place) == logged(place, "step") == [1] and (place / "summary.json").exists()
    assert run_train("~nobody-here", *settings, f"checkpoint.load={SPELLINGS[0]}@1") == 0
    assert run_train("~nobody-here", *settings, f"checkpoint.load={SPELLINGS[1]}@1/", "train.steps=2") == 0
    assert saved_steps(Path("~nobody-here")) == [1, 2]
    assert evaluate.main([SPELLINGS[0], "data.eval=../text.jsonl"]) == 0
    assert generate.main([SPELLINGS[3], "--prompt", "1"]) == 0
    assert convert.main([SPELLINGS[0], "--out", f"new/../../model {ODD}/"]) == 0
    assert (place.parent / f"model {ODD}/config.json").exists() and not Path("new").exists()


@pytest.mark.parametrize("name", ["a\\b", "gs:", "a.__lock", os.fsdecode(b"caf\xe9")], ids=ascii)
def test_a_name_that_tensorstore_misreads_is_refused(name, tmp_path, bench):
    with pytest.raises(InputError, match="TensorStore misreads"):
        bench.save(tmp_path / name, 1)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["write_shards", "join_shards", "room"])
def test_a_run_that_cannot_save_takes_no_step(fault, tmp_path, monkeypatch, capsys):
    def fail(*args):
        raise ValueError("rename is not supported")

    settings = (*SMALL, "data.train=synthetic", "train.steps=1")
    with monkeypatch.context() as patch:
        if fault == "room":
            nearly_full = shutil.disk_usage(tmp_path)._replace(free=1000)
            patch.setattr(shutil, "disk_usage", lambda folder: nearly_full)
        else:
            patch.setattr(orbax_writing, fault, fail)
        assert run_train(tmp_path, *settings) == 2
    assert ("MB are free" if fault == "room" else "rename is not supported") in capsys.readouterr().err
    assert not (tmp_path / "metrics.jsonl").exists() and not list((tmp_path / "checkpoints").iterdir())
    assert run_train(tmp_path, *settings) == 0
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step_00000001"]
