"""The grouped matmul kernels in Pallas's interpreter, which has had tensor-core instructions since JAX 0.12."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import Mesh

from jaxtrain.kernels.mosaic_fp8_grouped_matmul import MosaicFp8GroupedMatmul
from jaxtrain.kernels.mosaic_grouped_matmul import MosaicGroupedMatmul
from jaxtrain.methods.expert_check import grouped_disagreement


@pytest.mark.parametrize(
    ("kind", "k", "n"),
    [(MosaicGroupedMatmul, 256, 64), (MosaicGroupedMatmul, 136, 40), (MosaicFp8GroupedMatmul, 512, 72)],
)
def test_they_agree_with_the_block_loop(kind, k, n):
    """At widths where the pipeline of three steps wraps around, and ones that need padding and overlapping tiles."""
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

    kernel = kind(interpret=InterpretGPUParams(uninitialized_memory="nan"))
    assert grouped_disagreement(kernel, jnp.bfloat16, k, n, Mesh(jax.devices()[:1], ("all",)), {}) is None
