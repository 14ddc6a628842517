import os

import pytest

from jaxtrain.config import load_config, resolve
from jaxtrain.engine.starting import host_memory
from jaxtrain.engine.starting.host_memory import AT_ONCE, GIB, LIMIT
from jaxtrain.errors import InputError
from jaxtrain.job import xla


def layout(offload):
    settings = "model.preset=llama3-70b parallel.zero=3 train.micro_batch=4 train.recompute=full"
    return resolve(load_config(*settings.split(), f"train.offload={offload}", mesh="dp=32"))


@pytest.fixture(autouse=True)
def host_with_8_gpus(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(host_memory.launchers, "visible_gpus", lambda: 8)
    monkeypatch.setattr(host_memory, "available_bytes", lambda: 2048 * GIB)
    monkeypatch.setattr(xla, "has_started", lambda: False)


def test_the_pool_is_one_region_that_holds_the_moments_and_the_layers_inputs():
    offloaded = 8 * 70.55e9 / 32 + 80 * 4 * 8192 * 8192 * 2
    assert f"{LIMIT}=" in host_memory.shortage(layout("both"))
    host_memory.reserve([layout("none"), layout("both")])
    assert os.environ[AT_ONCE] == "true" and offloaded < int(os.environ[LIMIT]) * GIB < 1.3 * offloaded
    assert host_memory.shortage(layout("both")) is None


def test_the_users_own_size_wins_and_a_run_without_offload_pins_nothing():
    host_memory.reserve([layout("none")])
    assert LIMIT not in os.environ
    os.environ[LIMIT] = "7"
    host_memory.reserve([layout("both")])
    assert os.environ[LIMIT] == "7" and AT_ONCE not in os.environ


def test_a_host_that_is_too_small_is_refused_unless_another_layout_fits(monkeypatch):
    monkeypatch.setattr(host_memory, "available_bytes", lambda: 512 * GIB)
    with pytest.raises(InputError, match=r"with 8 GPUs, and it has 512.* train.offload=none would work"):
        host_memory.reserve([layout("both")])
    host_memory.reserve([layout("both"), layout("optimizer")])
    assert int(os.environ[LIMIT]) < 30


def test_each_process_pins_one_more_pool(monkeypatch):
    pinned, saved = host_memory._needs(layout("both"))
    monkeypatch.setattr(host_memory, "available_bytes", lambda: 9 * pinned + 8 * saved)
    host_memory.reserve([layout("both")])
    monkeypatch.setattr(host_memory.launchers, "find_process", lambda: host_memory.launchers.Process(local_count=8))
    assert "on a host with 8 GPUs" in host_memory.shortage(layout("both"))


@pytest.mark.parametrize(
    ("listing", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job/step", "memory/job/memory.limit_in_bytes")],
)
def test_a_control_groups_limit_counts(listing, file, tmp_path, monkeypatch):
    monkeypatch.undo()
    for name, text in (("proc/self/cgroup", listing), (f"sys/fs/cgroup/{file}", "12345\n")):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert host_memory.available_bytes(tmp_path) == 12345
