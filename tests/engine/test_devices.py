import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import pytest

from jaxtrain.config import load_config, resolve
from jaxtrain.engine import devices
from jaxtrain.engine.starting import elasticity
from jaxtrain.errors import InputError
from jaxtrain.job import backend, coordination, xla
from jaxtrain.job.launchers import Process
from jaxtrain.settings.cluster import ClusterConfig
from tests.layouts import small_config


@pytest.fixture
def environment(monkeypatch):
    """A machine with no accelerator, whose variables the test may change."""
    env = {}
    monkeypatch.setattr(os, "environ", env)
    monkeypatch.setattr(backend, "_GPU_FILES", ())
    return env


@pytest.fixture
def eight_gpus(monkeypatch):
    gpus = [
        SimpleNamespace(platform="gpu", device_kind="NVIDIA H100 80GB HBM3", process_index=0, id=n) for n in range(8)
    ]
    monkeypatch.setattr(backend, "connect", lambda *args: gpus)
    monkeypatch.setattr(jax, "devices", lambda: gpus)


@pytest.mark.parametrize(
    ("mesh", "resolved", "lines"), [(None, "dp=1", 0), ("dp=-1,tp=2", "tp=2", 1), ("tp=2,dp=4", "dp=4,tp=2", 1)]
)
def test_the_cpu_simulates_the_mesh_and_says_so(mesh, resolved, lines):
    said = []
    config = devices.start(load_config(mesh=mesh), notify=said.append)
    assert str(config.mesh) == resolved and len(backend.ordered(config)) == config.mesh.devices
    assert said == [f"No accelerator in use: simulating {config.mesh.devices} devices on the CPU."] * lines


def test_the_remaining_devices_are_those_the_user_asked_jax_for(monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "8")
    assert devices.start(load_config(mesh="dp=-1,tp=2")).mesh.dp == 4


def test_more_devices_than_a_started_jax_has(monkeypatch):
    jax.devices()
    monkeypatch.setenv("XLA_FLAGS", os.environ.get("XLA_FLAGS", ""))
    with pytest.raises(InputError, match=r"already started with 32.*simulate\(64\)"):
        devices.start(load_config(mesh="dp=8,tp=8"))


def test_processes_must_share_the_mesh_evenly():
    with pytest.raises(InputError, match="dp=3 would work"):
        devices.start(load_config(mesh="tp=2"), process=Process(0, 3, "127.0.0.1:1"))


def test_accelerators_must_match_the_mesh(eight_gpus):
    assert str(devices.start(load_config(mesh="dp=-1,tp=2"), "gpu").mesh) == "dp=4,tp=2"
    with pytest.raises(InputError, match="needs 64 devices, but there are 8"):
        devices.start(load_config(mesh="dp=8,tp=8"), "gpu")


def test_auto_asks_the_planner(eight_gpus):
    from jaxtrain import planner

    config, said = load_config("model.preset=llama3-1b", "train.global_batch=16", mesh="auto"), []
    chosen = devices.start(config, "gpu", said.append)
    assert chosen.mesh.devices == 8 and f"--mesh {chosen.mesh}" in said[0]
    assert chosen == planner.plan(config, 8, "h100", top=1).best.config


def test_auto_says_all_that_it_chose():
    run, said = ["model.preset=llama3-70b", "train.global_batch=509"], []
    chosen = elasticity.fitted(
        load_config(*run, mesh="auto"), 56, SimpleNamespace(platform="cpu", device_kind="cpu"), said.append
    )
    mesh, *settings = said[0].partition("--mesh ")[2].partition(" for ")[0].split()
    assert resolve(load_config(*run, *settings, mesh=mesh)).model_dump() == chosen.model_dump()


@pytest.mark.parametrize(
    ("mesh", "more", "cause"),
    [
        ("dp=-1", [], "train.pad_batch=true"),
        ("dp=32", [], "--mesh auto"),
        ("dp=-1", ["train.pad_batch=true"], None),
        ("auto", [], None),
        ("auto", ["model.preset=llama3-70b"], "Nothing fits on 16"),
    ],
)
def test_a_run_that_could_not_lose_a_node_is_told_at_once(mesh, more, cause, monkeypatch):
    monkeypatch.setenv(elasticity.FEWEST_PROCESSES, "2")
    warning = elasticity.shrinking_warning(
        load_config(*more, mesh=mesh), 32, SimpleNamespace(platform="cpu", device_kind="cpu"), Process(0, 4)
    )
    assert cause in warning if cause else warning is None


