import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxtrain.kernels import fp8, mxfp8
from tests.layouts import counts_of, small_config

SCALINGS = ["tensor", "tile"]


def normal(*shape, seed=0, size=1.0):
    return (np.random.default_rng(seed).normal(size=shape) * size).astype(jnp.bfloat16)


def both_passes(x, w, d_out, scaling):
    out, backward = jax.vjp(lambda x, w: fp8.matmul(x, w, scaling), x, w)
    return out, *backward(d_out)


def run(*arguments):
    return [np.asarray(x, np.float64) for x in jax.jit(both_passes, static_argnums=3)(*arguments)]


def rounded(x, dtype, tile):
    """Each tile in turn, in float64."""
    x = x.astype(np.float64)
    height, width = tile or x.shape
    for row in range(0, x.shape[0], height):
        for column in range(0, x.shape[1], width):
            part = x[row : row + height, column : column + width]
            scale = 2 ** np.ceil(np.log2(np.abs(part).max() / float(jnp.finfo(dtype).max)))
            part[...] = (part / scale).astype(dtype).astype(np.float64) * scale
    return x


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("rows, depth, width", [(150, 200, 131), (1, 3, 1)])
def test_all_three_products_use_their_formats_and_tiles(scaling, rows, depth, width):
    # Magnitudes spread so widely that a wrong tile shape would round differently.
    spread = 2.0 ** np.random.default_rng(3).integers(-20, 1, (rows, 1))
    x, w, d_out = normal(rows, depth, size=spread), normal(depth, width, seed=1), normal(rows, width, seed=2, size=1e-7)
    across, down, square = ((1, 128), (128, 1), (128, 128)) if scaling == "tile" else [None] * 3
    expected = (
        rounded(x, fp8.E4M3, across) @ rounded(w, fp8.E4M3, square),
        rounded(d_out, fp8.E5M2, across) @ rounded(w, fp8.E4M3, square).T,
        rounded(x, fp8.E4M3, down).T @ rounded(d_out, fp8.E5M2, down),
    )
    for actual, wanted in zip(run(x[None], w, d_out[None], scaling), expected, strict=True):
        for actual_row, wanted_row in zip(actual.reshape(wanted.shape), wanted, strict=True):
            assert np.abs(actual_row - wanted_row).max() <= 2**-8 * np.abs(wanted_row).max()


def test_an_outlier_spoils_a_tensor_but_only_its_own_tile():
    x, w, d_out = normal(8, 256), normal(256, 16, seed=1), normal(8, 16)
    x[0, 0] = 1e8
    exact = (x.astype(np.float64) @ w.astype(np.float64))[1:]
    assert 0.01 < error(run(x, w, d_out, "tile")[0][1:], exact) < 0.05
    assert error(run(x, w, d_out, "tensor")[0][1:], exact) > 0.5


@pytest.mark.parametrize("scaling", SCALINGS)
def test_zeros_give_zeros_and_overflow_is_not_hidden(scaling):
    x, w, d_out = normal(8, 256), normal(256, 16), normal(8, 16)
    assert not any(result.any() for result in run(np.zeros_like(x), w, np.zeros_like(d_out), scaling))
    for bad in (np.inf, np.nan):
        d_out[3, 3] = bad
        _, d_x, d_w = run(x, w, d_out, scaling)
        assert not np.isfinite(d_x).all() and not np.isfinite(d_w).all()


@pytest.mark.parametrize("scaling", SCALINGS)
def test_saves_only_its_operands(scaling):
    x, w = jnp.asarray(normal(2, 4, 32)), jnp.asarray(normal(32, 16))
    program = jax.make_jaxpr(lambda x, w: jax.vjp(lambda x, w: fp8.matmul(x, w, scaling), x, w)[1])(x, w).jaxpr
    assert set(program.outvars) == set(program.invars)


def test_operands_that_are_rounded_beforehand_give_the_same_products():
    x, w, d_out = normal(40, 48), normal(48, 16, seed=1), normal(40, 16, seed=2)
    out, backward = jax.vjp(fp8.matmul_of_rounded, *(fp8.round_tensor(jnp.asarray(a), fp8.E4M3) for a in (x, w)))
    for found, expected in zip((out, *backward(d_out)), run(x, w, d_out, "tensor"), strict=True):
        assert error(np.asarray(found, np.float64), expected) < 2**-8


def test_weights_and_activations_are_gathered_in_one_byte_each():
    bf16, in_fp8 = (
        counts_of(
            small_config("dp=2,tp=2", f"parallel.zero=3 model.layers=8 model.vocab=4 train.precision={precision}")
        )
        for precision in ("bf16", "fp8")
    )
    assert in_fp8.bytes("all_gather", "dp") < 0.55 * bf16.bytes("all_gather", "dp")
    # Of a block's three gathers, that of its output's gradient stays in bf16.
    assert in_fp8.bytes("all_gather", "tp") < 0.7 * bf16.bytes("all_gather", "tp")


def test_mxfp8_rounds_each_product_in_blocks_of_32_along_its_sum():
    spread = 2.0 ** np.random.default_rng(3).integers(-20, 1, (70, 1))
    x, w, d_out = normal(70, 50, size=spread), normal(50, 33, seed=1), normal(70, 33, seed=2, size=1e-7 / spread)
    out, backward = jax.vjp(functools.partial(mxfp8.matmul, mxfp8.in_bf16), x, w)
    for found, (left, right) in zip((out, *backward(d_out)), [(x, w.T), (d_out, w), (x.T, d_out.T)], strict=True):
        wanted = rounded(left, fp8.E4M3, (1, 32)) @ rounded(right, fp8.E4M3, (1, 32)).T
        assert (np.abs(np.float64(found) - wanted).max(1) <= 2**-8 * np.abs(wanted).max(1)).all()
