"""Tensor parallelism in FP8 with one scale a tensor: activations are rounded once, then gathered and saved as FP8.

The weights arrive rounded, since `zero` does that once a step. In the names, b is batch, s sequence, d hidden and f the
split width.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxtrain.kernels import fp8
from jaxtrain.parallel import collectives
from jaxtrain.parallel.layout import TENSOR
from jaxtrain.parallel.tensor import sequence
from jaxtrain.parallel.tensor.projections import TensorParallel, project_pieces
from jaxtrain.tracing.saving import keep


@dataclasses.dataclass(frozen=True)
class Fp8TensorParallel(TensorParallel):
    """`matmul`, for `ops.project` and the experts, quantises both operands itself."""

    def rounded(self, gather: bool, x: Array) -> Array:
        return _rounded(gather, x)

    def matmul_of_rounded(self, x: Array, weight: Array) -> Array:
        return fp8.matmul_of_rounded(x, weight)

    def gather_and_project(self, x_bsd: Array, *weights_df: Array) -> list[Array]:
        return project_pieces(self.matmul_of_rounded, self.rounded(True, x_bsd), weights_df)

    def project_and_scatter(self, x_bsf: Array, weight_fd: Array) -> Array:
        pieces = self.rounded(False, sequence.by_rank(x_bsf))
        return sequence.reduce_scatter_pieces(self.matmul_of_rounded(pieces, weight_fd))


def _round(gather: bool, x: Array) -> Array:
    largest = collectives.all_max(fp8.largest_of(x).astype(jnp.float32), TENSOR if gather else ())
    scale = keep(fp8.scale_for(largest, fp8.E4M3).astype(x.dtype), "costly")
    values = keep((x / scale).astype(fp8.E4M3), "cheap")
    return fp8.widen(sequence.gather_pieces(values) if gather else values, scale)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _rounded(gather: bool, x: Array) -> Array:
    """The gradient passes through the rounding as if it were not there."""
    return _round(gather, x)


_rounded.defvjp(
    lambda gather, x: (_round(gather, x), None),
    lambda gather, _, d_out: (sequence.reduce_scatter_pieces(d_out) if gather else d_out,),
)
