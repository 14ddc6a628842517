"""The matmul of a layer's activations with one of its weights."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.typing import DTypeLike

Matmul = Callable[[Array, Array], Array]
# An H100's peak in bf16. No matmul reaches it, so XLA errs towards overlapping more compute with each collective.
FLOPS_PER_NS = 1e6


def dot(
    left: Array,
    right: Array,
    summed: tuple[int, int],
    dtype: DTypeLike | None = None,
    speed: float = 1,
    precision: lax.Precision | None = None,
) -> Array:
    """A matmul over the `summed` dimension of each matrix, labelled with its duration for XLA's GPU scheduler.

    XLA's own guess for an fp32 result is 60 times too long, so it would overlap a long collective with a short matmul.
    """
    flops = 2 * left.size * right.shape[1 - summed[1]]
    with set_xla_metadata(latency_metadata=str(round(flops / FLOPS_PER_NS / speed))):
        return lax.dot_general(left, right, (((summed[0],), (summed[1],)), ((), ())), precision, dtype)


@jax.custom_vjp
def matmul(x: Array, weight: Array) -> Array:
    """[..., k] × [k, n]."""
    return dot(as_rows(x), weight, summed=(1, 0)).reshape(*x.shape[:-1], -1)


def as_rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def _backward(saved: tuple[Array, Array], d_out: Array) -> tuple[Array, Array]:
    x, weight = saved
    d_x = dot(as_rows(d_out), weight, summed=(1, 1))
    # The gradient is summed in fp32. `tracing.rounding` skips this cast, so that cuBLAS accumulates in place.
    d_weight = dot(as_rows(x), as_rows(d_out), summed=(0, 0), dtype=jnp.float32)
    return d_x.reshape(x.shape), d_weight.astype(weight.dtype)


matmul.defvjp(lambda x, weight: (matmul(x, weight), (x, weight)), _backward)
