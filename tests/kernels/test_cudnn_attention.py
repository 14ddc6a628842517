"""The lengths, offsets and rounds around cuDNN's packed attention, against an emulation that leaves NaN elsewhere."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxtrain.engine.verification import compare
from jaxtrain.kernels.attention import MASKED, Documents, Mask, Options, Use
from jaxtrain.kernels.cudnn_sizes import slots_per_row
from jaxtrain.kernels.packed_segments import Segments, TokenRanges
from jaxtrain.methods.attention_check import disagreement
from jaxtrain.methods.lineup import Lineup
from jaxtrain.step.program import StepProgram
from tests.kernels.cudnn_emulation import EmulatedCudnn
from tests.layouts import answer_of, awkward_batch, random_weights, small_config
from tests.reference_model import reference_answer

PADDING = 2**30
ROWS = {
    "one document": [[1] * 24, [1] * 24],
    "padding": [[1] * 5 + [2] * 9 + [PADDING] * 10, [PADDING] * 24],
    "very many documents": [list(range(1, 25)), [1] * 11 + [2] * 2 + list(range(3, 14))],
    "no document crosses the middle": [[1] * 12 + [2] * 12, [1] * 3 + [2] * 9 + [3] * 12],
}


def dense(q, k, v, visible):
    k, v = (x.repeat(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = jnp.where(visible[:, None], jnp.einsum("bthd,bshd->bhts", q, k) * q.shape[-1] ** -0.5, MASKED)
    weights = jax.nn.softmax(scores) * visible[:, None]
    return jnp.einsum("bhts,bshd->bthd", weights, v), jax.nn.logsumexp(scores, -1)


@jax.jit(static_argnames="causal")
def found_and_expected(q, k, v, d_out, documents, causal):
    kernel = EmulatedCudnn()
    out, lse = kernel.forward(q, k, v, Mask(causal, documents), Options())
    visible = documents.queries[:, :, None] == documents.keys[:, None]
    right, pull_back, right_lse = jax.vjp(
        lambda *qkv: dense(*qkv, jnp.tril(visible) if causal else visible), q, k, v, has_aux=True
    )
    return (out, lse, *kernel.backward(q, k, v, Mask(causal, documents), Options(), out, lse, d_out)), (
        right,
        right_lse,
        *pull_back(d_out),
    )


@pytest.mark.parametrize("causal", [True, False], ids=["own", "hop"])
@pytest.mark.parametrize("rows", ROWS)
def test_packed_rows_with_grouped_queries_match_dense_attention(rows, causal):
    ids = np.array(ROWS[rows], np.int32)
    documents = Documents(ids, ids) if causal else Documents(ids[:, 12:], ids[:, :12])
    rng, length = np.random.default_rng(0), documents.keys.shape[1]
    q, d_out = rng.normal(size=(2, 2, length, 6, 8)).astype(np.float32)
    k, v = rng.normal(size=(2, 2, length, 2, 8)).astype(np.float32)
    for found, expected in zip(*found_and_expected(q, k, v, d_out, documents, causal), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


def test_offsets_count_elements_with_each_sides_own_stride():
    ids = jnp.array([[1, 1, 1, 2], [1, PADDING, PADDING, PADDING]])
    queries, keys = Segments.of(Documents(ids, ids), slots_per_row(ids.shape[1], causal=True)).runs(0)
    lengths, query_offsets = queries.operands(jnp.zeros((2, 4, 6, 8)))
    assert lengths.tolist() == [[3, 1, 1, 3], [0, 0, 0, 0]]
    assert query_offsets.ravel().tolist() == [48 * token for token in (0, 3, 4, 5, 8, 8, 8, 8, 8, 8)]
    assert keys.operands(jnp.zeros((2, 4, 2, 8)))[1].tolist() == (query_offsets // 3).tolist()


@pytest.mark.parametrize("rows, rounds", [("one document", 1), ("padding", 1), ("very many documents", 5)])
def test_only_rows_of_very_many_documents_take_more_rounds(rows, rounds):
    ids = jnp.array(ROWS[rows])
    assert Segments.of(Documents(ids, ids), slots_per_row(ids.shape[1], causal=True)).rounds == rounds


@pytest.mark.slow
def test_the_start_up_trial_passes_it_and_finds_wrong_key_offsets(monkeypatch):
    assert disagreement(EmulatedCudnn(), Use("bfloat16", 8, 8, many_documents=True)) is None
    right = TokenRanges.operands

    def with_keys_a_token_early(runs, x):
        lengths, offsets = right(runs, x)
        return lengths, offsets if x.shape[2] == 4 else offsets - offsets % (4 * x.shape[3])

    monkeypatch.setattr(TokenRanges, "operands", with_keys_a_token_early)
    monkeypatch.setattr("tests.kernels.cudnn_emulation.check_runs", lambda *_: None)
    traced_anew = type("TracedAnew", (EmulatedCudnn,), {})()
    assert "disagrees" in disagreement(traced_anew, Use("bfloat16", 8, 8, many_documents=True))


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["dp=1", "cp=2"])
def test_the_step_matches_one_device(mesh):
    config = small_config(mesh, "data.seq_len=48 train.global_batch=3 model.layers=1")
    batch, weights = awkward_batch(config), random_weights(config)
    batch["segments"][0], batch["positions"][0] = np.arange(48) // 3 + 1, np.arange(48) % 3
    found = answer_of(StepProgram(config, lineup=Lineup(EmulatedCudnn())), batch, weights)
    verification = compare("cudnn", found, reference_answer(config.model, weights, batch))
    assert verification.ok, str(verification)
