"""The Pallas kernels, interpreted on CPU, against attention written out in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxtrain.kernels.attention import MASKED, Documents, Mask, Options
from jaxtrain.kernels.pallas_attention import PallasAttention, visible_spans

KERNEL = PallasAttention(interpret=True, blocks=(32, 16))


def ids(*rows):
    """Rows of document ids from (id, length) runs."""
    return np.array([np.repeat(*zip(*row, strict=True)) for row in rows], np.int32)


def inputs(length, key_length, heads, key_heads, head_dim, rows=2):
    random = np.random.default_rng(0)
    q, d_out = random.normal(size=(2, rows, length, heads, head_dim)).astype(np.float32)
    k, v = random.normal(size=(2, rows, key_length, key_heads, head_dim)).astype(np.float32)
    return q, k, v, d_out


def dense(q, k, v, d_out, documents, causal):
    group, scale = q.shape[2] // k.shape[2], q.shape[3] ** -0.5
    k, v = (np.repeat(x.astype(np.float64), group, axis=2) for x in (k, v))
    visible = np.ones((len(q), 1, q.shape[1], k.shape[1]), bool)
    if documents is not None:
        visible &= documents.queries[:, None, :, None] == documents.keys[:, None, None, :]
    if causal:
        visible &= np.tri(q.shape[1], dtype=bool)
    weights = np.exp(np.einsum("bqhd,bkhd->bhqk", q, k) * scale) * visible
    total = np.where(visible.any(-1), weights.sum(-1), 1)
    weights /= total[..., None]
    d_weights = np.einsum("bqhd,bkhd->bhqk", d_out, v)
    d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True)) * scale
    shares = np.einsum("bhqk,bqhd->bkhd", d_scores, q), np.einsum("bhqk,bqhd->bkhd", weights, d_out)
    d_k, d_v = (x.reshape(*x.shape[:2], -1, group, x.shape[3]).sum(3) for x in shares)
    out, d_q = np.einsum("bhqk,bkhd->bqhd", weights, v), np.einsum("bhqk,bkhd->bqhd", d_scores, k)
    return out, np.where(visible.any(-1), np.log(total), MASKED), d_q, d_k, d_v


def both_passes(kernel, q, k, v, d_out, documents, causal):
    out, lse = kernel.forward(q, k, v, Mask(causal, documents), Options())
    return out, lse, *kernel.backward(q, k, v, Mask(causal, documents), Options(), out, lse, d_out)


run = jax.jit(both_passes, static_argnums=(0, 6))
PACKED = ids([(1, 5), (2, 59), (3, 1), (4, 20), (0, 11)], [(1, 33), (2, 31), (3, 32)])
# A hop of a ring: some queries see no key, and in the second row none does.
HOP = Documents(ids([(2, 40), (3, 20), (0, 10)], [(0, 70)]), ids([(1, 70), (2, 30)], [(1, 100)]))
CASES = {
    "one document": ((96, 96, 4, 2, 16), None, True),
    "packed": ((96, 96, 4, 1, 16), Documents(PACKED, PACKED), True),
    "odd sizes": ((37, 37, 3, 3, 6), None, True),
    "odd sizes, no mask": ((5, 43, 2, 1, 24), None, False),
    "ring hop": ((70, 100, 2, 2, 16), HOP, False),
}


@pytest.mark.parametrize("case", CASES)
def test_matches_dense_attention(case):
    shape, documents, causal = CASES[case]
    arrays = *inputs(*shape), documents, causal
    for actual, expected in zip(run(KERNEL, *arrays), dense(*arrays), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def test_ids_in_any_order_are_masked_exactly():
    shuffled = np.random.default_rng(1).integers(-2, 3, (2, 96), np.int32)
    arrays = *inputs(96, 96, 4, 1, 16), Documents(shuffled, shuffled), True
    for actual, expected in zip(run(KERNEL, *arrays), dense(*arrays), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def test_changing_one_document_leaves_the_others_alone():
    q, k, v, d_out = inputs(96, 96, 4, 1, 16)
    changed = (PACKED == 2)[..., None, None]
    before = run(KERNEL, q, k, v, d_out, Documents(PACKED, PACKED), True)
    after = run(KERNEL, q + changed, k - changed, v + changed, d_out, Documents(PACKED, PACKED), True)
    for index in (0, 2, 3, 4):
        np.testing.assert_array_equal(np.asarray(before[index])[PACKED != 2], np.asarray(after[index])[PACKED != 2])
    assert not np.allclose(before[0], after[0])


def test_blocks_of_other_documents_and_later_keys_are_never_read():
    documents = Documents(*[ids([(1, 32), (2, 64)], [(1, 32), (2, 64)])] * 2)
    q, k, v, d_out = inputs(96, 96, 4, 1, 16)
    v[:, :32] = v[:, 64:] = np.nan
    out, _, d_q, _, _ = run(KERNEL, q, k, v, d_out, documents, True)
    assert np.isfinite(out[:, 32:64]).all() and np.isfinite(d_q[:, 32:64]).all()


def test_trailing_padding_does_not_widen_a_span():
    row = jnp.asarray(ids([(1, 32), (2, 32), (3, 20), (2**30, 12)]))
    assert visible_spans(row, row, row.shape, 96, 32, 16).tolist() == [[[0, 2], [2, 4], [4, 6]]]
