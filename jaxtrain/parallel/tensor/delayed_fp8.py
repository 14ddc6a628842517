"""`train.fp8_scaling=delayed`: scales from earlier steps, so that XLA rounds an operand in the kernel that makes it.

A *site* is one operand of a layer's projections, and its *range* the exponent of the largest magnitude lately seen
there, on any device. Backward reports what it sees as the gradient of a probe: a count for each exponent. Counts add up
over micro-batches and devices like any other report, so the scales are the same on every layout.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtrain.kernels import fp8
from jaxtrain.kernels.matmul import as_rows
from jaxtrain.parallel.tensor import sequence
from jaxtrain.parallel.tensor.fp8_projections import Fp8TensorParallel
from jaxtrain.parallel.tensor.projections import TensorParallel
from jaxtrain.tracing.loops import at
from jaxtrain.tracing.saving import keep

# A layer's further operands take their scales from the values at hand.
SITES = 32
EXPONENTS, BIAS = 256, 127
# The range of a site that has seen only zeros. A checkpoint takes only finite values.
NONE = -1000.0
# In powers of two: the room above a range, the range before the first step, and how fast a range falls each step.
# A gradient's range is relative to the weight of one token in the loss, so the batch's size does not move it.
MARGIN, UNSEEN, FALL = {fp8.E4M3: 1, fp8.E5M2: 6}, {fp8.E4M3: 7, fp8.E5M2: 0}, 1 / 16


def first_ranges(layers: int) -> Array:
    return jnp.full((layers, SITES), NONE, jnp.float32)


def are_finite(counts: Array) -> Array:
    """Whether every operand was. Rounding hides an infinity, as it does any value beyond the range."""
    return ~counts[..., -1].any()


def next_ranges(ranges: Array, counts: Array) -> Array:
    """`counts` is the probe's gradient for each layer. Zeros tell nothing of a range."""
    seen = jnp.where(counts[..., 1:-1] > 0, jnp.arange(1, EXPONENTS - 1) + 1.0 - BIAS, NONE).max(-1)
    return jnp.where(seen > NONE, jnp.maximum(seen, ranges - FALL), ranges)


@dataclasses.dataclass(frozen=True)
class DelayedFp8(Fp8TensorParallel):
    ranges: Any = None
    """[layer, site]"""
    probe = jax.ShapeDtypeStruct((SITES, EXPONENTS), jnp.float32)

    def of_layer(self, number: Array, probe: Any, loss_per_token: Array) -> TensorParallel:
        sites = zip(jnp.unstack(at(self.ranges, number)), jnp.unstack(probe), strict=True)
        return _OneLayer(self.matmul, sites=itertools.chain(sites, itertools.repeat(None)), unit=loss_per_token)


@dataclasses.dataclass(frozen=True)
class _OneLayer(Fp8TensorParallel):
    sites: Iterator[tuple[Array, Array] | None] = dataclasses.field(kw_only=True)
    """The range and the probe of each that is still free."""
    unit: Array = dataclasses.field(kw_only=True)

    def rounded(self, gather: bool, x: Array) -> Array:
        if not (site := next(self.sites)):
            return super().rounded(gather, x)
        return _rounded(gather, x, _scale(site[0], 1.0, fp8.E4M3).astype(x.dtype), site[1])

    def matmul_of_rounded(self, x: Array, weight: Array) -> Array:
        if not (site := next(self.sites)):
            return super().matmul_of_rounded(x, weight)
        return _matmul(x, weight, _scale(site[0], self.unit, fp8.E5M2).astype(x.dtype), self.unit, site[1])


def _scale(exponent: Array, unit: Array | float, dtype: Any) -> Array:
    room = jnp.ceil(jnp.where(exponent > NONE, exponent, UNSEEN[dtype])) + MARGIN[dtype]
    power = lax.bitcast_convert_type(jnp.minimum(room + BIAS, EXPONENTS - 2).astype(jnp.int32) << 23, jnp.float32)
    return fp8.scale_for(power * unit, dtype)


def _round(x: Array, scale: Array, dtype: Any) -> tuple[Array, Array]:
    """The values in FP8, where one beyond the range becomes the largest; and the largest magnitude of `x`."""
    wide, most = x.astype(jnp.float32), float(jnp.finfo(dtype).max)
    values = jnp.clip(wide / scale.astype(jnp.float32), -most, most).astype(dtype)
    # With the barrier, the kernel that makes `x` rounds and measures it, and only FP8 is transposed.
    values, by_row = lax.optimization_barrier((values, jnp.abs(wide).max(-1)))
    return values, by_row.max()


def _count(largest: Array) -> Array:
    exponent = lax.bitcast_convert_type(largest.astype(jnp.float32), jnp.int32) >> 23
    return (exponent == jnp.arange(EXPONENTS)).astype(jnp.float32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _rounded(gather: bool, x: Array, scale: Array, probe: Array) -> Array:
    return _rounded_forward(gather, x, scale, probe)[0]


def _rounded_forward(gather: bool, x: Array, scale: Array, probe: Array) -> tuple[Array, Array]:
    values, largest = _round(x, scale, fp8.E4M3)
    values = keep(values, "cheap")
    return fp8.widen(sequence.gather_pieces(values) if gather else values, scale), keep(largest, "decision")


_rounded.defvjp(
    _rounded_forward,
    lambda gather, largest, d_out: (sequence.reduce_scatter_pieces(d_out) if gather else d_out, None, _count(largest)),
)


@jax.custom_vjp
def _matmul(x: Array, weight: Array, scale: Array, unit: Array, probe: Array) -> Array:
    return fp8.matmul_of_rounded(x, weight)


def _matmul_backward(saved: tuple[Array, ...], d_out: Array) -> tuple[Array | None, ...]:
    x, weight, scale, unit = saved
    values, largest = _round(d_out, scale, fp8.E5M2)
    return *fp8.gradients_of_rounded(x, weight, fp8.widen(as_rows(values), scale)), None, None, _count(largest / unit)


_matmul.defvjp(lambda *arguments: (_matmul(*arguments), arguments[:-1]), _matmul_backward)
