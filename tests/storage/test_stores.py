"""`checkpoint.store`, as a folder and as a stand-in for a bucket. real_stores.py does the same against a server."""

import functools
import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

from jaxtrain import convert, evaluate, generate
from jaxtrain.checkpoints import orbax_writing
from jaxtrain.checkpoints.folders import find_checkpoint, list_checkpoints
from jaxtrain.config import load_config, read_saved_config
from jaxtrain.errors import InputError, Unreachable
from jaxtrain.experiments.folder import SweepFolder
from jaxtrain.experiments.sweep_file import read_sweep
from jaxtrain.files.place import MANIFEST, read
from jaxtrain.files.storage import place_of
from jaxtrain.files.storage.bucket import Bucket
from tests.data.helpers import write_tokenizer
from tests.engine.saved_runs import SMALL, SUMMARY, Bench, assert_same, logged, rows, run_train, saved_steps
from tests.training import write_text

URL = "s3://bucket/runs/first"
content_of = functools.partial(read, max_bytes=1 << 20)


def bench_on(store, *settings):
    return Bench(f"checkpoint.store={store}", "checkpoint.keep=2", *settings)


def data_file(checkpoint, seed):
    """The one that holds the embedding of `Bench.state(seed)`."""
    row = np.asarray(Bench().state(seed).weights["embed"])[0].tobytes()
    return next(checkpoint / name for name in checkpoint.files() if row in content_of(checkpoint / name))


def test_a_run_goes_on_in_an_empty_folder_and_old_checkpoints_are_deleted(store, tmp_path):
    bench = bench_on(store, "checkpoint.keep_every=2")
    with bench.open(tmp_path / "one") as run:
        for step in (1, 2, 3, 5):
            (run.folder / "metrics.jsonl").write_text(rows(step))
            run.save(bench.state(step), bench.progress(step))
            run.wait()
            assert content_of(store / "metrics.jsonl") == rows(step).encode()
        (run.folder / "summary.json").write_bytes(SUMMARY)
    assert not (tmp_path / "one/checkpoints").exists()
    assert {name[:13] for name in store.entries("step_")} == {f"step_{step:08d}" for step in (2, 3, 5)}

    state, progress = bench.restore(tmp_path / "two")
    assert_same(state, bench.state(5))
    assert progress == bench.progress(5)
    assert (tmp_path / "two/metrics.jsonl").read_text() == rows(5) and (tmp_path / "two/summary.json").exists()
    assert read_saved_config(str(store / "config.yaml")) == bench.config
    for name in (tmp_path / "one", tmp_path / "two", str(store), f"{store}/"):
        assert find_checkpoint(name, notify=pytest.fail).folder == store / "step_00000005"
    assert find_checkpoint(str(store / "step_00000003"), notify=pytest.fail).step == 3


def test_a_folder_keeps_its_files_only_if_its_metrics_go_on_from_the_stores(store, tmp_path):
    bench, metrics = bench_on(store), tmp_path / "run/metrics.jsonl"
    with bench.open(metrics.parent) as run:
        metrics.write_text(rows(1))
        run.save(bench.state(1), bench.progress(1))
    for local, expected in ((rows(1, 2), rows(1, 2)), (rows(1, 3, 4), rows(1, 2))):
        metrics.write_text(local)
        with bench.open(metrics.parent):
            assert metrics.read_text() == expected
    assert (tmp_path / "run/earlier-run/metrics.jsonl").read_text() == rows(1, 3, 4)


@pytest.mark.parametrize("damage", ["flip", "lose data", "lose manifest"])
def test_a_damaged_checkpoint_is_passed_over_and_kept(store, tmp_path, damage):
    bench = bench_on(store)
    bench.save(tmp_path / "one", 2, 4)
    file = store / "step_00000004" / MANIFEST if damage == "lose manifest" else data_file(store / "step_00000004", 4)
    file.put(content_of(file)[::-1]) if damage == "flip" else file.remove()
    with bench.open(tmp_path / "two") as run:
        assert run.saved_step == 2 and file.name in "".join(bench.said)
        for step in (4, 6):
            run.save(bench.state(step), bench.progress(step))
    assert [each.name[-3:] for each in list_checkpoints(str(store))] == ["006", "4.1", "004"]


