"""Windows, halos, soft caps and value widths in every kernel, against the whole matrix of scores."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxtrain.kernels.attention import NO_WINDOW, Documents, Mask, Options, Use, Window
from jaxtrain.kernels.blockwise_attention import BlockwiseAttention
from jaxtrain.kernels.pallas_attention import PallasAttention
from jaxtrain.methods.attention_check import disagreement
from tests.kernels.cudnn_emulation import EmulatedCudnn

KERNELS = {
    "blockwise": BlockwiseAttention(),
    "pallas": PallasAttention(interpret=True, blocks=(32, 16)),
    "cudnn": EmulatedCudnn(),
}
# Queries, halo, value width, whether packed, and the layers' windows.
CASES = {
    "alternating": (160, 0, 4, False, (1, 17, 64, NO_WINDOW)),
    "packed": (141, 0, 24, True, (33, NO_WINDOW)),
    "halo": (133, 70, 4, True, (16, 71)),
}


def whole_matrix(q, k, v, ids, window, options):
    k, v = (x.repeat(q.shape[2] // x.shape[2], 2) for x in (k, v))
    halo = k.shape[1] - q.shape[1]
    distance = halo + jnp.arange(q.shape[1])[:, None] - jnp.arange(k.shape[1])
    visible = (distance >= 0) & (distance < window) & (ids[:, halo:, None] == ids[:, None])
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * options.scale_for(q)
    scores = options.soft_cap * jnp.tanh(scores / options.soft_cap) if options.soft_cap else scores
    scores = jnp.where(visible[:, None], scores, -jnp.inf)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v), jax.nn.logsumexp(scores, -1)


def both_passes(kernel, q, k, v, d_out, mask, options):
    out, lse = kernel.forward(q, k, v, mask, options)
    return out, lse, *kernel.backward(q, k, v, mask, options, out, lse, d_out)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", KERNELS)
def test_matches_the_whole_matrix(name, case):
    length, halo, value_dim, packed, windows = CASES[case]
    rng, keys, options = np.random.default_rng(0), halo + length, Options(0.5, None if name == "cudnn" else 2.0)
    shapes = (length, 4, 8), (keys, 2, 8), (keys, 2, value_dim), (length, 4, value_dim)
    q, k, v, d_out = (rng.standard_normal((2, *shape), np.float32) for shape in shapes)
    ids = np.stack([np.where(np.arange(keys) < 50, -1, 1), np.arange(keys) // 19 + 1]).astype(np.int32) * packed

    @jax.jit
    def found_and_expected(size, ids):
        mask = Mask(True, Documents(ids[:, halo:], ids) if packed else None, Window(windows, size))
        reference = functools.partial(whole_matrix, ids=ids, window=size, options=options)
        out, pull_back, lse = jax.vjp(reference, q, k, v, has_aux=True)
        return both_passes(KERNELS[name], q, k, v, d_out, mask, options), (out, lse, *pull_back(d_out))

    for size in windows:
        for found, expected in zip(*found_and_expected(size, ids), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("name", ["blockwise", "pallas"])
def test_blocks_beyond_the_window_are_never_read(name):
    """A product with NaN would be NaN, whatever the mask."""
    x, place = np.ones((1, 640, 1, 4), np.float32), np.arange(640)[:, None, None]
    early, late = np.where(place < 128, np.nan, x), np.where(place >= 512, np.nan, x)
    run = jax.jit(lambda *arrays: both_passes(KERNELS[name], *arrays, Mask(True, None, Window((129,), 129)), Options()))
    out, _, d_q, _, _ = run(x, x, early, x)
    assert np.isfinite(out[:, 256:]).all() and np.isfinite(d_q[:, 256:]).all() and np.isnan(out[:, 255]).all()
    d_v = run(x, x, x, late)[4]
    assert np.isfinite(d_v[:, :384]).all() and np.isnan(d_v[:, 384]).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernel, use",
    [
        (PallasAttention(interpret=True), Use("bfloat16", 16, 8, True, (40,), Options(0.1, 50.0), halo=39)),
        (EmulatedCudnn(), Use("bfloat16", 16, 8, False, (40, NO_WINDOW))),
    ],
    ids=["pallas", "cudnn"],
)
def test_the_start_up_trial_passes_a_right_kernel(kernel, use):
    assert disagreement(kernel, use) is None
