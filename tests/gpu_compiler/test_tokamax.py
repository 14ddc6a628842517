"""What jaxtrain asks of tokamax, with tokamax's own plain forms in place of its kernels."""

import jax
import jax.numpy as jnp
import pytest

from jaxtrain.kernels.attention import NO_WINDOW, Options, Use
from jaxtrain.kernels.ragged_dot import RaggedDot
from jaxtrain.methods.attention_check import disagreement
from jaxtrain.methods.expert_check import grouped_disagreement

tokamax = pytest.importorskip("tokamax")


def backward_as_its_kernels_do(residuals, out, d_out, q, k, v, *, mask, logits_scale, logits_soft_cap, **_):
    """They take the softmax from the given residuals. Its plain backward makes its own, which no ring can use."""
    (peak, total), visible = residuals, mask.as_array(q.shape[1], k.shape[1])

    def surrogate(q, k, v):
        k, v = (jnp.repeat(each, q.shape[2] // k.shape[2], 2) for each in (k, v))
        scores = logits_scale * jnp.einsum("bqhd,bkhd->bhqk", q, k)
        scores = logits_soft_cap * jnp.tanh(scores / logits_soft_cap) if logits_soft_cap else scores
        weights = jnp.exp(jnp.where(True if visible is None else visible, scores, -jnp.inf) - peak[..., None])
        pull = jnp.einsum("bqhd,bkhd->bhqk", d_out, v) - jnp.einsum("bqhd,bqhd->bhq", d_out, out)[..., None]
        return (weights / total[..., None] * pull).sum()

    return dict(zip("qkv", jax.grad(surrogate, (0, 1, 2))(q, k, v), strict=True))


@pytest.mark.parametrize(
    "use",
    [
        Use("float32", 16, 16, many_documents=True),
        Use("float32", 16, 8, many_documents=False, options=Options(0.3, 5.0)),
        Use("float32", 16, 16, many_documents=True, windows=(7, NO_WINDOW)),
        Use("float32", 16, 16, many_documents=True, windows=(7,), halo=8),
    ],
)
def test_its_masks_and_log_sum_exp_are_ours(use):
    from tokamax._src.ops.attention import base

    from jaxtrain.kernels.tokamax_attention import TokamaxAttention

    assert disagreement(TokamaxAttention(base.DotProductAttention(vjp=backward_as_its_kernels_do)), use) is None


def test_its_ragged_dot_multiplies_our_blocks():
    kernel, mesh = RaggedDot("tokamax", tokamax.ragged_dot_general), jax.sharding.Mesh(jax.devices()[:1], "dp")
    assert grouped_disagreement(kernel, jnp.float32, 8, 16, mesh, {}) is None
