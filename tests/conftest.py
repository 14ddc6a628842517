"""Every test process simulates 32 CPU devices and shares one compile cache with the commands it starts."""

import collections
import gc
import os
from importlib.metadata import version
from pathlib import Path

import pytest

# The tests marked `gpu` need the real devices, so JAX_PLATFORMS can be set from outside.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAXTRAIN_CACHE", str(Path(__file__).parents[1] / ".jaxtrain_cache"))
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(os.environ["JAXTRAIN_CACHE"]) / "xla"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")

# Tests spend their time compiling, not running, and unoptimised machine code compiles several times faster.
# A test of a long run can leave XLA_FLAGS out of its command's environment, and `make test-user-flags` empties it.
if os.environ["JAX_PLATFORMS"] == "cpu":
    flags = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    if version("jaxlib").startswith("0.10."):
        flags += " --xla_cpu_use_fusion_emitters=false"
    os.environ.setdefault("XLA_FLAGS", flags)

import jax

jax.config.update("jax_num_cpu_devices", 32)
# Tracing makes millions of small objects, and collecting them at Python's own pace takes a tenth of the suite's time.
gc.set_threshold(100_000)


@pytest.fixture
def every_collective_is_paired(monkeypatch):
    """A small model's are all so brief that they would get no barriers."""
    monkeypatch.setattr("jaxtrain.parallel.overlap.tasks.LEAST_PAIRED_S", 0)


def pytest_addoption(parser):
    parser.addoption("--all-cases", action="store_true", help="run the `heavy` tests, and all `sampled` cases")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--all-cases"):
        return
    seen, left_out = collections.Counter(), set()
    for item in items:
        if item.get_closest_marker("heavy"):
            left_out.add(item)
        elif mark := item.get_closest_marker("sampled"):
            if seen[item.function] % mark.kwargs["every"]:
                left_out.add(item)
            seen[item.function] += 1
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
