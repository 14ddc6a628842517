"""MXFP8: all operands in e4m3, with one power of two as the scale of each 32 entries along the summed dimension."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtrain.kernels import fp8
from jaxtrain.kernels.matmul import as_rows, dot

BLOCK = 32
# cuDNN lays the scales out in groups of this many blocks.
BLOCKS_AT_ONCE = 4


class Scaled(NamedTuple):
    values_rk: Array
    scales_rb: Array

    @classmethod
    def of(cls, x_rk: Array) -> "Scaled":
        padded = jnp.pad(x_rk, [(0, 0), (0, -x_rk.shape[1] % (BLOCK * BLOCKS_AT_ONCE))])
        blocks = padded.reshape(len(padded), -1, BLOCK)
        scales = fp8.scale_for(jnp.abs(blocks).max(-1), fp8.E4M3)
        # Without the barrier, XLA on a GPU may drop a narrowing cast that is undone at once.
        return cls(
            lax.optimization_barrier((blocks / scales[..., None]).astype(fp8.E4M3)).reshape(padded.shape), scales
        )


# ([m, k], [n, k], the result's type) → [m, n], summed in fp32
ScaledMatmul = Callable[[Scaled, Scaled, Any], Array]


def in_bf16(left: Scaled, right: Scaled, dtype: Any) -> Array:
    """The portable twin. Scaling back is exact, so it multiplies the same numbers."""
    widened = (it.values_rk.astype(it.scales_rb.dtype) * jnp.repeat(it.scales_rb, BLOCK, 1) for it in (left, right))
    return dot(next(widened), next(widened), summed=(1, 1), dtype=dtype)


def through_cudnn(left: Scaled, right: Scaled, dtype: Any) -> Array:
    """On Blackwell's tensor cores, which apply the scales themselves."""
    left_scales, right_scales = (it.scales_rb[None].astype(jnp.float8_e8m0fnu) for it in (left, right))
    return jax.nn.scaled_matmul(left.values_rk[None], right.values_rk[None], left_scales, right_scales, dtype)[0]


def stand_in(left: Scaled, right: Scaled, dtype: Any) -> Array:
    """For compiling with no GPU, where cuDNN is missing: a plain FP8 matmul that has all the operands made."""
    sides = (fp8.widen(it.values_rk, it.scales_rb[0, 0]) for it in lax.optimization_barrier((left, right)))
    return dot(next(sides), next(sides), summed=(1, 1), dtype=dtype, speed=2)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def matmul(multiply: ScaledMatmul, x: Array, w: Array) -> Array:
    """x[..., k] @ w[k, n] for bf16 arrays. Each of the three products rounds its operands along its own sum."""
    return multiply(Scaled.of(as_rows(x)), Scaled.of(w.T), x.dtype).reshape(*x.shape[:-1], -1)


def _backward(multiply: ScaledMatmul, saved: tuple[Array, Array], d_out: Array) -> tuple[Array, Array]:
    (x, w), d_rows = saved, as_rows(d_out)
    d_x = multiply(Scaled.of(d_rows), Scaled.of(w), x.dtype)
    return d_x.reshape(x.shape), multiply(Scaled.of(as_rows(x).T), Scaled.of(d_rows.T), jnp.float32).astype(w.dtype)


matmul.defvjp(lambda multiply, x, w: (matmul(multiply, x, w), (x, w)), _backward)
