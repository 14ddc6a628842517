import math

import jax
import pytest

from jaxtrain.engine import devices
from jaxtrain.job import compile_cache

FOLDER, LEAST_SECONDS = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"


@pytest.fixture
def configured(monkeypatch, tmp_path):
    """JAX's settings after two starts, without touching those of this process."""

    def configure(given, platform, processes):
        values = {FOLDER: given, LEAST_SECONDS: 1}
        with monkeypatch.context() as patch:
            patch.setattr(type(jax.config), "values", values)
            patch.setattr(jax.config, "update", values.__setitem__)
            for _ in range(2):
                compile_cache.configure(platform, processes, print)
        return values[FOLDER], values[LEAST_SECONDS] < math.inf

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("JAX_ENABLE_COMPILATION_CACHE", raising=False)
    return configure


def test_only_several_gpu_processes_cache_no_program(configured, tmp_path, monkeypatch):
    for job in (("gpu", 1), ("tpu", 2), ("cpu", 2)):
        assert configured("~/xla", *job) == (f"{tmp_path}/xla", True)
    assert configured("~/xla", "gpu", 2) == (f"{tmp_path}/xla/tuning-only", False)
    assert configured("gs://bucket/", "gpu", 2) == ("gs://bucket/tuning-only", False)
    assert configured("", "gpu", 2)[0] == ""
    monkeypatch.setenv("JAX_ENABLE_COMPILATION_CACHE", "true")
    assert configured("~/xla", "gpu", 2) == (f"{tmp_path}/xla", True)


def test_the_default_folder_is_private(configured, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXTRAIN_CACHE", str(tmp_path))
    (tmp_path / "xla").mkdir(0o755)
    assert configured(None, "cpu", 1) == (f"{tmp_path}/xla", True)
    assert (tmp_path / "xla").stat().st_mode & 0o777 == 0o700


def test_one_process_keeps_source_locations():
    devices.simulate(1)
    assert "test_compile_cache.py" in jax.jit(lambda x: x + 1).lower(1.0).as_text(debug_info=True)
