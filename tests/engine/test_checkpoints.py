import asyncio
import errno
import json
import resource
import shutil
import signal
import threading

import jax
import numpy as np
import pytest

from jaxtrain.checkpoints import arrays, orbax_writing
from jaxtrain.checkpoints.folders import find_checkpoint, list_checkpoints
from jaxtrain.checkpoints.manifest import encode_manifest
from jaxtrain.config import read_saved_config
from jaxtrain.errors import InputError
from jaxtrain.files.place import MANIFEST
from jaxtrain.files.storage.folder import Folder
from jaxtrain.job.team import Team
from tests.engine.saved_runs import Bench, assert_same, contents, files_under, flip_byte, largest_file, saved_steps


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    out = tmp_path_factory.mktemp("saved") / "run"
    Bench().save(out, 2, 4)
    return out


@pytest.fixture
def out(original, tmp_path):
    """A copy of a run with checkpoints of steps 2 and 4."""
    return shutil.copytree(original, tmp_path / "a run [1] 100%")


def test_state_and_counters_past_32_bits_come_back_exactly(out):
    bench = Bench()
    state, progress = bench.restore(out)
    assert_same(state, bench.state(4))
    assert progress == bench.progress(4)
    assert read_saved_config(out / "config.yaml") == bench.config


@pytest.mark.slow
@pytest.mark.parametrize("kind", [(), ("model.experts=4", "model.tied=true", "optimizer.name=muon")], ids=str)
def test_a_checkpoint_loads_on_another_mesh_and_holds_no_padding(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(orbax_writing, "CHUNK_BYTES", 1024)
    # Three layers in four slots, 257 words on four ranks, and a width of 16 on three.
    padded = ("parallel.zero=3", "parallel.schedule=interleaved", "train.global_batch=12")
    writer = Bench(*kind, *padded, mesh="dp=3,tp=2,pp=2")
    writer.save(tmp_path, 1)
    checkpoint = find_checkpoint(tmp_path, notify=print)
    assert arrays.open_array(checkpoint, "weights.embed")(()).shape == (257, 16)
    reader = Bench(*kind, mesh="ep=2" if kind else "dp=2")
    assert_same(reader.restore(tmp_path)[0], reader.state(1))
    assert_same(writer.restore(tmp_path)[0], writer.state(1))


def test_a_run_can_change_its_layout_between_saves(tmp_path):
    first, second = Bench(), Bench("parallel.zero=3", mesh="dp=2")
    with first.open(tmp_path) as run:
        run.save(first.state(1), first.progress(1))
        run.use(second.program)
        assert run.saved_step == 1 and read_saved_config(tmp_path / "config.yaml") == second.config
        run.save(second.state(2), second.progress(2))
    configs = [find_checkpoint(tmp_path, step, notify=pytest.fail).config for step in (1, 2)]
    assert configs == [first.config, second.config]
    assert_same(first.restore(tmp_path)[0], first.state(2))


def test_orbax_alone_can_read_a_checkpoint(original):
    import orbax.checkpoint as ocp

    restored = ocp.PyTreeCheckpointer().restore(list_checkpoints(original)[0] / "state")
    np.testing.assert_array_equal(restored["weights.layers.mlp.up"], Bench().state(4).weights["layers.mlp.up"])


def test_a_save_that_lacks_a_shard_is_not_committed(out, monkeypatch):
    write = orbax_writing.write_shards

    def lossy(folder, arrays):
        arrays["weights.embed"].shards.pop()
        write(folder, arrays)

    monkeypatch.setattr(orbax_writing, "write_shards", lossy)
    with pytest.raises(OSError, match=r"part of weights\.embed was not written"):
        Bench(mesh="dp=2").save(out, 5)
    assert saved_steps(out) == [2, 4]


def test_each_device_reads_only_its_own_region(out, monkeypatch):
    sizes, open_array = [], arrays.open_array

    def counting(checkpoint, key):
        def read(region):
            values = open_array(checkpoint, key)(region)
            sizes.extend([values.size] * key.endswith("weights.embed"))
            return values

        return read

    monkeypatch.setattr(arrays, "open_array", counting)
    Bench("parallel.zero=3", mesh="dp=4").restore(out)
    assert sizes == [257 * 16 // 4] * 4


@pytest.mark.parametrize("damage", ["flip", "truncate", "delete"])
def test_damage_to_any_file_is_found(out, damage):
    newest, draw = list_checkpoints(out)[0], np.random.default_rng(0)
    assert len(files_under(newest)) >= 5
    for name in files_under(newest):
        path, said = newest / name, []
        whole = path.read_bytes()
        if damage == "flip":
            flip_byte(path, draw.integers(len(whole)))
        elif damage == "truncate":
            path.write_bytes(whole[:-1])
        else:
            path.unlink()
        assert find_checkpoint(out, notify=said.append, fall_back=True).step == 2
        assert name in said[0] and "Falling back to step 2" in said[0]
        path.write_bytes(whole)
    assert find_checkpoint(out, notify=pytest.fail).step == 4


def test_processes_share_the_checking_and_agree(out):
    flip_byte(largest_file(list_checkpoints(out)[0]))
    meeting, values, steps = threading.Barrier(3, timeout=60), {}, {}

    def member(rank):
        def gather(value):
            values[rank] = value
            meeting.wait()
            gathered = [values[other] for other in range(3)]
            meeting.wait()
            return gathered

        steps[rank] = find_checkpoint(out, notify=print, team=Team(rank, 3, gather), fall_back=True).step

    threads = [threading.Thread(target=member, args=(rank,)) for rank in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert steps == {0: 2, 1: 2, 2: 2}


def test_a_run_falls_back_and_never_deletes_the_damaged_checkpoint(out):
    damaged = list_checkpoints(out)[0]
    flip_byte(largest_file(damaged))
    before, bench = contents(damaged), Bench("checkpoint.keep=2")
    with bench.open(out) as run:
        assert_same(run.restore()[0], bench.state(2))
        run.save(bench.state(40), bench.progress(4))
    assert "damaged" in bench.said[0]
    assert saved_steps(out) == [2, 4, 4], "a damaged checkpoint does not count towards keep"
    assert_same(bench.restore(out)[0], bench.state(40))
    bench.save(out, 6, 8)
    assert saved_steps(out) == [4, 6, 8]
    assert before.items() <= contents(damaged).items()


def test_a_copy_without_completion_markers_stops_and_says_why(out):
    for folder in list_checkpoints(out):
        (folder / MANIFEST).unlink()
    before = contents(out)
    with pytest.raises(InputError, match="which marks it complete, is missing"):
        Bench().restore(out)
    assert before.items() <= contents(out).items()


def test_missing_checkpoints_never_mean_a_silent_restart(out):
    shutil.rmtree(list_checkpoints(out)[0])
    bench = Bench()
    assert bench.restore(out)[1].step == 2
    assert "step 4 is missing" in bench.said[0]
    shutil.rmtree(out / "checkpoints")
    with pytest.raises(InputError, match="saved step 4"):
        bench.restore(out)
    (out / "run.json").unlink()
    with bench.open(out):
        assert "starts from step 1" in bench.said[-1]


def test_a_later_format_is_refused_rather_than_passed_over(out):
    path = list_checkpoints(out)[0] / MANIFEST
    manifest = json.loads(path.read_text()) | {"format": 99, "written_by": "9.0"}
    del manifest["crc32"]
    path.write_bytes(encode_manifest(manifest))
    with pytest.raises(InputError, match=r"format 99.*jaxtrain 9\.0"):
        Bench().restore(out)


def test_the_last_few_are_kept_and_milestones_for_ever(tmp_path):
    bench = Bench("checkpoint.every=2", "checkpoint.keep=2", "checkpoint.keep_every=3")
    due = [step for step in range(1, 8) if bench.config.checkpoint.due(step, last=step == 7)]
    assert due == [2, 3, 4, 6, 7]
    bench.save(tmp_path, *due)
    assert saved_steps(tmp_path) == [3, 6, 7]
    Bench("checkpoint.keep=1").save(tmp_path, 8)
    assert saved_steps(tmp_path) == [3, 6, 8]


def test_every_0_saves_nothing(tmp_path):
    Bench("checkpoint.every=0").save(tmp_path, 1)
    assert not (tmp_path / "checkpoints").exists()


def test_a_save_returns_before_it_is_written_and_the_state_may_be_donated(tmp_path, monkeypatch):
    bench, donated = Bench(), threading.Event()
    write = orbax_writing.write_shards
    monkeypatch.setattr(orbax_writing, "write_shards", lambda *what: (donated.wait(60), write(*what)))
    overwrite = jax.jit(lambda state: jax.tree.map(lambda leaf: leaf + 1, state), donate_argnums=0)
    state = overwrite(bench.state(1))
    with bench.open(tmp_path) as run:
        run.save(state, bench.progress(1))
        address = state.weights["embed"].unsafe_buffer_pointer()
        assert jax.block_until_ready(overwrite(state)).weights["embed"].unsafe_buffer_pointer() == address
        assert saved_steps(tmp_path) == []
        donated.set()
    assert_same(bench.restore(tmp_path)[0], overwrite(bench.state(1)))


def test_saving_works_inside_a_notebooks_event_loop(tmp_path):
    async def cell():
        Bench().save(tmp_path, 1)

    asyncio.run(cell())
    assert saved_steps(tmp_path) == [1]


@pytest.fixture
def limit_file_size():
    """Makes the system itself refuse large writes, as a full disk does."""
    before, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (before[0] if size is None else size, before[1]))
    resource.setrlimit(resource.RLIMIT_FSIZE, before)
    signal.signal(signal.SIGXFSZ, handler)


def test_a_failed_save_leaves_the_last_one_whole_and_later_saves_happen(out, limit_file_size):
    bench = Bench("checkpoint.keep=1")
    with bench.open(out) as run:
        run.save(bench.state(5), bench.progress(5))
        run.wait()
        limit_file_size(8192)
        run.save(bench.state(6), bench.progress(6))
        run.wait()
        limit_file_size(None)
        assert "step 6 failed: File too large. That of step 5 is kept" in bench.said[-1]
        assert [path.name for path in (out / "checkpoints").iterdir()] == ["step_00000005"]
        assert find_checkpoint(out, notify=pytest.fail).step == run.saved_step == 5
        run.save(bench.state(7), bench.progress(7))
    assert saved_steps(out) == [7]


def test_a_run_whose_last_save_failed_does_not_end_well(out, monkeypatch):
    def full(path, content):
        raise OSError(errno.ENOSPC, "No space left on device")

    bench = Bench("checkpoint.keep=1")
    with pytest.raises(OSError, match=r"No space left on device.*step 4"), bench.open(out) as run:
        monkeypatch.setattr(Folder, "put", full)
        run.save(bench.state(5), bench.progress(5))
    assert saved_steps(out) == [2, 4]


@pytest.mark.parametrize("field", ["weights", "optimizer"])
def test_a_state_that_is_not_finite_never_displaces_a_good_one(out, field):
    bench = Bench("checkpoint.keep=1")
    state = bench.state(5)
    tree = state.weights if field == "weights" else state.optimizer[0].nu
    tree["layers.mlp.up"] = tree["layers.mlp.up"].at[1, 2, 3].set(np.nan)
    with pytest.raises(OSError, match="no longer finite"), bench.open(out) as run:
        run.save(state, bench.progress(5))
    assert saved_steps(out) == [2, 4]


def test_two_runs_cannot_write_one_folder(out):
    with Bench().open(out), pytest.raises(InputError, match="in use by another run"):
        Bench("optimizer.lr=1").restore(out)
    assert read_saved_config(out / "config.yaml").optimizer.lr == 0.01
    assert Bench().restore(out)[1].step == 4


def test_a_folder_that_cannot_hold_a_run_is_refused_and_left_alone(tmp_path):
    (tmp_path / "config.yaml").write_text("# my own\n")
    for folder, cause in ((tmp_path, "overwritten"), (tmp_path / "config.yaml", "cannot be"), ("gs://b/r", "store")):
        with pytest.raises(InputError, match=cause):
            Bench().restore(folder)
    assert (tmp_path / "config.yaml").read_text() == "# my own\n"
