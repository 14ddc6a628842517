"""Checkpoints and data on a real S3 server. real_stores.sh runs this; CI does not."""

import contextlib
import gzip
import itertools
import json
import os
import random
import shutil
import signal
import sys
import threading
import time

import numpy as np
import pytest
import s3fs

from jaxtrain import convert, evaluate, generate, prepare
from jaxtrain.checkpoints.folders import find_checkpoint
from jaxtrain.errors import InputError, Unreachable
from jaxtrain.files.place import read
from jaxtrain.files.storage import bucket, place_of
from tests.data.helpers import open_data, read_steps, write_rows
from tests.engine.saved_runs import Bench, assert_same, run_train, saved_steps
from tests.launch import jobs
from tests.storage import servers
from tests.training import SMALL, column, write_text

pytestmark = pytest.mark.timeout(1500)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The relay in front of SeaweedFS. All clients are pointed at it, with dummy keys and no other way to find any."""
    folder, weed = tmp_path_factory.mktemp("seaweed"), shutil.which(os.environ.get("WEED", "weed"))
    assert weed, "SeaweedFS is not installed: see CONTRIBUTING.md"
    with (
        servers.seaweed(weed, folder) as (process, port),
        servers.relay(port) as relay,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
            patch.delenv(name)
        nowhere = dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull)
        local = {"AWS_ENDPOINT_URL": relay.url, "AWS_EC2_METADATA_DISABLED": "true"}
        for name, value in (servers.KEYS | nowhere | local).items():
            patch.setenv(name, value)
        # The product waits for minutes.
        patch.setenv("TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS", "4")
        patch.setattr(bucket, "RETRIES", {"max_retries": 1, "initial_delay": "10ms"})
        relay.process, relay.files = process, s3fs.S3FileSystem()
        relay.files.mkdir("bucket")
        relay.files.pipe_file("bucket/first", bytes(9999), mode="create")  # The first conditional write takes a while.
        yield relay


@pytest.fixture
def url(server, tmp_path):
    yield f"s3://bucket/{tmp_path.name}"
    server.fault = servers.no_fault


def assert_whole(url, bench, step):
    assert find_checkpoint(url, notify=print, fall_back=True).step == step
    assert_same(bench.restore(bench.out)[0], bench.state(step))


def bench_on(url, out, *settings):
    bench = Bench(f"checkpoint.store={url}", "checkpoint.keep=1", *settings)
    bench.out = out
    return bench


@contextlib.contextmanager
def two_hosts(folder, arguments):
    """Each process has a folder of its own, under another path, and its own cache of tokens."""
    port = jobs.free_port()
    with contextlib.ExitStack() as stack:
        started = []
        for rank in range(2):
            (host := folder / f"host-{rank}").mkdir(parents=True, exist_ok=True)
            command = [sys.executable, "-m", "jaxtrain", "train", *arguments, "--out", host / "run"]
            env = jobs.place(rank, 2, port) | {"JAXTRAIN_CACHE": str(host / "cache")}
            started.append(stack.enter_context(jobs.started(command, env, host)))
        yield started


def test_two_processes_with_no_shared_disk_are_killed_in_saves_and_go_on(server, url, tmp_path, capsys):
    text = write_text(tmp_path / "text.jsonl")
    server.files.pipe(f"{url}-data/text.jsonl", text.read_bytes())
    assert run_train(tmp_path / "unbroken", *SMALL, "train.steps=12", f"data.train={text}") == 0
    arguments = [*SMALL, "train.steps=12", f"data.train={url}-data", "--mesh", "dp=2", "parallel.zero=3"]
    arguments += [f"checkpoint.store={url}", "checkpoint.every=2", "checkpoint.keep=2", "checkpoint.lease_s=20"]

    # Among rank 1's shards; and, on new hosts, with all but the manifest written.
    for hosts, moment, saved in (("first", "step_00000004/state/ocdbt.process_1/d/", [2]), ("next", "6/manif", [2, 4])):
        reached = threading.Event()

        def hold_back(method, path, moment=moment, reached=reached):
            if method == "PUT" and moment in path:
                reached.set()
                return 503

        server.fault = hold_back
        with two_hosts(tmp_path / hosts, arguments) as job:
            jobs.wait_until(lambda: reached.is_set() or any(each.poll() is not None for each in job))  # noqa: B023
            for process in job:
                process.kill()
            said = "".join(end.stdout + end.stderr for end in map(jobs.finish, job))
        assert reached.is_set() and saved_steps(url) == saved, said

    server.fault = servers.no_fault
    by_time = ["checkpoint.every=0", "checkpoint.every_minutes=1e-6"]
    with two_hosts(tmp_path / "last", arguments + by_time) as job:
        ends = [jobs.finish(process) for process in job]
    assert [end.returncode for end in ends] == [0, 0], ends
    assert "Resuming from step 4" in ends[0].stdout + ends[0].stderr
    out = tmp_path / "last/host-0/run"
    assert column(out, "step") == list(range(1, 13))
    assert column(out, "loss") == pytest.approx(column(tmp_path / "unbroken", "loss"), abs=1e-5)
    assert sorted(place_of(url).entries("step_")) == ["step_00000011", "step_00000012"]
    assert any("process_1" in name for name in find_checkpoint(url, notify=pytest.fail).manifest["files"])
    for name in ("metrics.jsonl", "config.yaml", "summary.json"):
        assert read(place_of(url) / name, 1 << 20) == (out / name).read_bytes()
    assert not (tmp_path / "last/host-1/run").exists()

    branch = (f"{url}/config.yaml", f"checkpoint.load={url}@11", f"checkpoint.store={url}-branch", "train.steps=1")
    assert run_train(tmp_path / "branch", *branch, "optimizer.warmup_steps=1") == 0
    assert column(tmp_path / "branch", "loss") == pytest.approx(column(out, "loss")[-1:], abs=1e-5)
    capsys.readouterr()
    assert evaluate.main([url, f"data.eval={url}-data/text.jsonl", "--mesh", "dp=1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["step"] == 12
    assert generate.main([str(out), "--prompt", "1", "--max-tokens", "2"]) == 0
    assert convert.convert(url, tmp_path / "model") == 12


def test_dpo_keeps_its_reference_in_an_empty_folder(url, tmp_path):
    pairs = [{"prompt": f"{n} is", "chosen": " good", "rejected": " bad" + "!" * (n % 3)} for n in range(40)]
    settings = [*SMALL, f"data.train={write_rows(tmp_path / 'pairs.jsonl', pairs)}", "data.seq_len=64"]
    settings += ["model.layers=1", "train.objective=dpo", "checkpoint.every=9", "mesh=dp=1"]
    assert run_train(tmp_path / "unbroken", *settings, "train.steps=4") == 0
    for steps in (2, 4):
        assert run_train(tmp_path / str(steps), *settings, f"train.steps={steps}", f"checkpoint.store={url}") == 0
    assert column(tmp_path / "4", "margin") == column(tmp_path / "unbroken", "margin")


def test_a_server_that_stops_answering_costs_one_save(server, url, tmp_path):
    bench = bench_on(url, tmp_path)

    def freeze(method, path):
        if "step_00000002/state" in path:
            server.process.send_signal(signal.SIGSTOP)

    with bench.open(tmp_path) as run:
        server.fault = freeze
        try:
            for step in (1, 2):
                run.save(bench.state(step), bench.progress(step))
            run.wait()
        finally:
            server.fault = servers.no_fault
            server.process.send_signal(signal.SIGCONT)
        assert "step 2 failed" in bench.said[-1] and "That of step 1 is kept" in bench.said[-1]
        assert find_checkpoint(url, notify=pytest.fail).step == 1
        run.save(bench.state(3), bench.progress(3))
    assert_whole(url, bench, 3)


@pytest.mark.parametrize("fault", ["errors from here on", "refusals from here on", "this write is lost"])
def test_a_fault_at_any_point_of_a_save_leaves_a_whole_checkpoint(server, url, tmp_path, fault, monkeypatch):
    """With `keep=1`, a save that is wrongly taken for whole would delete the only other."""
    monkeypatch.setattr("jaxtrain.checkpoints.saver.MOST_FAILED_SAVES", 100)
    bench, draw, outcomes = bench_on(url, tmp_path, "checkpoint.lease_s=1800"), random.Random(0), set()

    def save(run, step, at):
        numbers = itertools.count()

        def failing(method, path):
            if fault == "this write is lost":
                return 200 if method == "PUT" and next(numbers) == at else None
            return (500 if fault.startswith("errors") else 403) if next(numbers) >= at else None

        server.fault = failing
        run.save(bench.state(step), bench.progress(step))
        run.wait()
        server.fault = servers.no_fault
        return next(numbers)

    with bench.open(tmp_path) as run:
        requests = save(run, 1, at=10**9)
        points = range(requests + 4) if requests < 30 else sorted(draw.sample(range(requests + 20), 20))
        for step, at in enumerate(points, 2):
            save(run, step, at)
            outcomes.add(run.saved_step == step)
            assert find_checkpoint(url, notify=print, fall_back=True).step >= run.saved_step, (at, bench.said[-1:])
        save(run, 100, at=10**9)
    print(f"{len(points)} faults among the {requests} requests of a save")
    assert outcomes == {True, False}
    assert_whole(url, bench, 100)


def test_a_resume_waits_out_errors_but_falls_back_from_a_lost_object(server, url, tmp_path):
    bench = bench_on(url, tmp_path / "run", "checkpoint.keep=2")
    bench.save(bench.out, 1, 2)
    server.fault = lambda method, path: 500 if "step_00000002/state" in path else None
    with pytest.raises(Unreachable, match="HTTP 500"):
        bench.restore(bench.out)
    server.fault = servers.no_fault
    assert_whole(url, bench, 2)
    lost = next(name for name in find_checkpoint(url, notify=print).manifest["files"] if "/d/" in name)
    server.files.rm_file(f"{url}/step_00000002/{lost}")
    assert_whole(url, bench, 1)
    assert any(f"{lost} is missing" in line for line in bench.said)


def test_the_lease_keeps_a_second_writer_out_for_as_long_as_the_first_lives(url, tmp_path):
    bench = bench_on(url, tmp_path, "checkpoint.lease_s=2")
    with bench.open(tmp_path / "first"):
        time.sleep(3)
        with pytest.raises(InputError, match="in use by another run"):
            bench.restore(tmp_path / "second")
    bench.restore(tmp_path / "second")


def test_the_server_makes_one_of_two_writers_fail(url):
    file = place_of(url) / "lease.json"
    for round_ in range(2):
        version = file.read_version()[1]
        assert [file.replace_version(version, b"%d %d" % (round_, writer)) for writer in range(2)] == [True, False]


@pytest.mark.parametrize(
    ("arguments", "env", "cause"),
    [
        (["generate", "s3://no-such-bucket/run", "--prompt", "1"], {}, "NoSuchBucket"),
        (["generate", "s3://bucket/run", "--prompt", "1"], {"AWS_SECRET_ACCESS_KEY": "wrong"}, "credentials"),
        (["prepare", "s3://no-such-bucket/text", "--out", "tokens"], {}, "no such file"),
        (["prepare", "s3://bucket/text", "--out", "tokens"], {"AWS_SECRET_ACCESS_KEY": "wrong"}, "credentials"),
    ],
)
def test_a_wrong_bucket_or_key_is_bad_input(server, tmp_path, arguments, env, cause):
    end = jobs.run([sys.executable, "-m", "jaxtrain", *arguments], env, tmp_path)
    assert (end.returncode, len(end.stderr.splitlines())) == (2, 1) and cause in end.stderr, end.stderr


def test_data_in_a_bucket_gives_the_rows_of_the_same_files_on_disk(server, url, tmp_path):
    (folder := tmp_path / "data").mkdir()
    write_text(folder / "a [1].jsonl")
    (folder / "b.jsonl.gz").write_bytes(gzip.compress(write_text(tmp_path / "b", first=40).read_bytes()))
    for path in folder.iterdir():
        server.files.pipe_file(f"{url}/data/{path.name}", path.read_bytes())
    assert prepare.main([f"{url}/data/*.jsonl*", "--out", str(tmp_path / "tokens")]) == 0
    server.files.put(str(tmp_path / "tokens"), f"{url}/tokens", recursive=True)

    def rows(source):
        return read_steps(open_data(str(source)), 3)

    expected = rows(folder)
    for source in (f"{url}/data/", tmp_path / "tokens", f"{url}/tokens"):
        np.testing.assert_equal(rows(source), expected)

    server.fault = lambda method, path: 500 if method == "GET" and "b.jsonl" in path else None
    assert prepare.main([f"{url}/data", "--out", str(tmp_path / "again")]) == 1
    server.fault = servers.no_fault
    assert prepare.main([f"{url}/data", "--out", str(tmp_path / "again")]) == 0
    np.testing.assert_equal(rows(tmp_path / "again"), expected)


def test_a_stand_in_for_google_cloud_storage(tmp_path, monkeypatch):
    with servers.serving(servers.GoogleStorage) as google:
        google.objects, url = {}, "gs://bucket/run"
        monkeypatch.setenv("TENSORSTORE_GCS_HTTP_URL", google.url)
        monkeypatch.setenv("GOOGLE_AUTH_TOKEN_FOR_TESTING", "dummy")
        bench = bench_on(url, tmp_path / "last", "checkpoint.lease_s=3")
        with bench.open(tmp_path / "first") as run:
            for step in (1, 2):
                run.save(bench.state(step), bench.progress(step))
            with pytest.raises(InputError, match="in use by another run"):
                bench.restore(tmp_path / "second")
        assert_whole(url, bench, 2)
        assert {name.split("/")[1] for name in google.objects if "step_" in name} == {
            "step_00000002",
            "step_00000002.finished",
        }
