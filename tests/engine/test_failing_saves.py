"""What a run does when its frozen weights rot, its saves keep failing, or its folder is moved."""

import shutil
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxtrain.checkpoints import orbax_writing, saver
from jaxtrain.checkpoints.folders import find_checkpoint, list_checkpoints
from jaxtrain.config import load_config
from jaxtrain.convert import convert
from jaxtrain.engine.loop import train
from jaxtrain.errors import InputError
from tests.engine.saved_runs import SMALL, Bench, assert_same, flip_byte, largest_file, logged, saved_steps

DAMAGE = {"flip": flip_byte, "cut": lambda path: path.write_bytes(b""), "delete": lambda path: path.unlink()}


@pytest.fixture(scope="module")
def lora():
    bench = Bench("lora.rank=2")
    return bench, bench.program.init_state()


@pytest.fixture(scope="module")
def bench():
    return Bench()


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_frozen_weights_are_written_anew_and_then_linked_again(damage, lora, tmp_path):
    bench, state = lora
    with bench.open(tmp_path) as run:
        for step in (1, 2, 3):
            run.save(state, bench.progress(step))
            run.wait()
            if step == 1:
                DAMAGE[damage](largest_file(list_checkpoints(tmp_path)[0] / "frozen"))
    assert largest_file(find_checkpoint(tmp_path, 2, notify=pytest.fail).folder / "frozen").stat().st_nlink == 2
    assert_same(bench.restore(tmp_path)[0], state)


def test_whole_adapters_are_exported_whatever_became_of_the_frozen_weights(lora, tmp_path):
    (bench, state), run = lora, tmp_path / "run"
    with bench.open(run) as opened:
        opened.save(state, bench.progress(1))
    convert(run, tmp_path / "before", adapter=True)
    for name, damage in DAMAGE.items():
        damage(largest_file(list_checkpoints(run)[0] / "frozen"))
        with pytest.raises(InputError, match="--adapter"):
            convert(run, tmp_path / "merged")
        assert convert(run, tmp_path / name, adapter=True) == 1
        np.testing.assert_equal(*(load_file(tmp_path / it / "adapter_model.safetensors") for it in (name, "before")))
    for file in (list_checkpoints(run)[0] / "state").rglob("d/*"):
        flip_byte(file)
    with pytest.raises(InputError, match="is damaged: state/"):
        convert(run, tmp_path / "damaged", adapter=True)


def fail(*arguments):
    raise OSError("Disk quota exceeded")


def test_a_failed_save_is_tried_again_soon_and_only_three_in_a_row_end_the_run(bench, tmp_path, monkeypatch):
    clock, write = SimpleNamespace(now=0), orbax_writing.write_shards
    monkeypatch.setattr(saver, "time", SimpleNamespace(monotonic=lambda: clock.now))
    with pytest.raises(OSError, match=r"3 saves in a row .* quota exceeded\. .* step 3"), bench.open(tmp_path) as run:
        for step, works in enumerate([False, False, True, False, False, False], 1):
            monkeypatch.setattr(orbax_writing, "write_shards", write if works else fail)
            run.save(bench.state(step), bench.progress(step))
            run.wait()
            assert run.is_overdue() == (step == 6)
            clock.now += 300
            assert run.is_overdue() != works
        run.save(bench.state(7), bench.progress(7))
    assert saved_steps(tmp_path) == [3]


@pytest.mark.slow
def test_a_run_that_can_no_longer_save_does_not_train_to_its_end(tmp_path, monkeypatch):
    def fill_the_disk(row):
        if row["step"] == 4:
            monkeypatch.setattr(orbax_writing, "write_shards", fail)

    config = load_config(*SMALL, "data.train=synthetic", "train.steps=50", "checkpoint.every=2", mesh="dp=1")
    with pytest.raises(OSError, match="3 saves in a row"):
        train(config, tmp_path, quiet=True, callbacks=[fill_the_disk])
    assert logged(tmp_path, "step")[-1] <= 10


@pytest.mark.slow
def test_a_run_whose_folder_is_moved_saves_there_and_stops(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    config = load_config(*SMALL, "data.train=synthetic", "train.steps=6", mesh="dp=1")
    with pytest.raises(InputError, match=f"step 4; --out {new} goes on"):
        train(config, old, quiet=True, callbacks=[lambda row: row["step"] == 3 and old.rename(new) and None])
    assert not old.exists() and train(config, new, quiet=True).steps_run == 2
    assert logged(new, "step") == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("moved", ["runs", "runs/first", "store"])
def test_the_folder_above_or_the_store_is_moved_during_a_save(moved, tmp_path, monkeypatch):
    bench = Bench(f"checkpoint.store={tmp_path}/store") if moved == "store" else Bench()
    has_moved, write = threading.Event(), orbax_writing.write_shards
    monkeypatch.setattr(orbax_writing, "write_shards", lambda *what: (has_moved.wait(60), write(*what)))
    with pytest.raises(InputError, match="was moved"), bench.open(tmp_path / "runs/first") as run:
        run.save(bench.state(1), bench.progress(1))
        (tmp_path / moved).rename(tmp_path / "new")
        has_moved.set()
        assert run.is_overdue()
        run.save(bench.state(2), bench.progress(2))
    assert saved_steps(tmp_path / ("new/first" if moved == "runs" else "new")) == [2]
    assert not (tmp_path / ("store" if moved == "store" else "runs/first")).exists()


def test_a_new_run_at_the_old_path_is_left_alone_and_a_deleted_folder_is_not_made_again(bench, tmp_path):
    out = tmp_path / "run"
    with pytest.raises(InputError, match="was moved"), bench.open(out) as run:
        out.rename(tmp_path / "moved")
        bench.save(out, 1)
        run.save(bench.state(5), bench.progress(5))
    assert (saved_steps(out), saved_steps(tmp_path / "moved")) == ([1], [5])
    with pytest.raises(InputError, match="moved or deleted"), bench.open(out) as run:
        shutil.rmtree(out)
        run.save(bench.state(2), bench.progress(2))
    assert not out.exists()
