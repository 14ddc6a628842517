"""cuDNN itself, behind a driver that does nothing."""

import json
import sys

from benchmarks.real_cudnn import workspaces
from tests.launch import jobs


def test_its_workspace_is_the_one_that_is_priced():
    end = jobs.run([sys.executable, "-m", "tests.gpu_compiler.with_real_cudnn"])
    assert end.returncode == 0, end.stderr
    *usual, deterministic = json.loads(end.stdout)
    assert all(workspaces.agree(*pair) for pair in (*usual, deterministic)), end.stdout
    # The reason that a deterministic run takes another kernel.
    assert max(compiled for compiled, _ in usual) < 3 * 2**30 < 16 * 2**30 < deterministic[0]


def test_a_ready_config_compiles_whole_and_fits():
    end = jobs.run([sys.executable, "-m", "benchmarks.gpu_compile", "llama3-8b"])
    assert end.returncode == 0 and "with cudnn attention" in end.stdout, end.stdout + end.stderr


def test_a_config_that_does_not_fit_is_a_fault():
    end = jobs.run([sys.executable, "-m", "benchmarks.gpu_compile", "playbook-1b", "train.micro_batch=32"])
    assert end.returncode == 1 and "Fault: playbook-1b needs" in end.stdout, end.stdout + end.stderr


def test_the_gpu_compiler_knows_every_flag_of_a_run():
    """An unknown flag aborts the process."""
    code = """
from jaxtrain.job import xla
xla.configure_gpus(), xla.add_xla_flags(xla.DETERMINISTIC_FLAGS)
import jax
from jaxtrain.analysis.gpu_devices import described_devices
sharding = jax.NamedSharding(jax.sharding.Mesh(described_devices("h100", 1), "dp"), jax.P())
jax.jit(jax.numpy.sin).lower(jax.ShapeDtypeStruct((8,), "float32", sharding=sharding)).compile()
"""
    assert jobs.run([sys.executable, "-c", code]).returncode == 0
    assert jobs.run([sys.executable, "-c", code], {"XLA_FLAGS": "--xla_gpu_no_such_flag=1"}).returncode != 0
