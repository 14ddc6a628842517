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


def exact_matmul(x: Array, weight: Array) -> Array:
    """[..., k] × [k, n] in fp32, for an fp32 weight that must not be rounded, such as a router's."""
    if x.dtype != jnp.bfloat16:
        return jnp.matmul(x.astype(jnp.float32), weight, precision="highest")
    return _by_terms(as_rows(x), weight).reshape(*x.shape[:-1], -1)


def _terms(x: Array) -> list[Array]:
    """Three bf16 numbers whose sum is an fp32 one. Tensor cores multiply them all five times faster than that one."""
    terms = []
    for _ in range(3):
        # XLA may drop a cast that is undone at once, but not this.
        terms.append(lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7))
        x -= terms[-1]
    return [term.astype(jnp.bfloat16) for term in terms]


def _summed_products(x: Array, terms: list[Array], summed: int) -> Array:
    high, middle, low = jnp.split(dot(x, jnp.concatenate(terms, 1), (summed, 0), jnp.float32), 3, 1)
    return high + (middle + low)


@jax.custom_vjp
def _by_terms(x: Array, weight: Array) -> Array:
    return _summed_products(x, _terms(weight), summed=1)


def _by_terms_backward(saved: tuple[Array, Array], d_out: Array) -> tuple[Array, Array]:
    x, d, w = saved[0], _terms(d_out), _terms(saved[1])
    # The products that are left out are 256 times smaller than the rounding of x's gradient to bf16.
    d_x = dot(jnp.concatenate([d[0], d[1], d[0]], 1), jnp.concatenate([w[0], w[0], w[1]], 1), summed=(1, 1))
    return d_x, _summed_products(x, d, summed=0)


_by_terms.defvjp(lambda x, weight: (_by_terms(x, weight), (x, weight)), _by_terms_backward)
