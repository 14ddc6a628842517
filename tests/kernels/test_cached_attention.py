"""Attention over rings, portable and fused, against a plain softmax."""

import functools

import jax
import numpy as np
import pytest

from jaxtrain.kernels.attention import Options
from jaxtrain.kernels.cached_attention import Sight, in_blocks
from jaxtrain.methods import decoding, libraries

if libraries.lacks_triton():
    pytest.skip(libraries.lacks_triton(), allow_module_level=True)

from jaxtrain.kernels.pallas_cached_attention import in_place

fused = functools.partial(in_place, interpret=True)


@pytest.mark.parametrize(("kernel", "width"), [(in_blocks, 16), (fused, 16), (fused, 12)])
def test_each_slot_sees_its_latest_keys(kernel, width):
    q, keys, values, *sight = decoding.samples_for(width, np.float32)
    out, lse = jax.jit(kernel, static_argnums=4)(q, keys, values, Sight(*sight), Options(scale=0.2, soft_cap=3.0))
    for slot, (newest, filled, visible) in enumerate(zip(*sight, strict=True)):
        k, v = (it[slot][:, newest - np.arange(min(filled, visible))].repeat(3, 0) for it in (keys, values))
        shares = np.exp(3 * np.tanh(0.2 * np.einsum("hk,htk->ht", q[slot], k) / 3))
        np.testing.assert_allclose(lse[slot], np.log(shares.sum(1)), atol=1e-5)
        np.testing.assert_allclose(out[slot], np.einsum("ht,htk->hk", shares, v) / shares.sum(1)[:, None], atol=1e-5)


def test_a_kernel_that_is_wrong_or_does_not_run_gives_way_to_its_twin():
    def sees_too_much(q, keys, values, sight, options):
        return in_blocks(q, keys, values, sight._replace(visible=sight.filled), options)

    sizes = jax.sharding.Mesh(jax.devices()[:1], "dp"), 16, np.dtype("bfloat16")
    assert decoding.checked(fused, *sizes) is fused
    for kernel, cause in (sees_too_much, "is off by"), (in_place, "does not run here"):
        with pytest.warns(UserWarning, match=cause):
            assert decoding.checked(kernel, *sizes) is in_blocks
