"""Each trainer at its best settings for a config."""

import subprocess
import sys

from benchmarks.peers.environments import python_of
from benchmarks.peers.harness import BenchmarkError, Contender
from jaxtrain.files.paths import cache_folder


def ours(settings, mesh, processes=1):
    return Contender("jaxtrain", "jaxtrain", {"settings": settings, "mesh": mesh}, processes=processes)


def pytorch(name, platform="cpu", processes=1, **options):
    """On CPU it is the PyTorch of the `dev` extra. Its CUDA libraries clash with JAX's, so on a GPU it lives apart."""
    python = _installed("torch-cuda") if platform == "gpu" else sys.executable
    environment = {
        "TORCHINDUCTOR_CACHE_DIR": str(cache_folder() / "peers" / "inductor"),
        "HF_HUB_OFFLINE": "1",
        # Without these, glibc hands large tensors back to the kernel and PyTorch faults them in again every step.
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(2**34),
    }
    return Contender(name, "torch", options, (python,), environment, processes)


def maxtext(config, **changes):
    """MaxText's defaults report to Google Cloud, so it runs where there is no network."""
    python, offline = _installed("maxtext"), ("unshare", "--net", "--map-root-user")
    if subprocess.run([*offline, "true"], check=False).returncode:
        raise BenchmarkError(f"MaxText is run only without a network, and `{' '.join(offline)}` fails here.")
    (base,) = python.parents[1].glob("lib/*/site-packages/maxtext/configs/decoupled_base_test.yml")
    arguments = [str(base), *(f"{key}={value}" for key, value in (_maxtext_settings(config) | changes).items())]
    environment = {
        "DECOUPLE_GCLOUD": "TRUE",
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(config.mesh.devices),
        "HF_HUB_OFFLINE": "1",
    }
    return Contender("MaxText", "maxtext", {"arguments": arguments}, (*offline, python), environment)


def _maxtext_settings(config):
    model, mesh, optimizer = config.model, config.mesh, config.optimizer
    sharded = config.parallel.zero == 3
    settings = {
        "hardware": "cpu",
        "skip_jax_distributed_system": True,
        "dataset_type": "synthetic",
        "enable_tensorboard": False,
        "enable_dropout": False,
        "dtype": "float32",
        "remat_policy": "none",
        "scan_layers": False,
        "base_num_decoder_layers": model.layers,
        "base_emb_dim": model.hidden,
        "base_num_query_heads": model.heads,
        "base_num_kv_heads": model.kv_heads,
        "head_dim": model.head_dim,
        "base_mlp_dim": model.mlp,
        "vocab_size": model.vocab,
        "max_target_length": config.data.seq_len,
        "per_device_batch_size": config.train.global_batch / mesh.devices,
        "steps": 10_000,
        "learning_rate": optimizer.lr,
        "learning_rate_schedule_steps": 10_000,
        "learning_rate_final_fraction": 1,
        "warmup_steps_fraction": 0,
        "adamw_mask": "['.*norm.*']",
        "ici_data_parallelism": 1 if sharded else mesh.dp,
        "ici_fsdp_parallelism": mesh.dp if sharded else 1,
        "ici_tensor_parallelism": mesh.tp,
        "ici_pipeline_parallelism": mesh.pp,
        "sharding_tolerance": 1,
    }
    if mesh.pp > 1:
        settings |= {
            "num_layers_per_pipeline_stage": model.layers // mesh.pp,
            "num_pipeline_microbatches": config.train.global_batch // mesh.dp // config.micro_batch,
            # It refuses `none` with a pipeline. The next line is what turns recomputation off there.
            "remat_policy": "minimal_with_context",
            "set_remat_policy_on_pipeline_iterations": False,
        }
    return settings


def _installed(peer):
    if python := python_of(peer):
        return python
    raise BenchmarkError(f"{peer} is not installed. Run: python -m benchmarks.peers.environments {peer}")
