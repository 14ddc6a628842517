import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxtrain.files.locks import Busy
from jaxtrain.files.place import Displaced, Holder
from jaxtrain.files.storage import lease, place_of
from jaxtrain.files.storage.bucket import Bucket

STORE = place_of("gs://bucket/run")
FILE = STORE / lease.FILE_NAME

pytestmark = pytest.mark.usefixtures("local_buckets")


def left_by_a_killed_run(seconds):
    FILE.put(json.dumps({"format": 1, "token": "dead", "host": "node3", "seconds": seconds}).encode())


def test_a_lease_that_is_not_renewed_runs_out(tmp_path):
    left_by_a_killed_run(0.3)
    began, said = time.monotonic(), []
    with STORE.hold(Holder(tmp_path, 60, said.append)) as confirm:
        assert time.monotonic() - began >= 0.3
        confirm()
    assert said == [f"A run on node3 holds {FILE}. Waiting up to 0.3 s for it."]


def test_there_is_no_wait_after_a_clean_end_or_in_the_killed_runs_own_folder(tmp_path):
    left_by_a_killed_run(600)
    (tmp_path / ".lease").write_text("dead")
    for _ in range(2):
        with STORE.hold(Holder(tmp_path, 600, pytest.fail)):
            pass
    assert not list(tmp_path.iterdir())


def test_of_two_that_wait_for_one_lease_only_one_gets_it(tmp_path):
    left_by_a_killed_run(0.3)
    holds = [STORE.hold(Holder(tmp_path / name, 60, print)) for name in "ab"]
    with ThreadPoolExecutor(2) as pool:
        attempts = [pool.submit(hold.__enter__) for hold in holds]
    assert {type(attempt.exception()) for attempt in attempts} == {Busy, type(None)}
    holds[attempts[0].exception() is not None].__exit__(None, None, None)


def test_a_lost_lease_is_written_again_but_one_that_changed_hands_is_never_taken_back(tmp_path):
    with STORE.hold(Holder(tmp_path, 600, print)) as confirm:
        FILE.remove()
        confirm()
        with STORE.hold(Holder(tmp_path, 600, pytest.fail)):  # As from a copy of the folder.
            pass
        with pytest.raises(Displaced):
            confirm()


def test_a_write_that_was_sent_twice_does_not_lock_its_own_run_out(tmp_path, monkeypatch):
    replace = Bucket.replace_version
    with monkeypatch.context() as patch:
        patch.setattr(Bucket, "replace_version", lambda *write: replace(*write) and replace(*write))
        with STORE.hold(Holder(tmp_path, 600, print)) as confirm:
            patch.undo()
            confirm()
