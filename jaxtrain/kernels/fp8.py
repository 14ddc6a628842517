"""FP8 matmuls: e4m3 for activations and weights, e5m2 for gradients.

Each operand is rounded to FP8 and scaled back. Scales are powers of two, so scaling back is exact in bf16 and every
platform multiplies the same numbers. Here they come from the values at hand.

On a GPU, XLA folds per-tensor scales into one cuBLASLt FP8 matmul. It has no such matmul for tiles, and summing 128
columns at a time would be bound by memory, so tiles are multiplied as bf16.
"""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtrain.kernels.matmul import Matmul, as_rows, dot
from jaxtrain.kernels.matmul import matmul as plain_matmul
from jaxtrain.tracing.saving import FOLDED

ScaleKind = Literal["tensor", "tile"]
E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2
# DeepSeek-V3's tiles: activations and gradients along the summed dimension, weights in squares.
ALONG_ROWS, ALONG_COLUMNS, SQUARE = (1, 128), (128, 1), (128, 128)
_dot = functools.partial(dot, speed=2)
# By default cuBLASLt keeps only 14 bits of a running sum, and cuts the rest off. That would shrink a weight's gradient
# by 7% over 64k tokens. HIGHEST still multiplies in FP8, and moves the sum to fp32 as it goes.
_gradient_dot = functools.partial(_dot, precision=lax.Precision.HIGHEST)


def choose_matmul(precision: str, scaling: str) -> Matmul:
    return (
        functools.partial(matmul, scaling="tile" if scaling == "tile" else "tensor")
        if precision == "fp8"
        else plain_matmul
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def matmul(x: Array, w: Array, scaling: ScaleKind) -> Array:
    """x[..., k] @ w[k, n] for bf16 arrays, with one scale for each operand (`tensor`) or each of its tiles (`tile`)."""
    return _forward(x, w, scaling)[0]


def _forward(x: Array, w: Array, scaling: ScaleKind) -> tuple[Array, tuple[Array, Array]]:
    rounded = _rounder(scaling)
    out = _dot(rounded(x, E4M3, ALONG_ROWS), rounded(w, E4M3, SQUARE), summed=(1, 0))
    return out.reshape(*x.shape[:-1], w.shape[1]), (x, w)


def _backward(scaling: ScaleKind, saved: tuple[Array, Array], d_out: Array) -> tuple[Array, Array]:
    (x, w), rounded = saved, _rounder(scaling)
    d_x = _gradient_dot(rounded(d_out, E5M2, ALONG_ROWS), rounded(w, E4M3, SQUARE), summed=(1, 1))
    d_w = _gradient_dot(rounded(x, E4M3, ALONG_COLUMNS), rounded(d_out, E5M2, ALONG_COLUMNS), summed=(0, 0))
    return d_x.reshape(x.shape), d_w


matmul.defvjp(_forward, _backward)


@jax.custom_vjp
def matmul_of_rounded(x: Array, w: Array) -> Array:
    """As `matmul` with `tensor` scaling, for operands that have been rounded already."""
    return _dot(as_rows(x), w, summed=(1, 0)).reshape(*x.shape[:-1], w.shape[1])


def gradients_of_rounded(x: Array, w: Array, d_rows: Array) -> tuple[Array, Array]:
    d_w = _gradient_dot(as_rows(x), d_rows, summed=(0, 0), dtype=jnp.float32)
    return _gradient_dot(d_rows, w, summed=(1, 1)).reshape(x.shape), d_w.astype(w.dtype)


def _backward_of_rounded(saved: tuple[Array, Array], d_out: Array) -> tuple[Array, Array]:
    return gradients_of_rounded(*saved, round_tensor(as_rows(d_out), E5M2))


matmul_of_rounded.defvjp(lambda x, w: (matmul_of_rounded(x, w), (x, w)), _backward_of_rounded)


def widen(values: Array, scale: Array) -> Array:
    """XLA folds this into the matmul that reads it."""
    with jax.named_scope(FOLDED):
        return values.astype(scale.dtype) * scale


def largest_of(x: Array) -> Array:
    """The largest magnitude. Reducing each row first lets XLA fuse that into the norm that computes `x`."""
    return lax.optimization_barrier(jnp.abs(x).max(-1)).max()


def round_tensor(x: Array, dtype: Any) -> Array:
    """`x` at the precision of `dtype`, under one scale."""
    # The barrier makes whatever computes `x` store it in its own type, and not in fp32, for the second pass over it.
    x, largest = lax.optimization_barrier((x, largest_of(x)))
    scale = scale_for(largest, dtype)
    return widen((x / scale).astype(dtype), scale)


def round_tiles(x: Array, dtype: Any, tile: tuple[int, int]) -> Array:
    """The matrix `x` at the precision of `dtype`, under one scale for each tile."""
    padded = jnp.pad(x, [(0, -size % edge) for size, edge in zip(x.shape, tile, strict=True)])
    tiles = padded.reshape(padded.shape[0] // tile[0], tile[0], -1, tile[1])
    scales = scale_for(jnp.abs(tiles).max(axis=(1, 3), keepdims=True), dtype)
    # Without the barrier, XLA on a GPU may drop a narrowing cast that is undone at once.
    values = lax.optimization_barrier((tiles / scales).astype(dtype))
    return (values.astype(x.dtype) * scales).reshape(padded.shape)[: x.shape[0], : x.shape[1]]


def _rounder(scaling: ScaleKind) -> Any:
    def rounded(x: Array, dtype: Any, tile: tuple[int, int]) -> Array:
        matrix = as_rows(x)
        return round_tiles(matrix, dtype, tile) if scaling == "tile" else round_tensor(matrix, dtype)

    return rounded


def scale_for(largest: Array, dtype: Any) -> Array:
    """The least power of two that brings `largest` within the range of `dtype`. An infinity stays one."""
    exact = jnp.maximum(largest.astype(jnp.float32) / float(jnp.finfo(dtype).max), 2.0**-120)
    mantissa, exponent = 0x007FFFFF, 0x7F800000
    rounded_up = (lax.bitcast_convert_type(exact, jnp.uint32) + mantissa) & exponent
    return lax.bitcast_convert_type(rounded_up, jnp.float32).astype(largest.dtype)
