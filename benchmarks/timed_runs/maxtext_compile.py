"""Compiles MaxText's own step for one timed run, with no GPU. It runs in MaxText's environment.

python -m benchmarks.timed_runs.maxtext_compile RUN FILE.hlo
"""

import os
import sys
from pathlib import Path
from typing import Any
from unittest import mock

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh, PartitionSpec
from maxtext.configs import pyconfig
from maxtext.layers.attention_op import AttentionOp
from maxtext.trainers.pre_train import train, train_compile
from maxtext.utils import maxtext_utils, sharding

from benchmarks.timed_runs.runs import RUNS, TimedRun
from jaxtrain.analysis import attention_stand_in, gpu_devices
from jaxtrain.engine.gpu_target import SKIP_POLISHING
from jaxtrain.kernels.attention import Mask, Options

_CAUSAL = Mask(True), Options(scale=1.0)


@jax.custom_vjp
def _attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return _forward(q, k, v)[0]


def _forward(q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, Any]:
    # Transformer Engine gives its results this name, by which `minimal_flash` saves them.
    out, lse = (checkpoint_name(it, "context") for it in attention_stand_in.CudnnStandIn().forward(q, k, v, *_CAUSAL))
    return out, (q, k, v, out, lse)


_attend.defvjp(
    _forward, lambda saved, d_out: attention_stand_in.CudnnStandIn().backward(*saved[:3], *_CAUSAL, *saved[3:], d_out)
)


def _in_place_of_transformer_engine(
    op: AttentionOp, q: jax.Array, k: jax.Array, v: jax.Array, *_: Any, **__: Any
) -> Any:
    """Transformer Engine's attention is cuDNN's, and needs a GPU to compile."""
    rows = PartitionSpec(("data", "fsdp"))
    return jax.shard_map(_attend, mesh=op.mesh, in_specs=rows, out_specs=rows, check_vma=False)(q, k, v)


def compile_step(run: TimedRun) -> jax.stages.Compiled:
    jax.config.update("jax_num_cpu_devices", run.gpus)  # MaxText sizes its batch by the devices that it finds.
    offline = {"enable_checkpointing": False, "dataset_type": "synthetic", "skip_jax_distributed_system": True}
    base = Path(pyconfig.__file__).with_name("base.yml")
    config = pyconfig.initialize(["train", str(base), *(f"{k}={v}" for k, v in (run.settings | offline).items())])
    sizes = [{"data": run.gpus // run.shards, "fsdp": run.shards}.get(axis, 1) for axis in config.mesh_axes]
    mesh = Mesh(np.reshape(gpu_devices.described_devices("h100", run.gpus), sizes), config.mesh_axes)

    arguments, _, shardings, _, model = train_compile.get_shaped_inputs(mesh, config)
    of_weights, shardings = sharding.maybe_update_params_sharding_with_opt(config, shardings)
    step, inputs, outputs, static, donated = maxtext_utils.get_functional_train_with_signature(
        train.train_step, sharding.get_input_data_sharding(config, mesh), shardings, model, config, of_weights
    )
    with jax.set_mesh(mesh), train_compile.axis_rules(config.logical_axis_rules):
        jitted = jax.jit(
            step, in_shardings=inputs, out_shardings=outputs, static_argnums=static, donate_argnums=donated
        )
        lowered = jitted.lower(*arguments)
    return lowered.compile(run.xla_flags | SKIP_POLISHING | attention_stand_in.COMPILER_OPTIONS)


if __name__ == "__main__":
    (chosen,) = (run for run in RUNS if run.name == sys.argv[1])
    with mock.patch.object(AttentionOp, "cudnn_flash_attention", _in_place_of_transformer_engine):
        compiled = compile_step(chosen)
    Path(sys.argv[2]).write_text(compiled.as_text(), encoding="utf-8")