def test_a_store_that_has_lost_its_checkpoints_never_means_a_silent_restart(store, tmp_path):
    bench = bench_on(store)
    bench.save(tmp_path / "one", 2)
    for name in store.entries("step_"):
        (store / name).withdraw()
    with pytest.raises(InputError, match=r"saved step 2.*delete") as refusal:
        bench.restore(tmp_path / "two")
    place_of(str(refusal.value).rpartition("delete ")[2].rstrip(".")).remove()
    with bench.open(tmp_path / "two") as run:
        assert run.saved_step is None


@pytest.mark.parametrize("moment", ["write_shards", "check_shards"])
def test_an_object_that_is_lost_in_a_save_costs_no_older_checkpoint(store, tmp_path, monkeypatch, moment):
    bench, original = bench_on(store, "checkpoint.keep=1"), getattr(orbax_writing, moment)
    bench.save(tmp_path / "run", 1)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="that of step 1"):
        patch.setattr(
            orbax_writing, moment, lambda folder, *rest: (original(folder, *rest), data_file(folder, 2).remove())
        )
        bench.save(tmp_path / "run", 2)
    assert saved_steps(str(store)) == [1]
    bench.save(tmp_path / "run", 2)
    assert_same(bench.restore(tmp_path / "run")[0], bench.state(2))
    # In a bucket the failed save's name is not used again, and its objects go once another is whole.
    assert list(store.entries("step_")) == ["step_00000002" + ".1" * isinstance(store, Bucket)]


def test_a_server_that_fails_is_not_taken_for_damage(local_buckets, tmp_path, monkeypatch):
    bench, read_version = bench_on(URL), Bucket.read_version
    bench.save(tmp_path, 1, 2)

    def failing(self):
        if "step_00000002" in self.parts:
            raise Unreachable("no answer")
        return read_version(self)

    with monkeypatch.context() as patch:
        patch.setattr(Bucket, "read_version", failing)
        with pytest.raises(Unreachable):
            bench.restore(tmp_path)
        assert generate.main([URL, "--prompt", "1"]) == 1
    assert not any("damaged" in name for name in place_of(URL).files())


def test_a_second_writer_is_kept_out(store, tmp_path):
    bench = bench_on(store, "checkpoint.lease_s=2")
    with bench.open(tmp_path / "one"), pytest.raises(InputError, match="in use by another run"):
        bench.restore(tmp_path / "two")
    assert not (tmp_path / "two").exists()


def test_a_writer_that_was_displaced_stops_and_saves_nothing(local_buckets, tmp_path):
    bench = bench_on(URL)
    theirs = json.dumps({"token": "other", "host": "node7", "seconds": 60}).encode()
    with pytest.raises(InputError, match="a run on node7 has taken over"), bench.open(tmp_path) as run:
        (place_of(URL) / "lease.json").put(theirs)
        run.save(bench.state(1), bench.progress(1))
    assert place_of(URL).files() == ["lease.json"] and content_of(place_of(URL) / "lease.json") == theirs


def test_a_run_moves_to_a_store_but_never_mixes_two(store, tmp_path):
    out, bench = tmp_path / "run", bench_on(store)
    Bench().save(out, 1)
    bench.save(out, 2)
    assert any("Resuming from step 1" in line for line in bench.said) and saved_steps(str(store)) == [2]
    with pytest.raises(InputError, match=f"checkpoint.store={store} goes on from the former"):
        Bench().restore(out)
    (out / "run.json").unlink()
    assert Bench().restore(out)[1].step == 1


def test_a_branch_needs_a_store_of_its_own(store, tmp_path):
    parent = bench_on(store)
    parent.save(tmp_path / "parent", 1, 2)
    with pytest.raises(InputError, match=r"checkpoint\.store a new place"):
        bench_on(store, f"checkpoint.load={store}@1").restore(tmp_path / "branch")
    branch = bench_on(f"{store}-branch", f"checkpoint.load={store}@1")
    assert_same(branch.restore(tmp_path / "branch")[0], parent.state(1))
    longer = load_config(
        f"{store}/config.yaml", f"checkpoint.load={store}", "model.rope_scaling={type: yarn, factor: 2}"
    )
    assert longer.model.rope_scaling.original_max_positions == 16


def test_frozen_weights_are_in_every_checkpoint(store, tmp_path):
    bench = bench_on(store, "train.freeze=mlp", "checkpoint.keep=1")
    state = bench.program.init_state()
    with bench.open(tmp_path / "run") as run:
        for step in (1, 2):
            run.save(state, bench.progress(step))
    assert any(name.startswith("frozen/") for name in (store / "step_00000002").files())
    assert_same(bench.restore(tmp_path / "run")[0], state)