def test_platform_rules(environment, monkeypatch, tmp_path):
    assert backend.choose_platform(None) == "cpu"
    environment["SLURM_JOB_ID"] = "7"
    with pytest.raises(InputError, match=r"under Slurm.*--platform cpu"):
        backend.choose_platform(None)
    assert backend.choose_platform("cpu") == "cpu"
    monkeypatch.setattr(backend, "_GPU_FILES", (tmp_path,))
    assert backend.choose_platform(None) == "gpu"
    environment["JAX_PLATFORMS"] = "cpu"
    assert (backend.choose_platform(None), backend.choose_platform("gpu")) == ("cpu", "gpu")


def test_an_unusable_gpu_is_an_error(environment):
    jax.devices()
    try:
        with pytest.raises(InputError, match=r"cannot use a GPU.*--platform cpu"):
            backend.connect("gpu", Process(), ClusterConfig(), 0)
    finally:
        jax.config.update("jax_platforms", "cpu")
    assert "--xla_gpu_enable_latency_hiding_scheduler=true" in environment["XLA_FLAGS"]


def test_one_gpu_is_enough_however_many_cpu_devices_would_stand_in_for_it(environment, monkeypatch):
    monkeypatch.setattr(jax, "devices", lambda platform: ["the GPU"])
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert backend._devices_of("gpu", 2) == ["the GPU"]


def test_the_users_flags_win(environment):
    environment["XLA_FLAGS"] = "--first=false --xla_dump_to=/a/b"
    for _ in range(2):
        xla.add_xla_flags({"first": "true", "second": "1"})
        assert environment["XLA_FLAGS"] == "--second=1 --first=false --xla_dump_to=/a/b"


@pytest.mark.slow
def test_a_fresh_process_knows_every_flag_simulates_64_devices_and_caches(tmp_path):
    code = (
        "from jaxtrain.engine import devices; from jaxtrain.job import xla;"
        "xla.configure_gpus(); xla.add_xla_flags(xla.gpu_flags(True)); found = devices.simulate(64);"
        "import jax, os; print(len(found), jax.jit(lambda x: x + 1)(1), os.environ['XLA_FLAGS'].count('--'))"
    )
    env = {name: value for name, value in os.environ.items() if not name.startswith(("JAX", "XLA"))}
    done = subprocess.run(
        [sys.executable, "-c", code], env=env | {"JAXTRAIN_CACHE": str(tmp_path)}, capture_output=True, text=True
    )
    assert (
        done.stdout == f"64 2 {len(xla.GPU_FLAGS | xla.GPU_TIMEOUT_FLAGS | xla.DETERMINISTIC_FLAGS | xla.CPU_FLAGS)}\n"
    ), done.stderr
    assert list((tmp_path / "xla").iterdir())


def test_a_node_stays_together_when_ranks_are_dealt_out_in_turn(monkeypatch):
    monkeypatch.setattr(coordination, "hosts", lambda: ["b", "a", "b", "a"])
    gpus = [SimpleNamespace(platform="gpu", process_index=n // 2, id=n) for n in range(8)]
    in_order = backend.by_node(gpus)
    assert [gpu.id for gpu in in_order] == [0, 1, 4, 5, 2, 3, 6, 7]
    nodes = [backend.node_of(gpu) for gpu in in_order]
    assert devices.crossing_warning(4, nodes) is None
    assert "tp=4 would stay inside one" in devices.crossing_warning(8, nodes)
    assert "tp=2 would stay inside one" in devices.crossing_warning(4, [0] * 6 + [1] * 6)


@pytest.mark.parametrize(
    ("flags", "started", "refusal"),
    [("", False, None), ("--xla_gpu_deterministic_ops=false", False, "say otherwise"), ("", True, "already started")],
)
def test_deterministic_sets_its_flags_before_jax_starts_or_says_why_not(monkeypatch, flags, started, refusal):
    def connect(*_):
        raise ConnectionError(os.environ["XLA_FLAGS"])

    monkeypatch.setenv("XLA_FLAGS", flags)
    monkeypatch.setattr(xla, "has_started", lambda: started)
    monkeypatch.setattr(backend, "connect", connect)
    with pytest.raises(InputError if refusal else ConnectionError, match=refusal or "deterministic_ops=true"):
        devices.start(small_config("dp=1", "train.deterministic=true"), "gpu")
