"""MXFP8 through JAX's scaled matmul, which the oldest supported JAX runs only on GPUs."""

import jax.numpy as jnp
import numpy as np

from jaxtrain.engine.gpu_target import compile_for
from jaxtrain.kernels import mxfp8
from tests.gpu_compiler.test_step import small_config


def test_jaxs_scaled_matmul_takes_the_values_and_scales_as_they_are_made():
    random = np.random.default_rng(0)
    sides = [mxfp8.Scaled.of(jnp.asarray(random.normal(size=(8, 200)) * size, jnp.bfloat16)) for size in (1e-6, 100)]
    found, twin = (method(*sides, jnp.float32) for method in (mxfp8.through_cudnn, mxfp8.in_bf16))
    assert np.linalg.norm(found - twin) < 1e-5 * np.linalg.norm(twin)


def test_only_a_blackwell_multiplies_it_in_fp8():
    config = small_config("tp=2", "model.hidden=256 model.mlp=512 train.precision=fp8 train.fp8_scaling=mx")
    hopper, blackwell = (compile_for(config, target) for target in ("h100", "b200"))
    assert "f8e4m3fn" in blackwell.matmul_types and blackwell.estimate
    assert "f8e4m3fn" not in hopper.matmul_types and "needs a Blackwell GPU" in hopper.notices[0]