def test_a_store_is_never_a_folder_whose_files_would_be_lost(tmp_path):
    Bench().save(tmp_path / "other", 1)
    (tmp_path / "config.yaml").write_text("# my own\n")
    for store, cause in ((tmp_path, "overwritten"), (tmp_path / "other", "another run's"), (tmp_path / "run", "own")):
        with pytest.raises(InputError, match=cause):
            bench_on(store).restore(tmp_path / "run")
    bench_on(tmp_path / "other/checkpoints").save(tmp_path / "other", 2)
    assert saved_steps(tmp_path / "other") == [1, 2]


@pytest.mark.parametrize(
    "url", ["", "s3:/bucket", "s3://", "az://bucket/run", "s3://key:secret@bucket", "gs://abc/../x"]
)
def test_a_store_that_cannot_be_one_is_refused(url):
    with pytest.raises(InputError, match=r"checkpoint\.store"):
        load_config({"checkpoint": {"store": url}})


def test_each_trial_of_a_sweep_has_a_store_of_its_own(tmp_path):
    (file := tmp_path / "sweep.yaml").write_text(f"base: {{checkpoint.store: '{URL}'}}\ngrid: {{train.seed: [1, 2]}}")
    folder = SweepFolder(tmp_path / "out")
    for trial in read_sweep(file, "cpu")[1]:
        folder.prepare(trial)
        assert load_config(folder.trial(trial.key) / "settings.yaml").checkpoint.store == f"{URL}/{trial.key}"


@pytest.mark.slow
def test_every_command_gives_the_same_from_a_bucket_as_from_a_folder(local_buckets, tmp_path):
    text, tokenizer = write_text(tmp_path / "text.jsonl"), write_tokenizer(tmp_path / "tokenizer")
    settings = (*SMALL, f"data.train={text}", f"data.tokenizer={tokenizer}", "model.vocab=1024")
    settings += ("optimizer.schedule=constant", "optimizer.warmup_steps=1")
    assert run_train(tmp_path / "plain", *settings, "train.steps=3") == 0
    assert run_train(tmp_path / "lost", *settings, "train.steps=2", f"checkpoint.store={URL}") == 0
    shutil.rmtree(tmp_path / "lost")
    assert run_train(tmp_path / "new", f"{URL}/config.yaml", "train.steps=3") == 0
    assert logged(tmp_path / "new", "step", "loss") == logged(tmp_path / "plain", "step", "loss")
    assert json.loads(content_of(place_of(URL) / "summary.json"))["step"] == 3
    shutil.rmtree(tokenizer)

    def results(run, out):
        convert.convert(run, out)
        weights = safetensors.numpy.load_file(out / "model.safetensors")
        texts = generate.generate(run, "1 times", max_tokens=3)["text"], (out / "tokenizer.json").read_text()
        return evaluate.evaluate(run, f"data.eval={text}", mesh="dp=1"), weights, texts

    np.testing.assert_equal(results(URL, tmp_path / "a"), results(tmp_path / "plain", tmp_path / "b"))


@pytest.mark.parametrize("name", ["metrics.jsonl", "summary.json", "run.json", "lease.json"])
def test_a_bucket_that_holds_anothers_file_is_refused(name, local_buckets, tmp_path):
    (place_of(URL) / name).put(b'{"step": 1}')
    with pytest.raises(InputError, match=f"{name} was not written by jaxtrain.* another checkpoint.store"):
        bench_on(URL).restore(tmp_path)
    assert place_of(URL).files() == [name]


def test_old_checkpoints_are_deleted_around_the_files_of_others(store, tmp_path):
    bench = bench_on(store, "checkpoint.keep=1")
    bench.save(tmp_path / "run", 1)
    theirs = ["step_00000000/weights.bin", "step_00000001/state/scores.json", "step_00000002.unfinished/notes.txt"]
    theirs += ["step_00000009.unfinished", "step_notes.unfinished/state/a"]
    for name in theirs:
        (store / name).put(b"theirs")
    bench.save(tmp_path / "run", 2, 3)
    left = [name for name in store.files() if name.startswith("step_") and not name.startswith("step_00000003")]
    assert left == sorted([*theirs, "step_00000001/retired.txt"])
    assert 1 not in saved_steps(str(store)) and bench.restore(tmp_path / "run")[1].step == 3
