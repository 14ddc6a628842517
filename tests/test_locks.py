import errno
import fcntl
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxtrain.checkpoints import run_folder
from jaxtrain.config import load_config
from jaxtrain.data import open_training_data, prepare
from jaxtrain.diagnostics import storage_check
from jaxtrain.errors import InputError
from jaxtrain.experiments import sweep
from jaxtrain.files.locks import Busy, locked
from jaxtrain.files.storage import exclusion
from jaxtrain.job.team import ALONE
from tests.training import write_text


def test_a_lock_ends_with_its_killed_process(tmp_path):
    code = """
import pathlib, sys
from jaxtrain.files.locks import locked
with locked(pathlib.Path(sys.argv[1])):
    print(flush=True)
    input()
"""
    command = [sys.executable, "-c", code, tmp_path / "lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(Busy), locked(tmp_path / "lock"):
            pass
        holder.kill()
    with locked(tmp_path / "lock"):
        pass


def claim(out):
    with run_folder.claim(out, ALONE):
        pass


def tokenise(out):
    prepare(write_text(out.parent / "text.jsonl"), out)


def list_trials(out):
    (file := out.parent / "sweep.yaml").write_text("grid: {optimizer.lr: [0.1]}")
    sweep(file, out, dry_run=True, platform="cpu")


def remove_flock(patch, code):
    def flock(*args):
        raise OSError(code, os.strerror(code))

    patch.setattr(fcntl, "flock", flock)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
@pytest.mark.parametrize("use", [claim, tokenise, list_trials])
def test_without_locks_work_goes_on_and_nothing_goes_stale(use, code, tmp_path, monkeypatch, capsys):
    remove_flock(monkeypatch, code)
    use(tmp_path / "out")
    use(tmp_path / "out")
    assert "Waiting" not in capsys.readouterr().err


def test_without_locks_a_lease_keeps_a_second_run_out_until_the_first_is_killed(tmp_path, monkeypatch):
    remove_flock(monkeypatch, errno.ENOSYS)
    monkeypatch.setattr(exclusion, "LEASE_S", 2)
    with run_folder.claim(tmp_path, ALONE), pytest.raises(InputError, match="in use by another run"):
        claim(tmp_path)
    killed = {"token": "killed", "host": "node3", "seconds": 0.1}
    (tmp_path / ".lock.jaxtrain-lease").write_text(json.dumps(killed))
    claim(tmp_path)


def test_without_locks_writers_that_wait_take_turns(tmp_path, monkeypatch):
    remove_flock(monkeypatch, errno.ENOSYS)
    monkeypatch.setattr(exclusion, "LEASE_S", 2)
    (count := tmp_path / "count").write_text("0")

    def add(_):
        with exclusion.alone(tmp_path / "lock", wait=True):
            before = int(count.read_text())
            time.sleep(0.01)
            count.write_text(str(before + 1))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(add, range(3)))
    assert count.read_text() == "3"


def test_without_locks_the_token_cache_holds_the_same_rows(tmp_path, monkeypatch):
    config = load_config(f"data.train={write_text(tmp_path / 'text.jsonl')}")

    def first_rows(cache):
        monkeypatch.setenv("JAXTRAIN_CACHE", str(tmp_path / cache))
        data = open_training_data(config)
        return data.plan(1, data.start()).read(0, 4)["inputs"].tolist()

    expected = first_rows("locked")
    remove_flock(monkeypatch, errno.ENOSYS)
    assert first_rows("unlocked") == first_rows("unlocked") == expected


def test_doctor_finds_a_file_system_without_locks(tmp_path, monkeypatch):
    assert storage_check.check_storage(tmp_path, 0)["problems"] == []
    remove_flock(monkeypatch, errno.ENOSYS)
    (problem,) = storage_check.check_storage(tmp_path, 0)["problems"]
    assert "has no locks" in problem and not list(tmp_path.iterdir())
